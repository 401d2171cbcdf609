//! Finds and reads config.toml, and stands in for it when it is damaged.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gpukit_linux::file::{self, MIB};
use gpukit_linux::installed;
use gpukit_model::config::Config;
use gpukit_model::{Problem, Result};

use crate::record::Record;

const PATH_VARIABLE: &str = "NVIDIA_CTK_CONFIG_FILE_PATH";
pub const MAX_SIZE: u64 = MIB;
/// The node's own config, whatever this process's variables say.
pub const SITE_CONFIG: &str = "/etc/nvidia-container-runtime/config.toml";
/// Where a toolkit is installed unless another folder is named.
pub const DEFAULT_INSTALL_FOLDER: &str = "/usr/local/nvidia";
/// Within an installed toolkit.
pub const INSTALLED_PATH: &str = ".config/nvidia-container-runtime/config.toml";
const RELATIVE_PATH: &str = "nvidia-container-runtime/config.toml";
pub const REINSTALL: &str = "run `gpukit install` again, or restart the toolkit's pod";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    pub path: PathBuf,
    /// Somebody chose this file, so its absence is damage and not a wish for the defaults.
    pub required: bool,
}

#[derive(Debug, Clone)]
pub struct Loaded {
    pub path: PathBuf,
    pub state: State,
    /// After damage, this only tells the runtime, the policy and what counts as a request.
    pub config: Config,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State {
    Good,
    /// Nothing is at the default path.
    Absent,
    Damaged(Problem),
}

/// The toolkit in [`DEFAULT_INSTALL_FOLDER`].
pub fn default_toolkit() -> PathBuf {
    Path::new(DEFAULT_INSTALL_FOLDER).join(installed::LINK)
}

impl Location {
    /// `named` is the value of a flag. Without it, an installed program takes its own toolkit's
    /// config, whatever the engine's environment says.
    pub fn find(named: Option<&Path>) -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        match named
            .map(Path::to_owned)
            .or_else(|| Some(installed::toolkit()?.join(INSTALLED_PATH)))
            .or_else(|| variable(PATH_VARIABLE).map(PathBuf::from))
        {
            Some(path) => Self {
                path: std::path::absolute(&path).unwrap_or(path),
                required: true,
            },
            None => {
                let folder = variable("XDG_CONFIG_HOME").unwrap_or_else(|| "/etc".into());
                Self {
                    path: Path::new(&folder).join(RELATIVE_PATH),
                    required: false,
                }
            }
        }
    }

    /// Never fails: an ordinary container must start whatever is there.
    pub fn load(self) -> Loaded {
        let Self { path, required } = self;
        let (problem, mut config) = match file::read_text(&path, MAX_SIZE) {
            // The installer never writes an empty config, and the defaults may be wider than it was.
            Ok(text) if text.trim().is_empty() && toolkit_of(&path).is_some() => {
                let cause = format!("{} is empty", path.display());
                (Problem::new(cause, REINSTALL), Config::default())
            }
            Ok(text) => match Config::parse(&text) {
                Ok(config) => {
                    return Loaded {
                        path,
                        state: State::Good,
                        config,
                    };
                }
                Err(problem) => (problem.within(path.display()), Config::salvage(&text)),
            },
            Err(error)
                if error.kind() == ErrorKind::NotFound && !required && !path.is_symlink() =>
            {
                return Loaded {
                    path,
                    state: State::Absent,
                    config: Config::default(),
                };
            }
            Err(error) if toolkit_of(&path).is_some() => {
                (Problem::new(error, REINSTALL), Config::default())
            }
            Err(error) => {
                let remedy = format!(
                    "restore the file, or start again from `nvidia-ctk config default -o {}`",
                    path.display()
                );
                (Problem::new(error, remedy), Config::default())
            }
        };
        if let Some(record) = Record::load(&path) {
            record.restore(&mut config);
        }
        Loaded {
            path,
            state: State::Damaged(problem),
            config,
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
}

/// The toolkit that a config belongs to, if it is an installed one.
pub(crate) fn toolkit_of(config: &Path) -> Option<&Path> {
    let toolkit = config.ancestors().nth(3)?;
    (config.ends_with(INSTALLED_PATH) && toolkit.ends_with(installed::LINK)).then_some(toolkit)
}
