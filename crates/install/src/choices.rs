//! What `gpukit install` was asked for. Running it again is how a node is upgraded and repaired, so
//! a choice holds until it is changed or uninstalled.

use gpukit_model::Result;
use serde::{Deserialize, Serialize};

use crate::Run;
use crate::journal::Journal;
use crate::toolkit::Toolkit;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Choices {
    /// Empty for all that are found.
    pub engines: Vec<String>,
    pub no_runtime_config: bool,
    pub set_as_default: bool,
    pub enable_cdi: bool,
    /// `None` leaves it to the site's config.
    pub on_gpu_failure: Option<String>,
}

impl Choices {
    pub fn load(toolkit: &Toolkit) -> Result<Self> {
        Ok(Journal::load(toolkit)?.choices)
    }

    /// Hold the toolkit's lock.
    pub fn store(&self, toolkit: &Toolkit, run: Run<'_>) -> Result<()> {
        let mut journal = Journal::load(toolkit)?;
        if journal.choices == *self || run.dry {
            return Ok(());
        }
        journal.choices = self.clone();
        journal.store(toolkit)
    }

    /// As they would be typed.
    pub fn flags(&self) -> Vec<String> {
        let switch = |on: bool, flag: &str| on.then(|| flag.to_owned());
        let policy = self.on_gpu_failure.as_ref();
        let flags = [
            (!self.engines.is_empty()).then(|| format!("--engine={}", self.engines.join(","))),
            switch(self.no_runtime_config, "--no-runtime-config"),
            switch(self.set_as_default, "--set-as-default"),
            switch(self.enable_cdi, "--enable-cdi"),
            policy.map(|policy| format!("--on-gpu-failure={policy}")),
        ];
        flags.into_iter().flatten().collect()
    }
}
