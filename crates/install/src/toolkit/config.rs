//! The config in force for a toolkit, and how its rules outlive an install or a rollback.

use std::path::Path;

use gpukit_config::location::{INSTALLED_PATH, Location, MAX_SIZE, SITE_CONFIG, is_blank};
use gpukit_config::record::Record;
use gpukit_config::{Config, ConfigFile, KEYS, KeyValues, keys};
use gpukit_linux::file;
use gpukit_model::request::UnprivilegedEnv;
use gpukit_model::{Problem, Remedy, Result, without_bom};

use super::generation::Generation;
use super::{Toolkit, overrides};
use crate::Run;
use crate::change::{self, FileChange};

/// Opens the copy of the site's config that the first release's `gpukit install` put in a toolkit.
const COPY_HEADER: &str = "# Installed by gpukit, which undoes edits to this file. Use `gpukit set`, or edit\n\
                           # /etc/nvidia-container-runtime/config.toml and run `gpukit install`.\n";

/// What is left of a config that is about to be edited.
pub enum Remains {
    Text(String),
    /// It is missing or blank. These are the keys that its record has kept, if any.
    Keys(KeyValues),
}

impl Remains {
    /// An edit that started from nothing would replace the lost rules with the defaults.
    pub fn of(path: &Path) -> Result<Self> {
        let text = match change::read(path)? {
            Some(text) if !is_blank(&text) => return Ok(Self::Text(text)),
            blank => blank,
        };
        let shown = path.display();
        let remedy =
            format!("restore {shown}, or start again from `nvidia-ctk config default -o {shown}`");
        // Its file may be on a share that is not mounted yet.
        if text.is_none() && path.is_symlink() {
            return Err(Problem::new(
                format!("{shown} is a link to a file that is missing"),
                "restore that file, or remove the link",
            ));
        }
        let keys = Record::load(path)
            .remedy(&remedy)?
            .and_then(|record| record.keys());
        if keys.is_none() && text.is_some_and(|text| text.contains('\0')) {
            let cause = format!("{shown} holds only NUL bytes, and there is no record of its keys");
            return Err(Problem::new(cause, remedy));
        }
        Ok(Self::Keys(keys.unwrap_or_default()))
    }

    /// The text, or else `template` with the recorded keys.
    pub fn into_text(self, template: &str) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Keys(keys) => overrides::apply(template, &keys),
        }
    }
}

/// Gives the site's config this text, and tells whether that is a change.
pub fn write_site(text: String, purpose: &str, run: Run<'_>) -> Result<bool> {
    let Some(change) = FileChange::to(SITE_CONFIG.as_ref(), Some(text))? else {
        return Ok(false);
    };
    let is_due = run.step(format_args!("write {SITE_CONFIG}, {purpose}"));
    run.say(change.diff().trim_end());
    if is_due {
        change.apply()?;
    }
    Ok(true)
}

impl Toolkit {
    pub fn config_location(&self) -> Location {
        match self.is_packaged() {
            true => Location::site(),
            false => Location::of_toolkit(&self.path()),
        }
    }

    /// Whether its programs read a copy of the site's config, as those of the first release do.
    pub fn has_copy_of_site_config(&self) -> Result<bool> {
        let text = self.own_config()?.map(|(installed, _)| installed);
        Ok(text.is_some_and(|text| text.starts_with(COPY_HEADER)))
    }

    /// Its own config, if it has one: as it was installed, and as it is in force with any edits.
    pub fn own_config(&self) -> Result<Option<(String, String)>> {
        if !self.config_location().is_installed_copy() {
            return Ok(None);
        }
        let installed = (self.current())
            .map(|current| overrides::apply(&current.manifest.config, &self.overrides()?))
            .transpose()?;
        let edited = read_if_text(&self.path().join(INSTALLED_PATH))?
            .filter(|text| !is_blank(text) && Config::parse(text).is_ok());
        Ok(installed
            .clone()
            .or(edited.clone())
            .zip(edited.or(installed)))
    }

    /// Moves what only the toolkit's copy has into `site`, which is about to take its place.
    pub fn carry_over_copy(&self, site: &mut ConfigFile, site_is_lost: bool) -> Result<()> {
        let Some((installed, in_force)) = self.own_config()? else {
            return Ok(());
        };
        let (rules, chosen) = Config::parse_with_keys(&in_force)?;
        let (installed, in_force) = (
            ConfigFile::parse(&installed)?,
            ConfigFile::parse(&in_force)?,
        );
        let mut before = Config::parse(&site.to_string())?;
        // A key that the site's file leaves unset is no objection to the copy's value.
        before.requests.accept_volume_mounts |= site.get(keys::ACCEPT_VOLUME_MOUNTS.name).is_none();
        for key in KEYS {
            let is_only_here = site_is_lost && chosen.contains_key(key.name);
            if let Some(value) = in_force.get(key.name)
                && (is_only_here || installed.get(key.name) != Some(value))
            {
                site.set(key.name, value)?;
            }
        }
        if !site_is_lost {
            site.tighten_to(&with_unset_as_true(before))?;
        }
        site.tighten_to(&with_unset_as_true(rules))
    }

