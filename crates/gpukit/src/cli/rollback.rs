//! `gpukit rollback`.

use gpukit_model::{Problem, Result};

use super::install::Job;
use super::install_config::site_config;

/// Engines name the link, so none needs an edit or a restart. A daemon may go on running.
pub(super) fn run(job: &Job) -> Result<()> {
    let (toolkit, run) = (job.place.toolkit()?, job.narrated());
    if toolkit.is_packaged() {
        return Err(Problem::new(
            "these programs belong to the gpukit package, so no earlier ones are kept",
            "install the earlier package, or NVIDIA's",
        ));
    }
    let changes = !run.dry && toolkit.is_installed();
    let _lock = changes.then(|| toolkit.lock()).transpose()?;
    let site = || gpukit_settings::without_settings(&site_config()?);
    toolkit.roll_back(&site, run)
}
