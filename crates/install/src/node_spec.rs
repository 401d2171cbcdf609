//! The node's CDI spec of its GPUs, from which podman, nerdctl, ctr and Docker serve requests.

use std::process::Command;
use std::time::Duration;

use gpukit_cdi::specs::Specs;
use gpukit_cdi::{Existing, Header, Owner, service_settings};
use gpukit_config::Config;
use gpukit_discover::{Search, locate};
use gpukit_linux::{atomic, program};
use gpukit_model::cdi::{GPU_KIND, NODE_SPEC};
use gpukit_model::{Remedy, Result};
use gpukit_node::fingerprint::Fingerprint;
use tracing::warn;

use crate::search::text_of;
use crate::toolkit::Toolkit;
use crate::{NOT_WRITABLE, Run};

/// Another tool's spec that ours has replaced. Like the spec itself, it ends with a reboot.
const REPLACED: &str = "/run/gpukit/replaced-nvidia.yaml";
/// On top of the time that NVML gets, for loading modules.
const GRACE: Duration = Duration::from_secs(90);

/// Writes the spec as the refresh service would, and so never over a narrowed or edited one. The
/// service cannot be waited for, since it keeps trying until the driver is usable.
pub(crate) fn write(
    toolkit: &Toolkit,
    config: &Config,
    has_new_programs: bool,
    run: Run,
) -> Result<bool> {
    let search = Search {
        prepare: false,
        ..Search::new(config.driver.clone())
    };
    let has_driver = locate(&search, &mut Fingerprint::default()).1.is_ok();
    if !has_driver || service_settings::exist()? {
        return Ok(false);
    }
    let step = || run.step(format_args!("write {NODE_SPEC}"));
    if run.dry {
        let is_due = (has_new_programs || !is_ours(toolkit)?) && !may_be_narrowed();
        return Ok(is_due && !step());
    }
    let (before, was_ours) = (text_of(NODE_SPEC.as_ref())?, is_ours(toolkit)?);
    if !before.is_empty() && !was_ours && !toolkit.is_packaged() {
        atomic::write(REPLACED, before.as_bytes(), 0o644).remedy(NOT_WRITABLE)?;
    }
    let mut command = Command::new(toolkit.path().join("nvidia-ctk"));
    // The caller's variables could make another spec than the service's.
    command.env_clear().args(["cdi", "generate"]);
    command.env("NVIDIA_CTK_CDI_OUTPUT_FILE_PATH", NODE_SPEC);
    if let Err(error) = program::run(&mut command, config.driver.timeout + GRACE) {
        warn!("CDI devices cannot be served yet: {error}");
    }
    Ok(text_of(NODE_SPEC.as_ref())? != before && step())
}

/// Whether the spec calls the toolkit's hook.
fn is_ours(toolkit: &Toolkit) -> Result<bool> {
    let directory = format!("{}/", toolkit.path().display());
    Ok(text_of(NODE_SPEC.as_ref())?.contains(&directory))
}

/// Whether the node has a spec, and none that gpukit made for every GPU.
pub(crate) fn may_be_narrowed() -> bool {
    let is_whole = Existing::read(NODE_SPEC.as_ref()).is_ok_and(|spec| match spec.header {
        Header::Intact(origin) => origin.owner != Owner::Administrator,
        Header::Absent | Header::Foreign => false,
    });
    !is_whole && Specs::load(&Config::default().spec_dirs, &[GPU_KIND]).has_kind(GPU_KIND)
}

/// Whether the spec is one that goes with the toolkit. A narrowed one is the administrator's.
pub(crate) fn is_removable(toolkit: &Toolkit) -> Result<bool> {
    Ok(is_ours(toolkit)? && !may_be_narrowed())
}

/// Whether ours has replaced a spec from which containers could start again.
pub(crate) fn has_predecessor() -> bool {
    Existing::read(REPLACED.as_ref()).is_ok_and(|Existing { spec, .. }| {
        let mut hooks = spec.all_edits().flat_map(|edits| &edits.hooks);
        hooks.all(|hook| program::is_executable(&hook.path))
    })
}

/// Removes our spec, or puts back the one that it replaced.
pub(crate) fn remove(toolkit: &Toolkit, run: Run) -> Result<()> {
    if is_removable(toolkit)? {
        if !has_predecessor() {
            if run.step(format_args!("remove {NODE_SPEC}")) {
                atomic::remove(NODE_SPEC).remedy(NOT_WRITABLE)?;
            }
        } else if run.step(format_args!("put back {NODE_SPEC}")) {
            let replaced = text_of(REPLACED.as_ref())?;
            atomic::write(NODE_SPEC, replaced.as_bytes(), 0o644).remedy(NOT_WRITABLE)?;
        }
    }
    if !run.dry {
        atomic::remove(REPLACED).remedy(NOT_WRITABLE)?;
    }
    Ok(())
}
