//! Puts edits into the text of an OCI config, by CDI's rules.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use gpukit_model::edits::{DeviceNode, Edits, Hook, Mount};
use gpukit_model::programs::PRESTART_HOOKS;
use gpukit_model::rootfs::{HOOK_COMMAND, HOOK_NAME};
use serde_json::{Result, Value, json};

use super::json::Json;
use super::{Bundle, User};

pub(super) fn edited(bundle: &Bundle, edits: &Edits, in_user_namespace: bool) -> Result<Vec<u8>> {
    let mut config = Json::Untouched(serde_json::from_str(&bundle.text)?);
    let user = &bundle.spec.process.user;
    append(
        &mut config,
        &["process", "env"],
        edits.env.iter().map(|entry| json!(entry)),
    )?;

    // In a user namespace the runtime binds the host's node of the same path, which a node from
    // another dev root does not have.
    let (bound, made): (Vec<_>, Vec<_>) = (edits.device_nodes.iter())
        .partition(|node| in_user_namespace && node.source() != node.path);
    replace_nodes(&mut config, &made, user)?;
    let rules = edits.device_nodes.iter().filter_map(cgroup_rule);
    append(&mut config, &["linux", "resources", "devices"], rules)?;
    let bind = |node: &DeviceNode| {
        Mount::bind(
            node.source().to_owned(),
            node.path.clone(),
            &["bind", "nosuid", "noexec"],
        )
    };
    let bound: Vec<_> = bound.into_iter().map(bind).collect();
    replace_mounts(
        &mut config,
        bundle,
        &edits.mounts.iter().chain(&bound).collect::<Vec<_>>(),
    )?;

    if !in_user_namespace {
        let new = edits
            .additional_gids
            .iter()
            .filter(|gid| **gid != 0 && !user.additional_gids.contains(gid));
        append(
            &mut config,
            &["process", "user", "additionalGids"],
            new.map(|gid| json!(gid)),
        )?;
    }
    replace_hooks(&mut config, &edits.hooks)?;
    if let Some(rdt) = &edits.intel_rdt {
        *config.at(&["linux", "intelRdt"])? = Json::New(json!(rdt));
    }
    for device in &edits.net_devices {
        let entry = config.at(&["linux", "netDevices", &device.host_interface_name])?;
        *entry = Json::New(json!({"name": device.name}));
    }
    serde_json::to_vec(&config)
}

fn append(config: &mut Json<'_>, path: &[&str], items: impl Iterator<Item = Value>) -> Result<()> {
    let mut items = items.map(Json::New).peekable();
    if items.peek().is_some() {
        config.at(path)?.array()?.extend(items);
    }
    Ok(())
}

fn replace_nodes(config: &mut Json<'_>, nodes: &[&DeviceNode], user: &User) -> Result<()> {
    if nodes.is_empty() {
        return Ok(());
    }
    let replaced: HashSet<&Path> = nodes.iter().map(|node| &*node.path).collect();
    let devices = config.at(&["linux", "devices"])?.array()?;
    devices.retain(|old| {
        old.text("path")
            .is_none_or(|path| !replaced.contains(Path::new(&path)))
    });
    for node in nodes {
        // An ownerless node goes to the container's user, who may not be root.
        let owner =
            |listed: Option<u32>, process: u32| listed.or(Some(process).filter(|id| *id != 0));
        devices.push(Json::New(without_nulls(json!({
            "path": node.path.to_string_lossy(),
            "type": node.kind,
            "major": node.major.unwrap_or(0),
            "minor": node.minor.unwrap_or(0),
            "fileMode": node.file_mode,
            "uid": owner(node.uid, user.uid),
            "gid": owner(node.gid, user.gid),
        }))));
    }
    Ok(())
}

fn cgroup_rule(node: &DeviceNode) -> Option<Value> {
    let kind = match node.kind.as_deref()? {
        "b" => "b",
        "c" | "u" => "c",
        _ => return None,
    };
    let access = match node.permissions.as_deref() {
        None | Some("") => "rwm",
        Some("none") => return None,
        Some(access) => access,
    };
    // A rule without a minor would allow every GPU.
    let (major, minor) = (node.major?, node.minor.unwrap_or(0));
    Some(json!({"allow": true, "type": kind, "major": major, "minor": minor, "access": access}))
}

/// The container's own mounts keep their order, since a later one may hide an earlier on purpose.
fn replace_mounts(config: &mut Json<'_>, bundle: &Bundle, new: &[&Mount]) -> Result<()> {
    if new.is_empty() {
        return Ok(());
    }
    let list = config.at(&["mounts"])?.array()?;
    let replaced: HashSet<&Path> = new.iter().map(|mount| &*mount.container_path).collect();
    let paths = bundle.spec.mounts.iter().map(|mount| &*mount.destination);
    let mut mounts: Vec<_> = paths
        .zip(list.drain(..))
        .filter(|(path, _)| !replaced.contains(path))
        .collect();
    let parents: HashSet<&Path> = mounts
        .iter()
        .map(|(path, _)| *path)
        .chain(replaced)
        .flat_map(|path| path.ancestors().skip(1))
        .collect();
    for mount in new {
        let path = &*mount.container_path;
        let first_child = parents
            .contains(path)
            .then(|| mounts.iter().position(|(old, _)| old.starts_with(path)));
        let entry = without_nulls(json!({
            "destination": path.to_string_lossy(),
            "type": mount.file_system().or(mount.is_bind().then_some("bind")),
            "source": mount.host_path.to_string_lossy(),
            "options": mount.options,
        }));
        mounts.insert(
            first_child.flatten().unwrap_or(mounts.len()),
            (path, Json::New(entry)),
        );
    }
    list.extend(mounts.into_iter().map(|(_, entry)| entry));
    Ok(())
}

fn replace_hooks(config: &mut Json<'_>, hooks: &[Hook]) -> Result<()> {
    for stage in ["prestart", "createRuntime", "createContainer"] {
        if config.has(&["hooks", stage])? {
            config
                .at(&["hooks", stage])?
                .array()?
                .retain(|hook| !is_superseded(hook, hooks));
        }
    }
    for hook in hooks {
        let entry = without_nulls(json!({
            "path": hook.path.to_string_lossy(),
            "args": Some(&hook.args).filter(|args| !args.is_empty()),
            "env": Some(&hook.env).filter(|env| !env.is_empty()),
            "timeout": hook.timeout,
        }));
        append(config, &["hooks", &hook.hook_name], std::iter::once(entry))?;
    }
    Ok(())
}

fn is_superseded(old: &Json<'_>, new: &[Hook]) -> bool {
    let path = PathBuf::from(old.text("path").unwrap_or_default());
    let ours = [HOOK_NAME, HOOK_COMMAND].map(str::to_owned);
    let args: Vec<String> = old
        .field("args")
        .and_then(|args| serde_json::from_value(args).ok())
        .unwrap_or_default();
    // After us, a prestart hook would inject the driver a second time.
    PRESTART_HOOKS.iter().any(|name| path.ends_with(name))
        || (args.starts_with(&ours) && new.iter().any(|hook| hook.args.starts_with(&ours)))
}

fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

#[cfg(test)]
mod tests;
