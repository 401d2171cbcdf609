//! Changes which character devices a running container may open, on cgroup v1 and v2.
//!
//! At every moment, the container can open only what it could before and the devices being allowed.

mod bpf;
mod filter;
mod systemd;

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use self::systemd::Scope;
use crate::file::{self, MIB};
use crate::host::Host;
use crate::namespace::proc_directory;
use crate::{Context, mount_table};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CharDevice {
    pub major: u32,
    pub minor: u32,
}

impl CharDevice {
    /// As cgroup v1 writes it.
    fn rule(&self) -> String {
        format!("c {}:{} rwm", self.major, self.minor)
    }
}

/// The cgroup that decides which devices a process can open.
#[derive(Debug)]
pub struct DeviceCgroup {
    is_v1: bool,
    /// Outermost first. crun puts a container one level below its systemd scope.
    directories: Vec<PathBuf>,
    /// The systemd scope that was made for this container, if there is one.
    scope: Option<String>,
    /// The process is in the same cgroup as we are, and so has none of its own.
    pub is_ours_too: bool,
}

impl DeviceCgroup {
    /// Of `pid`, or else of this process. `None` where no cgroup governs devices.
    pub fn of(pid: Option<u32>) -> io::Result<Option<Self>> {
        let read = |pid| file::read_text(proc_directory(pid).join("cgroup"), MIB);
        let (theirs, ours) = (read(pid)?, read(None)?);
        for is_v1 in [true, false] {
            if let (Some(path), Some(ours)) = (membership(&theirs, is_v1), membership(&ours, is_v1))
                && let Some(directory) = locate(is_v1, path, pid.unwrap_or_else(std::process::id))?
            {
                return Ok(Some(Self::new(is_v1, &directory, path, ours)));
            }
        }
        Ok(None)
    }

    fn new(is_v1: bool, directory: &Path, path: &Path, ours: &Path) -> Self {
        // A scope that we are in as well is the engine's or a login's, and not ours to widen.
        let is_its_scope = |cgroup: &Path| {
            cgroup.extension().is_some_and(|end| end == "scope") && !ours.starts_with(cgroup)
        };
        let depth = path.ancestors().take(2).position(is_its_scope);
        let scope = depth.and_then(|depth| path.ancestors().nth(depth)?.file_name()?.to_str());
        let directories = directory.ancestors().take(depth.unwrap_or(0) + 1);
        let mut directories: Vec<_> = directories.map(Path::to_owned).collect();
        directories.reverse();
        Self {
            is_v1,
            directories,
            scope: scope.map(str::to_owned),
            is_ours_too: path == ours,
        }
    }

    /// A device must pass every level, so the innermost cgroup is enough.
    pub fn deny(&self, devices: &[CharDevice]) -> io::Result<()> {
        let Some(directory) = self.directories.last() else {
            return Ok(());
        };
        let deny = || {
            if self.is_v1 {
                write_rules(
                    &directory.join("devices.deny"),
                    devices.iter().map(CharDevice::rule),
                )
            } else {
                bpf::Program::load(&filter::deny(devices)?)?.attach(&File::open(directory)?)
            }
        };
        deny().cannot("take devices from", directory)
    }

    /// The inner error says that systemd was not told, and so may take the devices away again.
    pub fn allow(&self, devices: &[CharDevice]) -> io::Result<io::Result<()>> {
        // When we tell systemd, it applies its own list, which can lack devices that the runtime
        // allowed. So for both cgroup versions we read the rules first, and restore them along with
        // ours.
        let tell_systemd = || match &self.scope {
            Some(name) => Scope(name).allow(devices),
            None => Ok(Vec::new()),
        };
        if self.is_v1 {
            let lists = self.directories.iter().map(|directory| {
                let list = file::read_text(directory.join("devices.list"), MIB)?;
                Ok((directory, list))
            });
            let lists = lists.collect::<io::Result<Vec<_>>>()?;
            let told = tell_systemd();
            for (directory, list) in lists {
                allow_v1(directory, &list, devices)?;
            }
            Ok(told.map(drop))
        } else {
            let cgroups = self.directories.iter().map(|directory| {
                let cgroup = File::open(directory).cannot("open", directory)?;
                let before =
                    bpf::attached(&cgroup).cannot("read the device rules of", directory)?;
                Ok((directory, cgroup, before))
            });
            let cgroups = cgroups.collect::<io::Result<Vec<_>>>()?;
            let told = tell_systemd();
            for (directory, cgroup, before) in cgroups {
                let pins = told.as_deref().unwrap_or_default();
                allow_v2(&cgroup, &before, pins, devices)
                    .cannot("add device rules to", directory)?;
            }
            Ok(told.map(drop))
        }
    }
}

/// The directory of the cgroup that `pid` has in v2. `None` if it shares ours.
pub fn own_directory(pid: u32) -> io::Result<Option<PathBuf>> {
    let read = |pid| file::read_text(proc_directory(pid).join("cgroup"), MIB);
    let (theirs, ours) = (read(Some(pid))?, read(None)?);
    let own = membership(&theirs, false).filter(|path| Some(*path) != membership(&ours, false));
    own.map_or(Ok(None), |path| locate(false, path, pid))
}

