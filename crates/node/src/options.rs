//! What config.toml says to the planner. Every route starts from this.

use gpukit_model::config::Config;
use gpukit_model::plan::Options;
use gpukit_model::{Problem, Result};

/// The legacy routes obey the keys of `modes.legacy`, and all others those of `modes.jit-cdi`.
pub fn from_config(config: &Config, legacy: bool) -> Result<Options> {
    let mut options = Options {
        additional_gids: config.additional_gids,
        ..Options::default()
    };
    options.steps.cuda_compat = config.cuda_compat && (!legacy || config.legacy_cuda_compat);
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
