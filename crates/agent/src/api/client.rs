//! One blocking request to the agent's socket, for commands.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

pub use axum::http::Method;
use axum::http::{StatusCode, Uri};
use gpukit_linux::Context;
use gpukit_linux::file::{self, MIB};
use gpukit_model::{Problem, Remedy, Result};

use super::readiness::NOT_SERVING;

const REPLY_LIMIT: u64 = 64 * MIB;

pub struct Request<'a> {
    pub method: Method,
    pub uri: &'a str,
    /// JSON, or empty.
    pub body: &'a str,
    pub timeout: Duration,
}

pub struct Reply {
    pub status: u16,
    pub body: String,
}

impl Reply {
    fn problem(&self) -> Problem {
        // axum's own errors, and those of earlier releases, are plain text.
        serde_json::from_str(&self.body).unwrap_or_else(|_| {
            let remedy = "check the request against the API's routes";
            let text = self.body.trim_end();
            let (cause, remedy) = text.split_once(". To fix: ").unwrap_or((text, remedy));
            Problem::new(cause, remedy)
        })
    }
}

impl Request<'_> {
    /// Gives `None` if no agent is listening. A status other than 2xx is an error.
    pub fn send(&self, socket: &Path) -> Result<Option<Reply>> {
        let Self { method, uri, .. } = self;
        match self.deliver(socket)? {
            Some(reply) if !(200..300).contains(&reply.status) => {
                let context = format!("Status {} when {method}ing {uri}", reply.status);
                Err(reply.problem().within(context))
            }
            reply => Ok(reply),
        }
    }

    fn deliver(&self, socket: &Path) -> Result<Option<Reply>> {
        let uri = self.uri;
        if !uri.starts_with('/') || uri.parse::<Uri>().is_err() {
            return Err(Problem::invalid(
                format!("{uri:?} is not a URI"),
                "start it with a slash, and write a space as %20",
            ));
        }
        let nobody = [ErrorKind::NotFound, ErrorKind::ConnectionRefused];
        let stream = match UnixStream::connect(socket).cannot("connect to", socket) {
            Err(error) if nobody.contains(&error.kind()) => return Ok(None),
            stream => stream.remedy("run as root, or as a member of the socket's group")?,
        };
        (self.exchange(stream).cannot("get a reply from", socket))
            .remedy("read the agent's log: journalctl -u gpukit-agent")
            .map(Some)
    }

    /// An HTTP/1.0 reply is never chunked, and ends when the connection does.
    fn exchange(&self, mut stream: UnixStream) -> io::Result<Reply> {
        stream.set_read_timeout(Some(self.timeout))?;
        stream.set_write_timeout(Some(self.timeout))?;
        let request = format!(
            "{} {} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json\r\n\
             Accept: application/json\r\nContent-Length: {}\r\n\r\n{}",
            self.method,
            self.uri,
            self.body.len(),
            self.body
        );
        let reply = (stream.write_all(request.as_bytes()))
            .and_then(|()| file::read_stream(stream, REPLY_LIMIT))
            .map_err(|error| match error.kind() {
                ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
                _ => error,
            })?;
        parse(&file::decode(&reply)).ok_or_else(|| io::Error::other("the reply is not HTTP"))
    }
}

fn parse(reply: &str) -> Option<Reply> {
    let (head, body) = reply.strip_prefix("HTTP/")?.split_once("\r\n\r\n")?;
    Some(Reply {
        status: head.split_whitespace().nth(1)?.parse().ok()?,
        body: body.to_owned(),
    })
}

pub enum Readiness {
    NoAgent,
    /// Each service serves, is starting or is switched off.
    Sound,
    /// Names the services that should serve and do not.
    NotServing(Problem),
}

pub fn readiness(socket: &Path, timeout: Duration) -> Result<Readiness> {
    let request = Request {
        method: Method::GET,
        uri: "/readyz",
        body: "",
        timeout,
    };
    let Some(reply) = request.deliver(socket)? else {
        return Ok(Readiness::NoAgent);
    };
    if reply.status == StatusCode::OK {
        return Ok(Readiness::Sound);
    }
    let problem = reply.problem();
    if reply.status != StatusCode::SERVICE_UNAVAILABLE {
        return Err(problem.within("the agent does not say whether it is ready"));
    }
    let lines = problem.cause.lines();
    let down = Vec::from_iter(lines.filter(|line| line.contains(NOT_SERVING)));
    Ok(match down.is_empty() {
        true => Readiness::Sound,
        false => Readiness::NotServing(Problem::new(down.join("; "), &problem.remedy)),
    })
}

/// For a command that cannot do without the agent.
pub fn no_agent(socket: &Path) -> Problem {
    Problem::new(
        format!("no agent is listening on {}", socket.display()),
        "run `systemctl start gpukit-agent`, or `gpukit agent`",
    )
    .with_kind(gpukit_model::ErrorKind::NotFound)
}
