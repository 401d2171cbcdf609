//! The configuration in force, and where each of its values comes from.
//!
//! From weakest to strongest: the defaults, the file, the record if the file is damaged, and the
//! low-level runtime that the installer found if nothing names another. The settings are
//! written into the file, so a container start never reads their store.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::file;
use gpukit_linux::host::Host;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::text::quoted;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::storage::read_with_retry;
use serde::Serialize;
use serde_json::{Value, json};

use crate::keys::{self, Config};
use crate::location::{Location, MANIFEST, MANIFEST_LIMIT, MAX_SIZE, REINSTALL};
use crate::record::Record;
use crate::schema::{File, Key, KeyValues};
use crate::toml;

#[derive(Debug, Clone)]
pub struct Effective {
    /// The config.toml in force.
    pub path: PathBuf,
    pub state: State,
    /// If the file is damaged, this only tells the low-level runtime, `on-gpu-failure`, `exclusive-gpus`
    /// and what counts as a request. [`Self::intact`] is for everything else.
    pub config: Config,
    values: KeyValues,
    /// The origins other than the file and the defaults.
    origins: BTreeMap<&'static str, Origin>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State {
    Good,
    /// The file is missing or empty, and no record shows that anything was lost with it.
    Absent,
    Damaged(Problem),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    Default,
    File,
    /// `gpukit set` wrote it into the file.
    Settings,
    Installer,
    /// The record that stands in for a damaged file.
    Record,
}

/// The configuration of this process. A pod that sees the host obeys the host's, since its image
/// has none.
pub fn effective(host: &Host) -> Effective {
    match host.is_here() {
        true => Location::find(None).load(),
        false => Location::of_node(host).load(),
    }
}

impl Location {
    /// Never fails, because a container that wants no GPU must start whatever is in the file.
    pub fn load(self) -> Effective {
        let mut effective = match read_with_retry(&self.path, MAX_SIZE) {
            Ok(bytes) => self.with_text(&file::decode(&bytes)),
            Err(error) if self.may_be_absent(&error) => self.without_text(false),
            Err(error) => {
                let problem = self.problem(&error).with_kind(error.kind().into());
                self.damaged(problem, KeyValues::new(), Record::load(&self.path))
            }
        };
        if let Some(toolkit) = &self.toolkit
            && effective.config.has_default_runtimes()
        {
            effective.use_installers_runtimes(toolkit);
        }
        effective
    }

    fn may_be_absent(&self, error: &io::Error) -> bool {
        error.kind() == io::ErrorKind::NotFound && !self.required && !self.path.is_symlink()
    }

    fn with_text(&self, text: &str) -> Effective {
        if toml::is_blank(text) && !text.contains('\0') {
            return self.without_text(true);
        }
        match toml::values(text) {
            Ok(values) => self.effective(State::Good, values),
            Err(problem) => {
                let problem = problem.within(self.path.display());
                self.damaged(problem, toml::valid_values(text), Record::load(&self.path))
            }
        }
    }

    /// An empty or missing file means the defaults only if there was nothing to lose.
    fn without_text(&self, exists: bool) -> Effective {
        let record = Record::load(&self.path);
        let is_lost = match &record {
            // No installer leaves an empty config.
            _ if self.is_installed_copy() || (exists && self.toolkit.is_some()) => true,
            Ok(Some(record)) => (record.keys()).is_some_and(|keys| exists || has_effect(&keys)),
            Ok(None) => false,
            Err(_) => true,
        };
        if !is_lost {
            return self.effective(State::Absent, KeyValues::new());
        }
        let how = if exists { "empty" } else { "missing" };
        let cause = format!("{} is {how}, but it once had content", self.path.display());
        self.damaged(self.problem(cause), KeyValues::new(), record)
    }

    /// What is still valid in a damaged file, under the values of its record.
    fn damaged(
        &self,
        mut problem: Problem,
        valid: KeyValues,
        record: io::Result<Option<Record>>,
    ) -> Effective {
        if let Err(error) = &record {
            problem.cause = format!("{}; {error}", problem.cause);
        }
        let mut effective = self.effective(State::Damaged(problem), valid);
        match record {
            Ok(Some(record)) => {
                for (key, value) in record.values() {
                    effective.set(key, value, Origin::Record);
                }
                // The record may be from a program that knew nothing of this toolkit's engine.
                if self.toolkit.is_some() && !record.has_key(keys::RUNTIMES) {
                    effective.set(keys::RUNTIMES, None, Origin::Default);
                }
            }
            // A corrupt record will never be read, and must not stop ordinary containers for good.
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
            // An unreadable record may name a sandbox, so the default runtimes must not replace it.
            Err(_) if effective.config.has_default_runtimes() => {
                effective.set(keys::RUNTIMES, Some(json!([])), Origin::Record);
            }
            Ok(None) | Err(_) => {}
        }
        effective
    }

