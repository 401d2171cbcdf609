//! Bottlerocket's settings and transaction routes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, patch, post};
use gpukit_install::SETTINGS;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_settings::names::{self, ROOT, has_prefix};
use gpukit_settings::{Edit, Scope, Settings, transaction};
use serde::Deserialize;
use tokio::sync::Mutex;

use super::reply::{ApiError, Reply, json, no_content};
use crate::supervisor::blocking;

const MAX_OPEN: usize = 64;
const MAX_NAME: usize = 255;
/// A client that died between its patch and its commit must not count against the limit for ever.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Api {
    /// Open transactions end with the agent, as Bottlerocket's end with a boot.
    open: Mutex<BTreeMap<String, Pending>>,
    /// Commits queue here, so that they do not each hold a thread while they wait.
    turn: Arc<Mutex<()>>,
}

struct Pending {
    edit: Edit,
    touched: Instant,
}

#[derive(Deserialize)]
struct Parameters {
    tx: Option<String>,
    keys: Option<String>,
    prefix: Option<String>,
}

type Shared = State<Arc<Api>>;

pub(crate) fn routes() -> Router {
    Router::new()
        .route("/", get(get_model))
        .route("/settings", get(get_settings).patch(patch_settings))
        .route("/settings/keypair", patch(patch_pairs))
        .route("/tx", get(get_transaction).delete(drop_transaction))
        .route("/tx/list", get(list_transactions))
        .route(
            "/tx/commit",
            post(|api, query| commit(api, query, Scope::StoreOnly)),
        )
        .route("/tx/apply", post(apply))
        .route(
            "/tx/commit_and_apply",
            post(|api, query| commit(api, query, Scope::Node)),
        )
        .with_state(Arc::default())
}

async fn get_model(Query(query): Query<Parameters>) -> Reply {
    let prefix = filled("prefix", &query.prefix)?.unwrap_or_default();
    Ok(json(live().await?.tree(|name| has_prefix(name, prefix))))
}

async fn get_settings(Query(query): Query<Parameters>) -> Reply {
    let settings = live().await?;
    if let Some(keys) = filled("keys", &query.keys)? {
        let is_named = |name: &str| {
            (keys.split(',')).any(|key| key == name || name.strip_prefix(ROOT) == Some(key))
        };
        return Ok(json(settings.inner_tree(is_named)));
    }
    let prefix = match filled("prefix", &query.prefix)? {
        Some(prefix) if prefix.starts_with("settings") => prefix.to_owned(),
        Some(prefix) => format!("{ROOT}{prefix}"),
        None if settings.is_empty() => {
            let problem = Problem::new("no setting is set", "set one, or ask with a prefix");
            return Err(ApiError(
                StatusCode::NOT_FOUND,
                problem.with_kind(ErrorKind::NotFound),
            ));
        }
        None => String::new(),
    };
    Ok(json(settings.inner_tree(|name| name.starts_with(&prefix))))
}

async fn patch_settings(
    State(api): Shared,
    Query(query): Query<Parameters>,
    body: String,
) -> Reply {
    api.stage(
        &query,
        Edit::from_json(&body).map_err(ApiError::bad_request)?,
    )
    .await
}

async fn patch_pairs(State(api): Shared, Query(query): Query<Parameters>, body: String) -> Reply {
    #[derive(Deserialize)]
    struct Pairs {
        request_payload: Vec<String>,
    }
    let pairs: Pairs = serde_json::from_str(&body).map_err(|error| {
        ApiError::bad_request(Problem::new(
            error,
            r#"send {"request_payload": ["KEY=VALUE"]}"#,
        ))
    })?;
    let edit = Edit::from_pairs(&pairs.request_payload).map_err(ApiError::bad_request)?;
    api.stage(&query, edit).await
}

async fn get_transaction(State(api): Shared, Query(query): Query<Parameters>) -> Reply {
    let open = api.open.lock().await;
    let pending = open.get(query.transaction()?);
    let settings = pending.map(|pending| pending.edit.applied_to(Settings::default()));
    Ok(json(settings.unwrap_or_default().inner_tree(|_| true)))
}

