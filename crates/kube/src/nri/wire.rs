//! NRI's socket: two ttrpc connections, each cut into frames, on one stream.

use std::io;

use bytes::BufMut;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt};

/// ttrpc's limit.
const MAX_MESSAGE: usize = 4 << 20;
/// The length, the call's number, the kind and flags.
const HEADER: usize = 10;

/// The connection on which the engine calls us.
pub(super) const PLUGIN: u32 = 1;
/// The connection on which we call the engine.
pub(super) const RUNTIME: u32 = 2;
pub(super) const REQUEST: u8 = 1;
pub(super) const RESPONSE: u8 = 2;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Packet {
    pub(super) connection: u32,
    pub(super) call: u32,
    pub(super) kind: u8,
    pub(super) body: Vec<u8>,
}

impl Packet {
    pub(super) fn new(connection: u32, call: u32, kind: u8, message: &impl Message) -> Self {
        Self {
            connection,
            call,
            kind,
            body: message.encode_to_vec(),
        }
    }

    /// The engine reads a frame into one buffer of 4 KiB, and hangs up if it does not fit.
    pub(super) fn frames(&self) -> io::Result<Vec<u8>> {
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).map_err(io::Error::other);
        let mut message = Vec::new();
        message.put_u32(length(&self.body)?);
        message.put_u32(self.call);
        message.extend([self.kind, 0]);
        message.extend(&self.body);
        let mut frames = Vec::new();
        for piece in message.chunks(4 << 10) {
            frames.put_u32(self.connection);
            frames.put_u32(length(piece)?);
            frames.extend(piece);
        }
        Ok(frames)
    }
}

/// What has come in on each connection and is not yet a whole packet.
#[derive(Default)]
pub(super) struct Reader([Vec<u8>; 2]);

impl Reader {
    pub(super) async fn next(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> io::Result<Packet> {
        let invalid = |what| Err(io::Error::new(io::ErrorKind::InvalidData, what));
        loop {
            for (connection, buffer) in (PLUGIN..).zip(&mut self.0) {
                let Some((&[a, b, c, d, e, f, g, h, kind, _], rest)) =
                    buffer.split_first_chunk::<HEADER>()
                else {
                    continue;
                };
                let length = u32::from_be_bytes([a, b, c, d]) as usize;
                if length > MAX_MESSAGE {
                    return invalid("a message is above 4 MiB");
                }
                if let Some(body) = rest.get(..length).map(<[u8]>::to_vec) {
                    // A new buffer, so that the large first message does not keep its memory.
                    *buffer = rest[length..].to_vec();
                    return Ok(Packet {
                        connection,
                        call: u32::from_be_bytes([e, f, g, h]),
                        kind,
                        body,
                    });
                }
            }
            let (connection, length) =
                (stream.read_u32().await?, stream.read_u32().await? as usize);
            if !(PLUGIN..=RUNTIME).contains(&connection) || length > HEADER + MAX_MESSAGE {
                return invalid("this is not NRI's protocol");
            }
            let buffer = &mut self.0[(connection - PLUGIN) as usize];
            let start = buffer.len();
            buffer.resize(start + length, 0);
            stream.read_exact(&mut buffer[start..]).await?;
        }
    }
}
