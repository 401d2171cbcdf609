//! What programs change through NVML. It lies over the simulator's state until a reboot.

use std::fmt::Display;
use std::fs::{self, File};
use std::os::unix::process::parent_id;
use std::path::Path;

use crate::abi::*;
use crate::state::{self, DIRECTORY, State, call};

const SIGKILL: i32 = 9;

unsafe extern "C" {
    safe fn geteuid() -> u32;
    safe fn kill(pid: u32, signal: i32) -> i32;
}

/// A pod has /host read-only.
pub(crate) fn writable_root() -> &'static Path {
    state::root(&["/", "/proc/1/root"])
}

pub(crate) fn require_root() -> Result {
    (geteuid() == 0).then_some(()).ok_or(NO_PERMISSION)
}

pub(crate) fn set(key: &str, value: impl Display) -> Result {
    let path = writable_root().join(DIRECTORY).join("changes");
    let old = fs::read_to_string(&path).or(Err(UNKNOWN))?;
    let is_other = |line: &&str| line.split_once('=').is_some_and(|(name, _)| name != key);
    let others = String::from_iter(old.lines().filter(is_other).flat_map(|line| ["\n", line]));
    let aside = path.with_extension("new");
    fs::write(&aside, format!("{others}\n{key}={value}\n"))
        .and_then(|()| fs::rename(&aside, &path))
        .or(Err(UNKNOWN))
}

/// Runs the body of an entry point that changes a GPU. Such calls are counted, and a test may have
/// one of them fail or end the caller.
pub(crate) fn change(body: impl FnOnce(&State) -> Result) -> Code {
    call(|_| {
        require_root()?;
        let lock = File::open(writable_root().join(DIRECTORY)).or(Err(UNKNOWN))?;
        lock.lock().or(Err(UNKNOWN))?;
        let state = State::read()?;
        let number = state.get("changes").unwrap_or(0_u32) + 1;
        set("changes", number)?;
        if state.get("fails_at_change") == Ok(number) {
            return Err(UNKNOWN);
        }
        let result = body(&state);
        if state.get("killed_at_change") == Ok(number) {
            kill(parent_id(), SIGKILL);
            kill(std::process::id(), SIGKILL);
        }
        result
    })
}
