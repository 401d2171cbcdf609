//! Keeps the `accept-…` keys as strict as they are when earlier programs come back.

use std::path::Path;

use gpukit_config::Config;
use gpukit_config::keys::{ACCEPT_UNPRIVILEGED_ENV, RUNTIMES};
use gpukit_config::location::{INSTALLED_PATH, SYSTEM_CONFIG};
use gpukit_edit::change::{self, FileChange};
use gpukit_edit::config_file::{ConfigFile, Remains, with_keys};
use gpukit_model::{ErrorKind, Problem, Result};

use super::{COPY_HEADER, rules_with_unset_as_true, write_system};
use crate::Run;
use crate::toolkit::Toolkit;
use crate::toolkit::generation::Generation;

impl Toolkit {
    /// Makes the config that `previous` will read at least as strict as the one in force.
    /// `system_without_settings` gives the system config without the keys that the overrides hold.
    pub(in crate::toolkit) fn hand_rules_to(
        &self,
        previous: &mut Generation,
        system_without_settings: &dyn Fn() -> Result<String>,
        run: Run,
    ) -> Result<()> {
        let has_own_config = self.config_location().is_installed_copy();
        if previous.manifest.follows_system() {
            if has_own_config {
                let text = Remains::of(SYSTEM_CONFIG.as_ref())?.into_text("")?;
                let strict = self.tightened(&text)?;
                if strict != text {
                    write_system(strict, "to keep the rules in force", run)?;
                }
            }
            return Ok(());
        }
        let mut text = previous.manifest.config.clone();
        // The first release reads a copy of the system config, which may have changed since.
        if !has_own_config && text.starts_with(COPY_HEADER) {
            warn_of_lost_protections();
            let system = system_without_settings()?;
            let mut copy = ConfigFile::parse(system.trim_start_matches('\u{feff}'))?;
            copy.normalize()?;
            copy.put(RUNTIMES, self.config_in_force()?.runtimes)?;
            text = format!("{COPY_HEADER}{copy}");
        }
        let overrides = self.overrides()?;
        let is_strict = |text: &str| -> Result<bool> {
            let text = with_keys(text, &overrides)?;
            Ok(self.tightened(&text)? == text)
        };
        if !is_strict(&text)? {
            text = self.tightened(&text)?;
        }
        if !is_strict(&text)? {
            let cause = format!(
                "{} is stricter than the settings, which would outrank it after a rollback",
                self.config_path().display()
            );
            let remedy =
                "give its two accept-… keys the same values with `gpukit set`, and try again";
            return Err(Problem::new(cause, remedy).with_kind(ErrorKind::Refused));
        }
        if text != previous.manifest.config && !run.dry {
            previous.manifest.config = text;
            previous.seal()?;
        }
        Ok(())
    }

    /// The same for a toolkit of NVIDIA's.
    pub(in crate::toolkit) fn hand_rules_to_foreign(&self, toolkit: &Path, run: Run) -> Result<()> {
        warn_of_lost_protections();
        let path = toolkit.join(INSTALLED_PATH);
        let text = change::read(&path)?.unwrap_or_default();
        let mut file =
            ConfigFile::parse(&text).map_err(|problem| problem.within(path.display()))?;
        file.tighten_to(&rules_with_unset_as_true(self.config_in_force()?))?;
        match FileChange::to(&path, Some(file.to_string()))? {
            Some(change) if run.step("keep the stricter accept-… keys in its config") => {
                change.apply()
            }
            _ => Ok(()),
        }
    }

    fn config_in_force(&self) -> Result<Config> {
        let location = self.config_location();
        match self.own_config()? {
            Some(own) => Config::parse(&own.in_force),
            // The record stands in for a toolkit that has lost both its config and its manifest.
            None if location.is_installed_copy() => Ok(location.load().config),
            None => location.load().intact().cloned(),
        }
    }

    fn tightened(&self, text: &str) -> Result<String> {
        let mut file = ConfigFile::parse(text)?;
        file.tighten_to(&self.config_in_force()?.requests)?;
        Ok(file.to_string())
    }
}

/// No config can give these protections to NVIDIA's programs or to our first release.
fn warn_of_lost_protections() {
    let problem = Problem::new(
        "the earlier programs give out GPUs that have a fatal fault or a cordon, know neither `free` \
         nor exclusive-gpus, give a pod whatever its NVIDIA_VISIBLE_DEVICES names, and may override a narrowed CDI spec",
        format!(
            "see `gpukit health` first; on a Kubernetes node set {} = false; with a narrowed spec run \
             the agent with --no-cdi-spec",
            ACCEPT_UNPRIVILEGED_ENV.name
        ),
    );
    tracing::warn!("{problem}");
}
