//! `nvidia-ctk-installer`, which the GPU Operator calls `nvidia-toolkit`.

mod desired;
mod flags;
mod nri;

use std::process::ExitCode;

use gpukit_agent::daemons::{self, InstallerFlags};
use gpukit_install::{Desired, Outcome, pid_file};
use gpukit_model::Result;
use tracing::{Level, info};

use self::flags::Flags;
pub(crate) use self::flags::command;
use crate::nvidia::switch;
use crate::{log, output};

pub(crate) fn main() -> Result<ExitCode> {
    let flags = Flags::parse(switch::go_arguments());
    let pid_path = desired::pid_file(&flags)?;
    if flags.switch(flags::CHECK_READY)? {
        return pid_file::check_ready(&pid_path).map(|()| ExitCode::SUCCESS);
    }
    let desired = desired::from_flags(&flags)?;
    let daemon = InstallerFlags {
        pid_file: pid_path,
        nri: nri::plugin(&flags)?,
        is_daemon: !flags.switch(flags::NO_DAEMON)?,
        cleanup_on_exit: flags.switch(flags::CLEANUP_ON_EXIT)?,
    };
    if flags.switch(flags::DEBUG)? {
        log::set_level(Level::DEBUG);
    }
    if daemon.is_daemon {
        log::become_daemon()?;
    }
    daemons::installer(desired, daemon, report).map(|()| ExitCode::SUCCESS)
}

fn report(desired: &Desired, outcome: Outcome) -> Result<()> {
    output::print(desired.config_text())?;
    let state = match (outcome.awaits_restart, outcome.changed) {
        (true, _) => "installed, except for the restart named above",
        (_, true) => "installed",
        _ => "up to date; nothing was changed",
    };
    info!("{} is {state}", desired.toolkit.path().display());
    Ok(())
}
