//! A process of its own for NVML, whose calls can hang for ever and which keeps the driver in use
//! until it ends. The two sides exchange lines of JSON.

mod events;
mod sensors;
mod serve;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use gpukit_model::inventory::DriverSettings;
use gpukit_model::inventory::Inventory;
use gpukit_model::{Problem, Remedy, Result};
use serde::{Deserialize, Serialize};
pub use serve::serve;

use crate::Reading;
use crate::ledger::{Source, Xid};

/// The subcommand of `gpukit` that calls [`serve`].
pub const COMMAND: &str = "health-worker";

const LIMITS: &str = "raise the limits on processes and open files";

#[derive(Serialize, Deserialize)]
enum Request {
    Discover,
    /// Send XIDs from now on.
    Listen,
    Probe(Vec<String>),
}

#[derive(Serialize, Deserialize)]
enum Message {
    Inventory(Box<Inventory>),
    Listening,
    Readings(Vec<Reading>),
    Failed(Problem),
    /// The only one that is not an answer.
    Xid {
        address: String,
        instance: Option<u32>,
        code: u32,
    },
}

/// Killed when this is dropped, or when the thread that started it ends.
pub(crate) struct Worker {
    process: Child,
    answers: Receiver<Message>,
}

impl Worker {
    pub(crate) fn start(
        settings: &DriverSettings,
        mut on_xid: impl FnMut(Xid) + Send + 'static,
    ) -> Result<Self> {
        let settings = serde_json::to_string(settings).remedy("use paths that are UTF-8")?;
        // The same release, even after an upgrade has replaced the file.
        let mut process = Command::new("/proc/self/exe")
            .arg0("gpukit")
            .args([COMMAND, &settings])
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .remedy(LIMITS)
            .map_err(|problem| problem.within("cannot start a process for NVML"))?;
        let output = process.stdout.take().map(BufReader::new);
        let (sender, answers) = mpsc::channel();
        let worker = Self { process, answers };
        let source = Source::new_listener();
        spawn("nvml-messages", move || {
            let lines = output.into_iter().flat_map(|output| output.split(b'\n'));
            for line in lines.map_while(Result::ok) {
                match serde_json::from_slice(&line) {
                    Ok(Message::Xid {
                        address,
                        instance,
                        code,
                    }) => {
                        on_xid(Xid {
                            address,
                            instance,
                            code,
                            text: String::new(),
                            source,
                        });
                    }
                    Ok(answer) => _ = sender.send(answer),
                    // The library's own output.
                    Err(_) => {}
                }
            }
        })?;
        Ok(worker)
    }

    /// Changes nothing on the node.
    pub(crate) fn discover(&mut self, deadline: Instant) -> Result<Inventory> {
        match self.ask(&Request::Discover, deadline)? {
            Message::Inventory(inventory) => Ok(*inventory),
            _ => Err(crashed()),
        }
    }

    pub(crate) fn listen(&mut self, deadline: Instant) -> Result<()> {
        self.ask(&Request::Listen, deadline).map(drop)
    }

    pub(crate) fn probe(&mut self, gpus: Vec<String>, deadline: Instant) -> Result<Vec<Reading>> {
        match self.ask(&Request::Probe(gpus), deadline)? {
            Message::Readings(readings) => Ok(readings),
            _ => Err(crashed()),
        }
    }

    /// After an error the worker is of no more use, since the answer may still come.
    fn ask(&mut self, request: &Request, deadline: Instant) -> Result<Message> {
        if let (Some(input), Ok(json)) = (&mut self.process.stdin, serde_json::to_string(request)) {
            // If it has ended, so has its output, which is reported below.
            let _ = writeln!(input, "{json}");
        }
        match self
            .answers
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            Ok(Message::Failed(problem)) => Err(problem),
            Ok(answer) => Ok(answer),
            Err(RecvTimeoutError::Timeout) => Err(hangs()),
            Err(RecvTimeoutError::Disconnected) => Err(crashed()),
        }
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// Tells whether it has ended, which one that is stuck in the driver cannot.
    pub(crate) fn kill(&mut self) -> bool {
        let _ = self.process.kill();
        let deadline = Instant::now() + Duration::from_millis(200);
        while !self.has_ended() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        self.has_ended()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

pub(crate) fn hangs() -> Problem {
    Problem::new(
        "NVML hangs: it gave no answer in time",
        "see `dmesg | grep NVRM` and reset the GPUs or reboot; if they are only slow to wake, run \
         nvidia-persistenced",
    )
}

fn crashed() -> Problem {
    Problem::new(
        "the process that asks NVML has ended",
        "see `dmesg` for a crash or a lack of memory",
    )
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    (thread.map(drop).remedy(LIMITS)).map_err(|problem| problem.within("cannot start a thread"))
}
