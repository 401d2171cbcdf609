//! The agent, and what it and the node hold when all is quiet.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::fs::{self, File};
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use gpukit_e2e::{eventually, read, run, scratch, sh};

use super::changes::SOCKET;
use crate::Result;

/// Where gpukit and runc keep anything.
const DIRECTORIES: &str = "/run /var/lib/gpukit /var/lib/kubelet /usr/local/nvidia /etc/nvidia*";
/// What the allocator may keep of the busiest moment.
const MEMORY_SLACK_KB: usize = 1024;
/// Longer than the agent takes to follow the settings.
const SAMPLING: Duration = Duration::from_secs(5);
const SAMPLES: u32 = 25;

pub(super) struct Agent(Child);

impl Agent {
    pub(super) fn start() -> Result<Self> {
        let mut command = Command::new("gpukit");
        command.args(["agent", "--socket-path", SOCKET]);
        command.args(["--health-probe-interval=200ms", "--health-quiet-period=1s"]);
        let log = File::create(scratch("agent").join("log"))?;
        let agent = Self(command.stderr(log).spawn()?);
        eventually("the agent answers", || ask("/health").is_some());
        Ok(agent)
    }
}

fn ask(route: &str) -> Option<String> {
    let outcome = run("gpukit", &["raw", "-s", SOCKET, "-u", route]);
    outcome.succeeded().then_some(outcome.stdout)
}

fn count(directory: String) -> usize {
    fs::read_dir(directory).into_iter().flatten().count()
}

pub(super) struct Usage {
    mounts: usize,
    files: BTreeSet<String>,
    processes: usize,
    /// These three are of the agent and its children together.
    descriptors: usize,
    threads: usize,
    memory_kb: usize,
}

impl Usage {
    /// Fails if the agent has ended. It is measured once it has followed the driver.
    pub(super) fn at_rest(agent: &mut Agent) -> Result<Self> {
        if let Some(status) = agent.0.try_wait()? {
            return Err(format!("the agent has ended: {status}").into());
        }
        eventually("the agent finds all GPUs healthy", || {
            run("gpukit", &["health"]).succeeded() && ask("/metrics").is_some()
        });
        thread::sleep(SAMPLING);
        // What is held for a moment is missing from some sample. What has leaked is in all.
        let mut least = Self::now(agent.0.id());
        for _ in 0..SAMPLES {
            thread::sleep(SAMPLING / SAMPLES / 2);
            let now = Self::now(agent.0.id());
            least = Self {
                mounts: least.mounts.min(now.mounts),
                files: &least.files & &now.files,
                processes: least.processes.min(now.processes),
                descriptors: least.descriptors.min(now.descriptors),
                threads: least.threads.min(now.threads),
                memory_kb: least.memory_kb.min(now.memory_kb),
            };
        }
        Ok(least)
    }

    fn now(agent: u32) -> Self {
        let names = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let pids: Vec<u32> = pids.collect();
        let field = |pid: u32, name: &str| -> usize {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            let rest = status.lines().find_map(|line| line.strip_prefix(name));
            let number = rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok());
            number.unwrap_or(0)
        };
        let is_agents = |pid: &&u32| **pid == agent || field(**pid, "PPid:") == agent as usize;
        let sum = |amount: &dyn Fn(u32) -> usize| -> usize {
            pids.iter().filter(is_agents).map(|pid| amount(*pid)).sum()
        };
        // Generations have ever higher numbers, so only how many there are is compared.
        let files = sh(&format!("find {DIRECTORIES} 2>/dev/null || true")).ok();
        let mut names = BTreeSet::new();
        for file in files.lines() {
            let mut name = file.replace(|c: char| c.is_ascii_digit(), "");
            while !names.insert(name.clone()) {
                name.push('+');
            }
        }
        Self {
            mounts: read("/proc/self/mountinfo").lines().count(),
            files: names,
            processes: pids.len(),
            descriptors: sum(&|pid| count(format!("/proc/{pid}/fd"))),
            threads: sum(&|pid| field(pid, "Threads:")),
            memory_kb: sum(&|pid| field(pid, "RssAnon:")),
        }
    }

    pub(super) fn leaks_since(&self, first: &Self) -> Vec<String> {
        let amounts = [
            ("mounts", first.mounts, self.mounts, 0),
            ("processes", first.processes, self.processes, 0),
            ("descriptors", first.descriptors, self.descriptors, 0),
            // Its pool keeps idle threads for some seconds.
            ("threads", first.threads, self.threads, 2),
            ("kB", first.memory_kb, self.memory_kb, MEMORY_SLACK_KB),
        ];
        let grown = (amounts.into_iter()).filter(|(_, was, is, slack)| *is > was + slack);
        let mut leaks: Vec<_> = grown
            .map(|(what, was, is, _)| format!("a leak: {was} {what} have become {is}"))
            .collect();
        // The records of the last few containers stay until the next start.
        let is_recent = |name: &&String| name.contains("/grants") && !name.ends_with("++++++++");
        let new = self.files.difference(&first.files);
        let new: Vec<_> = new.filter(|name| !is_recent(name)).take(10).collect();
        if !new.is_empty() {
            leaks.push(format!("a leak of files, here without digits: {new:?}"));
        }
        leaks
    }
}

impl Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} mounts, {} files, {} processes; the agent has {} descriptors, {} threads and {} kB",
            self.mounts,
            self.files.len(),
            self.processes,
            self.descriptors,
            self.threads,
            self.memory_kb
        )
    }
}
