//! One limit on all the work that an image can cause.
//!
//! Limits on single files and directories multiply: each of many names can lead through many long
//! links. So everything that is looked up, listed or kept in memory also draws on one budget.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A step is about one system call, or this many bytes kept in memory.
pub(crate) const BYTES_PER_STEP: usize = 32;
/// An image of 5,000 libraries needs about a tenth of this.
pub(crate) const IMAGE_STEPS: usize = 1_000_000;
/// The cost of opening a file includes reading its ELF headers and keeping its SONAME.
pub(crate) const OPEN_STEPS: usize = 8;

/// Clones draw on the same budget.
#[derive(Debug, Clone)]
pub(crate) struct Budget {
    limit: usize,
    spent: Arc<AtomicUsize>,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        let spent = Arc::default();
        Self { limit, spent }
    }

    /// Once the budget is exhausted, every call fails.
    pub(crate) fn spend(&self, steps: usize) -> io::Result<()> {
        let spent = self.spent.fetch_add(steps, Ordering::Relaxed);
        if spent.saturating_add(steps) <= self.limit {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "the image's directories and links take more than {} steps to read",
            self.limit
        )))
    }

    pub(crate) fn spend_on(&self, text: &[u8]) -> io::Result<()> {
        self.spend(1 + text.len() / BYTES_PER_STEP)
    }
}
