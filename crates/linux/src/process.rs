//! Processes, as a mounted /proc shows them.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::makedev;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::Context;
use crate::file::{self, MIB, optional};

/// The largest of a process's files is `mountinfo`, with a line for each mount of the node.
const MAX_SIZE: u64 = 64 * MIB;
/// `USER_HZ`, which is the same on every architecture that has NVIDIA's driver.
const TICK: Duration = Duration::from_millis(10);
const PF_EXITING: u64 = 4;

/// Names one process for a whole boot. The kernel uses a pid again, but not within one tick.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    /// In clock ticks since the boot.
    pub started: u64,
    pub pid: u32,
}

impl ProcessId {
    pub fn age(self) -> Duration {
        let now = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        now.saturating_sub(TICK.mul_f64(self.started as f64))
    }
}

/// What `/proc/PID/stat` says, which every user may read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Process {
    pub id: ProcessId,
    pub parent: u32,
    /// At most 15 bytes, which the process chooses.
    pub name: String,
    /// It waits for its parent to collect its status.
    pub has_ended: bool,
    /// Its first thread is ending or has ended, so most of its files give errors.
    is_ending: bool,
}

impl Process {
    /// The line is like `4711 (name) S 1 …`, and the name may hold anything.
    pub fn parse(line: &str) -> Option<Self> {
        let (pid, rest) = line.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').take(20).collect();
        let [state, parent, _, _, _, _, flags, .., threads, _, started] =
            <[&str; 20]>::try_from(fields).ok()?;
        Some(Self {
            id: ProcessId {
                pid: pid.parse().ok()?,
                started: started.parse().ok()?,
            },
            parent: parent.parse().ok()?,
            name: name.to_owned(),
            // A process whose first thread has ended also shows as a zombie.
            has_ended: matches!(state, "Z" | "X") && matches!(threads, "0" | "1"),
            is_ending: flags.parse::<u64>().ok()? & PF_EXITING != 0,
        })
    }
}

/// A process's arguments.
#[derive(Debug, Clone, Default)]
pub struct CommandLine(Vec<String>);

impl CommandLine {
    /// Without its directory.
    pub fn program(&self) -> &str {
        let path = self.0.first().map_or("", String::as_str);
        path.rsplit('/').next().unwrap_or(path)
    }

    /// The argument after the first of `flags`.
    pub fn option(&self, flags: &[&str]) -> Option<&str> {
        let mut arguments = self.0.iter().map(String::as_str);
        arguments.find(|argument| flags.contains(argument))?;
        arguments.next()
    }
}

/// A mounted /proc. All pids are those of its PID namespace, which need not be ours. Each method
/// gives `None` for a process that has ended.
#[derive(Debug, Clone)]
pub struct Proc(PathBuf);

