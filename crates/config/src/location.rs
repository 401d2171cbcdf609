//! Decides which config.toml is in force, reads it, and stands in for it when it is damaged.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::{Config, ConfigFile, KeyValues, keys};
use gpukit_linux::file::{self, MIB};
use gpukit_linux::{Context, installed};
use gpukit_model::{Problem, Result, without_bom};

use crate::record::Record;
use gpukit_node::storage::read_with_retry;

const PATH_VARIABLE: &str = "NVIDIA_CTK_CONFIG_FILE_PATH";
pub const MAX_SIZE: u64 = MIB;
/// The node's own config, whatever this process's variables say.
pub const SITE_CONFIG: &str = "/etc/nvidia-container-runtime/config.toml";
/// Where a toolkit is installed unless another directory is named.
pub const DEFAULT_INSTALL_DIRECTORY: &str = "/usr/local/nvidia";
/// Within a toolkit that has a config of its own, as the GPU Operator expects.
pub const INSTALLED_PATH: &str = ".config/nvidia-container-runtime/config.toml";
/// Within any other toolkit: a link to [`SITE_CONFIG`].
pub const SITE_LINK: &str = "config.toml";
/// Within a toolkit: what its installer put there.
pub const MANIFEST: &str = ".manifest.json";
pub const MANIFEST_LIMIT: u64 = 4 * MIB;
const RELATIVE_PATH: &str = "nvidia-container-runtime/config.toml";
pub const REINSTALL: &str = "run `gpukit install` again, or restart the toolkit's pod";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    pub path: PathBuf,
    /// Somebody chose this file, so its absence is damage and not a wish for the defaults.
    pub required: bool,
    /// A toolkit whose installer found the engine's low-level runtime. That is the default for
    /// `runtimes`, so that replacing the file cannot take containers out of the engine's sandbox.
    toolkit: Option<PathBuf>,
}

#[derive(Debug, Clone)]
pub struct Loaded {
    pub path: PathBuf,
    pub state: State,
    /// After damage, this only tells the runtime, the policy and what counts as a request.
    pub config: Config,
    /// The keys of a good file that differ from their defaults.
    pub(crate) chosen: KeyValues,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State {
    Good,
    /// The file is missing or empty, and no record shows that anything was lost with it.
    Absent,
    Damaged(Problem),
}

/// The toolkit in [`DEFAULT_INSTALL_DIRECTORY`].
pub fn default_toolkit() -> PathBuf {
    Path::new(DEFAULT_INSTALL_DIRECTORY).join(installed::LINK)
}

/// Whether nothing is left of a file's text, as after a truncation or a power cut.
pub fn is_blank(text: &str) -> bool {
    (without_bom(text).chars()).all(|c| c.is_whitespace() || c == '\0')
}

impl Location {
    /// The config of the running program. `named` is the value of a flag. Without it, an installed
    /// program ignores the engine's environment.
    pub fn find(named: Option<&Path>) -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        if let Some(path) = named {
            Self::named(path)
        } else if let Some(toolkit) = installed::toolkit() {
            Self::of_toolkit(&toolkit)
        } else if let Some(path) = variable(PATH_VARIABLE) {
            Self::named(path.as_ref())
        } else if let Some(directory) = variable("XDG_CONFIG_HOME") {
            Self::site().at(Path::new(&directory).join(RELATIVE_PATH))
        } else {
            Self::site()
        }
    }

    /// The config of a package's programs.
    pub fn site() -> Self {
        Self {
            path: SITE_CONFIG.into(),
            required: false,
            toolkit: None,
        }
    }

    fn named(path: &Path) -> Self {
        Self {
            path: std::path::absolute(path).unwrap_or_else(|_| path.to_owned()),
            required: true,
            toolkit: None,
        }
    }

    /// The config of the programs in `toolkit`, be they ours or NVIDIA's.
    pub fn of_toolkit(toolkit: &Path) -> Self {
        Self::of_toolkit_on_host(toolkit, Path::to_owned)
    }

    /// Like [`Self::of_toolkit`], from a container. `reach` gives our path for one of the host's.
    pub fn of_toolkit_on_host(toolkit: &Path, reach: impl Fn(&Path) -> PathBuf) -> Self {
        let directory = reach(toolkit);
        // Either sign is enough, so that the loss of one does not change the config in force.
        let follows_site = directory.join(SITE_LINK).is_symlink()
            || matches!(Record::installed(&directory), Ok(Some(record)) if record.follows_site);
        if follows_site {
            return Self {
                path: reach(SITE_CONFIG.as_ref()),
                required: false,
                toolkit: Some(directory),
            };
        }
        Self::named(&reach(&toolkit.join(INSTALLED_PATH)))
    }

    /// The config in force on a host whose engines are not known: that of a toolkit in the usual
    /// place, or else the package's.
    pub fn of_host(reach: impl Fn(&Path) -> PathBuf) -> Self {
        match reach(&default_toolkit()).try_exists() {
            Ok(false) => Self::site().at(reach(SITE_CONFIG.as_ref())),
            _ => Self::of_toolkit_on_host(&default_toolkit(), reach),
        }
    }

    /// The same config, seen at another path.
    #[must_use]
    pub fn at(self, path: PathBuf) -> Self {
        Self { path, ..self }
    }

    /// Whether the file is a toolkit's own, which its installer writes.
    pub fn is_installed_copy(&self) -> bool {
        toolkit_of(&self.path).is_some()
    }

