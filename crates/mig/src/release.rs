//! Has gpukit's daemons let go of the driver for a change of the mode.

use std::path::Path;
use std::time::Duration;

use gpukit_health::is_driver_released;
use gpukit_linux::atomic;
use gpukit_linux::lock::Lock;
use gpukit_model::{Remedy, Result};

use crate::declared::AS_ROOT;

/// An empty file that tells a release of ours, which a kill has left, from an administrator's.
const MARK: &str = "/var/lib/gpukit/mig/switching";

/// Whether an administrator or the GPU Operator wants the driver left alone.
pub fn is_released_by_others() -> bool {
    is_driver_released() && !Path::new(MARK).exists()
}

pub(crate) fn during(
    lock: &Lock,
    period: Duration,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if is_driver_released() {
        return work();
    }
    atomic::write(MARK, &[], 0o644).remedy(AS_ROOT)?;
    let done = gpukit_health::release(period).and_then(|()| work());
    done.and(end(lock))
}

pub(crate) fn end(_: &Lock) -> Result<()> {
    if Path::new(MARK).exists() {
        gpukit_health::resume()?;
        atomic::remove(MARK).remedy(AS_ROOT)?;
    }
    Ok(())
}
