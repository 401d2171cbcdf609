//! What `gpukit install` does to the site's config, which the installed programs read.

use std::path::Path;

use gpukit_config::location::{Location, SITE_CONFIG, State};
use gpukit_config::record::Record;
use gpukit_config::{Config, ConfigFile, keys};
use gpukit_install::choices::Choices;
use gpukit_install::target::Target;
use gpukit_install::toolkit::config::{Remains, write_site};
use gpukit_install::toolkit::{Toolkit, Wanted};
use gpukit_install::{Run, register};
use gpukit_model::{Problem, Result};
use gpukit_settings::keys::ON_GPU_FAILURE;
use gpukit_settings::{Edit, Report, Scope, transaction};
use serde_json::{Value, json};

use crate::nvidia::ctk;

/// What the command line says about `on-gpu-failure`.
#[derive(Clone, Copy)]
pub(super) struct PolicyFlags<'a> {
    pub policy: Option<&'a str>,
    pub reset: bool,
}

/// Installs the programs, after the site's config has been given all that it must have for them.
pub(super) fn install(
    toolkit: &Toolkit,
    flags: PolicyFlags<'_>,
    targets: &[Target],
    run: Run<'_>,
) -> Result<bool> {
    let site = site_config()?;
    let mut file = ConfigFile::parse(&site)?;
    let name = keys::ON_GPU_FAILURE.name;
    let earlier = Choices::load(toolkit)?.on_gpu_failure;
    if toolkit.has_copy_of_site_config()? {
        let is_lost = matches!(Remains::of(SITE_CONFIG.as_ref())?, Remains::Keys(_));
        toolkit.carry_over_copy(&mut file, is_lost)?;
        if earlier.is_some() && !flags.reset {
            file.set(name, &policy_in_force(toolkit)?)?;
        }
    } else {
        keep_anothers_strictness(toolkit, &site)?;
    }
    let is_earlier = |value: &Value| value.as_str() == earlier.as_deref();
    if let Some(policy) = flags.policy {
        file.set(name, &json!(policy))?;
    } else if flags.reset && file.get(name).is_some_and(is_earlier) && !is_a_setting()? {
        file.put(name, None)?;
    }
    let is_lost = match Location::site().load().state {
        State::Good => false,
        State::Absent => Path::new(SITE_CONFIG).exists(),
        State::Damaged(_) => true,
    };
    if is_lost {
        run.warn(format_args!(
            "{SITE_CONFIG} has lost its content. It gets the keys that were last recorded, so check \
             it for edits that no container start or install has seen"
        ));
    }
    let mut changed = false;
    if file.to_string() != site || is_lost {
        changed = write_site(file.to_string(), "which the programs read", run)?;
    }
    let wanted = Wanted {
        follows_site: true,
        ..Wanted::this_release(engines_runtimes(toolkit, targets)?, "/".into())?
    };
    changed |= toolkit.install(&wanted, run)?;
    // The rules must outlive damage to the file even if no container starts before it.
    if !run.dry
        && let Err(error) = Record::keep_without_runtime(&toolkit.config_location().load())
    {
        run.warn(format_args!(
            "cannot keep a record of {SITE_CONFIG}: {error}"
        ));
    }
    Ok(changed)
}

/// A stored setting would undo `--on-gpu-failure` at the next `gpukit set`, so it changes too. Call
/// this before taking the toolkit's lock, which a change of settings takes itself.
pub(super) fn update_policy_setting(policy: Option<&str>, run: Run<'_>) -> Result<()> {
    let Some(policy) = policy else {
        return Ok(());
    };
    let stored = transaction::stored()?;
    let pair = format!("{ON_GPU_FAILURE}={policy}");
    if stored.get(ON_GPU_FAILURE).is_some_and(|old| old != policy)
        && run.step(format_args!("set {pair}"))
    {
        let mut report = Report::default();
        let committed = transaction::commit(&Edit::from_pairs(&[pair])?, Scope::Node, &mut report);
        report.warnings.iter().for_each(|warning| run.warn(warning));
        committed?;
    }
    Ok(())
}

/// The `--on-gpu-failure` of an earlier install, unless a later choice has replaced it.
pub(super) fn remembered_policy(toolkit: &Toolkit, earlier: Option<String>) -> Option<String> {
    earlier.filter(|policy| policy_in_force(toolkit).is_ok_and(|now| now == **policy))
}

fn policy_in_force(toolkit: &Toolkit) -> Result<Value> {
    Ok(json!(match toolkit.own_config()? {
        Some((_, in_force)) => Config::parse(&in_force)?.on_gpu_failure,
        None => Location::site().load().config.on_gpu_failure,
    }))
}

fn is_a_setting() -> Result<bool> {
    Ok(transaction::stored()?.get(ON_GPU_FAILURE).is_some())
}

/// The toolkit's default for `runtimes`, as the text of a config.
fn engines_runtimes(toolkit: &Toolkit, targets: &[Target]) -> Result<String> {
    // One toolkit serves all engines, so the first engine's choice has to do for the others.
    let runtimes = match targets.first() {
        Some(first) => register::low_level_runtimes(toolkit, first)?,
        None => (toolkit.runtimes()).unwrap_or_else(|| Config::default().runtimes),
    };
    let mut file = ConfigFile::parse("")?;
    file.set(keys::RUNTIMES.name, &json!(runtimes))?;
    Ok(file.to_string())
}

/// The GPU Operator's toolkit has its rules from variables, which the site's config knows nothing of.
fn keep_anothers_strictness(toolkit: &Toolkit, site: &str) -> Result<()> {
    let is_strict = |text: &str| Config::salvage(text).requests.unprivileged_env.is_ignored();
    let was_strict = (toolkit.own_config()?).is_some_and(|(_, in_force)| is_strict(&in_force));
    if !was_strict || is_strict(site) {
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
             `nvidia-ctk config --in-place -c {SITE_CONFIG} --set {key}=false`"
        ),
    ))
}

/// Recovers an interrupted settings transaction, whose uncommitted values would otherwise pass for
/// the administrator's.
pub(super) fn mend_settings(run: Run<'_>) {
    let mut report = Report::default();
    let mended = transaction::mend(&mut report);
    let failure = mended.err().map(|problem| problem.to_string());
    for warning in report.warnings.iter().chain(&failure) {
        run.warn(warning);
    }
}

/// The text of the site's config. One that was lost is rebuilt from its record.
pub(super) fn site_config() -> Result<String> {
    let text = Remains::of(SITE_CONFIG.as_ref())?.into_text(&ctk::default_config())?;
    Config::parse(&text).map_err(|problem| problem.within(SITE_CONFIG))?;
    Ok(text)
}
