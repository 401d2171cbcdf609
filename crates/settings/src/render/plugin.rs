//! The device plugin's config file. What no setting decides stays as the administrator wrote it.

use std::collections::BTreeMap;

use gpukit_config::location::is_blank;
use gpukit_install::change;
use gpukit_model::{MAX_DEVICE_IDS, Problem, Remedy, Result, without_bom};
use serde_json::{Value, json};

use super::drop_in::OwnConfig;
use super::is_rendered;
use crate::Settings;
use crate::keys::{
    DRIVER_ROOT, FAIL_GREATER_THAN_ONE, KEYS, LIST_STRATEGY, RENAME, REPLICAS, SHARING_STRATEGY,
    Target,
};

pub const PATH: &str = "/etc/nvidia-k8s-device-plugin/settings.yaml";
/// Marks a file that is built on the administrator's. The first release ignored that file, and
/// going back to its values unasked could switch the runtime's strict default off.
const BUILT_ON_ORIGINAL: &str = "# What no setting decides is kept from the file that was here.\n";
const TIME_SLICING: &str = "sharing.timeSlicing";
const DRIVER_ROOTS: [&str; 2] = ["flags.nvidiaDriverRoot", "flags.plugin.containerDriverRoot"];
/// The most instances that MIG makes of one GPU.
const MIG_INSTANCES: u64 = 7;

/// What the file is rendered on top of. Either part is null if there is none.
#[derive(Debug, Default)]
pub(crate) struct Base {
    /// The administrator's file from before the settings. Keys that are not set take its values.
    original: Value,
    /// The file as it is, for the keys that are no settings at all.
    current: Value,
}

impl Base {
    /// `displaced` is the text that the rendered file replaced.
    pub(crate) fn new(
        now: Option<&str>,
        displaced: Option<&str>,
        of_unit: OwnConfig,
    ) -> Result<Self> {
        let mut original = Value::Null;
        if now.is_none_or(|text| !is_rendered(text) || text.contains(BUILT_ON_ORIGINAL)) {
            let own = now.filter(|text| !is_rendered(text) && !is_blank(text));
            original = match of_unit.file {
                Some(path) => parse(&path, &read_named(&path)?)?,
                None => parse(PATH, own.or(displaced).unwrap_or_default())?,
            };
            for (path, value) in of_unit.values {
                put(&mut original, path, Some(value));
            }
        }
        let current = match now.filter(|text| is_rendered(text)) {
            Some(text) => parse(PATH, text)?,
            None => Value::Null,
        };
        let current = if current.is_null() {
            original.clone()
        } else {
            current
        };
        Ok(Self { original, current })
    }