/// The lowest limit on the memory of this process's cgroup and of those above it, in bytes.
pub fn memory_limit() -> Option<u64> {
    let own = file::read_text(proc_directory(None).join("cgroup"), MIB).ok()?;
    let paths = own
        .lines()
        .filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
            ("", path) => Some(("/sys/fs/cgroup", path, "memory.max")),
            ("memory", path) => Some(("/sys/fs/cgroup/memory", path, "memory.limit_in_bytes")),
            _ => None,
        });
    // A container may have only its own cgroup mounted, which is then the topmost.
    let files = paths.flat_map(|(mount, path, name)| {
        Path::new(path)
            .ancestors()
            .map(move |path| Path::new(mount).join(path).join(name))
    });
    files
        .filter_map(|path| file::read_text(path, MIB).ok()?.trim().parse().ok())
        .min()
}

/// Whether v2 is the only version in use.
pub fn is_unified(host: &Host) -> bool {
    host.seen("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// Reads from /proc/PID/cgroup the path in v1's device hierarchy, or else in v2.
fn membership(text: &str, is_v1: bool) -> Option<&Path> {
    text.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_it = if is_v1 {
            has_devices(controllers)
        } else {
            controllers.is_empty()
        };
        is_it.then_some(Path::new(path))
    })
}

fn has_devices(options: &str) -> bool {
    options.split(',').any(|option| option == "devices")
}

/// The directory of the cgroup `path`, which holds `pid`. `None` if its hierarchy is not mounted.
fn locate(is_v1: bool, path: &Path, pid: u32) -> io::Result<Option<PathBuf>> {
    let holding = |point: &str, root: &str| {
        let directory = Path::new(point).join(path.strip_prefix(root).ok()?);
        let members = file::read_text(directory.join("cgroup.procs"), 16 * MIB).ok()?;
        let is_member = members.lines().any(|line| line.parse() == Ok(pid));
        is_member.then_some(directory)
    };
    let (usual, kind) = if is_v1 {
        ("/sys/fs/cgroup/devices", "cgroup")
    } else {
        ("/sys/fs/cgroup", "cgroup2")
    };
    if let Some(directory) = holding(usual, "/") {
        return Ok(Some(directory));
    }
    let mut mounts = mount_table::read()?;
    mounts.retain(|mount| mount.kind == kind && (!is_v1 || has_devices(&mount.options)));
    let found = mounts.iter().find_map(|m| holding(&m.point, &m.root));
    if found.is_none() && !mounts.is_empty() {
        return Err(io::Error::other("no mount shows it")).cannot("find the cgroup", path);
    }
    Ok(found)
}

fn allow_v1(directory: &Path, list: &str, devices: &[CharDevice]) -> io::Result<()> {
    let path = directory.join("devices.allow");
    let now = file::read_text(directory.join("devices.list"), MIB)?;
    // A cgroup that denies only some devices also lists "a" for all, and writing that would lift
    // the denials.
    let lost = (list.lines())
        .filter(|rule| !rule.starts_with('a') && !now.lines().any(|kept| kept == *rule));
    let rules = (lost.map(str::to_owned)).chain(devices.iter().map(CharDevice::rule));
    write_rules(&path, rules).cannot("write", &path)
}

/// The kernel takes one rule from each write.
fn write_rules(path: &Path, mut rules: impl Iterator<Item = String>) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).open(path)?;
    rules.try_for_each(|rule| file.write_all(rule.as_bytes()))
}

/// A device must pass every program of a cgroup, so each is replaced by a wider one.
fn allow_v2(
    cgroup: &File,
    before: &bpf::Attached,
    pins: &[PathBuf],
    devices: &[CharDevice],
) -> io::Result<()> {
    let now = bpf::attached(cgroup)?;
    // runc replaces systemd's program by its own. If telling systemd has brought its program back
    // beside runc's, it is detached again.
    let is_runtimes_alone =
        !before.ids.is_empty() && before.ids.iter().all(|id| now.ids.contains(id));
    for &id in &now.ids {
        let old = bpf::Program::by_id(id)?;
        if before.ids.contains(&id) {
            let new = bpf::Program::load(&filter::widen(&old.instructions()?, devices)?)?;
            new.replace(&old, cgroup, now.flags)?;
            for pin in pins {
                if bpf::Program::pinned_at(pin)?.id()? == id {
                    new.pin_over(pin).cannot("replace", pin)?;
                }
            }
        } else if is_runtimes_alone {
            old.detach(cgroup)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_scope_that_is_the_containers_alone_is_widened() {
        for (path, ours, scope, directories) in [
            ("/s.slice/a.scope", "/s.slice/d.service", Some("a.scope"), 1),
            ("/a.scope/container", "/b.scope", Some("a.scope"), 2),
            ("/login.scope/a", "/login.scope", None, 1),
            ("/login.scope", "/login.scope", None, 1),
            ("/a.service/payload", "/a.service/runtime", None, 1),
            ("/a.scope/docker/b", "/", None, 1),
        ] {
            let text = format!("1:name=devices:/x\n5:cpu,devices:{path}\n0::/y\n");
            let path = membership(&text, true).unwrap();
            let cgroup = DeviceCgroup::new(true, path, path, Path::new(ours));
            assert_eq!(
                (cgroup.scope.as_deref(), cgroup.directories.len()),
                (scope, directories)
            );
        }
    }
}
