//! What the tests of health share.

use std::fs::File;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use gpukit_e2e::*;

pub(crate) const LEDGER: &str = "/var/lib/gpukit/health/ledger.json";
pub(crate) const SOCKET: &str = "/run/gpukit/api.sock";
pub(crate) const FAST: &str = "--health-probe-interval 200ms --health-quiet-period 2s";

/// Killed when dropped, as by a crash.
pub(crate) struct Background(pub(crate) Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(crate) struct Agent {
    pub(crate) process: Background,
    socket: String,
}

impl Agent {
    pub(crate) fn start(flags: &str) -> Self {
        Self::start_at(SOCKET, flags, &[])
    }

    /// Returns once the driver has answered or failed.
    pub(crate) fn start_at(socket: &str, flags: &str, env: &[(&str, &str)]) -> Self {
        let log = File::options()
            .create(true)
            .append(true)
            .open("/run/agent.log");
        let mut command = Command::new("gpukit");
        command
            .args(["agent", "-s", socket])
            .args(flags.split_whitespace());
        command.envs(env.iter().copied()).stderr(log.unwrap());
        let agent = Self {
            process: Background(command.spawn().unwrap()),
            socket: socket.into(),
        };
        eventually("the agent has probed the driver", || {
            let outcome = run("gpukit", &["raw", "-s", socket, "-u", "/health"]);
            outcome.succeeded() && !outcome.stdout.contains("not answered yet")
        });
        agent
    }

    pub(crate) fn get(&self, uri: &str) -> String {
        run("gpukit", &["raw", "-s", &self.socket, "-u", uri]).ok()
    }

    pub(crate) fn report(&self) -> Value {
        serde_json::from_str(&self.get("/health")).unwrap()
    }

    /// Waits until [`faults`] gives `expected`, and returns that report.
    #[track_caller]
    pub(crate) fn reaches(&self, expected: &[&str]) -> Value {
        let deadline = Instant::now() + Duration::from_secs(40);
        loop {
            let report = self.report();
            if faults(&report) == expected {
                return report;
            }
            assert!(
                Instant::now() < deadline,
                "expected {expected:?}, not {:?}: {report:#}",
                faults(&report)
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    pub(crate) fn awaits_event(&self, words: &str) {
        eventually(words, || {
            self.report()["events"].to_string().contains(words)
        });
    }
}

/// `INDEX STATE ACTION` for each device that is not healthy.
pub(crate) fn faults(report: &Value) -> Vec<String> {
    let devices = report["devices"].as_array().unwrap().iter();
    let describe = |device: &Value| {
        ["index", "state", "action"]
            .map(|key| device[key].as_str().unwrap_or("-"))
            .join(" ")
    };
    devices
        .filter(|device| device["state"] != "healthy")
        .map(describe)
        .collect()
}

/// The report of `gpukit health`, whose exit code must agree with it.
#[track_caller]
pub(crate) fn health() -> Value {
    let outcome = run("gpukit", &["health", "--json"]);
    let report: Value =
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    let is_sound = report["problem"].is_null() && !faults(&report).concat().contains("unhealthy");
    assert_eq!(outcome.code, Some(i32::from(!is_sound)), "{outcome:?}");
    report
}

/// The processes that have NVML loaded.
pub(crate) fn nvml_users() -> Vec<u32> {
    let names = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| entry.file_name());
    let maps = |pid: &u32| std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let pids = names.filter_map(|name| name.to_str()?.parse().ok());
    pids.filter(|pid| maps(pid).contains("libnvidia-ml"))
        .collect()
}
