//! Puts edits into the text of an OCI config, by CDI's rules.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use gpukit_model::edits::{DeviceNode, Edits, Hook, Mount};
use gpukit_model::programs::PRESTART_HOOKS;
use gpukit_model::rootfs::{HOOK_COMMAND, HOOK_NAME};
use serde::Serialize;
use serde_json::{Result, json};

use super::json::Json;
use super::{Bundle, User, entries};

pub(super) fn edited(bundle: &Bundle, edits: &Edits, in_user_namespace: bool) -> Result<Vec<u8>> {
    let mut config = Json::Untouched(serde_json::from_str(&bundle.text)?);
    let user = &bundle.spec.process.user;
    append(&mut config, &["process", "env"], &edits.env)?;

    // In a user namespace the runtime binds the host's node of the same path, which a node from
    // another dev root does not have.
    let (bound, made): (Vec<_>, Vec<_>) = (edits.device_nodes.iter())
        .partition(|node| in_user_namespace && node.source() != node.path);
    replace_nodes(&mut config, &made, user)?;
    let rules = edits.device_nodes.iter().filter_map(entries::cgroup_rule);
    append(&mut config, &["linux", "resources", "devices"], rules)?;
    let rules = edits.device_rules.iter().map(|(major, minor)| {
        json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"})
    });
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
        append(&mut config, &["process", "user", "additionalGids"], new)?;
    }
    replace_hooks(&mut config, &edits.hooks)?;
    if let Some(rdt) = &edits.intel_rdt {
        *config.at(&["linux", "intelRdt"])? = Json::new(rdt)?;
    }
    for device in &edits.net_devices {
        let entry = config.at(&["linux", "netDevices", &device.host_interface_name])?;
        *entry = Json::new(json!({"name": device.name}))?;
    }
    serde_json::to_vec(&config)
}

fn append(
    config: &mut Json<'_>,
    path: &[&str],
    items: impl IntoIterator<Item: Serialize>,
) -> Result<()> {
    for item in items {
        config.at(path)?.array()?.push(Json::new(item)?);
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
        devices.push(Json::new(entries::device(node, user))?);
    }
    Ok(())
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
        mounts.insert(
            first_child.flatten().unwrap_or(mounts.len()),
            (path, Json::new(entries::mount(mount))?),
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
        append(config, &["hooks", &hook.hook_name], [entries::hook(hook)])?;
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
    // NVIDIA's prestart hook would inject the driver a second time, and so would our hook from an
    // earlier edit of this config.
    PRESTART_HOOKS.iter().any(|name| path.ends_with(name))
        || (args.starts_with(&ours) && new.iter().any(|hook| hook.args.starts_with(&ours)))
}

#[cfg(test)]
mod tests;
