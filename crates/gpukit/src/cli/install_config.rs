//! The config that `gpukit install` gives a toolkit.

use std::path::Path;

use gpukit_install::choices::Choices;
use gpukit_install::target::Target;
use gpukit_install::toolkit::Toolkit;
use gpukit_install::toolkit::overrides::{self, Overrides};
use gpukit_install::{Run, change, register};
use gpukit_model::config::{Config, keys};
use gpukit_model::{Problem, Result, without_bom};
use gpukit_node::config::SITE_CONFIG;
use serde_json::json;

use crate::nvidia::ctk;

const HEADER: &str =
    "# Installed by gpukit, which undoes edits to this file. Use `gpukit set`, or edit";

pub(super) fn config(
    choices: &Choices,
    site: &str,
    toolkit: &Toolkit,
    targets: &[Target],
) -> Result<String> {
    let mut keys = Overrides::new();
    if let Some(policy) = &choices.on_gpu_failure {
        keys.insert(keys::ON_GPU_FAILURE.name.to_owned(), json!(policy));
    }
    if Config::parse(site)?.runtimes == Config::default().runtimes {
        // One toolkit serves all engines, so the first engine's choice has to do for the others.
        let mut choices = targets
            .iter()
            .map(|target| register::low_level_runtimes(toolkit, target));
        let runtimes = choices.find_map(Result::ok).or_else(|| toolkit.runtimes());
        let runtimes = runtimes.unwrap_or_else(|| Config::default().runtimes);
        keys.insert(keys::RUNTIMES.name.to_owned(), json!(runtimes));
    }
    // The settings are laid over the toolkit apart, so that unsetting one has its effect.
    let body = gpukit_settings::without_settings(site)?;
    let body = without_bom(&body);
    overrides::apply(
        &format!("{HEADER}\n# {SITE_CONFIG} and run `gpukit install`.\n{body}"),
        &keys,
    )
}

/// The GPU Operator's toolkit has its rules from variables, which the site's config knows nothing of.
pub(super) fn keep_anothers_strictness(toolkit: &Toolkit, site: &str) -> Result<()> {
    let trusts_variables =
        |text: &str| !Config::salvage(text).requests.unprivileged_env.is_ignored();
    let anothers = toolkit
        .installed_config()
        .filter(|text| !text.starts_with(HEADER));
    if anothers.is_none_or(|text| trusts_variables(&text)) || !trusts_variables(site) {
        return Ok(());
    }
    let key = keys::ACCEPT_UNPRIVILEGED_ENV.name;
    Err(Problem::new(
        format!(
            "{} sets {key} = false, and replacing it would let any container take GPUs",
            toolkit.config_path().display()
        ),
        format!(
            "under the GPU Operator, restart the toolkit's pod instead; otherwise first run \
             `nvidia-ctk config --in-place --set {key}=false`"
        ),
    ))
}

/// The values of a torn change would pass for the site's, and stay in the toolkit after its undoing.
pub(super) fn mend_settings(run: Run<'_>) {
    let mut report = gpukit_settings::Report::default();
    let mended = gpukit_settings::transaction::mend(&mut report);
    let failure = mended.err().map(|problem| problem.to_string());
    for warning in report.warnings.iter().chain(&failure) {
        run.warn(warning);
    }
}

/// The installed config starts from the site's, whose rules may be stricter than the defaults.
pub(super) fn site_config() -> Result<String> {
    let text = change::read(Path::new(SITE_CONFIG))?.unwrap_or_else(ctk::default_config);
    Config::parse(&text).map_err(|problem| problem.within(SITE_CONFIG))?;
    Ok(text)
}
