//! The device plugin's config file. What no setting decides stays as the administrator wrote it.

use std::collections::BTreeMap;

use gpukit_config::keys::{
    CONTAINER_DRIVER_ROOT, FAIL_ON_INIT_ERROR, LIST_STRATEGY, MIG_STRATEGY, MPS_ROOT, PARTITIONING,
    PLUGIN_DRIVER_ROOT, REPLICAS, ROOT, SHARING_STRATEGY, VERSION,
};
pub(crate) use gpukit_config::plugin::PATH;
use gpukit_config::plugin::{SHARINGS, parse_document};
use gpukit_config::{File, Key, is_blank};
use gpukit_edit::change;
use gpukit_model::cdi::GPU_KIND;
use gpukit_model::problem::REPORT_BUG;
use gpukit_model::{ErrorKind, MAX_DEVICE_IDS, Problem, Remedy, Result};
use serde_json::{Value, json};

use super::drop_in::OwnConfig;
use super::is_rendered;
use crate::{Settings, names};

/// Marks a file that is built on the administrator's. A file from the first release lacks the mark
/// and ignored that file. Going back to its values unasked could switch the runtime's strict
/// default off.
const BUILT_ON_ORIGINAL: &str = "# What no setting decides is kept from the file that was here.\n";
/// Marks a file whose `migStrategy` must go back when the setting does.
const PARTITIONED: &str = "# migStrategy follows device-partitioning-strategy.\n";
/// The most instances that MIG makes of one GPU.
const MIG_INSTANCES: u64 = 7;

/// What the settings are laid over. Either part is null if there is none.
#[derive(Debug, Default)]
pub(crate) struct Base {
    /// The administrator's file from before the settings. Settings that are not set take its values.
    original: Value,
    /// The file as it is now, for the keys that are not settings.
    current: Value,
    /// Its `migStrategy` is the settings' doing.
    was_partitioned: bool,
}

impl Base {
    /// `displaced` is the text that the rendered file replaced.
    pub(crate) fn new(now: Option<&str>, displaced: Option<&str>, unit: OwnConfig) -> Result<Self> {
        let rendered = now.filter(|text| is_rendered(text));
        let mut original = Value::Null;
        if rendered.is_none_or(|text| text.contains(BUILT_ON_ORIGINAL)) {
            let own = now.filter(|text| !is_rendered(text) && !is_blank(text));
            original = match unit.file {
                Some(path) => parse(&path, &read_named(&path)?)?,
                None => parse(PATH, own.or(displaced).unwrap_or_default())?,
            };
            for (key, value) in unit.values {
                put(&mut original, key.name, Some(value));
            }
        }
        let current = match parse(PATH, rendered.unwrap_or_default())? {
            Value::Null => original.clone(),
            current => current,
        };
        let was_partitioned = rendered.is_some_and(|text| text.contains(PARTITIONED));
        Ok(Self {
            original,
            current,
            was_partitioned,
        })
    }

