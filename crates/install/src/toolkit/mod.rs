//! An install directory: its generations, and the link `toolkit` that names the one in use.
//!
//! ```text
//! toolkit -> .gpukit/generations/7    relative, so that a pod and its host read it alike
//! .gpukit/generations/6, 7
//! .gpukit/replaced                    a toolkit of NVIDIA's that was taken over
//! .gpukit/journal.json, overrides.json, and two locks
//! ```

pub mod config;
mod generation;
pub mod overrides;
mod switch;

use std::path::{Path, PathBuf};
use std::time::Duration;

use gpukit_config::Config;
use gpukit_config::location::{INSTALLED_PATH, Location};
use gpukit_linux::host::Host;
use gpukit_linux::installed::{self, GENERATIONS, LINK};
use gpukit_linux::program;
use gpukit_model::Result;
use serde::Serialize;

use self::generation::Generation;
pub use self::switch::Wanted;
use crate::lock::{self, Lock};
use crate::package;
use crate::target::Target;

pub const DEFAULT_DIRECTORY: &str = gpukit_config::location::DEFAULT_INSTALL_DIRECTORY;
pub const RUNTIME: &str = gpukit_model::programs::RUNTIME;
pub const HOOK: &str = gpukit_model::programs::PRESTART_HOOKS[0];

