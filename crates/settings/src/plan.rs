//! What an edit would do to the node, as a value that can be shown or carried out.

use std::path::Path;

use gpukit_config::keys::{REPLICAS, ROOT, SHARING_STRATEGY};
use gpukit_config::location::{Location, SYSTEM_CONFIG};
use gpukit_config::{File, Key, KeyValues, plugin};
use gpukit_edit::change::{self, FileChange};
use gpukit_edit::config_file::{Remains, with_keys};
use gpukit_linux::host::Host;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::kernel;
use serde_json::Value;

use crate::plugin_config::{displaced, read_base, unit_without_ours};
use crate::render::config::{self, ACCEPT_KEYS};
use crate::render::plugin::Base;
use crate::render::{Displaced, drop_in};
use crate::{Edit, Settings, names, store};

/// How many GPUs a node is assumed to have until its driver is loaded.
const USUAL_GPUS: u64 = 8;
const REBUILT: &str = "# Rebuilt by gpukit from its record, after the file was lost.\n\n";

/// Gives the changes that make the toolkits' own configs follow these values of config.toml.
pub(crate) type Follow = fn(&KeyValues) -> Result<Vec<FileChange>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Store the settings, and make every file and service agree with all that is stored.
    Node,
    /// Bottlerocket's commit without an apply.
    StoreOnly,
}

#[derive(Debug)]
pub(crate) struct Plan {
    /// In the order in which they are written.
    pub(crate) files: Vec<FileChange>,
    pub(crate) store: Option<FileChange>,
    pub(crate) before: Settings,
    pub(crate) after: Settings,
    /// The `accept-…` keys that the administrator has switched off in the file, and that stay off.
    pub(crate) kept_off: Vec<Key>,
}

impl Plan {
    /// Reads the node and changes nothing.
    pub(crate) fn new(edit: &Edit, scope: Scope, follow: Follow) -> Result<Self> {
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
        if scope == Scope::StoreOnly {
            return Ok(plan);
        }
        let was = displaced()?;
        let mut displaced = was.clone();
        let base = match plan.after.drives_plugin() {
            true => read_base(&was)?,
            false => Base::default(),
        };
        plan.before.inherited = base.inherited();
        plan.after.inherited = base.inherited();
        let values = plan.render_config(edit, &mut displaced)?;
        plan.files.extend(follow(&values)?);
        plan.render_plugin(&base, &mut displaced)?;
        if displaced != was {
            let text = Some(store::text(&displaced)?);
            (plan.files).extend(FileChange::to(store::DISPLACED.path(), text)?);
        }
        Ok(plan)
    }

    /// Returns the values that config.toml gets.
    fn render_config(&mut self, edit: &Edit, displaced: &mut Displaced) -> Result<KeyValues> {
        let path = Path::new(SYSTEM_CONFIG);
        let mut held = displaced.configs.remove(path).unwrap_or_default();
        let mut wanted = self.after.values_in(File::Toml);
        if !self.after.unknown.is_empty() {
            wanted.extend(held.of_newer_release());
        }
        if wanted.is_empty() && held.is_empty() {
            return Ok(wanted);
        }
        let old = change::read(path)?;
        let base = match Location::system(&Host::here()).load().intact() {
            Ok(_) => old.clone(),
            // With nothing to write, a link whose target is missing is left alone.
            Err(_) if wanted.is_empty() && old.is_none() && path.is_symlink() => None,
            Err(_) => Some(Remains::of(path)?.into_text(REBUILT)?),
        };
        // Only a command that names such a key may switch it on again.
        let stays_off = |key: &Key| {
            let was_switched_off = |text: &String| held.was_switched_off(text, *key);
            self.after.has(*key, true) && !edit.names(*key) && base.iter().any(was_switched_off)
        };
        self.kept_off = ACCEPT_KEYS.into_iter().filter(stays_off).collect();
        let off = self
            .kept_off
            .iter()
            .map(|key| (key.name.into(), false.into()));
        let off: KeyValues = off.collect();
        let new = held.render(base, &wanted)?;
        let new = new.map(|text| with_keys(&text, &off)).transpose()?;
        self.files.extend(FileChange::between(path, old, new));
        if !held.is_empty() {
            displaced.configs.insert(path.to_owned(), held);
        }
        wanted.extend(off);
        Ok(wanted)
    }

    fn render_plugin(&mut self, base: &Base, displaced: &mut Displaced) -> Result<()> {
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
                // A masked drop-in cannot be read, which does not matter while no setting needs it.
                Err(_) if !self.before.drives_plugin() && !self.after.drives_plugin() => continue,
                old => old?,
            };
            let new = displaced.whole_file(path, old.as_deref(), body);
            self.files.extend(FileChange::between(path, old, new));
        }
        Ok(())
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
}

/// Refuses an edit after which this node could serve no GPU. A value that is already stored must not
/// block other changes, so only the edit's own are judged.
pub(crate) fn check(edit: &Edit, after: &Settings) -> Result<()> {
    let root = after.get(ROOT).filter(|_| edit.names(ROOT));
    (root.and_then(Value::as_str)).map_or(Ok(()), check_driver_root)?;
    check_sharing(edit, after)
}

fn check_driver_root(root: &str) -> Result<()> {
    // A driver container mounts its root beneath /run once it is up.
    let may_come_later = Path::new(root).starts_with("/run/nvidia");
    if may_come_later || Host::likeliest().reach(root).is_dir() {
        return Ok(());
    }
    Err(Problem::invalid(
        format!(
            "{} cannot be {root:?}, which is no directory",
            names::full(ROOT)
        ),
        "name the directory that the driver is installed under, or unset the key to have it found",
    ))
}

fn check_sharing(edit: &Edit, after: &Settings) -> Result<()> {
    let starts_sharing =
        edit.names(SHARING_STRATEGY) && after.has(SHARING_STRATEGY, "time-slicing");
    if after.get(REPLICAS).is_none() || !(edit.names(REPLICAS) || starts_sharing) {
        return Ok(());
    }
    let gpus = kernel::list("/proc/driver/nvidia/gpus").remedy("try again")?;
    let gpus = match gpus.len() {
        0 => USUAL_GPUS,
        count => count as u64,
    };
    read_base(&displaced()?)?.check_replicas(after, gpus)
}

/// The text of the system config as it would be without any setting.
pub fn without_settings(text: &str) -> Result<String> {
    let held = displaced()?.configs.remove(Path::new(SYSTEM_CONFIG));
    let text = (held.unwrap_or_default()).render(Some(text.to_owned()), &KeyValues::new())?;
    Ok(text.unwrap_or_default())
}
