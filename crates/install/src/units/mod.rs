//! The systemd units that keep the CDI spec current through reboots and driver upgrades, and the
//! agent's.

mod files;

use std::path::Path;
use std::time::Duration;

use gpukit_linux::host::Host;
use gpukit_model::cdi::NODE_SPEC;
use gpukit_model::{Problem, Remedy, Result};
use tracing::{info, warn};

use self::files::{AGENT, DIRECTORY, HOOK_DROP_IN, Owner, REFRESH, UDEV_RULE, UnitFile, WATCH};
use crate::service::pending;
use crate::toolkit::{Toolkit, place};
use crate::{Run, in_use};

/// The agent gives its services 20 seconds to stop, and systemd waits 90 for it to start.
const TIMEOUT: Duration = Duration::from_secs(150);
const ALL: [UnitFile; 5] = [AGENT, WATCH, REFRESH, HOOK_DROP_IN, UDEV_RULE];

/// What an install does about the agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Agent {
    Enable,
    Disable,
    /// The administrator enables it, or not.
    Leave,
}

pub(crate) fn is_refresh_masked() -> Result<bool> {
    Ok(REFRESH.owner()? == Owner::Masked)
}

/// Whether `path` is one of the files that [`install`] writes.
pub(crate) fn holds(path: &Path) -> bool {
    ALL.iter().any(|file| file.path() == path)
}

/// Whether another package has a refresh service, which takes over again when ours goes.
pub(crate) fn has_successor() -> Result<bool> {
    let directories = ["/lib/systemd/system", "/usr/lib/systemd/system"].map(Path::new);
    let is_shadowed = (directories.iter()).any(|path| path.join(REFRESH.name).exists());
    Ok(is_shadowed || REFRESH.owner()? == Owner::Other)
}

/// Tells whether anything changed.
pub(crate) fn install(
    toolkit: &Toolkit,
    agent: Agent,
    has_new_programs: bool,
    run: Run,
) -> Result<bool> {
    // A root that is being prepared as an image has the directory, and no running systemd.
    if !Path::new(DIRECTORY).is_dir() || place::is_read_only(DIRECTORY) {
        let cause = format!("no unit can be installed in {DIRECTORY}");
        if agent == Agent::Enable {
            return Err(Problem::new(
                cause,
                "give --enable-agent=false, and have your init system run `gpukit agent`",
            ));
        }
        info!(
            "note: {cause}, so run `gpukit agent` from your init system to keep the CDI spec current"
        );
        return Ok(false);
    }
    let mut changed = !toolkit.is_packaged() && write_files(toolkit, run)?;
    changed |= match agent {
        Agent::Enable => AGENT.enable(run)?,
        Agent::Disable => AGENT.disable(run)?,
        Agent::Leave => false,
    };
    if run.dry || !Host::here().has_systemd() {
        return Ok(changed);
    }
    reload_if_due(toolkit, run)?;
    if WATCH.is_for(toolkit)? && !is_refresh_masked()? {
        changed |= start(WATCH, run)?;
        if changed || has_new_programs || !Path::new(NODE_SPEC).exists() {
            systemctl(&["start", "--no-block", REFRESH.name])?;
        }
    }
    if agent == Agent::Disable {
        changed |= stop(AGENT, run)?;
    } else if has_new_programs {
        restart_agent(run)?;
    }
    Ok((agent == Agent::Enable && start(AGENT, run)?) || changed)
}

fn write_files(toolkit: &Toolkit, run: Run) -> Result<bool> {
    let mut changed = AGENT.write(toolkit, run)?;
    match REFRESH.owner()? {
        Owner::Masked => info!(
            "note: {0} is masked, so there is no CDI spec; `sudo systemctl unmask {0} {1}` and \
             another install bring one",
            REFRESH.name, WATCH.name
        ),
        Owner::Other => changed |= HOOK_DROP_IN.write(toolkit, run)?,
        Owner::Nobody | Owner::Gpukit => {
            changed |= HOOK_DROP_IN.remove(toolkit, run)?;
            for unit in [REFRESH, WATCH] {
                changed |= unit.write(toolkit, run)?;
                changed |= unit.enable(run)?;
            }
            // udev notices a new rule by itself.
            if UDEV_RULE.path().parent().is_some_and(Path::is_dir) {
                changed |= UDEV_RULE.write(toolkit, run)?;
            }
        }
    }
    Ok(changed)
}

