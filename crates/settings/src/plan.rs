//! What an edit would do to the node, as a value that can be shown or carried out.

use std::path::Path;

use gpukit_config::location::Location;
use gpukit_config::{Config, ConfigFile, KeyValues};
use gpukit_install::change::{self, FileChange};
use gpukit_install::toolkit::config::Remains;
use gpukit_install::toolkit::overrides;
use gpukit_model::{Remedy, Result};
use gpukit_node::kernel;
use serde_json::Value;

use crate::keys::{
    KEYS, Key, LIST_STRATEGY, NRI, NRI_MANAGEMENT, NRI_NAMESPACES, REPLICAS, SHARING_STRATEGY,
    Target, UNPRIVILEGED_ENV, VOLUME_MOUNTS,
};
use crate::render::{Displaced, config, drop_in, is_rendered, plugin};
use crate::{Edit, Settings, service, store};

/// What a node is taken to have until its driver is loaded.
const USUAL_GPUS: u64 = 8;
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
    /// The `accept-…` keys that the administrator has switched off in the file.
    kept_off: Vec<&'static Key>,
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
            kept_off: Vec::new(),
        };
        if plan.after != plan.before {
            let text = store::settings_text(&plan.after)?;
            plan.store = FileChange::to(store::SETTINGS.path(), Some(text))?;
        }
        check(edit, &plan.after)?;
        if scope == Scope::Node {
            let was: Displaced = store::DISPLACED.load()?.unwrap_or_default();
            let mut displaced = was.clone();
            let base = match plan.after.drives_plugin() {
                true => plugin_base(&was)?,
                false => plugin::Base::default(),
            };
            plan.before.inherited = base.inherited();
            plan.after.inherited = base.inherited();
            plan.render_configs(edit, &mut displaced)?;
            plan.render_plugin(&base, &mut displaced)?;
            if displaced != was {
                let text = store::text(&displaced)?;
                plan.files
                    .extend(FileChange::to(store::DISPLACED.path(), Some(text))?);
            }
        }
        Ok(plan)
    }

    fn render_configs(&mut self, edit: &Edit, displaced: &mut Displaced) -> Result<()> {
        let path = Path::new(config::PATH);
        let mut held = displaced.configs.remove(path).unwrap_or_default();
        let newer = held.of_newer_release();
        let newer = newer.iter().filter(|_| !self.after.unknown.is_empty());
        let mut wanted = config::values(&self.after);
        wanted.extend(newer.map(|(name, value)| (name.as_str(), value.clone())));
        let mut kept_off = KeyValues::new();
        if !wanted.is_empty() || !held.is_empty() {
            let old = change::read(path)?;
            let base = match Location::site().load().intact() {
                Ok(_) => old.clone(),
                // With nothing to hold, a link whose file is missing is left as it is.
                Err(_) if wanted.is_empty() && old.is_none() && path.is_symlink() => None,
                Err(_) => Some(Remains::of(path)?.into_text(REBUILT)?),
            };
            // Only a command that names such a key may switch it on again.
            for key in [VOLUME_MOUNTS, UNPRIVILEGED_ENV] {
                if let (Target::Config(name), Some(text)) = (key.target, &base)
                    && self.after.has(key, true)
                    && edit.keys().all(|named| named != key)
                    && held.was_switched_off(text, name)
                {
                    self.kept_off.push(key);
                    kept_off.insert(name.to_owned(), false.into());
                }
            }
            let new = (held.render(base.as_deref(), &wanted))
                .and_then(|new| {
                    new.map(|text| overrides::apply(&text, &kept_off))
                        .transpose()
                })
                .map_err(|problem| problem.within(path.display()))?;
            self.add(path, old, new);
        }
        if !held.is_empty() {
            displaced.configs.insert(path.to_owned(), held);
        }
        let keys = wanted
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value));
        self.files.extend(overrides::follow(
            Path::new("/"),
            &keys.chain(kept_off).collect(),
        )?);
        Ok(())
    }

    fn render_plugin(&mut self, base: &plugin::Base, displaced: &mut Displaced) -> Result<()> {
        let unit = match self.after.drives_plugin() {
            true => unit_without_ours(displaced)?,
            false => None,
        };
        let drop_in = unit.map_or(Ok(None), |unit| drop_in::render(&self.after, &unit))?;
        for (path, body) in [
            (plugin::PATH, base.render(&self.after)?),
            (drop_in::PATH, drop_in),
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
            config::is_one(path) || path == plugin::PATH || path == drop_in::PATH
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
        let is_for_nri = |key| [NRI, NRI_NAMESPACES, NRI_MANAGEMENT].contains(&key);
        let concerns_runtime = edit.is_empty() || !edit.keys().all(is_for_nri);
        for key in self.kept_off.iter().filter(|_| concerns_runtime) {
            report.warnings.push(format!(
                "config.toml has {key} switched off by an edit, which stays, since the setting's \
                 value widens access. To fix: gpukit set {key}=false, or =true to switch it on"
            ));
        }
        report
            .warnings
            .extend(self.after.unapplied().map(|problem| problem.to_string()));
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

/// Refuses an edit after which the device plugin could not serve this node.
pub(crate) fn check(edit: &Edit, after: &Settings) -> Result<()> {
    // A value that is already stored must not stand in the way of other changes.
    let named = |key| edit.keys().any(|named| named == key);
    let starts_sharing = named(SHARING_STRATEGY) && after.has(SHARING_STRATEGY, "time-slicing");
    if after.get(REPLICAS).is_none() || !(named(REPLICAS) || starts_sharing) {
        return Ok(());
    }
    let gpus = kernel::list("/proc/driver/nvidia/gpus").remedy("try again")?;
    let gpus = if gpus.is_empty() {
        USUAL_GPUS
    } else {
        gpus.len() as u64
    };
    let displaced = store::DISPLACED.load()?.unwrap_or_default();
    plugin_base(&displaced)?.check_replicas(after, gpus)
}

fn plugin_base(displaced: &Displaced) -> Result<plugin::Base> {
    let now = change::read(plugin::PATH.as_ref())?;
    let unit = unit_without_ours(displaced)?.unwrap_or_default();
    plugin::Base::new(
        now.as_deref(),
        displaced.original(plugin::PATH),
        drop_in::own_config(&unit),
    )
}

/// The plugin's unit, followed by the drop-ins that ours overrides or has replaced.
fn unit_without_ours(displaced: &Displaced) -> Result<Option<String>> {
    let Some(unit) = service::unit_text()? else {
        return Ok(None);
    };
    let ours = change::read(drop_in::PATH.as_ref())?;
    let replaced =
        (ours.as_deref().filter(|text| !is_rendered(text))).or(displaced.original(drop_in::PATH));
    let texts = [
        unit,
        service::earlier_drop_ins()?,
        replaced.unwrap_or_default().into(),
    ];
    Ok(Some(texts.join("\n\n")))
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
    // Beside mounts the variable names only their directory, and CDI needs nothing of the runtime.
    let (strategy, needed) = match ["cdi-cri", "volume-mounts", "envvar"]
        .into_iter()
        .find(uses)?
    {
        strategy @ "volume-mounts" => (strategy, VOLUME_MOUNTS),
        strategy @ "envvar" => (strategy, UNPRIVILEGED_ENV),
        _ => return None,
    };
    if !settings.has(needed, false) {
        return None;
    }
    let without = Edit::unsetting(&[needed.name]).map(|edit| edit.applied_to(settings.clone()));
    let remedy = match without {
        Ok(without) if !without.has(needed, false) => format!("gpukit unset {needed}"),
        _ => format!(
            "gpukit set {LIST_STRATEGY}=volume-mounts; or else gpukit set {needed}=true, which lets \
             any pod take GPUs that it was not allocated"
        ),
    };
    Some(format!(
        "pods will get no driver: the device plugin uses {strategy}, which the runtime is set to \
         ignore. To fix: {remedy}"
    ))
}
