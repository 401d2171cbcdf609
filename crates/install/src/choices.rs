//! The flags of `gpukit install` that hold until they are changed. They are remembered because
//! running the command again is how a node is upgraded and repaired.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Choices {
    /// Empty for all that are found.
    pub engines: Vec<String>,
    pub no_runtime_config: bool,
    pub set_as_default: bool,
    pub enable_cdi: bool,
    /// `None` leaves it to config.toml.
    pub on_gpu_failure: Option<String>,
}

impl Choices {
    /// These, with whatever `earlier` has that they do not contradict.
    #[must_use]
    pub(crate) fn over(&self, earlier: &Self) -> Self {
        let is_for_engines = !self.engines.is_empty() || self.set_as_default || self.enable_cdi;
        let named = Some(&self.engines).filter(|names| !names.is_empty());
        Self {
            engines: named.unwrap_or(&earlier.engines).clone(),
            no_runtime_config: self.no_runtime_config
                || (earlier.no_runtime_config && !is_for_engines),
            set_as_default: self.set_as_default || earlier.set_as_default,
            enable_cdi: self.enable_cdi || earlier.enable_cdi,
            on_gpu_failure: (self.on_gpu_failure.clone()).or(earlier.on_gpu_failure.clone()),
        }
    }

    /// As they would be typed.
    pub(crate) fn flags(&self) -> Vec<String> {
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
