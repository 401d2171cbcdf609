//! Running programs.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use gpukit_sim::must;
use serde_json::Value;

/// How a program ended.
#[derive(Debug)]
#[must_use = "check it with ok() or fails()"]
pub struct Outcome {
    pub command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a program, found in `PATH`, to its end.
#[track_caller]
pub fn run(program: impl AsRef<OsStr>, arguments: &[&str]) -> Outcome {
    Outcome::of(Command::new(program).args(arguments))
}

/// Runs a shell script, which stops at its first failure.
#[track_caller]
pub fn sh(script: &str) -> Outcome {
    run("sh", &["-ec", script])
}

/// Waits up to a minute for something to become true.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn contents(mut file: File) -> String {
    let mut bytes = Vec::new();
    must(
        "output",
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)),
    );
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Outcome {
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        Self::with_input(command, "")
    }

    #[track_caller]
    pub fn with_input(command: &mut Command, input: &str) -> Self {
        Self::by(command, input, Command::status)
    }

    /// `run` starts the command and waits for it.
    #[track_caller]
    pub(crate) fn by(
        command: &mut Command,
        input: &str,
        run: impl FnOnce(&mut Command) -> std::io::Result<std::process::ExitStatus>,
    ) -> Self {
        // Not pipes: a container or daemon that outlives the command would hold them open.
        let [mut stdin, stdout, stderr] =
            [(); 3].map(|()| must("a temporary file", tempfile::tempfile()));
        must(
            "input",
            stdin
                .write_all(input.as_bytes())
                .and_then(|()| stdin.rewind()),
        );
        let share = |file: &File| must("output", file.try_clone());
        command
            .stdin(stdin)
            .stdout(share(&stdout))
            .stderr(share(&stderr));
        let status = run(command);
        Self {
            code: must(command.get_program(), status).code(),
            command: format!("{command:?}"),
            stdout: contents(stdout),
            stderr: contents(stderr),
        }
    }

    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    #[track_caller]
    fn require(&self, holds: bool, expectation: &str) {
        let Self {
            command,
            code,
            stdout,
            stderr,
        } = self;
        assert!(
            holds,
            "expected {expectation} from {command}\nexit code: {code:?}\nstdout: {stdout}\nstderr: {stderr}"
        );
    }

    /// Asserts success, and returns stdout without its final newline.
    #[track_caller]
    pub fn ok(&self) -> String {
        self.require(self.succeeded(), "success");
        self.stdout.trim_end_matches('\n').to_owned()
    }

    /// Asserts success, and parses stdout.
    #[track_caller]
    pub fn json(&self) -> Value {
        let value = serde_json::from_str(&self.ok());
        self.require(value.is_ok(), "JSON");
        value.unwrap_or_default()
    }

    /// Asserts a failure, not by a signal or a panic, whose stderr has each of `words`. Returns it.
    #[track_caller]
    pub fn fails(&self, words: &[&str]) -> String {
        let failed =
            self.code.is_some_and(|code| code != 0) && !self.stderr.contains("panicked at");
        self.require(failed, "a clean failure");
        for word in words {
            self.require(self.stderr.contains(word), &format!("{word:?} on stderr"));
        }
        self.stderr.clone()
    }
}
