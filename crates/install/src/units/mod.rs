//! The systemd units that keep the CDI spec current through reboots and driver upgrades, and the
//! agent's.

mod files;

use std::path::Path;
use std::time::{Duration, Instant};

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
const FIRST_TRY: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);
const ALL: [UnitFile; 5] = [AGENT, WATCH, REFRESH, HOOK_DROP_IN, UDEV_RULE];

/// What an install does about the agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Agent {
    Enable,
    Disable,
    /// The administrator enables it, or not.
    Leave,
}

/// Otherwise it is masked, or is the administrator's and may name only some GPUs.
pub(crate) fn is_refresh_ours() -> Result<bool> {
    Ok(matches!(REFRESH.owner()?, Owner::Nobody | Owner::Gpukit))
}

/// Whether anything writes the node's spec again after a reboot. `None` if the administrator has
/// masked the service, and so wants no spec.
pub fn is_spec_renewed(host: &Host) -> Option<bool> {
    let is_enabled = |unit: &UnitFile| host.seen(unit.wants_link()).is_symlink();
    let link = host.seen(REFRESH.path()).read_link();
    let is_masked = link.is_ok_and(|to| to == Path::new("/dev/null"));
    (!is_masked).then(|| [REFRESH, AGENT].iter().any(is_enabled))
}

/// Whether the agent is enabled, and is not running.
pub fn is_agent_down() -> bool {
    let is_down = |state: String| state != "active";
    AGENT.wants_link().exists()
        && Host::here().has_systemd()
        && property(AGENT, "ActiveState").is_ok_and(is_down)
}

/// Whether `path` is one of the files that [`install`] writes.
pub(crate) fn holds(path: &Path) -> bool {
    ALL.iter().any(|file| file.path() == path)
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
    if !Host::here().has_systemd() {
        return Ok(changed);
    }
    reload_if_due(toolkit, run)?;
    let will_be_ours = run.dry && !toolkit.is_packaged() && is_refresh_ours()?;
    if will_be_ours || (WATCH.is_for(toolkit)? && is_loaded(REFRESH)?) {
        changed |= start(WATCH, run)?;
    }
    if !run.dry && (changed || has_new_programs || !Path::new(NODE_SPEC).exists()) {
        refresh()?;
    }
    if agent == Agent::Disable {
        changed |= stop(AGENT, run)?;
    } else if has_new_programs {
        restart_agent(run)?;
    }
    Ok((agent == Agent::Enable && start(AGENT, run)?) || changed)
}

/// Runs the refresh service, whoever's it is. It keeps trying until the driver is usable, so only
/// its first try is waited for.
fn refresh() -> Result<()> {
    if is_loaded(REFRESH)? {
        systemctl(&["start", "--no-block", REFRESH.name])?;
        let deadline = Instant::now() + FIRST_TRY;
        while Instant::now() < deadline
            && !property(REFRESH, "Job")?.is_empty()
            && property(REFRESH, "SubState")? != "auto-restart"
        {
            std::thread::sleep(POLL);
        }
    }
    Ok(())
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
        refresh()?;
    }
    restart_agent(run)
}

/// With the package, this only undoes `--enable-agent`.
pub(crate) fn disable_agent(run: Run) -> Result<()> {
    AGENT.disable(run)?;
    stop(AGENT, run).map(drop)
}

/// Stops and removes the toolkit's units. Tells whether there were any.
pub(crate) fn remove(toolkit: &Toolkit, run: Run) -> Result<bool> {
    let is_left = AGENT.owner()? == Owner::Other && is_running(AGENT)?;
    if is_left {
        warn!(
            "your own {0} still runs, and needs gpukit. To fix: run `sudo systemctl disable --now {0}`",
            AGENT.name
        );
    }
    remove_files(toolkit, &ALL, run)
}

/// Lets the refresh service of another package, which ours had hidden, write its spec again.
pub(crate) fn hand_back(run: Run) -> Result<()> {
    if run.dry || !Host::here().has_systemd() {
        return Ok(());
    }
    for unit in [WATCH, REFRESH] {
        // Until a reload that was held back, systemd still has ours.
        if unit.wants_link().exists()
            && is_loaded(unit)?
            && property(unit, "NeedDaemonReload")? == "no"
        {
            systemctl(&["start", "--no-block", unit.name])?;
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
        // A unit that failed before its file was removed stays unloadable.
        let is_hidden = unit.is_for(toolkit)?
            && (unit.path() != property(unit, "FragmentPath")? || !is_loaded(unit)?);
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

fn is_loaded(unit: UnitFile) -> Result<bool> {
    Ok(property(unit, "LoadState")? == "loaded")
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
