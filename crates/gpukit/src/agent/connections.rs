//! Serves HTTP within limits, so that clients cannot use up the descriptors that the device plugin
//! and the ledger need.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::Stop;

const MAX_CONNECTIONS: usize = 128;
/// How long a client may take to send a whole request, or to take a reply and send the next.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// The same while other clients wait for a place, or while the agent stops.
const SHORT_IDLE_TIMEOUT: Duration = Duration::from_millis(250);
/// All settings together take about 1 KiB.
const BODY_LIMIT: usize = 256 << 10;

/// A request that is being worked on is never cut off, and is answered before this returns.
pub(super) async fn serve(mut listener: impl Listener, routes: Router, stop: Stop) {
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
                connections.spawn(converse(stream, routes.clone(), timeout.subscribe()));
            }
            Some(_) = connections.join_next() => {}
            () = stop.clone().requested() => break,
        }
    }
    timeout.send_replace(SHORT_IDLE_TIMEOUT);
    while connections.join_next().await.is_some() {}
}

async fn converse(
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
    let Ok(body) = to_bytes(Body::new(body), BODY_LIMIT).await else {
        let message = format!(
            "the request's body is incomplete, or over the limit of {} KiB",
            BODY_LIMIT >> 10
        );
        return Ok((StatusCode::PAYLOAD_TOO_LARGE, message).into_response());
    };
    idle_since.send_replace(None);
    let request = Request::from_parts(head, Body::from(body));
    let response = TowerToHyperService::new(routes).call(request).await;
    idle_since.send_replace(Some(Instant::now()));
    response
}
