//! The fabric manager, without which CUDA fails with error 802 on GPUs that NVSwitches join.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use gpukit_linux::program;
use gpukit_model::{Version, beneath};
use gpukit_node::kernel;

use super::Findings;
use crate::facts::Facts;
use crate::report::Finding;

const PROGRAM: &str = "nv-fabricmanager";
const VERSION_TIMEOUT: Duration = Duration::from_secs(3);
const START: &str = "`sudo systemctl enable --now nvidia-fabricmanager`";

pub(super) fn manager(facts: &Facts) -> Findings {
    let located = facts
        .located()?
        .ok_or_else(|| Finding::skip("there is no NVSwitch"))?;
    let need = gpukit_health::needs_fabric_manager().map_err(|why| Finding::of(false, &why))?;
    need.map_err(Finding::skip)?;
    let inventory = facts.inventory()?;
    let file = inventory
        .driver
        .files
        .iter()
        .find(|file| file.path.ends_with(PROGRAM));
    let path = file.map(|file| beneath(&located.roots.root, &file.source));
    let version = path.as_deref().and_then(version_of);
    let driver = &located.version;
    let other_version = version.as_ref().filter(|version| *version != driver);
    let install = format!("install version {driver} of nvidia-fabricmanager, then run {START}");
    // MIG turns NVLink off.
    let needed = inventory.gpus.iter().any(|gpu| !gpu.mig_enabled);
    let down = |cause: String, remedy: &str| {
        Finding::fault(
            needed,
            format!("{cause}; with NVSwitches CUDA then fails with error 802"),
            remedy,
        )
    };

    let running = is_running(&facts.setup().host.seen("/proc"));
    Ok(vec![match (running, other_version) {
        (Some(true), Some(version)) => Finding::warn(
            format!(
                "{PROGRAM} runs, but will not start again: its file is {version}, and the driver {driver}"
            ),
            install,
        ),
        (Some(true), None) => match version {
            Some(version) => Finding::ok(format!("{PROGRAM} {version} is running")),
            None => Finding::ok(format!("{PROGRAM} is running")),
        },
        (_, Some(version)) => down(
            format!("{PROGRAM} is {version}, but the driver is {driver}"),
            &install,
        ),
        (None, None) => Finding::skip(format!(
            "the host's processes, such as {PROGRAM}, are not visible"
        ))
        .remedy("run doctor as root on the host, or mount the host with its /proc"),
        (Some(false), None) if path.is_none() => {
            down(format!("{PROGRAM} is not installed"), &install)
        }
        (Some(false), None) => down(format!("{PROGRAM} is not running"), &format!("run {START}")),
    }])
}

/// `None` if others' processes are hidden, or cannot be read.
fn is_running(proc: &Path) -> Option<bool> {
    let name = |process: &Path| kernel::read(process.join("comm")).ok().flatten();
    // The kernel keeps 15 bytes of a name. A process may end while it is being read.
    let is_manager =
        |process: &Path| name(process).is_some_and(|name| name.trim_end() == &PROGRAM[..15]);
    name(&proc.join("1"))?;
    let processes = kernel::list(proc).ok()?;
    Some(processes.iter().any(|process| is_manager(process)))
}

/// From a line such as `Fabric Manager version is : 570.124.06`.
fn version_of(program: &Path) -> Option<Version> {
    let output = program::run(Command::new(program).arg("--version"), VERSION_TIMEOUT).ok()?;
    let text = String::from_utf8_lossy(&output);
    text.split_once("version is")?
        .1
        .split([' ', ':', '\n'])
        .find_map(|word| word.parse().ok())
}
