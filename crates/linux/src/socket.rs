//! Unix sockets in the file system.

use std::os::unix::net::UnixDatagram;
use std::path::Path;

use rustix::io::Errno;

/// Whether a process has a socket for connections open at `path`. That process notices nothing, since
/// the kernel refuses a datagram socket before it wakes anyone.
pub fn is_served(path: impl AsRef<Path>) -> bool {
    let refusal = UnixDatagram::unbound().and_then(|socket| socket.connect(path));
    refusal.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::PROTOTYPE))
}
