//! What an install does to config.toml, so that no rule in force gets wider.
//!
//! The programs of `gpukit install` read the system config in /etc. A toolkit has a config of its
//! own if the GPU Operator's installer, NVIDIA's, or our first release installed it.

mod rollback;

use std::path::Path;

use gpukit_config::keys::{
    self, ACCEPT_UNPRIVILEGED_ENV, ACCEPT_VOLUME_MOUNTS, ON_GPU_FAILURE, RUNTIMES,
};
use gpukit_config::location::{INSTALLED_PATH, Location, MAX_SIZE, SYSTEM_CONFIG};
use gpukit_config::{Config, Effective, File, KeyValues, State, chosen, is_blank};
use gpukit_edit::change::FileChange;
use gpukit_edit::config_file::{ConfigFile, Remains, default_text, with_keys};
use gpukit_linux::file;
use gpukit_linux::host::Host;
use gpukit_model::request::{RequestRules, UnprivilegedEnv};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_settings::transaction;
use tracing::{info, warn};

use super::Toolkit;
use crate::Run;

/// Opens the copy of the system config that the first release's `gpukit install` put in a toolkit.
const COPY_HEADER: &str = "# Installed by gpukit, which undoes edits to this file. Use `gpukit set`, or edit\n\
                           # /etc/nvidia-container-runtime/config.toml and run `gpukit install`.\n";
const OWN_HEADER: &str = "# Installed by gpukit, which undoes edits to this file. Use the installer's options,\n\
                          # or `gpukit set`.\n";

/// What `gpukit install` was told about `on-gpu-failure`.
#[derive(Debug, Clone, Copy)]
pub struct PolicyChange<'a> {
    /// This install's `--on-gpu-failure`.
    pub flag: Option<&'a str>,
    /// That of an earlier install.
    pub earlier: Option<&'a str>,
    pub reset: bool,
}

/// The texts of a toolkit's own config.
struct OwnConfig {
    installed: String,
    /// With any edits made since, unless they damaged it.
    in_force: String,
}

/// The text of the system config, which is valid. One that was lost is rebuilt from its record.
pub fn system_text() -> Result<String> {
    let text = Remains::of(SYSTEM_CONFIG.as_ref())?.into_text(&default_text())?;
    Config::parse(&text).map_err(|problem| problem.within(SYSTEM_CONFIG))?;
    Ok(text)
}

/// The config that the GPU Operator's installer puts in a toolkit.
pub fn own_text(values: &KeyValues) -> Result<String> {
    let defaults = default_text();
    let lines = defaults.split_inclusive('\n');
    let lines: String = lines.filter(|line| !line.starts_with('#')).collect();
    with_keys(&format!("{OWN_HEADER}{lines}"), values)
}

/// A config that sets only `runtimes`, for the manifest of a toolkit that reads the system config.
pub fn with_runtimes(runtimes: &[String]) -> Result<String> {
    with_keys("", &[(RUNTIMES.name.to_owned(), runtimes.into())].into())
}

impl Toolkit {
    pub fn config_location(&self) -> Location {
        match self.is_packaged() {
            true => Location::system(&Host::here()),
            false => Location::of_toolkit(&Host::here(), &self.path()),
        }
    }

    /// Gives the system config all that it must hold before this toolkit's programs read it, and
    /// tells whether that is a change. The caller holds the toolkit's lock.
    pub fn prepare_system_config(&self, policy: PolicyChange<'_>, run: Run) -> Result<bool> {
        let text = system_text()?;
        let mut file = ConfigFile::parse(&text)?;
        match self.own_config()? {
            Some(own) if own.installed.starts_with(COPY_HEADER) => {
                carry_over(&own, &mut file)?;
                if policy.earlier.is_some() && !policy.reset {
                    file.put(ON_GPU_FAILURE, self.policy_in_force()?)?;
                }
            }
            Some(own) => self.check_that_it_stays_strict(&own, &text)?,
            None => {}
        }
        let has_earlier =
            (file.value(ON_GPU_FAILURE)).is_some_and(|is| is.as_str() == policy.earlier);
        if let Some(flag) = policy.flag {
            file.put(ON_GPU_FAILURE, flag)?;
        } else if policy.reset
            && has_earlier
            && transaction::stored()?.get(ON_GPU_FAILURE).is_none()
        {
            // A value that `gpukit set` holds is no flag, and so is not reset.
            file.unset(ON_GPU_FAILURE)?;
        }
        let is_lost = match system().state {
            State::Good => false,
            State::Absent => Path::new(SYSTEM_CONFIG).exists(),
            State::Damaged(_) => true,
        };
        if is_lost {
            warn!(
                "{SYSTEM_CONFIG} has lost its content. It gets the keys that were last recorded, so \
                 check it for edits that no container start or install has seen"
            );
        }
        match is_lost || file.to_string() != text {
            true => write_system(file.to_string(), "which the programs read", run),
            false => Ok(false),
        }
    }

    /// Records the config in force, so that its rules outlive damage that comes before the first
    /// container start.
    pub fn record_config(&self, run: Run) {
        if !run.dry
            && let Err(error) = self.config_location().load().keep_record(None)
        {
            warn!("cannot keep a record of {SYSTEM_CONFIG}: {error}");
        }
    }

    /// The `--on-gpu-failure` of an earlier install, unless a later choice has replaced it.
    pub fn remembered_policy(&self, earlier: Option<String>) -> Option<String> {
        earlier.filter(|policy| self.policy_in_force().is_ok_and(|now| now == *policy))
    }

