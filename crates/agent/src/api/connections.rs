//! Serves HTTP within limits, so that clients cannot use up the file descriptors that the other
//! services need.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use gpukit_model::Problem;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_rustls::TlsAcceptor;

use super::reply::{self, ApiError};
use super::web_config::Protection;
use crate::supervisor::blocking;

const MAX_CONNECTIONS: usize = 128;
/// How long a client may take to send a whole request, or to take a reply and send the next.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// It replaces [`IDLE_TIMEOUT`] while all connections are in use, and during shutdown.
const SHORT_IDLE_TIMEOUT: Duration = Duration::from_millis(250);
/// All settings together take about 1 KiB.
const BODY_LIMIT: usize = 256 << 10;

/// A request that is being worked on is never cut off, and is answered before this returns.
pub(crate) async fn serve(listener: impl Listener, routes: Router, stop: impl Future<Output = ()>) {
    serve_protected(listener, routes, None, stop).await;
}

/// With the path of a web config, each connection gets what that says.
pub(crate) async fn serve_protected(
    mut listener: impl Listener,
    routes: Router,
    web_config: Option<PathBuf>,
    stop: impl Future<Output = ()>,
) {
    let mut stop = std::pin::pin!(stop);
    let timeout = watch::Sender::new(IDLE_TIMEOUT);
    let mut connections = JoinSet::new();
    loop {
        let has_room = connections.len() < MAX_CONNECTIONS;
        let due = if has_room {
            IDLE_TIMEOUT
        } else {
            SHORT_IDLE_TIMEOUT
        };
        timeout.send_if_modified(|old| std::mem::replace(old, due) != due);
        tokio::select! {
            (stream, _) = listener.accept(), if has_room => {
                let (routes, timeout) = (routes.clone(), timeout.subscribe());
                match web_config.clone() {
                    None => connections.spawn(serve_connection(stream, routes, timeout)),
                    Some(path) => connections.spawn(protect(stream, routes, timeout, path)),
                };
            }
            Some(_) = connections.join_next() => {}
            () = &mut stop => break,
        }
    }
    timeout.send_replace(SHORT_IDLE_TIMEOUT);
    while connections.join_next().await.is_some() {}
}

async fn protect(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
    mut timeout: watch::Receiver<Duration>,
    web_config: PathBuf,
) {
    let mut protection = match blocking(move || Protection::read(&web_config))
        .await
        .flatten()
    {
        Ok(protection) => protection,
        Err(problem) => return tracing::warn!("refusing a connection: {problem}"),
    };
    let (tls, routes) = (protection.tls.take(), protection.guard(routes));
    let Some(tls) = tls else {
        return serve_connection(stream, routes, timeout).await;
    };
    let (mut handshake, since) = (TlsAcceptor::from(tls).accept(stream), Instant::now());
    loop {
        let deadline = since + *timeout.borrow_and_update();
        tokio::select! {
            Ok(()) = timeout.changed() => {}
            shaken = tokio::time::timeout_at(deadline, &mut handshake) => match shaken {
                Ok(Ok(stream)) => return serve_connection(stream, routes, timeout).await,
                _ => return,
            },
        }
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
    mut timeout: watch::Receiver<Duration>,
) {
    // It is `None` while a request is being worked on.
    let (idle_since, mut watched) = watch::channel(Some(Instant::now()));
    let service = service_fn(|request| answer(request, routes.clone(), idle_since.clone()));
    let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
    let mut connection = std::pin::pin!(connection);
    loop {
        let deadline =
            (*watched.borrow_and_update()).map(|since| since + *timeout.borrow_and_update());
        tokio::select! {
            biased;
            // A client that breaks off or does not speak HTTP harms only itself.
            _ = &mut connection => return,
            Ok(()) = watched.changed() => {}
            Ok(()) = timeout.changed() => {}
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                // Polling the connection just now may have started a request.
                if watched.borrow().is_some() {
                    return;
                }
            }
        }
    }
}

async fn answer(
    request: Request<Incoming>,
    routes: Router,
    idle_since: watch::Sender<Option<Instant>>,
) -> Result<Response, Infallible> {
    // The body is read first, so that a client that never finishes it counts as idle.
    let (head, body) = request.into_parts();
    let accepted = head.headers.get(header::ACCEPT).map(|value| value.to_str());
    let accepts_json = matches!(accepted, Some(Ok(types)) if types.contains(reply::JSON));
    let response = if let Ok(body) = to_bytes(Body::new(body), BODY_LIMIT).await {
        idle_since.send_replace(None);
        let request = Request::from_parts(head, Body::from(body));
        let response = TowerToHyperService::new(routes).call(request).await?;
        idle_since.send_replace(Some(Instant::now()));
        response
    } else {
        let limit = BODY_LIMIT >> 10;
        let cause = format!("the request's body is incomplete, or over the limit of {limit} KiB");
        let problem = Problem::invalid(cause, "send all of it, or split it into several requests");
        ApiError(StatusCode::PAYLOAD_TOO_LARGE, problem).into_response()
    };
    Ok(match accepts_json {
        true => reply::with_json_error(response),
        false => response,
    })
}