/// Makes the running units use the programs that a rollback has brought back.
pub(crate) fn follow_rollback(toolkit: &Toolkit, may_widen: bool, run: Run) -> Result<()> {
    if may_widen && REFRESH.is_for(toolkit)? {
        info!("note: the earlier programs would override the narrowed CDI spec at each boot");
        remove_files(toolkit, &[WATCH, REFRESH, UDEV_RULE], run)?;
    }
    if run.dry || !Host::here().has_systemd() {
        return Ok(());
    }
    if REFRESH.is_for(toolkit)? {
        systemctl(&["start", "--no-block", REFRESH.name])?;
    }
    match AGENT.is_for(toolkit)? {
        true => restart_agent(run),
        false => Ok(()),
    }
}

/// With the package, this only undoes `--enable-agent`.
pub(crate) fn disable_agent(run: Run) -> Result<()> {
    AGENT.disable(run)?;
    stop(AGENT, run).map(drop)
}

/// Stops and removes the toolkit's units. Tells whether there were any.
pub(crate) fn remove(toolkit: &Toolkit, run: Run) -> Result<bool> {
    remove_files(toolkit, &ALL, run)
}

/// Lets the refresh service of another package, which ours had hidden, write its spec again.
pub(crate) fn hand_back(run: Run) -> Result<()> {
    let is_loaded = || Ok::<_, Problem>(property(REFRESH, "NeedDaemonReload")? == "no");
    if !run.dry && Host::here().has_systemd() && has_successor()? && is_loaded()? {
        for unit in [WATCH, REFRESH] {
            // One that the administrator has masked fails to start, and that is as it should be.
            let _ = systemctl(&["start", "--no-block", unit.name]);
        }
    }
    Ok(())
}

fn remove_files(toolkit: &Toolkit, files: &[UnitFile], run: Run) -> Result<bool> {
    let mut changed = false;
    for file in files {
        if file.is_for(toolkit)? && file.path().parent() == Some(Path::new(DIRECTORY)) {
            stop(*file, run)?;
        }
        changed |= file.remove(toolkit, run)?;
    }
    if changed && !run.dry && Host::here().has_systemd() {
        reload_if_due(toolkit, run)?;
    }
    Ok(changed)
}

/// systemd loads a new unit without a reload. One is needed only where it knew an earlier file.
fn reload_if_due(toolkit: &Toolkit, run: Run) -> Result<()> {
    let mut is_due = false;
    for unit in [REFRESH, WATCH, AGENT] {
        let is_hidden = unit.is_for(toolkit)? && unit.path() != property(unit, "FragmentPath")?;
        is_due |= is_hidden || property(unit, "NeedDaemonReload")? == "yes";
    }
    if !is_due {
        return Ok(());
    }
    let at_risk = in_use::users_of_nvidias_hooks(toolkit)?;
    if !at_risk.is_empty() {
        warn!(
            "systemd keeps its earlier {} until a reboot, because a reload could take the GPUs \
             from {}. To fix: run `sudo systemctl daemon-reload` once they have ended",
            REFRESH.name,
            pending::containers(&at_risk)
        );
    } else if run.step("reload systemd") {
        systemctl(&["daemon-reload"])?;
    }
    Ok(())
}

fn start(unit: UnitFile, run: Run) -> Result<bool> {
    let is_due = !is_running(unit)?;
    if is_due && run.step(format_args!("start {}", unit.name)) {
        systemctl(&["start", unit.name])?;
    }
    Ok(is_due)
}

fn stop(unit: UnitFile, run: Run) -> Result<bool> {
    let is_due = is_running(unit)?;
    if is_due && run.step(format_args!("stop {}", unit.name)) {
        systemctl(&["stop", unit.name])?;
    }
    Ok(is_due)
}

/// Containers and pods do not depend on a running agent.
fn restart_agent(run: Run) -> Result<()> {
    if is_running(AGENT)? && run.step(format_args!("restart {}", AGENT.name)) {
        systemctl(&["try-restart", AGENT.name])?;
    }
    Ok(())
}

fn is_running(unit: UnitFile) -> Result<bool> {
    Ok(Host::here().has_systemd()
        && !matches!(&*property(unit, "ActiveState")?, "inactive" | "failed"))
}

fn property(unit: UnitFile, name: &str) -> Result<String> {
    let shown = Host::here().show_unit(unit.name, &[name], TIMEOUT);
    Ok(shown.remedy("run as root")?.get(name).to_owned())
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    let unit = arguments.iter().find(|word| word.contains('.'));
    let remedy = unit.map_or("run as root".into(), |unit| {
        format!("see `journalctl -u {unit}`")
    });
    (Host::here().systemctl(arguments, TIMEOUT).map(drop)).remedy(remedy)
}