impl Proc {
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        Self(directory.into())
    }

    pub fn here() -> Self {
        Self::at("/proc")
    }

    pub fn path(&self, pid: u32, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(pid.to_string()).join(name)
    }

    pub fn pids(&self) -> io::Result<Vec<u32>> {
        let mut pids = Vec::new();
        for entry in std::fs::read_dir(&self.0).cannot("list", &self.0)? {
            let name = entry.cannot("list", &self.0)?.file_name();
            pids.extend(name.to_str().and_then(|name| name.parse::<u32>().ok()));
        }
        if pids.is_empty() {
            return Err(io::Error::other("it is not mounted")).cannot("list", &self.0);
        }
        Ok(pids)
    }

    pub fn this_process(&self) -> io::Result<Process> {
        read_stat(&self.0.join("self/stat"))
    }

    /// The process that started this one.
    pub fn parent(&self) -> io::Result<Process> {
        read_stat(&self.path(self.this_process()?.parent, "stat"))
    }

    pub fn process(&self, pid: u32) -> io::Result<Option<Process>> {
        let path = self.path(pid, "stat");
        match read_stat(&path) {
            // The kernel reports an end in more than one way.
            Err(error) if error.kind() == ErrorKind::NotFound || !path.try_exists()? => Ok(None),
            Err(error) if error.kind() == ErrorKind::PermissionDenied && self.hides_others() => {
                Ok(None)
            }
            read => Ok(Some(read?).filter(|process| !process.has_ended)),
        }
    }

    /// Whether it keeps other users' processes from us, as with `hidepid`. They then seem to have ended.
    pub fn hides_others(&self) -> bool {
        read_stat(&self.path(1, "stat")).is_err_and(|error| {
            matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::PermissionDenied
            )
        })
    }

    /// The user ids that its user namespace has from ours. None for the initial one, which has all.
    pub fn mapped_users(&self, pid: u32) -> io::Result<Vec<Range<u64>>> {
        let range = |line: &str| {
            let mut numbers = line.split_whitespace().skip(1).map(str::parse::<u32>);
            let (first, count) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
            (count != u32::MAX).then(|| u64::from(first)..u64::from(first) + u64::from(count))
        };
        let map = self.read(pid, "uid_map")?.unwrap_or_default();
        Ok(map.lines().filter_map(range).collect())
    }

    pub fn is_rootless(&self, pid: u32) -> io::Result<bool> {
        Ok(!self.mapped_users(pid)?.is_empty())
    }

    pub fn is_running(&self, id: ProcessId) -> io::Result<bool> {
        Ok(self.process(id.pid)?.is_some_and(|now| now.id == id))
    }

    pub fn read(&self, pid: u32, name: &str) -> io::Result<Option<String>> {
        match file::read_text(self.path(pid, name), MAX_SIZE) {
            Err(_) if self.process(pid)?.is_none_or(|process| process.is_ending) => Ok(None),
            read => optional(read),
        }
    }

    pub fn command_line(&self, pid: u32) -> io::Result<Option<CommandLine>> {
        let line = self.read(pid, "cmdline")?;
        Ok(line.map(|line| CommandLine(line.split('\0').map(str::to_owned).collect())))
    }

    /// The words after `field` in the process's `status`.
    pub fn status(&self, pid: u32, field: &str) -> io::Result<Vec<String>> {
        let status = self.read(pid, "status")?.unwrap_or_default();
        let value = (status.lines()).find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Ok(value
            .unwrap_or_default()
            .split_whitespace()
            .map(str::to_owned)
            .collect())
    }

    /// Whether it is in a PID namespace within that of this /proc.
    pub fn is_nested(&self, pid: u32) -> io::Result<bool> {
        Ok(self.status(pid, "NSpid")?.len() > 1)
    }

    /// Its real user id.
    pub fn user(&self, pid: u32) -> io::Result<Option<u32>> {
        Ok(self
            .status(pid, "Uid")?
            .first()
            .and_then(|id| id.parse().ok()))
    }

    /// The number of one of its namespaces, such as `mnt`. Only root and the process's owner may ask.
    pub fn namespace(&self, pid: u32, kind: &str) -> io::Result<Option<u64>> {
        let path = self.path(pid, "ns").join(kind);
        match path.metadata().cannot("look at", &path) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
            Err(_) if self.process(pid)?.is_none() => Ok(None),
            found => Ok(optional(found)?.map(|namespace| namespace.ino())),
        }
    }

    /// The processes that have a character device open, as far as we may look.
    pub fn openers(&self, major: u32, minor: u32) -> io::Result<Vec<Process>> {
        let is_it = |file: std::fs::Metadata| {
            file.file_type().is_char_device() && file.rdev() == makedev(major, minor)
        };
        let mut found = Vec::new();
        for pid in self.pids()? {
            let open = file::list(self.path(pid, "fd")).unwrap_or_default();
            // A file of a stalled mount would hang `metadata`.
            let in_dev = |link: &&PathBuf| {
                link.read_link()
                    .is_ok_and(|target| target.iter().any(|part| part == "dev"))
            };
            if open
                .iter()
                .filter(in_dev)
                .any(|link| link.metadata().is_ok_and(is_it))
            {
                found.extend(self.process(pid)?);
            }
        }
        Ok(found)
    }

    /// Whether our own system calls use the pids of this /proc.
    pub fn is_of_our_namespace(&self) -> io::Result<bool> {
        let path = self.0.join("self/status");
        let status = optional(file::read_text(path, MAX_SIZE))?.unwrap_or_default();
        // The line has our pid in each namespace from that of this /proc inwards.
        let pids = (status.lines()).find_map(|line| line.strip_prefix("NSpid:"));
        Ok(pids.is_some_and(|pids| pids.split_whitespace().count() == 1))
    }
}

fn read_stat(path: &Path) -> io::Result<Process> {
    let process = Process::parse(&file::read_text(path, MAX_SIZE)?);
    (process.ok_or(io::Error::from(ErrorKind::InvalidData))).cannot("read", path)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn no_name_can_forge_a_field(name in "[()Z 0-9\n]{0,15}", started: u64) {
            let line = format!("47 ({name}) S 11 47 47 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 {started} 9 9\n");
            let id = ProcessId { pid: 47, started };
            prop_assert_eq!(Process::parse(&line), Some(Process { id, parent: 11, name, has_ended: false, is_ending: false }));
        }
    }

    #[test]
    fn a_process_ends_before_its_parent_collects_it() {
        let proc = Proc::here();
        let mut child = std::process::Command::new("sleep")
            .arg("600")
            .spawn()
            .unwrap();
        let id = proc.process(child.id()).unwrap().unwrap().id;
        assert!(proc.is_running(id).unwrap());
        assert!(!proc.is_running(ProcessId { started: 0, ..id }).unwrap());
        child.kill().unwrap();
        while proc.is_running(id).unwrap() {
            std::thread::yield_now();
        }
        assert!(proc.path(id.pid, "stat").exists());
        assert_eq!(proc.read(id.pid, "mountinfo").unwrap(), None);
        child.wait().unwrap();
    }
}
