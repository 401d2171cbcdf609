//! What a worker and its parent exchange: lines of JSON.
//!
//! The worker's standard input is a socket, on which it reads `[NAME, REQUEST]` and writes a
//! `Result`. XID events go to its standard output. Both ends are the same executable, so nothing
//! here has a version, and a request's name is that of its type.

use std::io::{self, BufRead, ErrorKind, Write};

use gpukit_model::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::session::Session;

/// The list of 64 GPUs with their MIG devices is below 100 KB.
const MAX_LINE: u64 = 16 << 20;

/// One operation. [`Worker::ask`](crate::Worker::ask) sends it.
pub trait Request: Serialize + DeserializeOwned {
    type Reply: Serialize + DeserializeOwned;

    /// Runs in the worker.
    fn answer(self, session: &'static Session) -> Result<Self::Reply>;
}

pub(crate) fn send(mut writer: impl Write, message: &impl Serialize) -> io::Result<()> {
    writer.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// The error is `UnexpectedEof` if the other end has gone, and `InvalidData` for a foreign line.
pub(crate) fn receive<T: DeserializeOwned>(reader: impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    if reader.take(MAX_LINE).read_until(b'\n', &mut line)? == 0 {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    serde_json::from_slice(&line).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}