    /// The original's values for settings. They outrank the defaults.
    pub(crate) fn inherited(&self) -> BTreeMap<&'static str, Value> {
        let values = KEYS.iter().filter_map(|key| {
            let value = match key.target {
                Target::Plugin(path) => at(&self.original, path)?.clone(),
                Target::TimeSlicing(path) => at(at(&self.original, TIME_SLICING)?, path)?.clone(),
                _ if *key == SHARING_STRATEGY => self.shares().map(|_| json!("time-slicing"))?,
                _ => return None,
            };
            Some((key.name, value))
        });
        values.collect()
    }

    fn shares(&self) -> Option<&Vec<Value>> {
        let resources = at(&self.original, TIME_SLICING)?.get("resources")?;
        resources.as_array().filter(|shares| !shares.is_empty())
    }

    /// `settings` have inherited from this base.
    pub(crate) fn render(&self, settings: &Settings) -> Result<Option<String>> {
        if !settings.drives_plugin() {
            return Ok(None);
        }
        let mut file = self.current.clone();
        for (path, default) in [
            ("version", json!("v1")),
            ("flags.migStrategy", json!("none")),
            ("flags.failOnInitError", json!(true)),
        ] {
            if at(&file, path).is_none() {
                put(&mut file, path, Some(default));
            }
        }
        for key in KEYS {
            if let Target::Plugin(path) = key.target {
                let value = settings.in_force(key).map(|value| match value {
                    // A list of one choice is that choice, and gives the same bytes.
                    Value::Array(mut items) if items.len() == 1 => items.remove(0),
                    value => value,
                });
                put(&mut file, path, value);
            }
        }
        for path in DRIVER_ROOTS {
            let root = settings.get(DRIVER_ROOT).or(at(&self.original, path));
            put(&mut file, path, root.cloned());
        }
        // NVIDIA's plugin expects to run in a pod, and writes its CDI spec from /driver-root.
        if settings.has(LIST_STRATEGY, "cdi-cri") && at(&file, DRIVER_ROOTS[1]).is_none() {
            put(&mut file, DRIVER_ROOTS[1], Some(json!("/")));
        }
        put(&mut file, "sharing", self.sharing(settings));
        let text = serde_saphyr::to_string(&file).remedy("report this as a bug")?;
        let mark = if self.original.is_null() {
            ""
        } else {
            BUILT_ON_ORIGINAL
        };
        Ok(Some(format!("{mark}{text}")))
    }

    fn sharing(&self, settings: &Settings) -> Option<Value> {
        if !settings.has(SHARING_STRATEGY, "time-slicing") {
            let original = at(&self.original, "sharing").cloned();
            return original.filter(|_| settings.get(SHARING_STRATEGY).is_none());
        }
        // The original's shares keep the plugin's own defaults, on which resource names depend.
        let (mut slicing, is_original) = match self.shares() {
            Some(_) => (at(&self.original, TIME_SLICING)?.clone(), true),
            None => (json!({"resources": [{"name": "nvidia.com/gpu"}]}), false),
        };
        let value = |key| match is_original {
            true => settings.get(key).cloned(),
            false => settings.in_force(key),
        };
        if let Some(replicas) = value(REPLICAS) {
            for share in slicing["resources"].as_array_mut()? {
                put(share, "replicas", Some(replicas.clone()));
            }
        }
        for key in [RENAME, FAIL_GREATER_THAN_ONE] {
            if let (Target::TimeSlicing(path), Some(value)) = (key.target, value(key)) {
                put(&mut slicing, path, Some(value));
            }
        }
        Some(json!({"timeSlicing": slicing}))
    }

    /// Refuses more replicas than the kubelet can take for `gpus` GPUs.
    pub(crate) fn check_replicas(&self, settings: &Settings, gpus: u64) -> Result<()> {
        let offers_mig = at(&self.current, "flags.migStrategy").is_some_and(|mig| mig != "none");
        let devices = gpus * if offers_mig { MIG_INSTANCES } else { 1 };
        let most = MAX_DEVICE_IDS / devices;
        match settings.get(REPLICAS).and_then(Value::as_u64) {
            Some(replicas) if replicas > most => Err(Problem::new(
                format!(
                    "{REPLICAS} cannot be {replicas}: the kubelet can take {MAX_DEVICE_IDS} replicas \
                     in all, and this node may have {devices} devices"
                ),
                format!("make it at most {most}"),
            )),
            _ => Ok(()),
        }
    }
}

fn read_named(path: &str) -> Result<String> {
    change::read(path.as_ref())?.ok_or_else(|| {
        Problem::new(
            format!("the device plugin's unit names the config file {path}, which is missing"),
            format!("name it by its plain path, or move it to {PATH}"),
        )
    })
}

fn parse(path: &str, text: &str) -> Result<Value> {
    let remedy = "correct the file, or move it away";
    let is_comment = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    if without_bom(text).lines().all(is_comment) {
        return Ok(Value::Null);
    }
    match serde_saphyr::from_str(without_bom(text)) {
        Ok(file @ (Value::Object(_) | Value::Null)) => Ok(file),
        Ok(_) => Err(Problem::new(format!("{path} holds no keys"), remedy)),
        Err(error) => {
            let error = error.to_string();
            let cause = error.lines().next().unwrap_or_default();
            Err(Problem::new(format!("{path}: {cause}"), remedy))
        }
    }
}

/// The value at a dotted path, in which a number picks from a list.
fn at<'a>(file: &'a Value, path: &str) -> Option<&'a Value> {
    (file.pointer(&format!("/{}", path.replace('.', "/")))).filter(|value| !value.is_null())
}

/// Sets or removes the value at a dotted path. Whatever is in the way becomes a table.
fn put(file: &mut Value, path: &str, value: Option<Value>) {
    if !file.is_object() {
        *file = json!({});
    }
    match (path.split_once('.'), value) {
        (Some((table, rest)), value) => put(&mut file[table], rest, value),
        (None, Some(value)) => file[path] = value,
        (None, None) => {
            _ = file
                .as_object_mut()
                .and_then(|table| table.shift_remove(path))
        }
    }
}