    /// Refuses to give this toolkit a config of its own, with `values`, if that would drop a strict
    /// rule of the system config that its programs read until now.
    pub fn check_host_rules(&self, host: &Host, values: &KeyValues) -> Result<()> {
        let key = ACCEPT_UNPRIVILEGED_ENV.name;
        let mut in_force = self.config_location();
        if values.contains_key(key) || in_force.is_installed_copy() {
            return Ok(());
        }
        in_force.path = Location::system(host).path;
        if !in_force
            .load()
            .config
            .requests
            .unprivileged_env
            .is_ignored()
        {
            return Ok(());
        }
        let cause = format!(
            "the host's {SYSTEM_CONFIG} sets {key} = false, which the new toolkit would not read"
        );
        let remedy = "set ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED for the installer, \
                      or remove that key";
        Err(Problem::new(cause, remedy).with_kind(ErrorKind::Refused))
    }

    /// The opposite case: the GPU Operator's variables made the toolkit's own config strict, and the
    /// system config, which is to replace it, is not.
    fn check_that_it_stays_strict(&self, own: &OwnConfig, system: &str) -> Result<()> {
        let is_strict = |text| Config::salvage(text).requests.unprivileged_env.is_ignored();
        if !is_strict(&own.in_force) || is_strict(system) {
            return Ok(());
        }
        let (key, path) = (ACCEPT_UNPRIVILEGED_ENV.name, self.config_path());
        let cause = format!(
            "{} sets {key} = false, and replacing it would let any container take GPUs",
            path.display()
        );
        let remedy = format!(
            "under the GPU Operator, restart the toolkit's pod instead; otherwise first run \
             `nvidia-ctk config --in-place -c {SYSTEM_CONFIG} --set {key}=false`"
        );
        Err(Problem::new(cause, remedy).with_kind(ErrorKind::Refused))
    }

    fn policy_in_force(&self) -> Result<String> {
        let config = match self.own_config()? {
            Some(own) => Config::parse(&own.in_force)?,
            None => system().config,
        };
        Ok(config.on_gpu_failure.to_string())
    }

    /// `None` if the toolkit has no config of its own, or has lost both it and its manifest.
    fn own_config(&self) -> Result<Option<OwnConfig>> {
        if !self.config_location().is_installed_copy() {
            return Ok(None);
        }
        let installed = (self.current())
            .map(|current| with_keys(&current.manifest.config, &self.overrides()?))
            .transpose()?;
        let edited = read_if_file(&self.path().join(INSTALLED_PATH))?
            .filter(|text| !is_blank(text) && Config::parse(text).is_ok());
        Ok(edited.or(installed.clone()).map(|in_force| OwnConfig {
            installed: installed.unwrap_or_else(|| in_force.clone()),
            in_force,
        }))
    }
}

/// Moves the edits of the first release's copy into the system config, which takes its place. If
/// the system config was lost, the copy has all that is left of it.
fn carry_over(copy: &OwnConfig, system: &mut ConfigFile) -> Result<()> {
    let was_lost = matches!(Remains::of(SYSTEM_CONFIG.as_ref())?, Remains::Keys(_));
    let mut system_rules = rules_with_unset_as_true(Config::parse(&system.to_string())?);
    // Leaving this key unset is no objection to the copy's value.
    system_rules.accept_volume_mounts |= system.value(ACCEPT_VOLUME_MOUNTS).is_none();
    let chosen = chosen(&copy.in_force)?;
    let installed = ConfigFile::parse(&copy.installed)?;
    let in_force = ConfigFile::parse(&copy.in_force)?;
    for key in keys::of(File::Toml) {
        let is_only_in_copy = was_lost && chosen.contains_key(key.name);
        if let Some(value) = in_force.value(key)
            && (is_only_in_copy || installed.value(key) != Some(value))
        {
            system.put(key, value.clone())?;
        }
    }
    if !was_lost {
        system.tighten_to(&system_rules)?;
    }
    system.tighten_to(&rules_with_unset_as_true(Config::parse(&copy.in_force)?))
}

/// The rules as NVIDIA's programs and our first release read them. To them, leaving
/// `accept-nvidia-visible-devices-envvar-when-unprivileged` unset is the same as `true`.
fn rules_with_unset_as_true(config: Config) -> RequestRules {
    let mut rules = config.requests;
    if !rules.unprivileged_env.is_ignored() {
        rules.unprivileged_env = UnprivilegedEnv::Accepted;
    }
    rules
}

fn system() -> Effective {
    Location::system(&Host::here()).load()
}

/// Gives the system config this text, and tells whether that is a change.
fn write_system(text: String, purpose: &str, run: Run) -> Result<bool> {
    let Some(change) = FileChange::to(SYSTEM_CONFIG.as_ref(), Some(text))? else {
        return Ok(false);
    };
    let is_due = run.step(format_args!("write {SYSTEM_CONFIG}, {purpose}"));
    info!("{}", change.diff().trim_end());
    if is_due {
        change.apply()?;
    }
    Ok(true)
}

/// What can never be read as a config has no rules to keep. Any other failure may pass, and is an
/// error.
fn read_if_file(path: &Path) -> Result<Option<String>> {
    use std::io::ErrorKind::{FileTooLarge, InvalidInput, IsADirectory, NotADirectory};
    let is_no_config = |kind| {
        matches!(
            kind,
            FileTooLarge | InvalidInput | IsADirectory | NotADirectory
        )
    };
    match file::optional(file::read_text(path, MAX_SIZE)) {
        Err(error) if is_no_config(error.kind()) => Ok(None),
        text => text.remedy("run the command again, as root"),
    }
}
