//! The flags of `gpukit install` that hold until they are changed. They are remembered because
//! running the command again is how a node is upgraded and repaired.

use serde::{Deserialize, Serialize};

/// As one command gives them. `None` keeps the earlier choice.
#[derive(Debug, Clone, Default)]
pub struct Flags {
    pub engines: Vec<String>,
    pub no_runtime_config: Option<bool>,
    pub set_as_default: Option<bool>,
    pub enable_cdi: Option<bool>,
    pub enable_agent: Option<bool>,
    pub on_gpu_failure: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Choices {
    /// Empty for all that are found.
    pub engines: Vec<String>,
    pub no_runtime_config: bool,
    pub set_as_default: bool,
    pub enable_cdi: bool,
    /// `--enable-cdi=false`. Without either, CDI is switched on only in Docker.
    pub no_cdi: bool,
    pub enable_agent: bool,
    /// `None` leaves it to config.toml.
    pub on_gpu_failure: Option<String>,
}

impl Flags {
    /// These, with whatever `earlier` has that they do not contradict.
    pub(crate) fn over(&self, earlier: &Choices) -> Choices {
        let is_for_engines = !self.engines.is_empty()
            || [self.set_as_default, self.enable_cdi].contains(&Some(true));
        let named = Some(&self.engines).filter(|names| !names.is_empty());
        Choices {
            engines: named.unwrap_or(&earlier.engines).clone(),
            no_runtime_config: (self.no_runtime_config)
                .unwrap_or(earlier.no_runtime_config && !is_for_engines),
            set_as_default: self.set_as_default.unwrap_or(earlier.set_as_default),
            enable_cdi: self.enable_cdi.unwrap_or(earlier.enable_cdi),
            no_cdi: self.enable_cdi.map_or(earlier.no_cdi, |on| !on),
            enable_agent: self.enable_agent.unwrap_or(earlier.enable_agent),
            on_gpu_failure: (self.on_gpu_failure.clone()).or(earlier.on_gpu_failure.clone()),
        }
    }
}

impl Choices {
    /// As they would be typed.
    pub(crate) fn flags(&self) -> Vec<String> {
        let switch = |on: bool, flag: &str| on.then(|| flag.to_owned());
        let policy = self.on_gpu_failure.as_ref();
        let flags = [
            (!self.engines.is_empty()).then(|| format!("--engine={}", self.engines.join(","))),
            switch(self.no_runtime_config, "--no-runtime-config"),
            switch(self.set_as_default, "--set-as-default"),
            switch(self.enable_cdi, "--enable-cdi"),
            switch(self.no_cdi, "--enable-cdi=false"),
            switch(self.enable_agent, "--enable-agent"),
            policy.map(|policy| format!("--on-gpu-failure={policy}")),
        ];
        flags.into_iter().flatten().collect()
    }
}
