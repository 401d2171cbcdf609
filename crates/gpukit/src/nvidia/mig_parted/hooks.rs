//! The programs that `apply` and `restore` run around their steps.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpukit_config::plugin::parse_as;
use gpukit_mig::parted::{self, Version};
use gpukit_model::{Problem, Remedy, Result};
use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Stage {
    ApplyStart,
    PreApplyMode,
    PreApplyConfig,
    ApplyExit,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Hooks {
    #[serde(rename = "version")]
    _version: Version,
    hooks: BTreeMap<Stage, Vec<Hook>>,
    /// The command's flags, under the names of their variables.
    #[serde(skip)]
    variables: Vec<(&'static str, String)>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Hook {
    command: PathBuf,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    envs: BTreeMap<String, String>,
    workdir: Option<PathBuf>,
}

impl Hooks {
    pub(super) fn load(
        path: Option<&Path>,
        variables: Vec<(&'static str, String)>,
    ) -> Result<Self> {
        let load = |path: &Path| {
            parse_as(&parted::read(path)?).map_err(|problem| problem.within(path.display()))
        };
        Ok(Self {
            variables,
            ..path.map_or_else(|| Ok(Self::default()), load)?
        })
    }

    /// They stop and start services, so they get all the time that they need. Their output goes to
    /// standard error.
    pub(super) fn run(&self, stage: Stage) -> Result<()> {
        let remedy = "correct that hook, or its entry in the hooks file";
        for hook in self.hooks.get(&stage).into_iter().flatten() {
            let mut command = Command::new(&hook.command);
            command
                .args(&hook.args)
                .envs(&hook.envs)
                .envs(self.variables.clone());
            command.current_dir(hook.workdir.as_deref().unwrap_or(".".as_ref()));
            let within =
                |problem: Problem| problem.within(format!("the hook {}", hook.command.display()));
            let status = command
                .stdin(Stdio::null())
                .stdout(std::io::stderr())
                .status();
            let status = status.remedy(remedy).map_err(within)?;
            if !status.success() {
                return Err(within(Problem::new(status, remedy)));
            }
        }
        Ok(())
    }
}
