//! Questions to a running engine, over its own socket.

use std::io::{self, IoSliceMut, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use gpukit_linux::file::MIB;
use nix::sys::socket::{
    AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr, UnixCredentials,
    connect, recvmsg, setsockopt, socket, sockopt,
};

const TIMEOUT: Duration = Duration::from_secs(10);
const DOCKER_INFO: &[u8] = b"GET /info HTTP/1.0\r\n\r\n";
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub(super) fn open(path: &Path) -> io::Result<UnixStream> {
    let flags = SockFlag::SOCK_CLOEXEC;
    let stream = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
    // The write timeout also bounds a connect to a full backlog.
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    setsockopt(&stream, sockopt::PassCred, &true)?;
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(stream)
}

/// The process that answers, or 0 if it is outside our PID namespace.
///
/// `SO_PEERCRED` would name whoever made the socket, and for Docker that is systemd.
pub(crate) fn answering_pid(path: &Path, speaks_first: bool) -> io::Result<i32> {
    let mut stream = open(path)?;
    if !speaks_first {
        stream.write_all(DOCKER_INFO)?;
    }
    let (mut bytes, mut control) = ([0; 4096], nix::cmsg_space!(UnixCredentials));
    let mut buffers = [IoSliceMut::new(&mut bytes)];
    let (fd, flags) = (stream.as_raw_fd(), MsgFlags::MSG_CMSG_CLOEXEC);
    let reply = loop {
        match recvmsg::<()>(fd, &mut buffers, Some(&mut control), flags) {
            Err(nix::Error::EINTR) => {}
            reply => break reply?,
        }
    };
    let sender = reply.cmsgs()?.find_map(|message| match message {
        ControlMessageOwned::ScmCredentials(sender) if reply.bytes > 0 => Some(sender.pid()),
        _ => None,
    });
    sender.ok_or_else(|| io::Error::other("it closed the connection"))
}

/// Whether the CRI call `Version` is answered. containerd runs on when its CRI plugin rejects a
/// config, and then no pod starts.
///
/// A gRPC call that succeeds has a DATA frame and one that fails has none, so no header need be
/// decoded.
pub(super) fn serves_cri(path: &Path) -> io::Result<bool> {
    const DATA: u8 = 0;
    const HEADERS: u8 = 1;
    const RESET: u8 = 3;
    const SETTINGS: u8 = 4;
    const END_STREAM: u8 = 1;
    const END_HEADERS: u8 = 4;
    let frame = |kind: u8, flags: u8, stream: u8, body: &[u8]| {
        let [.., a, b, c] = body.len().to_be_bytes();
        [&[a, b, c, kind, flags, 0, 0, 0, stream], body].concat()
    };
    let mut headers = Vec::new();
    for (name, value) in [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", "/runtime.v1.RuntimeService/Version"),
        (":authority", "localhost"),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
    ] {
        // HPACK's literal form, in which a length under 127 is one byte.
        headers.push(0);
        for text in [name, value] {
            let [.., length] = text.len().to_be_bytes();
            headers.push(length);
            headers.extend(text.bytes());
        }
    }
    let call = [
        HTTP2_PREFACE,
        &frame(SETTINGS, 0, 0, &[]),
        &frame(HEADERS, END_HEADERS, 1, &headers),
        &frame(DATA, END_STREAM, 1, &[0; 5]),
    ];
    let mut stream = open(path)?;
    stream.write_all(&call.concat())?;
    let mut stream = stream.take(MIB);
    loop {
        let mut head = [0; 9];
        stream.read_exact(&mut head)?;
        let [a, b, c, kind, flags, ..] = head;
        match kind {
            DATA => return Ok(true),
            RESET => return Ok(false),
            HEADERS if flags & END_STREAM != 0 => return Ok(false),
            _ => {
                let length = u32::from_be_bytes([0, a, b, c]).into();
                io::copy(&mut stream.by_ref().take(length), &mut io::sink())?;
            }
        }
    }
}
