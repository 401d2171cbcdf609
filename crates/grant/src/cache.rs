//! The inventory under /run, which keeps NVML off the start path.
//!
//! Starting NVML can take seconds and can hang, so on a miss `gpukit` does it in a process of its
//! own, with a deadline, once for all who are waiting.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use gpukit_linux::file::{self, MIB};
use gpukit_linux::lock::Lock;
use gpukit_linux::{atomic, program};
use gpukit_model::inventory::DriverSettings;
use gpukit_model::inventory::Inventory;
use gpukit_model::{Problem, Remedy};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use gpukit_node::fingerprint::Fingerprint;
use gpukit_node::storage::{Directories, hash};

/// The subcommand of `gpukit` that takes [`DriverSettings`] as JSON and prints a [`Reply`].
pub const DISCOVER_COMMAND: &str = "discover-for-cache";

/// A cache of any other format is made again, so there is nothing to migrate.
const FORMAT: u32 = 1;
const MAX_SIZE: u64 = 16 * MIB;
/// What discovery may take besides NVML. Within it, `gpukit` names the step that hung.
const GRACE: Duration = Duration::from_secs(3);

pub type Reply = Result<Discovery, Unavailable>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Discovery {
    pub inventory: Inventory,
    pub fingerprint: Fingerprint,
    /// Steps that failed without harming the inventory.
    pub warnings: Vec<String>,
}

/// Why there is no inventory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unavailable {
    pub problem: Problem,
    /// The configured root belongs to a driver container that is not up. The GPU Operator can only
    /// boot and upgrade if containers start all the same.
    pub driver_container_down: bool,
}

impl From<Problem> for Unavailable {
    fn from(problem: Problem) -> Self {
        Self {
            problem,
            driver_container_down: false,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    /// Tells a waiter that this is an answer from after it began to wait.
    made: SystemTime,
    reply: Reply,
}

/// The cached inventory, made again if the node has changed. Warnings come only with a new one.
pub fn load(settings: &DriverSettings) -> Reply {
    current(settings).map_or_else(|| rebuild(settings, false), Ok)
}

/// Asks NVML even if nothing seems to have changed.
pub fn refresh(settings: &DriverSettings) -> Reply {
    rebuild(settings, true)
}

/// The cached inventory, if it is still right.
pub fn current(settings: &DriverSettings) -> Option<Discovery> {
    let name = format!("{}.json", stem(settings));
    Directories::volatile()
        .readable()
        .iter()
        .find_map(|directory| {
            let discovery = read(&directory.join(&name))?.reply.ok()?;
            let unchanged = discovery.fingerprint.change().is_none();
            unchanged.then_some(Discovery {
                warnings: Vec::new(),
                ..discovery
            })
        })
}

fn rebuild(settings: &DriverSettings, forced: bool) -> Reply {
    let directories = Directories::volatile();
    let Some(directory) = directories.writable() else {
        return discover(settings);
    };
    let file = |extension: &str| directory.join(stem(settings)).with_extension(extension);
    // A failure is kept apart, so that it does not displace an inventory that still holds.
    let (success, failure) = (file("json"), file("failure"));
    let made = |path: &Path| read(path).map(|stored| stored.made);
    let before = [&success, &failure].map(|path| (path, made(path)));

    let _lock = match Lock::acquire(file("lock"), Instant::now() + settings.timeout + 2 * GRACE) {
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            let remedy = "see whether `gpukit info` answers; if not, reset the GPUs or reboot";
            return Err(Problem::new(error, remedy)
                .within("waiting for discovery")
                .into());
        }
        // A full /run only costs the sharing.
        lock => lock.ok(),
    };
    if let Some(discovery) = current(settings).filter(|_| !forced) {
        return Ok(discovery);
    }
    for (path, earlier) in before {
        match read(path)
            .filter(|stored| Some(stored.made) != earlier)
            .map(|stored| stored.reply)
        {
            Some(Ok(discovery)) if discovery.fingerprint.change().is_some() => {}
            Some(reply) => return reply,
            None => {}
        }
    }

    let mut stored = Stored {
        format: FORMAT,
        made: SystemTime::now(),
        reply: discover(settings),
    };
    let path = if stored.reply.is_ok() {
        &success
    } else {
        &failure
    };
    let json = serde_json::to_vec(&stored).map_err(std::io::Error::from);
    let written = json.and_then(|json| atomic::write_volatile(path, &json, 0o644));
    if let (Err(error), Ok(discovery)) = (written, &mut stored.reply) {
        discovery.warnings.push(format!(
            "{error}, so every GPU container will wait for NVML"
        ));
    }
    stored.reply
}

/// Settings that find another driver get another cache, and so does another release.
fn stem(settings: &DriverSettings) -> String {
    let key = (
        env!("CARGO_PKG_VERSION"),
        &settings.root,
        &settings.dev_root,
    );
    format!(
        "inventory-{}",
        hash(&serde_json::to_vec(&key).unwrap_or_default())
    )
}

fn read(path: &Path) -> Option<Stored> {
    let stored: Stored = serde_json::from_slice(&file::read(path, MAX_SIZE).ok()?).ok()?;
    (stored.format == FORMAT).then_some(stored)
}

fn discover(settings: &DriverSettings) -> Reply {
    let argument = serde_json::to_string(settings).remedy("use paths that are UTF-8")?;
    let mut command = Command::new(gpukit_program()?);
    command.args([DISCOVER_COMMAND, &argument]).current_dir("/");
    let output = program::run(&mut command, settings.timeout + GRACE)
        .remedy("run `gpukit info` to see where discovery stops")?;
    last_line(&output)
        .remedy("install gpukit and gpukit-runtime of the same release side by side")?
}

/// A driver library may have printed something before the reply.
fn last_line<T: DeserializeOwned>(output: &[u8]) -> Result<T, String> {
    let line = output
        .trim_ascii_end()
        .rsplit(|byte| *byte == b'\n')
        .next()
        .unwrap_or_default();
    serde_json::from_slice(line).map_err(|error| format!("cannot read gpukit's answer: {error}"))
}

fn gpukit_program() -> Result<PathBuf, Problem> {
    program::beside_this_one("gpukit")
        .or_else(|| program::find("gpukit"))
        .ok_or_else(|| {
            let cause = "cannot find the program gpukit, which asks the driver for its GPUs";
            Problem::new(cause, "put it in the same directory as gpukit-runtime")
        })
}
