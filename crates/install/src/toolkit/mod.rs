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
pub(crate) mod packaged;
pub(crate) mod place;
mod switch;

use std::path::{Path, PathBuf};
use std::time::Duration;

use gpukit_config::Config;
use gpukit_config::location::{INSTALLED_PATH, Location};
use gpukit_linux::host::Host;
use gpukit_linux::installed::{self, GENERATIONS, LINK};
use gpukit_linux::program;
use gpukit_model::{Problem, Result};
use serde::Serialize;

use self::generation::Generation;
pub use self::generation::{Fault, Wanted};
use crate::Run;
use crate::engine::{Handler, Request};
use crate::lock::{self, Lock};
use crate::target::Target;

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
    pub faults: Vec<Fault>,
    /// The remedy for its faults, which depends on who installed it.
    #[serde(skip)]
    pub reinstall: &'static str,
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
        Self::at(packaged::STATE)
    }

    pub fn is_packaged(&self) -> bool {
        self.directory == Path::new(packaged::STATE)
    }

    /// gpukit's toolkits on a host: in the usual directories, behind
    /// an engine's handlers or the hook in `PATH`, and around the running program.
    pub fn all(host: &Host) -> Vec<Self> {
        let targets = Target::detect(host);
        let states: Vec<_> = targets.iter().flat_map(Target::state).collect();
        let programs = states.iter().flat_map(|state| state.programs());
        let mut toolkits = Vec::from(place::DIRECTORIES.map(|path| Path::new(path).join(LINK)));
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

    /// The toolkit in `directory` if one is named, or else those installed, or else the package's.
    pub fn select(directory: Option<&Path>) -> Vec<Self> {
        if let Some(directory) = directory.and_then(|path| std::path::absolute(path).ok()) {
            return vec![Self::at(PathBuf::from_iter(directory.components()))];
        }
        match Self::all(&Host::here()) {
            none if none.is_empty() && packaged::is_running() => vec![Self::of_package()],
            installed => installed,
        }
    }

    /// Like [`Self::select`], for a command that changes one toolkit.
    pub fn select_one(directory: Option<&Path>) -> Result<Self> {
        let mut all = Self::select(directory);
        if all.len() > 1 {
            let names: Vec<_> = all
                .iter()
                .map(|one| one.directory.to_string_lossy())
                .collect();
            let cause = format!("toolkits are installed in {}", names.join(" and "));
            return Err(Problem::invalid(
                cause,
                "choose one with --toolkit-install-dir",
            ));
        }
        Ok(all.pop().unwrap_or_else(|| Self::at(place::choose())))
    }

    /// The request for its three handlers. `name` names the first, unless another has that name.
    pub fn request(&self, name: &str, as_default: bool) -> Request {
        let program = self.path().join(RUNTIME).display().to_string();
        let modes = ["cdi", "legacy"].map(|mode| Handler {
            name: format!("nvidia-{mode}"),
            program: format!("{program}.{mode}"),
        });
        let is_mode = modes.iter().any(|handler| handler.name == name);
        let first = Handler {
            name: if is_mode { "nvidia" } else { name }.to_owned(),
            program,
        };
        Request {
            handlers: std::iter::once(first).chain(modes).collect(),
            default: as_default.then(|| name.to_owned()),
            ..Request::default()
        }
    }

    /// The directory that engines name.
    pub fn path(&self) -> PathBuf {
        match self.is_packaged() {
            true => packaged::PROGRAMS.into(),
            false => self.directory.join(LINK),
        }
    }

    /// The config that its programs read.
    pub fn config_path(&self) -> PathBuf {
        self.config_location().path
    }

    /// Whether gpukit has installed a toolkit here, even one that is now damaged.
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
        let current = self.current();
        let damaged = |cause| vec![Fault::from(Fault::damage(cause))];
        let mut faults = match &current {
            _ if self.is_packaged() => (packaged::missing_programs())
                .map(|name| Fault::of_file(name, "is missing"))
                .collect(),
            Some(generation) => (self.overrides().and_then(|keys| generation.faults(&keys)))
                .unwrap_or_else(|problem| vec![problem.into()]),
            None if self.is_foreign() => damaged("it holds another installer's toolkit"),
            None if !self.path().is_dir() => damaged("it is missing"),
            None => match self.check_format() {
                Ok(()) => damaged("its manifest is missing or damaged"),
                Err(problem) => vec![problem.into()],
            },
        };
        let location = self.config_location();
        let reinstall = location.reinstall();
        if !self.is_packaged() && !location.is_installed_copy() {
            faults.extend(location.load().intact().err().map(Fault::from));
        }
        let of_package = packaged::version().filter(|_| self.is_packaged());
        let of_package = of_package.map(|version| Release {
            generation: 0,
            version,
        });
        let release = |generation: Generation| Release {
            generation: generation.number,
            version: generation.manifest.version,
        };
        Status {
            path: self.path(),
            config: self.config_path(),
            packaged: self.is_packaged(),
            current: current.map(release).or(of_package),
            previous: self.previous().map(release),
            faults,
            reinstall,
        }
    }

    /// Every path whose change may mean damage.
    pub fn watched(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.path(), self.config_path(), self.overrides_path()];
        paths.extend(self.current().iter().flat_map(Generation::paths));
        paths
    }

    /// The low-level runtimes of the last install, even if that was NVIDIA's.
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

    /// Both locks, for a command that runs once. A dry run takes neither.
    pub(crate) fn lock_exclusively(&self, run: Run) -> Result<Option<[Lock; 2]>> {
        (!run.dry)
            .then(|| Ok([self.own()?, self.lock()?]))
            .transpose()
    }

    /// Refuses a generation in use whose manifest is in a newer release's format.
    pub(crate) fn check_format(&self) -> Result<()> {
        let directory = self
            .linked()
            .map(|number| self.generation_directory(number));
        directory.map_or(Ok(()), |directory| Generation::check_format(&directory))
    }

    /// Whether a path, as an engine's config has it, is one of this toolkit's programs.
    pub fn holds(&self, program: &str) -> bool {
        if self.is_packaged() {
            return packaged::holds(program);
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

    /// The numbers of all generations, finished or not, newest first.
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
