//! What the node's config.toml says about the plugin's specs.

use gpukit_config::{effective, options};
use gpukit_linux::host::Host;
use gpukit_model::plan::PlanOptions;

#[derive(Default)]
pub(super) struct NodeConfig {
    last_good: Option<PlanOptions>,
}

impl NodeConfig {
    /// What both the config and the plugin's `flags` allow. While the config is damaged its last
    /// values hold, so that pods keep their GPUs.
    pub(super) fn options(
        &mut self,
        flags: PlanOptions,
        host: Option<&Host>,
        warnings: &mut Vec<String>,
    ) -> PlanOptions {
        let loaded = effective(host.unwrap_or(&Host::here()));
        let read = (loaded.intact()).and_then(|config| options::from_config(config, false));
        let configured = match (read, self.last_good) {
            (Ok(configured), _) => *self.last_good.insert(configured),
            (Err(problem), Some(last)) => {
                warnings.push(format!("keeping the last good config.toml: {problem}"));
                last
            }
            // The defaults are safe here, because these keys do not decide who gets a GPU.
            (Err(problem), None) => {
                warnings.push(format!(
                    "the CDI specs do not follow config.toml: {problem}"
                ));
                PlanOptions::default()
            }
        };
        options::restricted(configured, flags)
    }
}
