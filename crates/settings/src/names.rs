//! Bottlerocket's names for the keys of [`gpukit_config::keys`].

use gpukit_config::{File, KEYS, Key, Kind, keys, leaf};
use gpukit_model::problem::closest;
use gpukit_model::{Problem, Result};

/// What full names start with.
pub const ROOT: &str = "settings.";
pub(crate) const PLUGIN_GROUP: &str = "kubelet-device-plugins.nvidia.";
/// Bottlerocket's first name for [`PLUGIN_GROUP`].
pub(crate) const EARLIER_PLUGIN_GROUP: &str = "kubernetes.device-plugins.nvidia.";

/// The keys that are settings.
pub(crate) fn all() -> impl DoubleEndedIterator<Item = Key> + Clone {
    KEYS.iter().copied().filter(|key| key.setting.is_some())
}

/// A setting's name without [`ROOT`].
pub fn short(key: Key) -> &'static str {
    key.setting.map_or(key.name, |setting| setting.name)
}

pub fn full(key: Key) -> String {
    format!("{ROOT}{}", short(key))
}

/// Takes either name of the plugin's group, with or without [`ROOT`], and also the name that a key
/// has in NVIDIA's own file.
pub fn find(written: &str) -> Result<Key> {
    let name = normal(written);
    let is_named = |key: &Key| short(*key) == name || key.name.replace("[]", "") == name;
    if let Some(key) = all().find(is_named) {
        return Ok(key);
    }
    if let Some(key) = keys::find(File::Toml, &name) {
        let cause = format!("{written} is a key of config.toml, but no setting");
        let remedy = format!(
            "run `sudo nvidia-ctk config --in-place --set {}=VALUE`",
            key.name
        );
        return Err(Problem::invalid(cause, remedy));
    }
    let remedy = match (members(&name).next(), suggest(&name)) {
        (Some(member), _) => format!("name a key of that group, such as {}", full(member)),
        (None, Some(key)) => format!("use {}", full(key)),
        (None, None) => "run `gpukit settings` to see all keys".to_owned(),
    };
    let cause = format!("there is no setting {written:?}");
    Err(Problem::invalid(cause, remedy))
}

/// Whether the full name `name` starts with `prefix`, in which [`ROOT`] is optional.
pub fn has_prefix(name: &str, prefix: &str) -> bool {
    let prefix = prefix.replace('"', "");
    let short = name.strip_prefix(ROOT).unwrap_or(name);
    name.starts_with(&prefix) || short.starts_with(&prefix)
}

/// The keys beneath a group, whose name is in the form that [`normal`] gives.
pub(crate) fn members(group: &str) -> impl Iterator<Item = Key> {
    let prefix = format!("{group}.");
    all().filter(move |key| prefix == "." || short(*key).starts_with(&prefix))
}

/// The name of a key or group as [`short`] gives it. Any part may have been quoted.
pub(crate) fn normal(written: &str) -> String {
    let dotted = format!("{}.", written.trim().replace('"', ""));
    let name = dotted.strip_prefix(ROOT).unwrap_or(&dotted);
    let name = match name.strip_prefix(EARLIER_PLUGIN_GROUP) {
        Some(rest) => format!("{PLUGIN_GROUP}{rest}"),
        None => name.to_owned(),
    };
    name.trim_end_matches('.').to_owned()
}

/// The table that `written` names a member of, and that member, whose name may have dots.
pub(crate) fn find_member(written: &str) -> Option<(Key, String)> {
    let name = normal(written);
    let member = |key| {
        Some((
            key,
            name.strip_prefix(short(key))?.strip_prefix('.')?.to_owned(),
        ))
    };
    all().filter(|key| key.kind == Kind::Table).find_map(member)
}

/// Compares only the last part, so that it also finds a key that is in the wrong group. The name
/// that a setting has in its file counts too.
fn suggest(name: &str) -> Option<Key> {
    let leaves = all().flat_map(|key| [(leaf(short(key)), key), (leaf(key.name), key)]);
    let meant = closest(leaf(name), leaves.clone().map(|(leaf, _)| leaf))?;
    let alike = leaves.filter_map(|(leaf, key)| (leaf == meant).then_some(key));
    // Several groups have an `enabled`, so prefer the group that is most like the written one.
    alike.rev().max_by_key(|key| {
        let letters = short(*key).bytes().zip(name.bytes());
        letters.take_while(|(one, other)| one == other).count()
    })
}
