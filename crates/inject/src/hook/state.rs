//! Finds the container's root, from where a hook runs or from the state that it is handed.

use std::cell::OnceCell;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use gpukit_config::Effective;
use gpukit_config::location::Location;
use gpukit_linux::Root;
use gpukit_linux::file::{self, MIB};
use gpukit_linux::process::Proc;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use rustix::fs::{CWD, PROC_SUPER_MAGIC, fstatfs, readlinkat};
use serde::Deserialize;

use crate::oci::Bundle;

/// For the state and for config.json. Both carry annotations, and so can be large.
const MAX_SIZE: u64 = 64 * MIB;
const REMEDY: &str = "run this as an OCI hook, or name a state file with --container-spec";

#[derive(Deserialize)]
pub struct State {
    #[serde(default)]
    pub id: Option<String>,
    /// gVisor says -1.
    #[serde(default)]
    pid: i64,
    #[serde(default)]
    pub bundle: PathBuf,
    /// crun's addition to the standard.
    #[serde(default)]
    root: PathBuf,
}

#[derive(Deserialize)]
struct Config {
    root: ConfigRoot,
}

#[derive(Deserialize)]
struct ConfigRoot {
    path: PathBuf,
}

impl State {
    pub fn pid(&self) -> Option<u32> {
        self.pid.try_into().ok().filter(|pid| *pid > 0)
    }

    /// Only one value is read, so a runtime that keeps the pipe open cannot hang us.
    pub fn from_stdin() -> Result<Self> {
        Self::parse(std::io::stdin().lock().take(MAX_SIZE))
    }

    fn parse(input: impl Read) -> Result<Self> {
        Self::deserialize(&mut serde_json::Deserializer::from_reader(input)).map_err(|error| {
            Problem::invalid(error, REMEDY).within("cannot read the container's state")
        })
    }
}

/// One call of a hook. Its state can be read only once, and is not read unless it is needed.
pub(super) struct Invocation<'a> {
    state_file: Option<&'a Path>,
    state: OnceCell<Result<State>>,
    effective: OnceCell<Effective>,
}

impl<'a> Invocation<'a> {
    pub(super) fn new(state_file: Option<&'a Path>) -> Self {
        Self {
            state_file,
            state: OnceCell::new(),
            effective: OnceCell::new(),
        }
    }

    pub(super) fn effective(&self) -> &Effective {
        self.effective.get_or_init(|| Location::find(None).load())
    }

    pub(super) fn state(&self) -> Result<&State> {
        let state = self.state.get_or_init(|| match self.state_file {
            Some(file) => State::parse(&*file::read(file, MAX_SIZE).remedy(REMEDY)?),
            None => State::from_stdin(),
        });
        state.as_ref().map_err(Problem::clone)
    }

    pub(super) fn bundle(&self) -> Result<Bundle> {
        Bundle::read(&self.state()?.bundle).or_else(|problem| {
            let named = (problem.kind == ErrorKind::NotFound).then(runtimes_bundle);
            Bundle::read(&named.flatten().ok_or(problem)?)
        })
    }

    pub(super) fn open_root(&self) -> Result<Root> {
        // runc can take 10 ms to write the state, but it starts the hook in the container's root.
        // So the working directory is used where it is sure to be that root. One sign is that our
        // /proc is still the runtime's, as it is until the root is switched.
        if self.state_file.is_none()
            && !is_of_our_pid_namespace(CWD, "/proc/self")
            && let Some(root) = working_directory()
            // crun runs hooks in the bundle, which may also be the root. It can die of SIGPIPE if
            // the state is not read.
            && root.find("/config.json").is_err()
        {
            return Ok(root);
        }
        open(self.state()?).or_else(|problem| working_directory().ok_or(problem))
    }
}

/// The bundle on the command line of the runtime that has started this hook. crun gives its working
/// directory as the bundle, which under rootless podman's `--userns nomap` is `/`.
fn runtimes_bundle() -> Option<PathBuf> {
    let proc = Proc::here();
    let line = proc.read(proc.parent().ok()?.id.pid, "cmdline").ok()??;
    let mut words = line.split('\0').skip_while(|word| *word != "--bundle");
    words.nth(1).map(PathBuf::from)
}

fn open(state: &State) -> Result<Root> {
    let remedy = "let the container's root user read the bundle and reach its root";
    let mut path = state.root.clone();
    if path.as_os_str().is_empty() {
        if state.bundle.as_os_str().is_empty() {
            return Err(Problem::invalid(
                "the container's state names no bundle",
                REMEDY,
            ));
        }
        let file = state.bundle.join("config.json");
        let config = serde_json::from_slice(&file::read(&file, MAX_SIZE).remedy(remedy)?);
        let config: Config = (config.remedy("give the bundle a valid OCI config with a root.path"))
            .map_err(|problem| problem.within(file.display()))?;
        path = config.root.path;
    }
    Root::open_image(state.bundle.join(path)).remedy(remedy)
}

/// The working directory, if it is the container's root: it then has a /proc of its own, of our PID
/// namespace. In a user namespace we may not be able to read the bundle, and this is the only way.
fn working_directory() -> Option<Root> {
    // Open it by its path if we may, as runc will, since an earlier hook may have mounted something
    // over it.
    let root = std::env::current_dir().and_then(Root::open_image);
    let root = root.or_else(|_| Root::open_image(".")).ok()?;
    let proc = root.find("/proc").ok()?;
    let is_the_containers = fstatfs(&proc).ok()?.f_type == PROC_SUPER_MAGIC
        && rustix::fs::stat("/proc").ok()?.st_dev != proc.stat.st_dev
        && is_of_our_pid_namespace(&proc, "self");
    is_the_containers.then_some(root)
}

/// `link` is the link `self` in a /proc. The /proc of an outer PID namespace shows another PID
/// there.
fn is_of_our_pid_namespace(directory: impl AsFd, link: &str) -> bool {
    let pid = std::process::id().to_string();
    readlinkat(directory, link, Vec::new()).is_ok_and(|target| target.as_bytes() == pid.as_bytes())
}
