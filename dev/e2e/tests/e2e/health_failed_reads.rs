//! No failed `open` or `read` clears a fault, on disk or in a report.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpukit_e2e::*;
use gpukit_node::faults::{DIRECTORY, fatal};

use crate::health_common::*;

/// Long enough for a few probes.
const WATCH: Duration = Duration::from_millis(250);

/// A node whose one GPU has a fault that only the ledger remembers.
struct Faulty {
    ledger: String,
    reasons: Vec<String>,
}

impl Faulty {
    fn new() -> Self {
        let node = Node::default().with_gpus(1).install();
        node.raise_xid(0, 48, None);
        Agent::start(FAST).reaches(&["0 unhealthy reset-gpu"]);
        write("/dev/kmsg", "");
        Self {
            ledger: read(LEDGER),
            reasons: Self::recorded(),
        }
    }

    fn recorded() -> Vec<String> {
        fatal()
            .unwrap()
            .into_iter()
            .map(|fault| fault.reason)
            .collect()
    }

    fn reset(&self) {
        write(LEDGER, &self.ledger);
    }

    fn check(&self, point: &str, reports: &[Value]) {
        let recorded = Self::recorded();
        assert!(
            !recorded.is_empty() && recorded.starts_with(&self.reasons),
            "{point}: {recorded:?}"
        );
        for report in reports {
            let devices = report["devices"].as_array().unwrap();
            assert!(
                devices.iter().all(|gpu| gpu["state"] == "unhealthy"),
                "{point}: {report:#}"
            );
            assert!(
                !devices.is_empty() || !report["problem"].is_null(),
                "{point}: {report:#}"
            );
        }
    }
}

/// The stand-in for NVML reads its own state for each query, which the real library does not.
fn is_the_products(read: &FileRead) -> bool {
    !read.path.starts_with("/.testbed")
        || ["boot_id", "kmsg"]
            .iter()
            .any(|name| read.path.ends_with(name))
}

fn ask_agent() -> Option<Value> {
    let (mut stream, mut reply) = (UnixStream::connect(SOCKET).ok()?, String::new());
    stream.write_all(b"GET /health HTTP/1.0\r\n\r\n").ok()?;
    stream.read_to_string(&mut reply).ok()?;
    serde_json::from_str(reply.split_once("\r\n\r\n")?.1).ok()
}

/// What an agent reports from its start until a few probes later.
fn watch_agent() -> Vec<Value> {
    let mut command = Command::new("gpukit");
    command
        .args(["agent", "--health-probe-interval", "100ms"])
        .stderr(Stdio::null());
    let mut agent = Background(command.spawn().unwrap());
    let (mut reports, mut end) = (Vec::new(), Instant::now() + Duration::from_secs(60));
    while Instant::now() < end && agent.0.try_wait().unwrap().is_none() {
        let report = ask_agent()
            .filter(|report| !report["problem"].to_string().contains("not answered yet"));
        reports.extend(report);
        if !reports.is_empty() {
            end = end.min(Instant::now() + WATCH);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    reports
}

/// Fails each of the agent's calls on the files that tell of faults in turn, and on other files
/// either each call or the first. An agent's run takes long, so the errors take turns too.
fn fail_the_agents_calls(with_repeats: bool) {
    let node = Faulty::new();
    let tells_of_faults = |path: &Path| {
        path.starts_with(DIRECTORY) || path.ends_with("boot_id") || path.ends_with("kmsg")
    };
    let errors = [Errno::EIO, Errno::EACCES, Errno::EMFILE]
        .into_iter()
        .cycle();
    for (turn, errno) in errors.enumerate() {
        node.reset();
        let (mut seen, mut calls, mut failed) = (HashSet::new(), 0.., None);
        let fail = |read: &FileRead| {
            let is_first = seen.insert((read.path.clone(), read.is_open));
            let wanted =
                is_the_products(read) && (with_repeats || is_first || tells_of_faults(&read.path));
            (wanted && calls.next() == Some(turn)).then(|| {
                failed = Some(format!("{errno} for {read:?}"));
                errno
            })
        };
        let reports = with_failed_reads(fail, watch_agent);
        let Some(point) = failed else {
            assert!(turn > 80, "only {turn} calls were seen");
            assert_eq!(faults(reports.last().unwrap()), ["0 unhealthy reset-gpu"]);
            return;
        };
        node.check(&point, &reports);
    }
}

#[test]
fn no_failed_read_of_the_agent_clears_a_fault() {
    sandboxed(Sandbox::plain(), || fail_the_agents_calls(false));
}

#[test]
#[ignore = "it takes five minutes, mostly in the search for the driver"]
fn no_failed_repeat_of_a_read_of_the_agent_clears_a_fault() {
    sandboxed(Sandbox::plain(), || fail_the_agents_calls(true));
}

#[test]
fn no_failed_read_of_the_health_command_clears_a_fault() {
    sandboxed(Sandbox::plain(), || {
        let node = Faulty::new();
        let check = |point: &str, outcome: Outcome| {
            assert_eq!(outcome.code, Some(1), "{point}: {outcome:?}");
            node.check(
                point,
                &Vec::from_iter(serde_json::from_str(&outcome.stdout)),
            );
            assert_eq!(read(LEDGER), node.ledger, "{point}");
        };
        let body = || run("gpukit", &["health", "--json"]);
        let (runs, undisturbed) = at_each_read(is_the_products, || node.reset(), body, check);
        assert!(runs > 20, "{runs}");
        assert!(undisturbed.stdout.contains("XID 48"));
    });
}

#[test]
fn an_xid_is_not_lost_while_the_ledger_or_the_kernel_log_cannot_be_read() {
    for (name, failures) in [("ledger.json", 3), ("boot_id", 3), ("kmsg", 2)] {
        sandboxed(Sandbox::plain(), || {
            let node = Node::default().with_gpus(2).install();
            node.raise_xid(0, 48, None);
            run("gpukit", &["health", "clear"]).ok();
            node.raise_xid(1, 95, None);
            let mut failures = 0..failures;
            let fail = |read: &FileRead| {
                (read.is_open && read.path.ends_with(name) && failures.next().is_some())
                    .then_some(Errno::EMFILE)
            };
            with_failed_reads(fail, || {
                Agent::start(FAST).reaches(&["1 unhealthy reset-gpu"])
            });
            assert_eq!(Faulty::recorded().len(), 1, "{name}");
        });
    }
}