    fn problem(&self, cause: impl Display) -> Problem {
        let path = quoted(&self.path);
        let remedy = match self.is_installed_copy() {
            true => self.reinstall().to_owned(),
            false => format!(
                "restore the file, rebuild it from its last known keys with `nvidia-ctk config \
                 --in-place -c {path}`, or start again from `nvidia-ctk config default -o {path}`"
            ),
        };
        Problem::new(cause, remedy).with_kind(ErrorKind::Damaged)
    }

    fn effective(&self, state: State, values: KeyValues) -> Effective {
        Effective {
            path: self.path.clone(),
            state,
            config: Config::new(&values),
            values,
            origins: BTreeMap::new(),
        }
    }
}

impl Effective {
    /// The config, for anything that may end in a GPU being granted.
    pub fn intact(&self) -> Result<&Config> {
        match &self.state {
            State::Damaged(problem) => Err(problem.clone()),
            State::Good | State::Absent => Ok(&self.config),
        }
    }

    pub fn value(&self, key: Key) -> Value {
        match self.values.get(key.name) {
            Some(value) => value.clone(),
            // Leaving this key unset means neither `true` nor `false`.
            None if key == keys::ACCEPT_UNPRIVILEGED_ENV => Value::Null,
            None => key.kind.default_value(),
        }
    }

    pub fn origin(&self, key: Key) -> Origin {
        match self.origins.get(key.name) {
            _ if !self.values.contains_key(key.name) => Origin::Default,
            Some(origin) => *origin,
            None if crate::paths::toolkit_of(&self.path).is_some() => Origin::Installer,
            None => Origin::File,
        }
    }

    /// Credits the settings with each value of the file that is the one that they ask for.
    pub fn credit_settings(&mut self, settings: &KeyValues) {
        for key in keys::of(File::Toml) {
            if self.values.get(key.name) == settings.get(key.name) {
                self.origins.entry(key.name).or_insert(Origin::Settings);
            }
        }
    }

    /// Records a good config, so that its rules outlive damage to the file. `runtime` is the entry of
    /// `runtimes` that the shim chose. Other programs give `None`, as their `PATH` is not the shim's.
    pub fn keep_record(&self, runtime: Option<&str>) -> io::Result<()> {
        if self.state != State::Good {
            return Ok(());
        }
        let mut chosen = self.values.clone();
        chosen.retain(|name, value| {
            let origin = self.origins.get(name.as_str());
            matches!(origin, None | Some(Origin::Settings)) && toml::is_chosen(name, value)
        });
        Record::save(&self.path, &self.config, chosen, runtime)
    }

    /// `None` unsets the key.
    fn set(&mut self, key: Key, value: Option<Value>, origin: Origin) {
        match value {
            Some(value) => self.values.insert(key.name.to_owned(), value),
            None => self.values.remove(key.name),
        };
        self.origins.insert(key.name, origin);
        self.config = Config::new(&self.values);
    }

    /// The installer's choice of low-level runtimes is in the toolkit's record, in its manifest and in
    /// the record of the last start. Losing one of them must not take containers out of a sandbox.
    fn use_installers_runtimes(&mut self, toolkit: &Path) {
        let from_record = || Some(Record::installed(toolkit).ok()??.runtimes());
        let from_manifest = || {
            let manifest = read_with_retry(&toolkit.join(MANIFEST), MANIFEST_LIMIT).ok()?;
            let manifest: Value = serde_json::from_slice(&manifest).ok()?;
            Some(Config::parse(manifest["config"].as_str()?).ok()?.runtimes)
        };
        let from_last_start = || Some(Record::load(&self.path).ok()??.runtimes());
        match (from_record().or_else(from_manifest)).or_else(from_last_start) {
            Some(runtimes) => self.set(keys::RUNTIMES, Some(json!(runtimes)), Origin::Installer),
            None => {
                let cause = format!("{} has lost its record and manifest", toolkit.display());
                let problem = Problem::new(cause, REINSTALL).with_kind(ErrorKind::Damaged);
                self.state = State::Damaged(problem);
            }
        }
    }
}

impl Config {
    pub fn has_default_runtimes(&self) -> bool {
        json!(self.runtimes) == keys::RUNTIMES.kind.default_value()
    }

    /// The driver's settings under the flags `--driver-root` and `--dev-root`. What the file says
    /// about its own driver root does not hold for another one.
    pub fn driver_with(&self, root: Option<PathBuf>, dev_root: Option<PathBuf>) -> DriverSettings {
        let mut driver = self.driver.clone();
        if root.is_some() {
            (driver.root, driver.dev_root, driver.driver_container) = (root, None, false);
        }
        driver.dev_root = dev_root.or(driver.dev_root);
        driver
    }
}

/// Whether losing these keys would change anything. NVIDIA's packages write keys that mean nothing
/// here, such as the path of ldconfig.
fn has_effect(values: &KeyValues) -> bool {
    let is_wrong = |key: Key| (values.get(key.name)).is_some_and(|value| key.check(value).is_err());
    keys::of(File::Toml).any(is_wrong) || Config::new(values) != Config::default()
}