    /// Never fails: an ordinary container must start whatever is there.
    pub fn load(self) -> Loaded {
        let text = read_with_retry(&self.path, MAX_SIZE)
            .and_then(|bytes| file::utf8(bytes).cannot("read", &self.path));
        let mut loaded = match text {
            Ok(text) if is_blank(&text) && !text.contains('\0') => self.without_text(true),
            Ok(text) => match Config::parse_with_keys(&text) {
                Ok((config, chosen)) => Loaded {
                    chosen,
                    ..self.loaded(State::Good, config)
                },
                Err(problem) => {
                    let problem = problem.within(self.path.display());
                    self.stand_in(problem, Config::salvage(&text), Record::load(&self.path))
                }
            },
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && !self.required
                    && !self.path.is_symlink() =>
            {
                self.without_text(false)
            }
            Err(error) => {
                let record = Record::load(&self.path);
                self.stand_in(self.problem(error), Config::default(), record)
            }
        };
        if let Some(toolkit) = &self.toolkit
            && loaded.config.has_default_runtimes()
        {
            loaded.use_engines_runtimes(toolkit);
        }
        loaded
    }

    /// An empty or missing file means the defaults only if there was nothing to lose.
    fn without_text(&self, exists: bool) -> Loaded {
        let record = Record::load(&self.path);
        let is_lost = match &record {
            // No installer leaves an empty config.
            _ if self.is_installed_copy() || (exists && self.toolkit.is_some()) => true,
            Ok(Some(record)) => (record.keys()).is_some_and(|keys| exists || has_effect(&keys)),
            Ok(None) => false,
            Err(_) => true,
        };
        if !is_lost {
            return self.loaded(State::Absent, Config::default());
        }
        let how = if exists { "empty" } else { "missing" };
        let cause = format!("{} is {how}, but it once had content", self.path.display());
        self.stand_in(self.problem(cause), Config::default(), record)
    }

    fn stand_in(
        &self,
        mut problem: Problem,
        mut config: Config,
        record: io::Result<Option<Record>>,
    ) -> Loaded {
        match record {
            Ok(Some(record)) => {
                let named_runtimes =
                    (record.keys()).is_some_and(|chosen| chosen.contains_key(keys::RUNTIMES.name));
                record.restore(&mut config);
                // The record may be from a program that knew nothing of this toolkit's engine.
                if self.toolkit.is_some() && !named_runtimes {
                    config.runtimes = Config::default().runtimes;
                }
            }
            Ok(None) => {}
            Err(error) => {
                // A record that cannot be read may name a sandbox, so no default replaces it. A
                // corrupt one will never tell, and must not stop ordinary containers for good.
                if error.kind() != ErrorKind::InvalidData && config.has_default_runtimes() {
                    config.runtimes.clear();
                }
                problem.cause = format!("{}; {error}", problem.cause);
            }
        }
        self.loaded(State::Damaged(problem), config)
    }

    fn problem(&self, cause: impl std::fmt::Display) -> Problem {
        if self.is_installed_copy() {
            return Problem::new(cause, REINSTALL);
        }
        let path = self.path.display();
        let remedy = format!(
            "restore the file, rebuild it from its last known keys with `nvidia-ctk config \
             --in-place -c {path}`, or start again from `nvidia-ctk config default -o {path}`"
        );
        Problem::new(cause, remedy)
    }

    fn loaded(&self, state: State, config: Config) -> Loaded {
        Loaded {
            path: self.path.clone(),
            state,
            config,
            chosen: KeyValues::new(),
        }
    }
}

impl Loaded {
    /// The config, for anything that may end in a GPU being granted.
    pub fn intact(&self) -> Result<&Config> {
        match &self.state {
            State::Damaged(problem) => Err(problem.clone()),
            State::Good | State::Absent => Ok(&self.config),
        }
    }

    fn use_engines_runtimes(&mut self, toolkit: &Path) {
        let from_manifest = || {
            let manifest = read_with_retry(&toolkit.join(MANIFEST), MANIFEST_LIMIT).ok()?;
            let manifest: serde_json::Value = serde_json::from_slice(&manifest).ok()?;
            Some(Config::parse(manifest["config"].as_str()?).ok()?.runtimes)
        };
        let from_last_start = || Some(Record::load(&self.path).ok()??.runtimes());
        let runtimes = match Record::installed(toolkit) {
            Ok(Some(record)) => Some(record.runtimes()),
            Ok(None) | Err(_) => from_manifest().or_else(from_last_start),
        };
        match runtimes {
            Some(runtimes) => self.config.runtimes = runtimes,
            None => {
                let cause = format!("{} has lost its record and manifest", toolkit.display());
                self.state = State::Damaged(Problem::new(cause, REINSTALL));
            }
        }
    }
}

/// NVIDIA's packages write keys that mean nothing here, such as the path of ldconfig.
fn has_effect(keys: &KeyValues) -> bool {
    let with_keys = || {
        let mut file = ConfigFile::parse("")?;
        keys.iter()
            .try_for_each(|(name, value)| file.set(name, value))?;
        Config::parse(&file.to_string())
    };
    with_keys() != Ok(Config::default())
}

/// The toolkit that a config belongs to, if it is an installed one. A user's own config, in
/// `~/.config`, has a path that ends in the same way.
pub(crate) fn toolkit_of(config: &Path) -> Option<&Path> {
    let toolkit = (config.ancestors().nth(3)).filter(|_| config.ends_with(INSTALLED_PATH))?;
    // From a container the path has its links resolved.
    let is_generation =
        (toolkit.parent()).is_some_and(|parent| parent.ends_with(installed::GENERATIONS));
    (toolkit.ends_with(installed::LINK) || is_generation).then_some(toolkit)
}
