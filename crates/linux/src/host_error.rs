//! Remembers a read that failed through a fault of the host.
//!
//! An image is full of paths that cannot be read, and those are skipped. A failing disk or a lack
//! of descriptors must be reported, or the result would silently lack files.

use std::io;
use std::sync::{Arc, OnceLock};

use rustix::io::Errno;

const HOST_ERRORS: [Errno; 4] = [Errno::IO, Errno::MFILE, Errno::NFILE, Errno::NOMEM];

/// Clones share the same error.
#[derive(Debug, Clone, Default)]
pub(crate) struct FirstHostError(Arc<OnceLock<Errno>>);

impl FirstHostError {
    /// Call it before adding context to the error, which drops its number.
    pub(crate) fn note<T>(&self, result: io::Result<T>) -> io::Result<T> {
        let errno = result.as_ref().err().and_then(Errno::from_io_error);
        if let Some(errno) = errno.filter(|errno| HOST_ERRORS.contains(errno)) {
            self.0.get_or_init(|| errno);
        }
        result
    }

    pub(crate) fn check(&self) -> io::Result<()> {
        self.0.get().map_or(Ok(()), |errno| Err((*errno).into()))
    }
}
