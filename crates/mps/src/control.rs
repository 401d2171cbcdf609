//! Gives commands to a daemon, through the driver's own program.

use std::time::Duration;

use gpukit_linux::file::{self, KIB};
use gpukit_linux::host::Host;
use gpukit_linux::program;
use gpukit_model::inventory::Driver;
use gpukit_model::text::printable;
use gpukit_model::{Problem, Remedy, Result};

use crate::daemon::{Daemon, PIPE_VARIABLE};
use crate::spec::Spec;

pub(crate) const PROGRAM: &str = "nvidia-cuda-mps-control";
pub(crate) const LOG: &str = "log/control.log";
/// The log is in memory, and every command adds to it.
const MAX_LOG: u64 = 512 * KIB;
const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Control<'a> {
    pub(crate) daemon: &'a Daemon,
    pub(crate) driver: &'a Driver,
}

impl Control<'_> {
    /// Returns the words of the answers. The program succeeds even if the daemon refuses a command.
    pub(crate) fn ask(&self, commands: &str) -> Result<Vec<String>> {
        let (daemon, root) = (self.daemon, self.daemon.root.inside());
        let source = &self.driver.program(PROGRAM)?.source;
        let mut command = Host::likeliest().command(self.driver.roots.file_on_host(source));
        command.env(PIPE_VARIABLE, daemon.beneath(root, "admin"));
        let output = program::output_for(&format!("{commands}\n"), &mut command, TIMEOUT);
        let output = output
            .remedy(daemon.see_log())
            .map_err(|why| why.within("its MPS daemon does not answer"))?;
        let said = file::decode(&output.stdout);
        match output.status.success() {
            true => Ok(said.split_whitespace().map(str::to_owned).collect()),
            false => Err(Problem::new(
                format!("its MPS daemon does not answer: {}", printable(said.trim())),
                daemon.see_log(),
            )),
        }
    }

    /// They count for the next server.
    pub(crate) fn set_limits(&self, spec: &Spec) -> Result<()> {
        let (mut commands, mut expected) = (Vec::new(), Vec::new());
        for (ordinal, mib) in spec.memory_limits() {
            commands.push(format!(
                "set_default_device_pinned_mem_limit {ordinal} {mib}M"
            ));
            commands.push(format!("get_default_device_pinned_mem_limit {ordinal}"));
            expected.push(vec![format!("{mib}M"), format!("{}G", mib / 1024)]);
        }
        // A percentage is printed as it is set.
        let percent = spec.thread_percent.unwrap_or(100);
        commands.push(format!("set_default_active_thread_percentage {percent}"));
        expected.push(vec![format!("{percent}.0")]);
        let answers = self.ask(&commands.join("\n"))?;
        if expected
            .iter()
            .all(|forms| forms.iter().any(|form| answers.contains(form)))
        {
            return Ok(());
        }
        let cause = format!(
            "its MPS daemon has not taken the limits: {}",
            printable(&answers.join(" "))
        );
        Err(Problem::new(cause, self.daemon.see_log()))
    }

    /// The pids that answer a command.
    pub(crate) fn pids(&self, command: &str) -> Result<Vec<u32>> {
        Ok(self
            .ask(command)?
            .iter()
            .map_while(|word| word.parse().ok())
            .collect())
    }
}

impl Daemon {
    /// The pids of its clients.
    pub fn clients(&self, driver: &Driver) -> Result<Vec<u32>> {
        let (control, mut clients) = (
            Control {
                daemon: self,
                driver,
            },
            Vec::new(),
        );
        if self.is_running()? {
            for server in control.pids("get_server_list")? {
                clients.extend(control.pids(&format!("get_client_list {server}"))?);
            }
        }
        Ok(clients)
    }

    pub(crate) fn see_log(&self) -> String {
        format!(
            "see {} on the node",
            self.beneath(&self.root.on_host, LOG).display()
        )
    }

    /// The last line of the log that has one of these words, or else its last line. Lines start with
    /// the time and the pid in brackets.
    pub(crate) fn last_words(&self, words: &[&str]) -> String {
        let log = file::read_text(self.path(LOG), 16 * MAX_LOG).unwrap_or_default();
        let line = words
            .iter()
            .find_map(|word| log.lines().rfind(|line| line.contains(word)));
        let line = line
            .or(log.lines().last())
            .unwrap_or("it has logged nothing");
        printable(line.split_once("] ").map_or(line, |(_, text)| text))
    }

    /// The daemon keeps the file open, so it is emptied in place. This only saves room.
    pub(crate) fn trim_log(&self) {
        let path = self.path(LOG);
        if path.metadata().is_ok_and(|file| file.len() > MAX_LOG) {
            let _ = std::fs::copy(&path, path.with_extension("log.1"));
            let _ = std::fs::write(&path, "");
        }
    }
}
