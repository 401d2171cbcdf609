//! What config.toml says to the planner. Every route starts from this.

use gpukit_model::plan::{PlanOptions, Steps};
use gpukit_model::{Problem, Result};

use crate::keys::Config;

/// The legacy routes obey the keys of `modes.legacy`, and all others those of `modes.jit-cdi`.
pub fn from_config(config: &Config, legacy: bool) -> Result<PlanOptions> {
    let mut options = PlanOptions {
        additional_gids: config.additional_gids,
        ..PlanOptions::default()
    };
    let in_legacy = config.legacy_cuda_compat && config.legacy_compat_hook;
    options.steps.cuda_compat = config.cuda_compat && (in_legacy || !legacy);
    if !legacy {
        let in_config = |problem: Problem| problem.within("modes.jit-cdi in config.toml");
        for name in &config.disabled_hooks {
            options.steps.switch(name, false).map_err(in_config)?;
        }
        for name in &config.feature_flags {
            options.set_feature(name).map_err(in_config)?;
        }
    }
    Ok(options)
}

/// `options`, without what `flags` switch off.
pub fn restricted(options: PlanOptions, flags: PlanOptions) -> PlanOptions {
    let (steps, allowed) = (options.steps, flags.steps);
    PlanOptions {
        capabilities: options.capabilities,
        steps: Steps {
            links: steps.links && allowed.links,
            cuda_compat: steps.cuda_compat && allowed.cuda_compat,
            linker_cache: steps.linker_cache && allowed.linker_cache,
            freeze_device_nodes: steps.freeze_device_nodes && allowed.freeze_device_nodes,
            application_profile: steps.application_profile && allowed.application_profile,
            memory_limits: steps.memory_limits && allowed.memory_limits,
        },
        sockets: options.sockets && flags.sockets,
        firmware: options.firmware && flags.firmware,
        additional_gids: options.additional_gids && flags.additional_gids,
    }
}
