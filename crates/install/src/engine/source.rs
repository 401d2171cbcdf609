//! Sources of an engine's settings besides its config files.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use gpukit_edit::document::Document;
use gpukit_edit::toml;
use gpukit_linux::{file, program};
use gpukit_model::{Problem, Remedy, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::file::EngineFile;
use super::{Engine, Kind, Replaced};

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    /// The engine's own dump.
    Command,
    /// The config file, with its imports and drop-ins.
    File,
    /// Another file, such as the one rendered from the config.
    FileAt(PathBuf),
}

impl FromStr for Source {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        match (text.trim(), text.trim().strip_prefix("file=")) {
            ("command", _) => Ok(Self::Command),
            ("file", _) | (_, Some("")) => Ok(Self::File),
            (_, Some(path)) => Ok(Self::FileAt(path.into())),
            _ => Err(Problem::new(
                format!("{text:?} is not a config source"),
                "use file, file=PATH or command",
            )),
        }
    }
}

impl Engine {
    /// What the first working source says, or null if that is the config itself.
    pub(super) fn source(&self) -> Result<Value> {
        let mut failure = None;
        for source in &self.sources {
            let read = match source {
                Source::File => Ok(Value::Null),
                Source::FileAt(path) => <EngineFile>::open(self, path, &Replaced::default())
                    .map(|file| file.document.values().clone()),
                Source::Command => self.dump(),
            };
            match read {
                Ok(tree) => return Ok(tree),
                Err(problem) => failure = Some(problem),
            }
        }
        failure.map_or(Ok(Value::Null), Err)
    }

    /// Runs the engine's program, which is to print TOML.
    pub(super) fn ask(&self, arguments: &[&str]) -> Result<Value> {
        let name = PathBuf::from(self.kind.to_string());
        self.ask_program(self.executable.as_ref().unwrap_or(&name), arguments)
    }

    fn dump(&self) -> Result<Value> {
        match (self.kind, self.config.to_str()) {
            (Kind::Crio, _) => self.ask(&["status", "config"]),
            (_, Some(config)) if self.host.is_here() && self.config.exists() => {
                self.ask(&["--config", config, "config", "dump"])
            }
            _ => self.ask(&["config", "dump"]),
        }
    }

    pub(super) fn ask_program(&self, name: &Path, arguments: &[&str]) -> Result<Value> {
        let mut command = self.host.command(name);
        let remedy =
            "name the engine's program with --executable-path, or use --config-source=file";
        let output = program::run(command.args(arguments), TIMEOUT).remedy(remedy)?;
        let printed = toml::Editor::parse(&file::decode(&output)).map_err(|problem| {
            problem
                .with_remedy(remedy)
                .within(format!("the output of {}", name.display()))
        })?;
        Ok(printed.values().clone())
    }
}