async fn list_transactions(State(api): Shared) -> Response {
    json(Vec::from_iter(api.open.lock().await.keys()))
}

async fn drop_transaction(State(api): Shared, Query(query): Query<Parameters>) -> Reply {
    Ok(key_names(&api.take(&query).await?))
}

/// The transaction ends even if this fails: clients do not clean up after a failed commit.
async fn commit(State(api): Shared, Query(query): Query<Parameters>, scope: Scope) -> Reply {
    let edit = api.take(&query).await?;
    if edit.is_empty() {
        let cause = format!(
            "nothing is pending in transaction {:?}",
            query.transaction()?
        );
        let problem = Problem::invalid(cause, "send PATCH /settings with the same `tx` first");
        return Err(ApiError(StatusCode::UNPROCESSABLE_ENTITY, problem));
    }
    let reply = key_names(&edit);
    api.commit(edit, scope).await?;
    Ok(reply)
}

/// `keys` is only validated. All settings are applied, since the files depend on each other.
async fn apply(State(api): Shared, Query(query): Query<Parameters>) -> Reply {
    for key in filled("keys", &query.keys)?
        .iter()
        .flat_map(|keys| keys.split(','))
    {
        names::find(key).map_err(ApiError::bad_request)?;
    }
    api.commit(Edit::default(), Scope::Node).await?;
    Ok(no_content())
}

impl Api {
    async fn stage(&self, query: &Parameters, edit: Edit) -> Reply {
        let name = query.transaction()?;
        let checked = blocking(move || transaction::check(&edit).map(|()| edit)).await;
        let edit = checked.flatten().map_err(ApiError::bad_request)?;
        if edit.is_empty() {
            return Ok(no_content());
        }
        let mut open = self.open.lock().await;
        let is_full = |open: &BTreeMap<_, _>| open.len() >= MAX_OPEN && !open.contains_key(name);
        if is_full(&open) {
            open.retain(|_, pending| pending.touched.elapsed() < ABANDONED_AFTER);
        }
        if is_full(&open) {
            let cause = format!("{MAX_OPEN} transactions are open, which is the limit");
            let problem = Problem::new(cause, "commit or delete some of those in GET /tx/list");
            let problem = problem.with_kind(ErrorKind::Busy);
            return Err(ApiError(StatusCode::TOO_MANY_REQUESTS, problem));
        }
        let touched = Instant::now();
        let pending = open.entry(name.to_owned()).or_insert_with(|| Pending {
            edit: Edit::default(),
            touched,
        });
        pending.edit.merge(edit);
        pending.touched = touched;
        Ok(no_content())
    }

    async fn take(&self, query: &Parameters) -> Result<Edit, ApiError> {
        let pending = self.open.lock().await.remove(query.transaction()?);
        Ok(pending.map(|pending| pending.edit).unwrap_or_default())
    }

    async fn commit(&self, edit: Edit, scope: Scope) -> Result<()> {
        let turn = self.turn.clone().lock_owned().await;
        let committed = blocking(move || {
            let _turn = turn;
            (SETTINGS.commit(&edit, scope)).inspect_err(|problem| tracing::error!("{problem}"))
        });
        committed.await?
    }
}

impl Parameters {
    fn transaction(&self) -> Result<&str, ApiError> {
        match filled("tx", &self.tx)?.unwrap_or("default") {
            name if name.len() > MAX_NAME => Err(ApiError::bad_request(Problem::new(
                "the name of the transaction is too long",
                format!("use at most {MAX_NAME} bytes"),
            ))),
            name => Ok(name),
        }
    }
}

async fn live() -> Result<Settings> {
    blocking(|| SETTINGS.read()).await?
}

fn filled<'a>(name: &str, value: &'a Option<String>) -> Result<Option<&'a str>, ApiError> {
    match value.as_deref() {
        Some("") => Err(ApiError::bad_request(Problem::new(
            format!("`{name}` is empty"),
            "give it a value, or leave it out",
        ))),
        value => Ok(value),
    }
}

fn key_names(edit: &Edit) -> Response {
    json(Vec::from_iter(edit.keys().map(names::full)))
}
