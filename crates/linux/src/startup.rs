//! What Rust does before `main`, for an executable that has C's `main` instead.
//!
//! Left out is the handler that names a stack overflow in a message. Setting it up reads
//! /proc/self/maps, which every container on the node would pay for.

use std::os::fd::{AsRawFd, IntoRawFd};

use rustix::fs::{Mode, OFlags, open};

/// Call it first.
pub fn prepare() {
    // A log whose reader has gone must not kill us. `Command` restores the signal for children.
    #[expect(unsafe_code)]
    // SAFETY: ignoring a signal installs no handler.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
    }
    // With a standard descriptor closed, a message would land in whichever file is opened next.
    while let Ok(null) = open("/dev/null", OFlags::RDWR, Mode::empty()) {
        if null.as_raw_fd() > libc::STDERR_FILENO {
            break;
        }
        let _ = null.into_raw_fd();
    }
}
