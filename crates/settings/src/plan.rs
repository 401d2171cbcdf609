//! What an edit would do to the node, as a value that can be shown or carried out.

use std::path::Path;

use gpukit_install::change::{self, FileChange};
use gpukit_install::toolkit::config::Remains;
use gpukit_install::toolkit::overrides;
use gpukit_model::config::{Config, ConfigFile};
use gpukit_model::{Problem, Result};
use gpukit_node::config::Location;
use serde_json::Value;

use crate::keys::{
    KEYS, Key, LIST_STRATEGY, NRI, NRI_MANAGEMENT, NRI_NAMESPACES, SHARING_STRATEGY, Target,
    UNPRIVILEGED_ENV, VOLUME_MOUNTS,
};
use crate::render::{Displaced, config, plugin};
use crate::{Edit, Settings, service, store};

const REBUILT: &str = "# Rebuilt by gpukit from its record, after the file was lost.\n\n";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Store the settings, and make every file and service agree with all that is stored.
    Node,
    /// Bottlerocket's commit without an apply.
    StoreOnly,
}

/// What to tell the user. It is filled as work goes on, so it is good after a failure too.
#[derive(Debug, Default)]
pub struct Report {
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct Plan {
    /// In the order in which they are written.
    pub(crate) files: Vec<FileChange>,
    pub(crate) store: Option<FileChange>,
    before: Settings,
    pub(crate) after: Settings,
}

impl Plan {
    /// Reads the node and changes nothing.
    pub(crate) fn new(edit: &Edit, scope: Scope) -> Result<Self> {
        let before = store::load_settings()?;
        let mut plan = Self {
            files: Vec::new(),
            store: None,
            after: edit.applied_to(before.clone()),
            before,
        };
        if plan.after != plan.before {
            let text = store::settings_text(&plan.after)?;
            plan.store = FileChange::to(store::SETTINGS.path(), Some(text))?;
        }
        if scope == Scope::Node {
            let was: Displaced = store::DISPLACED.load()?.unwrap_or_default();
            let mut displaced = was.clone();
            plan.render_configs(&mut displaced)?;
            plan.render_plugin(&mut displaced)?;
            if displaced != was {
                let text = store::text(&displaced)?;
                plan.files
                    .extend(FileChange::to(store::DISPLACED.path(), Some(text))?);
            }
        }
        Ok(plan)
    }