/// A repair that is under way may be waiting for an engine.
const CHANGE_WAIT: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Toolkit {
    /// The install directory, as this process sees it.
    pub directory: PathBuf,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Status {
    pub path: PathBuf,
    pub config: PathBuf,
    /// Whether these are the programs of the deb or the rpm, which have no generations.
    pub packaged: bool,
    /// `None` if no generation is in use; `faults` then says why.
    pub current: Option<Release>,
    /// What a rollback would bring back.
    pub previous: Option<Release>,
    /// Empty if it is intact.
    pub faults: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Release {
    pub generation: u64,
    pub version: String,
}

impl Toolkit {
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
        }
    }

    /// The package's programs. The directory then holds only the journal and the locks.
    pub(crate) fn of_package() -> Self {
        Self::at(package::STATE)
    }

    pub fn is_packaged(&self) -> bool {
        self.directory == Path::new(package::STATE)
    }

    /// gpukit's toolkits on a host: in the usual directory, behind
    /// an engine's handlers or the hook in `PATH`, and around the running program.
    pub fn all(host: impl Into<Host>) -> Vec<Self> {
        let host = &host.into();
        let states = Target::detect(host).into_iter();
        let states = states.filter_map(|target| target.state().ok());
        let programs = states.flat_map(|state| state.handlers.into_values().flatten());
        let mut toolkits = vec![Path::new(DEFAULT_DIRECTORY).join(LINK)];
        toolkits.extend(programs.filter_map(|path| Some(Path::new(&path).parent()?.to_owned())));
        let resolve = |path: &Path| host.resolve(path);
        toolkits.extend(program::SYSTEM_DIRECTORIES.iter().filter_map(|directory| {
            installed::toolkit_of(&resolve(&Path::new(directory).join(HOOK))?)
        }));
        toolkits.extend(installed::toolkit());

        let mut found = Vec::new();
        for directory in toolkits.iter().filter_map(|path| resolve(path.parent()?)) {
            let toolkit = Self::at(host.seen(directory));
            if toolkit.is_installed() && !found.contains(&toolkit) {
                found.push(toolkit);
            }
        }
        found
    }

    /// The directory that engines name.
    pub fn path(&self) -> PathBuf {
        match self.is_packaged() {
            true => package::PROGRAMS.into(),
            false => self.directory.join(LINK),
        }
    }

    /// The config that its programs read.
    pub fn config_path(&self) -> PathBuf {
        self.config_location().path
    }

    /// Whether gpukit has installed here, whatever has become of that since.
    pub fn is_installed(&self) -> bool {
        self.is_packaged() || !self.numbers().is_empty() || self.linked().is_some()
    }

    /// Whether an uninstall would find anything here, as after an install that failed.
    pub fn has_traces(&self) -> bool {
        self.is_installed() || self.state().exists()
    }

    /// Whether `toolkit` is another installer's.
    pub(crate) fn is_foreign(&self) -> bool {
        self.linked().is_none() && self.path().is_dir()
    }

    /// Reads both executables whole.
    pub fn status(&self) -> Status {
        if self.is_packaged() {
            return package::status();
        }
        let current = self.current();
        let mut faults = match &current {
            Some(generation) => (self.overrides().and_then(|keys| generation.faults(&keys)))
                .unwrap_or_else(|problem| vec![problem.cause]),
            None if self.is_foreign() => vec!["it holds another installer's toolkit".to_owned()],
            None if self.path().is_dir() => vec!["its manifest is missing or damaged".to_owned()],
            None => vec!["it is missing".to_owned()],
        };
        let location = self.config_location();
        if !location.is_installed_copy() {
            faults.extend(location.load().intact().err().map(|problem| problem.cause));
        }
        let release = |generation: Generation| Release {
            generation: generation.number,
            version: generation.manifest.version,
        };
        Status {
            path: self.path(),
            config: self.config_path(),
            packaged: false,
            current: current.map(release),
            previous: self.previous().map(release),
            faults,
        }
    }

    /// Every path whose change may mean damage.
    pub fn watched(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.path(), self.config_path(), self.overrides_path()];
        paths.extend(self.current().iter().flat_map(Generation::paths));
        paths
    }

    /// The low-level runtimes of the last install, be it NVIDIA's.
    pub fn runtimes(&self) -> Option<Vec<String>> {
        if let Some(current) = self.current() {
            return Some(Config::parse(&current.manifest.config).ok()?.runtimes);
        }
        let own = self.path().join(INSTALLED_PATH);
        let loaded = Location::find(Some(&own)).load();
        let is_known = loaded.intact().is_ok() || !loaded.config.has_default_runtimes();
        Some(loaded.config.runtimes).filter(|runtimes| is_known && !runtimes.is_empty())
    }

    /// Keeps other installers away, for as long as this one runs.
    pub fn own(&self) -> Result<Lock> {
        lock::exclude_rivals(&self.state().join("installer.lock"))
    }

    /// Hold this during each change. A daemon does not hold it while it waits.
    pub fn lock(&self) -> Result<Lock> {
        lock::acquire(&self.state().join("change.lock"), CHANGE_WAIT)
    }

    /// Whether a path, as an engine's config has it, is one of this toolkit's programs.
    pub fn holds(&self, program: &str) -> bool {
        if self.is_packaged() {
            return package::holds(program);
        }
        let directory = Path::new(program)
            .parent()
            .filter(|path| path.ends_with(LINK));
        directory.and_then(Path::parent).is_some_and(|directory| {
            directory == self.directory || program::is_same(directory, &self.directory)
        })
    }

    pub(crate) fn state(&self) -> PathBuf {
        match self.is_packaged() {
            true => self.directory.clone(),
            false => self.directory.join(".gpukit"),
        }
    }

    fn generation_directory(&self, number: u64) -> PathBuf {
        self.directory.join(link_target(number))
    }

    fn generation(&self, number: u64) -> Option<Generation> {
        Generation::open(number, self.generation_directory(number))
    }

    /// Those of all generations, finished or not, newest first.
    fn numbers(&self) -> Vec<u64> {
        let entries = self.directory.join(GENERATIONS).read_dir().into_iter();
        let names = entries.flatten().flatten().map(|entry| entry.file_name());
        let mut numbers: Vec<u64> = names
            .filter_map(|name| name.to_str()?.parse().ok())
            .collect();
        numbers.sort_by(|one, other| other.cmp(one));
        numbers
    }

    fn linked(&self) -> Option<u64> {
        let target = self.path().read_link().ok()?;
        target
            .strip_prefix(GENERATIONS)
            .ok()?
            .to_str()?
            .parse()
            .ok()
    }

    fn current(&self) -> Option<Generation> {
        self.generation(self.linked()?)
    }

    fn previous(&self) -> Option<Generation> {
        let current = self.linked()?;
        let older = self
            .numbers()
            .into_iter()
            .filter(|number| *number < current);
        older
            .filter_map(|number| self.generation(number))
            .find(Generation::has_its_programs)
    }
}

fn link_target(number: u64) -> PathBuf {
    Path::new(GENERATIONS).join(number.to_string())
}
