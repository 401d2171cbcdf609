//! The inventory under /run, which keeps NVML off the start path.
//!
//! Starting NVML can take seconds and can hang. So on a miss, `gpukit` does it in a separate
//! process with a deadline, and all containers that are waiting share the answer.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use gpukit_linux::file::MIB;
use gpukit_linux::lock::{Holder, Lock};
use gpukit_linux::store::Format;
use gpukit_model::Problem;
use gpukit_model::inventory::{DriverSettings, Inventory};
use gpukit_node::fingerprint::Fingerprint;
use gpukit_node::storage::{Directories, hash};
use serde::{Deserialize, Serialize};

use crate::helper;

/// The subcommand of `gpukit` that takes [`DriverSettings`] as JSON and prints a [`Reply`].
pub const DISCOVER_COMMAND: &str = "discover-for-cache";

/// A cache that cannot be read is made again, so this needs no migrations.
const FORMAT: Format = Format::new(16 * MIB, 0o644).compact();
/// The time that discovery gets on top of NVML's timeout. It lets `gpukit` report which step hung
/// before we kill it.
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
    /// Lets a process that waited for the lock see that this answer is newer than its wait.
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
    let directories = Directories::volatile();
    directories.readable().iter().find_map(|directory| {
        let mut discovery = read(&directory.join(&name))?.reply.ok()?;
        discovery.warnings.clear();
        discovery
            .fingerprint
            .change()
            .is_none()
            .then_some(discovery)
    })
}

fn rebuild(settings: &DriverSettings, forced: bool) -> Reply {
    let directories = Directories::volatile();
    let Some(directory) = directories.writable() else {
        return discover(settings);
    };
    let file = |extension: &str| directory.join(stem(settings)).with_extension(extension);
    // A failure gets a file of its own, so that it does not replace an inventory that is still
    // valid.
    let (success, failure) = (file("json"), file("failure"));
    let made = |path: &Path| read(path).map(|stored| stored.made);
    let before = [&success, &failure].map(|path| (path, made(path)));

    let is_holder_stopped = || Holder::of(file("lock")).is_some_and(|holder| holder.is_stopped);
    let _lock = match Lock::acquire(file("lock"), Instant::now() + settings.timeout + 2 * GRACE) {
        Err(error) if error.kind() == io::ErrorKind::TimedOut && !is_holder_stopped() => {
            let remedy = "see whether `gpukit info` answers; if not, reset the GPUs or reboot";
            let problem = Problem::io(&error, remedy).within("waiting for discovery");
            return Err(problem.into());
        }
        // Without the lock, as on a full /run or behind a stopped process, each asks NVML itself.
        lock => lock.ok(),
    };
    if let Some(discovery) = current(settings).filter(|_| !forced) {
        return Ok(discovery);
    }
    // If another process has asked NVML while we waited for the lock, its answer is ours too.
    for (path, earlier) in before {
        let newer = read(path).filter(|stored| Some(stored.made) != earlier);
        match newer.map(|stored| stored.reply) {
            Some(Ok(discovery)) if discovery.fingerprint.change().is_some() => {}
            Some(reply) => return reply,
            None => {}
        }
    }

    let mut stored = Stored {
        made: SystemTime::now(),
        reply: discover(settings),
    };
    let path = if stored.reply.is_ok() {
        &success
    } else {
        &failure
    };
    if let (Err(error), Ok(discovery)) = (FORMAT.save(path, &stored), &mut stored.reply) {
        let warning = format!("{error}, so every GPU container will wait for NVML");
        discovery.warnings.push(warning);
    }
    stored.reply
}

/// The cache's file name. Each release, and each choice of roots and lists, has a cache of its own.
fn stem(settings: &DriverSettings) -> String {
    let version = env!("CARGO_PKG_VERSION");
    let key = serde_json::to_vec(&(
        version,
        &settings.root,
        &settings.dev_root,
        settings.platform,
        &settings.csv,
    ));
    format!("inventory-{}", hash(&key.unwrap_or_default()))
}

fn read(path: &Path) -> Option<Stored> {
    FORMAT.load(path).ok().flatten()
}

fn discover(settings: &DriverSettings) -> Reply {
    let remedy = "run `gpukit info` to see where discovery stops";
    helper::ask(DISCOVER_COMMAND, settings, settings.timeout + GRACE, remedy)?
}
