//! The replies that routes give.

use axum::Extension;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use gpukit_model::{ErrorKind, Problem};
use serde::Serialize;

pub(crate) const JSON: &str = "application/json";

pub(crate) type Reply = Result<Response, ApiError>;

/// It is sent as plain text, as Bottlerocket's clients expect, unless the client accepts JSON.
pub(crate) struct ApiError(pub(crate) StatusCode, pub(crate) Problem);

impl ApiError {
    pub(crate) fn bad_request(problem: Problem) -> Self {
        Self(
            StatusCode::BAD_REQUEST,
            problem.with_kind(ErrorKind::InvalidInput),
        )
    }
}

impl From<Problem> for ApiError {
    fn from(problem: Problem) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, problem)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let text = self.1.to_string();
        (self.0, Extension(self.1), text).into_response()
    }
}

pub(crate) fn json(value: impl Serialize) -> Response {
    let text = serde_json::json!(value).to_string();
    ([(header::CONTENT_TYPE, JSON)], text).into_response()
}

pub(crate) fn no_content() -> Response {
    StatusCode::NO_CONTENT.into_response()
}

/// Turns the response of an [`ApiError`] into JSON, and leaves any other as it is.
pub(crate) fn with_json_error(response: Response) -> Response {
    match response.extensions().get::<Problem>() {
        Some(problem) => (response.status(), json(problem)).into_response(),
        None => response,
    }
}
