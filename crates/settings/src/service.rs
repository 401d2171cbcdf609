//! The systemd unit of a device plugin that runs on the host.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, Instant};

use gpukit_edit::change;
use gpukit_linux::host::Host;
use gpukit_linux::systemd::Properties;
use gpukit_linux::{Context, file};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::kernel;

use crate::render::drop_in;

pub(crate) const UNIT: &str = "nvidia-k8s-device-plugin.service";
/// In systemd's order. They are read directly, so that an image can be prepared without systemd.
const UNIT_DIRECTORIES: [&str; 6] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];
const NO_ANSWER: &str = "check that `systemctl status` answers, and try again";
const TRY_AGAIN: &str = "try again, as root";
/// Above systemd's default limits on a stop and a start together.
const TIMEOUT: Duration = Duration::from_secs(200);
/// For a command that waits for no unit.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// systemd calls a simple service started once it has forked, before it has read its config.
const PROBATION: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(250);

/// The text of the unit, unless there is none or it is masked.
pub fn unit_text() -> Result<Option<String>> {
    for directory in UNIT_DIRECTORIES {
        let path = Path::new(directory).join(UNIT);
        match file::optional(path.metadata().cannot("inspect", &path)).remedy(TRY_AGAIN)? {
            Some(found) if found.is_file() => return change::read(&path),
            Some(_) => break,
            None => {}
        }
    }
    Ok(None)
}

/// The text of the drop-ins that systemd applies before ours, in its order.
pub(crate) fn earlier_drop_ins() -> Result<String> {
    let ours = Path::new(drop_in::PATH).file_name();
    let mut by_name = BTreeMap::new();
    for directory in UNIT_DIRECTORIES {
        let directory = Path::new(directory).join(format!("{UNIT}.d"));
        for path in kernel::list(directory).remedy(TRY_AGAIN)? {
            if path.extension().is_some_and(|end| end == "conf") && path.file_name() < ours {
                by_name
                    .entry(path.file_name().map(OsStr::to_owned))
                    .or_insert(path);
            }
        }
    }
    // A masked one is a link to /dev/null.
    let texts = by_name.values().filter(|path| path.is_file());
    let texts: Result<Vec<_>> = texts
        .filter_map(|path| change::read(path).transpose())
        .collect();
    Ok(texts?.join("\n\n"))
}

/// A unit that waits to be started again after a crash counts as running.
pub(crate) fn is_running() -> Result<bool> {
    let unit = show(&["ActiveState"])?;
    Ok(matches!(
        unit.get("ActiveState"),
        "active" | "activating" | "reloading"
    ))
}

/// An administrator's drop-in that sorts after ours, as `systemctl edit` makes, overrides ours.
pub(crate) fn ignores(config: &str) -> Option<String> {
    let unit = Host::here()
        .has_systemd()
        .then(|| show(&["ExecStart"]).ok())??;
    let command: String = unit.all("ExecStart").collect();
    (!command.is_empty() && !command.contains(config)).then(|| {
        format!(
            "{UNIT} does not read {config}, as another drop-in sets its command. To fix: remove \
             the ExecStart that `systemctl cat {UNIT}` shows last"
        )
    })
}

pub(crate) fn reload_units() -> Result<()> {
    let reloaded = Host::here().systemctl(&["daemon-reload"], TIMEOUT);
    reloaded.map(drop).remedy(NO_ANSWER)
}

/// Returns once the new process has stayed up for a while.
pub(crate) fn restart() -> Result<()> {
    // Quick changes, or the crashes that are being rolled back, must not use up its start limit.
    // This fails for a unit that is not loaded, which then has no count to reset.
    let _ = Host::here().systemctl(&["reset-failed", UNIT], QUERY_TIMEOUT);
    let remedy =
        format!("read `journalctl -u {UNIT}`; to make the change regardless, stop that unit first");
    Host::here()
        .systemctl(&["restart", UNIT], TIMEOUT)
        .remedy(&remedy)?;
    let end = Instant::now() + PROBATION;
    loop {
        let is_last = Instant::now() >= end;
        let unit = show(&["ActiveState", "NRestarts", "Result"])?;
        // systemd before 235 does not count restarts.
        if unit.get("ActiveState") != "active" || !matches!(unit.get("NRestarts"), "0" | "") {
            let state = unit.0.trim().replace('\n', ", ");
            return Err(Problem::new(
                format!("{UNIT} did not stay up ({state})"),
                remedy,
            ));
        }
        if is_last {
            return Ok(());
        }
        std::thread::sleep(POLL);
    }
}

fn show(properties: &[&str]) -> Result<Properties> {
    Host::here()
        .show_unit(UNIT, properties, QUERY_TIMEOUT)
        .remedy(NO_ANSWER)
}
