//! Running a test's body inside `testbed/sandbox`.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{self, Command};
use std::{env, thread};

use gpukit_sim::must;

use crate::product::PROGRAMS_VARIABLE;
use crate::testbed::{PARTS_VARIABLE, cache, script};
use crate::{Outcome, Part, build_product, install_product};

/// Tells the copy of a test inside a sandbox which of its calls of `sandboxed` to run.
const CALL_VARIABLE: &str = "GPUKIT_E2E_CALL";
/// Shows that the body ran: a test filter that matches nothing also exits with success.
const FINISHED: &str = "the sandboxed body finished";
const TIME_LIMIT_SECONDS: &str = "900";

/// What a sandbox offers.
#[derive(Clone, Debug)]
pub struct Sandbox {
    parts: Vec<Part>,
    settings: Vec<(&'static str, String)>,
    product: bool,
    installs_product: bool,
}

impl Sandbox {
    /// The machine's cgroups, the distribution's runc, and the product in `/usr/bin`.
    pub fn plain() -> Self {
        Self {
            parts: vec![Part::Base],
            settings: Vec::new(),
            product: true,
            installs_product: true,
        }
    }

    fn set(mut self, variable: &'static str, value: impl Into<String>) -> Self {
        self.settings.push((variable, value.into()));
        self
    }

    pub fn needs(mut self, part: Part) -> Self {
        self.parts.push(part);
        self
    }

    /// Puts the containerd and Docker of `Bookworm`, `Trixie` or `Forky` in `PATH`.
    pub fn suite(self, suite: Part) -> Self {
        self.needs(suite).set("TESTBED_SUITE", suite.name())
    }

    /// Makes `runc` that of `Bookworm` (1.1.5) or `Conda` (1.4).
    pub fn runc(self, source: Part) -> Self {
        self.needs(source).set("TESTBED_RUNC", source.name())
    }

    /// Puts podman and crun in `PATH`.
    pub fn podman(self) -> Self {
        self.needs(Part::Conda).needs(Part::Crun)
    }

    /// For a [`Cluster`](crate::Cluster) on that suite's containerd. The node has systemd, and the
    /// product only as an image.
    pub fn kubernetes(self, suite: Part) -> Self {
        let sandbox = self.suite(suite).systemd().needs(Part::Kubernetes);
        Self {
            installs_product: false,
            ..sandbox
        }
    }

    /// A fresh Debian system in place of this machine's, with systemd, and the product not installed.
    pub fn clean_root(self) -> Self {
        let root = cache().join(Part::Clean.name()).display().to_string();
        Self {
            installs_product: false,
            ..self.needs(Part::Clean).set("TESTBED_ROOT", root).systemd()
        }
    }

    /// Mounts only cgroup2.
    pub fn cgroup_v2(self) -> Self {
        self.set("TESTBED_CGROUP", "v2")
    }

    /// Makes systemd PID 1.
    pub fn systemd(self) -> Self {
        self.needs(Part::Tools).set("TESTBED_INIT", "systemd")
    }

    /// Neither builds the product nor installs it.
    pub fn without_product(self) -> Self {
        Self {
            product: false,
            ..self
        }
    }

    /// Fetches and builds what is needed, and returns a command that enters the sandbox as root.
    /// Add `NAME=VALUE` arguments if need be, and then the program to run there.
    pub fn command(&self) -> Result<Command, String> {
        self.parts.iter().try_for_each(|part| part.get())?;
        let assignment =
            |name: &str, value: OsString| OsString::from_iter([name.into(), "=".into(), value]);
        let parts: Vec<String> = self.parts.iter().map(|part| part.name()).collect();
        let mut command = Command::new("env");
        if !rustix::process::geteuid().is_root() {
            command.args(["sudo", "env"]);
        }
        command.arg(assignment("TESTBED_CACHE", cache().into()));
        command.arg(assignment(PARTS_VARIABLE, parts.join(" ").into()));
        command.args(
            self.settings
                .iter()
                .map(|(name, value)| assignment(name, value.into())),
        );
        if self.product {
            command.arg(assignment(PROGRAMS_VARIABLE, build_product().into()));
        }
        command.arg(script("sandbox")).arg("env");
        Ok(command)
    }
}

/// Runs `body` as root in a fresh sandbox, by starting the current test again there.
///
/// A test may call this several times, as in a loop over layouts. Whatever it does outside the
/// bodies is repeated in each sandbox, and must lead to the same calls.
#[track_caller]
pub fn sandboxed(sandbox: Sandbox, body: impl FnOnce()) {
    thread_local!(static CALLS: Cell<u32> = const { Cell::new(0) });
    let call = CALLS.replace(CALLS.get() + 1).to_string();
    match env::var(CALL_VARIABLE) {
        Ok(wanted) if wanted == call => {
            if sandbox.product && sandbox.installs_product {
                install_product("/usr/bin");
            }
            body();
            println!("{FINISHED}");
            process::exit(0);
        }
        Ok(_) => {}
        Err(_) => start_again(&sandbox, &call),
    }
}

#[track_caller]
fn start_again(sandbox: &Sandbox, call: &str) {
    let thread = thread::current();
    let test = thread.name().unwrap_or_default();
    let mut command = match sandbox.command() {
        Ok(command) => command,
        Err(reason) => {
            assert!(
                env::var("CI").as_deref() != Ok("true"),
                "{test} cannot run: {reason}"
            );
            // Unlike eprintln!, this is shown for a test that passes.
            return must(
                "stderr",
                writeln!(io::stderr(), "{test} CANNOT RUN: {reason}"),
            );
        }
    };
    command.arg(format!("{CALL_VARIABLE}={call}")).args([
        "timeout",
        "--verbose",
        TIME_LIMIT_SECONDS,
    ]);
    command
        .arg(must("the test executable", env::current_exe()))
        .args(["--exact", test, "--include-ignored", "--nocapture"]);
    let outcome = Outcome::of(&mut command);
    print!("{}", outcome.stdout);
    eprint!("{}", outcome.stderr);
    assert!(
        outcome.succeeded() && outcome.stdout.contains(FINISHED),
        "failed in sandbox {call} of this test: {sandbox:?}"
    );
}
