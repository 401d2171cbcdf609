//! As much of gRPC as the kubelet and the CRI need: uncompressed messages on Unix sockets.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use gpukit_model::Problem;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Request, Response};
use prost::Message;
use tokio::net::UnixStream;

/// gRPC's usual limit.
const MAX_MESSAGE: usize = 4 << 20;
/// A flag for compression, and the length.
const PREFIX: usize = 5;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub const UNKNOWN: u16 = 2;
pub(crate) const UNIMPLEMENTED: u16 = 12;

fn frame(message: &impl Message) -> io::Result<Bytes> {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX + length);
    bytes.put_u8(0);
    bytes.put_u32(u32::try_from(length).map_err(io::Error::other)?);
    message.encode(&mut bytes)?;
    Ok(bytes.into())
}

/// The messages that the other side sends in one call.
pub struct Incoming {
    body: RecvStream,
    buffer: Vec<u8>,
}

impl Incoming {
    fn new(body: RecvStream) -> Self {
        Self {
            body,
            buffer: Vec::new(),
        }
    }

    /// Fails with the peer's own words, if it has ended the call with some.
    pub async fn next<M: Message + Default>(&mut self) -> io::Result<M> {
        loop {
            if let Some(([compressed, length @ ..], rest)) =
                self.buffer.split_first_chunk::<PREFIX>()
            {
                let length = u32::from_be_bytes(*length) as usize;
                if *compressed != 0 || length > MAX_MESSAGE {
                    return Err(io::Error::other("a message is compressed or above 4 MiB"));
                }
                if let Some(bytes) = rest.get(..length) {
                    let message = M::decode(bytes)?;
                    self.buffer.drain(..PREFIX + length);
                    return Ok(message);
                }
            }
            let Some(chunk) = self.body.data().await else {
                let trailers = self.body.trailers().await.map_err(io::Error::other)?;
                check_status(&trailers.unwrap_or_default())?;
                return Err(io::Error::other("the call ended without a message"));
            };
            let chunk = chunk.map_err(io::Error::other)?;
            self.body
                .flow_control()
                .release_capacity(chunk.len())
                .map_err(io::Error::other)?;
            self.buffer.extend_from_slice(&chunk);
        }
    }
}

fn check_status(headers: &HeaderMap) -> io::Result<()> {
    match headers.get("grpc-status") {
        Some(code) if code != "0" => {
            let words = headers.get("grpc-message").unwrap_or(code).as_bytes();
            let words = percent_encoding::percent_decode(words).decode_utf8_lossy();
            Err(io::Error::other(words.into_owned()))
        }
        _ => Ok(()),
    }
}

/// Starts a call on a connection of its own. `method` is like `/v1beta1.Registration/Register`.
pub async fn open(socket: &Path, method: &str, request: &impl Message) -> io::Result<Incoming> {
    let body = frame(request)?;
    let head = Request::post(format!("http://localhost{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(())
        .map_err(io::Error::other)?;
    let stream = UnixStream::connect(socket).await?;
    let exchange = async {
        let (client, connection) = h2::client::handshake(stream).await?;
        // It ends when the last handle on the call is dropped.
        tokio::spawn(connection);
        let (response, mut sender) = client.ready().await?.send_request(head, false)?;
        // A peer that has already refused the call says why in its response.
        let _ = sender.send_data(body, true);
        response.await
    };
    let response = exchange.await.map_err(io::Error::other)?;
    check_status(response.headers())?;
    Ok(Incoming::new(response.into_body()))
}

pub async fn call<M: Message + Default>(
    socket: &Path,
    method: &str,
    request: &impl Message,
) -> io::Result<M> {
    let answer = async { open(socket, method, request).await?.next().await };
    let late = |_| io::Error::other(format!("no answer within {} s", CALL_TIMEOUT.as_secs()));
    tokio::time::timeout(CALL_TIMEOUT, answer)
        .await
        .map_err(late)?
}

/// A call that we serve.
pub struct Call {
    pub method: String,
    pub request: Incoming,
    response: SendStream<Bytes>,
}

impl Call {
    fn accept(request: Request<RecvStream>, mut respond: SendResponse<Bytes>) -> Option<Self> {
        let head = Response::builder()
            .header("content-type", "application/grpc")
            .body(())
            .ok()?;
        Some(Self {
            method: request.uri().path().to_owned(),
            request: Incoming::new(request.into_body()),
            response: respond.send_response(head, false).ok()?,
        })
    }

    pub fn send(&mut self, message: &impl Message) -> io::Result<()> {
        self.response
            .send_data(frame(message)?, false)
            .map_err(io::Error::other)
    }

    /// Returns when the caller has gone.
    pub(crate) async fn abandoned(&mut self) {
        let _ = std::future::poll_fn(|context| self.response.poll_reset(context)).await;
    }

    /// Ends a call that has one answer.
    pub fn answer(mut self, answer: Result<impl Message, Problem>) {
        match answer.map(|message| self.send(&message)) {
            Ok(_) => self.end(0, ""),
            Err(problem) => self.end(UNKNOWN, &problem.to_string()),
        }
    }

    pub fn end(mut self, code: u16, words: &str) {
        const ESCAPED: &percent_encoding::AsciiSet = &percent_encoding::CONTROLS.add(b'%');
        let words = percent_encoding::utf8_percent_encode(words, ESCAPED).to_string();
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", code.into());
        if let Ok(words) = HeaderValue::try_from(words) {
            trailers.insert("grpc-message", words);
        }
        // If this fails, nobody is left to tell.
        let _ = self.response.send_trailers(trailers);
    }
}

/// Serves one connection to its end, with a task for each call.
pub async fn serve<F>(stream: UnixStream, handle: impl Fn(Call) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let Ok(mut connection) = h2::server::handshake(stream).await else {
        return;
    };
    while let Some(Ok((request, respond))) = connection.accept().await {
        if let Some(call) = Call::accept(request, respond) {
            tokio::spawn(handle(call));
        }
    }
}