    fn render_configs(&mut self, displaced: &mut Displaced) -> Result<()> {
        let (path, wanted) = (Path::new(config::PATH), config::values(&self.after));
        let mut held = displaced.configs.remove(path).unwrap_or_default();
        if !wanted.is_empty() || !held.is_empty() {
            let old = change::read(path)?;
            // The runtime counts this as damage. A new file would serve GPUs on the defaults.
            if old.is_none() && path.is_symlink() && !wanted.is_empty() {
                return Err(Problem::new(
                    format!("{} is a link to a file that is missing", path.display()),
                    "restore that file, or remove the link to start from the defaults",
                ));
            }
            let base = match Location::site().load().intact() {
                Ok(_) => old.clone(),
                Err(_) => Some(Remains::of(path)?.into_text(REBUILT)?),
            };
            let new = (held.render(base.as_deref(), &wanted))
                .map_err(|problem| problem.within(path.display()))?;
            self.add(path, old, new);
        }
        if !held.is_empty() {
            displaced.configs.insert(path.to_owned(), held);
        }
        let keys = wanted
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value));
        self.files
            .extend(overrides::follow(Path::new("/"), &keys.collect())?);
        Ok(())
    }

    fn render_plugin(&mut self, displaced: &mut Displaced) -> Result<()> {
        let drop_in = service::unit_text()?.and_then(|unit| plugin::drop_in(&self.after, &unit));
        for (path, body) in [
            (plugin::PATH, plugin::config(&self.after)?),
            (plugin::DROP_IN, drop_in),
        ] {
            let path = Path::new(path);
            let old = match change::read(path) {
                // Say, a drop-in that is masked. It is not ours, and need not be.
                Err(_) if !self.before.drives_plugin() && !self.after.drives_plugin() => continue,
                old => old?,
            };
            let new = displaced.whole_file(path, old.as_deref(), body);
            self.add(path, old, new);
        }
        Ok(())
    }

    fn add(&mut self, path: &Path, old: Option<String>, new: Option<String>) {
        if old != new {
            let path = path.to_owned();
            self.files.push(FileChange { path, old, new });
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.files.is_empty() && self.store.is_none()
    }

    /// The changes that users care about, without gpukit's own bookkeeping.
    pub(crate) fn rendered(&self) -> impl Iterator<Item = &FileChange> {
        self.files.iter().filter(|FileChange { path, .. }| {
            config::is_one(path) || path == plugin::PATH || path == plugin::DROP_IN
        })
    }

    /// Notes each value that changes, and warns of what will not work as the user may expect.
    pub(crate) fn describe(&self, edit: &Edit, report: &mut Report) {
        for key in KEYS {
            let (before, after) = (shown(&self.before, key), shown(&self.after, key));
            if before != after && (self.matters(key) || self.before.get(key) != self.after.get(key))
            {
                report.notes.push(format!("{key}: {before} -> {after}"));
            }
            if !self.matters(key)
                && self
                    .after
                    .get(key)
                    .is_some_and(|new| self.before.get(key) != Some(new))
            {
                report.warnings.push(format!(
                    "{key} has no effect yet. To fix: gpukit set {SHARING_STRATEGY}=time-slicing"
                ));
            }
        }
        report.warnings.extend(pods_get_no_driver(&self.after));
        report.warnings.extend(self.nri_warning());
        for key in [VOLUME_MOUNTS, UNPRIVILEGED_ENV] {
            let asked = edit.keys().any(|named| named == key) && self.after.get(key).is_some();
            if !asked && self.rendered().any(|change| lifts_ban(change, key)) {
                report.warnings.push(format!(
                    "this widens access to GPUs, as config.toml had it switched off: {} To fix: \
                     gpukit set {key}=false",
                    key.meaning
                ));
            }
        }
    }

    /// Tells when annotations come to count in every namespace, or in none.
    fn nri_warning(&self) -> Option<String> {
        let warning = |all: &Settings| {
            let lists = [NRI_NAMESPACES, NRI_MANAGEMENT];
            let is_empty = |key| all.get(key).and_then(|list| list.get(0)).is_none();
            if !all.has(NRI, true) {
                None
            } else if let Some(key) = lists.into_iter().find(|key| all.has(key, "*")) {
                Some(format!(
                    "this widens access to GPUs: any pod may take one by annotation. To fix: \
                     gpukit set {key}=NAME,…"
                ))
            } else {
                lists.into_iter().all(is_empty).then(|| {
                    format!(
                        "no pod may ask for devices by annotation, as no namespace is listed. To \
                         fix: gpukit set {NRI_NAMESPACES}=NAME,…"
                    )
                })
            }
        };
        warning(&self.after).filter(|now| Some(now) != warning(&self.before).as_ref())
    }

    fn matters(&self, key: &Key) -> bool {
        !matches!(key.target, Target::TimeSlicing(_))
            || self.after.has(SHARING_STRATEGY, "time-slicing")
    }
}

/// The text of the node's config.toml as it would be without any setting.
pub fn without_settings(text: &str) -> Result<String> {
    let mut displaced: Displaced = store::DISPLACED.load()?.unwrap_or_default();
    let held = displaced.configs.remove(Path::new(config::PATH));
    Ok(held
        .unwrap_or_default()
        .render(Some(text), &[])?
        .unwrap_or_default())
}

fn shown(settings: &Settings, key: &Key) -> String {
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    match (settings.get(key), settings.in_force(key)) {
        (Some(value), _) => text(value),
        (None, Some(default)) => format!("{} (default)", text(&default)),
        (None, None) => "unset".to_owned(),
    }
}

/// Whether a config that said `false` for one of the two `accept-…` keys now accepts such requests.
/// A default, an `unset` or an overwritten hand edit can each do that.
fn lifts_ban(change: &FileChange, key: &Key) -> bool {
    let (Target::Config(name), true) = (key.target, config::is_one(&change.path)) else {
        return false;
    };
    let [old, new] = [&change.old, &change.new].map(|text| text.as_deref().unwrap_or_default());
    let rules = Config::salvage(new).requests;
    let accepts = match key == VOLUME_MOUNTS {
        true => rules.accept_volume_mounts,
        false => !rules.unprivileged_env.is_ignored(),
    };
    accepts && ConfigFile::parse(old).is_ok_and(|old| old.get(name) == Some(&Value::Bool(false)))
}

/// Whether the runtime would ignore what the plugin tells it.
fn pods_get_no_driver(settings: &Settings) -> Option<String> {
    let uses = |strategy: &&str| settings.runs_plugin() && settings.has(LIST_STRATEGY, *strategy);
    // Beside mounts the variable names only their folder, and CDI needs nothing of the runtime.
    let (strategy, needed) = match ["cdi-cri", "volume-mounts", "envvar"]
        .into_iter()
        .find(uses)?
    {
        strategy @ "volume-mounts" => (strategy, VOLUME_MOUNTS),
        strategy @ "envvar" => (strategy, UNPRIVILEGED_ENV),
        _ => return None,
    };
    settings.has(needed, false).then(|| {
        format!(
            "pods will get no driver: the device plugin uses {strategy}, which the runtime is set \
             to ignore. To fix: gpukit set {needed}=true"
        )
    })
}