    /// Makes the config that `previous` will read at least as strict as the one in force.
    ///
    /// `site_without_settings` leaves out the keys that the overrides hold.
    pub(super) fn hand_rules_to(
        &self,
        previous: &mut Generation,
        site_without_settings: &dyn Fn() -> Result<String>,
        run: Run<'_>,
    ) -> Result<()> {
        let follows_site = !self.config_location().is_installed_copy();
        if previous.manifest.follows_site() {
            return match follows_site {
                true => Ok(()),
                false => {
                    let text = Remains::of(SITE_CONFIG.as_ref())?.into_text("")?;
                    let strict = self.tightened(&text)?;
                    if strict != text {
                        write_site(strict, "to keep the rules in force", run)?;
                    }
                    Ok(())
                }
            };
        }
        let mut text = previous.manifest.config.clone();
        if follows_site && text.starts_with(COPY_HEADER) {
            warn_of_lost_protections(run);
            let mut site = ConfigFile::parse(without_bom(&site_without_settings()?))?;
            site.normalize()?;
            let runtimes = self.config_in_force()?.runtimes;
            site.set(keys::RUNTIMES.name, &runtimes.into())?;
            text = format!("{COPY_HEADER}{site}");
        }
        let overrides = self.overrides()?;
        let is_strict = |text: &str| -> Result<bool> {
            let text = overrides::apply(text, &overrides)?;
            Ok(self.tightened(&text)? == text)
        };
        if !is_strict(&text)? {
            text = self.tightened(&text)?;
        }
        if !is_strict(&text)? {
            let path = self.config_location().path;
            return Err(Problem::new(
                format!(
                    "{} is stricter than the settings, which would outrank it after a rollback",
                    path.display()
                ),
                "give its two accept-… keys the same values with `gpukit set`, and try again",
            ));
        }
        if text != previous.manifest.config && !run.dry {
            previous.manifest.config = text;
            previous.seal()?;
        }
        Ok(())
    }

    /// The same for a toolkit of NVIDIA's.
    pub(super) fn hand_rules_to_foreign(&self, toolkit: &Path, run: Run<'_>) -> Result<()> {
        warn_of_lost_protections(run);
        let path = toolkit.join(INSTALLED_PATH);
        let text = change::read(&path)?.unwrap_or_default();
        let mut file =
            ConfigFile::parse(&text).map_err(|problem| problem.within(path.display()))?;
        file.tighten_to(&with_unset_as_true(self.config_in_force()?))?;
        match FileChange::to(&path, Some(file.to_string()))? {
            Some(change) if run.step("keep the stricter accept-… keys in its config") => {
                change.apply()
            }
            _ => Ok(()),
        }
    }

    fn config_in_force(&self) -> Result<Config> {
        match self.own_config()? {
            Some((_, in_force)) => Config::parse(&in_force),
            // The record stands in for a toolkit that has lost both its config and its manifest.
            None if self.config_location().is_installed_copy() => {
                Ok(self.config_location().load().config)
            }
            None => self.config_location().load().intact().cloned(),
        }
    }

    fn tightened(&self, text: &str) -> Result<String> {
        let mut file = ConfigFile::parse(text)?;
        file.tighten_to(&self.config_in_force()?)?;
        Ok(file.to_string())
    }
}

/// No config can give these to NVIDIA's programs or to our first release.
fn warn_of_lost_protections(run: Run<'_>) {
    run.warn(Problem::new(
        "the earlier programs give out GPUs that have a fatal fault, give a pod whatever its \
         NVIDIA_VISIBLE_DEVICES names, and may override a narrowed CDI spec",
        format!(
            "see `gpukit health` first; on a Kubernetes node set {} = false; with a narrowed spec run \
             the agent with --no-cdi-spec",
            keys::ACCEPT_UNPRIVILEGED_ENV.name
        ),
    ));
}

/// What is no text file has no rules to keep, but one that cannot be read just now may.
fn read_if_text(path: &Path) -> Result<Option<String>> {
    use std::io::ErrorKind::{
        FileTooLarge, InvalidData, InvalidInput, IsADirectory, NotADirectory,
    };
    match file::optional(file::read_utf8(path, MAX_SIZE)) {
        Err(error)
            if matches!(
                error.kind(),
                FileTooLarge | InvalidData | InvalidInput | IsADirectory | NotADirectory
            ) =>
        {
            Ok(None)
        }
        text => text.remedy("run the command again, as root"),
    }
}

/// To NVIDIA's programs and to our first release, leaving that key unset is the same as `true`.
fn with_unset_as_true(mut config: Config) -> Config {
    if !config.requests.unprivileged_env.is_ignored() {
        config.requests.unprivileged_env = UnprivilegedEnv::Accepted;
    }
    config
}