    /// The original's values for settings, by their short names.
    pub(crate) fn inherited(&self) -> BTreeMap<&'static str, Value> {
        let value = |key| Some((names::short(key), at(&self.original, key.name)?.clone()));
        let sharing = SHARINGS.iter().find(|(_, table)| self.has_shares(table));
        let sharing = sharing.map(|(word, _)| (names::short(SHARING_STRATEGY), json!(word)));
        plugin_settings().filter_map(value).chain(sharing).collect()
    }

    /// The file's text, if the settings decide it. They must have inherited from this base.
    pub(crate) fn render(&self, settings: &Settings) -> Result<Option<String>> {
        if !settings.drives_plugin() {
            return Ok(None);
        }
        let text = serde_saphyr::to_string(&self.document(settings)).remedy(REPORT_BUG)?;
        let marks = [
            (!self.original.is_null(), BUILT_ON_ORIGINAL),
            (settings.has(PARTITIONING, "mig"), PARTITIONED),
        ];
        let marks = marks
            .into_iter()
            .filter_map(|(applies, mark)| applies.then_some(mark));
        Ok(Some(String::from_iter(marks) + &text))
    }

    pub(crate) fn document(&self, settings: &Settings) -> Value {
        let mut file = self.current.clone();
        // Nodes with several models need `mixed`, which only the administrator's file can say.
        let own = at(&self.original, MIG_STRATEGY.name).cloned();
        match settings.partitioning() {
            Some(Some(_)) => put(
                &mut file,
                MIG_STRATEGY.name,
                own.filter(|it| it != "none").or(Some(json!("single"))),
            ),
            _ if self.was_partitioned => put(&mut file, MIG_STRATEGY.name, own),
            _ => {}
        }
        if settings.has(SHARING_STRATEGY, "mps") && at(&file, MPS_ROOT.name).is_none() {
            // NVIDIA's plugin has no default for it.
            put(&mut file, MPS_ROOT.name, Some(json!("/run/nvidia/mps")));
        }
        for key in [VERSION, MIG_STRATEGY, FAIL_ON_INIT_ERROR] {
            if at(&file, key.name).is_none() {
                put(&mut file, key.name, Some(key.kind.default_value()));
            }
        }
        for key in plugin_settings().filter(|key| !key.name.starts_with("sharing.")) {
            let value = settings.in_force(key).map(|value| match value {
                // A list of one choice is written as that choice, so that both give the same bytes.
                Value::Array(mut items) if items.len() == 1 => items.remove(0),
                value => value,
            });
            put(&mut file, key.name, value);
        }
        for key in [PLUGIN_DRIVER_ROOT, CONTAINER_DRIVER_ROOT] {
            let root = settings.get(ROOT).or(at(&self.original, key.name));
            put(&mut file, key.name, root.cloned());
        }
        // NVIDIA's plugin expects to run in a pod, and would write its CDI spec from /driver-root.
        let in_container = CONTAINER_DRIVER_ROOT.name;
        if settings.has(LIST_STRATEGY, "cdi-cri") && at(&file, in_container).is_none() {
            put(&mut file, in_container, Some(json!("/")));
        }
        put(&mut file, "sharing", self.sharing(settings));
        file
    }

    fn sharing(&self, settings: &Settings) -> Option<Value> {
        // Unless the strategy is set, the original's other way of sharing stays.
        let mut file = json!({});
        let original =
            at(&self.original, "sharing").filter(|_| settings.get(SHARING_STRATEGY).is_none());
        put(&mut file, "sharing", original.cloned());
        if let Some((_, table)) = SHARINGS
            .iter()
            .find(|(word, _)| settings.has(SHARING_STRATEGY, *word))
        {
            let own = at(&self.original, table)
                .filter(|_| self.has_shares(table))
                .cloned();
            put(
                &mut file,
                table,
                own.or(Some(json!({"resources": [{"name": GPU_KIND}]}))),
            );
            for key in plugin_settings().filter(|key| key.name.starts_with(table)) {
                // Bottlerocket's defaults would rename the resources of the original's shares.
                let is_decided = !self.has_shares(table) || settings.get(key).is_some();
                if let Some(value) = settings.in_force(key).filter(|_| is_decided) {
                    put(&mut file, key.name, Some(value));
                }
            }
        }
        at(&file, "sharing").cloned()
    }

    fn has_shares(&self, table: &str) -> bool {
        at(&self.original, &format!("{table}.resources[]")).is_some()
    }

    /// Refuses more replicas than the kubelet can take for `gpus` GPUs.
    pub(crate) fn check_replicas(&self, settings: &Settings, gpus: u64) -> Result<()> {
        let offers_mig =
            at(&self.document(settings), MIG_STRATEGY.name).is_some_and(|mig| mig != "none");
        let devices = gpus * if offers_mig { MIG_INSTANCES } else { 1 };
        let (key, most) = (names::full(REPLICAS), MAX_DEVICE_IDS / devices);
        match settings.get(REPLICAS).and_then(Value::as_u64) {
            Some(replicas) if replicas > most => Err(Problem::invalid(
                format!(
                    "{key} cannot be {replicas}: the kubelet can take {MAX_DEVICE_IDS} replicas in \
                     all, and this node may have {devices} devices"
                ),
                format!("make it at most {most}"),
            )),
            _ => Ok(()),
        }
    }
}

fn plugin_settings() -> impl Iterator<Item = Key> {
    names::all().filter(|key| key.file == File::Plugin)
}

fn read_named(path: &str) -> Result<String> {
    change::read(path.as_ref())?.ok_or_else(|| {
        let cause =
            format!("the device plugin's unit names the config file {path}, which is missing");
        let remedy = format!("name it by its plain path, or move it to {PATH}");
        Problem::new(cause, remedy).with_kind(ErrorKind::NotFound)
    })
}

fn parse(path: &str, text: &str) -> Result<Value> {
    let remedy = "correct the file, or move it away";
    match parse_document(text) {
        Ok(file @ (Value::Object(_) | Value::Null)) => Ok(file),
        Ok(_) => Err(Problem::invalid(format!("{path} holds no keys"), remedy)),
        Err(problem) => Err(problem.within(path).with_remedy(remedy)),
    }
}

/// The value of a key, by its dotted name. `[]` picks the first item of a list.
fn at<'a>(file: &'a Value, name: &str) -> Option<&'a Value> {
    let pointer = format!("/{}", name.replace("[]", ".0").replace('.', "/"));
    file.pointer(&pointer).filter(|value| !value.is_null())
}

/// Sets or removes a key, by its dotted name. `[]` stands for every item of a list. Whatever else is
/// in the way becomes a table.
fn put(file: &mut Value, name: &str, value: Option<Value>) {
    if !file.is_object() {
        *file = json!({});
    }
    match (name.split_once('.'), value) {
        (Some((table, rest)), value) => match table.strip_suffix("[]") {
            Some(list) => (file[list].as_array_mut().into_iter().flatten())
                .for_each(|item| put(item, rest, value.clone())),
            None => put(&mut file[table], rest, value),
        },
        (None, Some(value)) => file[name] = value,
        (None, None) => _ = (file.as_object_mut()).and_then(|table| table.shift_remove(name)),
    }
}
