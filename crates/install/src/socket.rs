//! Connects to an engine's socket, and finds the process behind it.

use std::io::{self, IoSliceMut, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::{
    AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr, UnixCredentials,
    connect, recvmsg, setsockopt, socket, sockopt,
};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(10);
const DOCKER_INFO: &[u8] = b"GET /info HTTP/1.0\r\n\r\n";

pub(crate) fn open(path: &Path) -> io::Result<UnixStream> {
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
