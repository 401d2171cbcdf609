//! What we add to the lists of an OCI config, as the runtime spec spells it.

use std::borrow::Cow;

use gpukit_model::edits::{DeviceNode, Hook, Mount};
use serde::Serialize;

use super::User;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct DeviceEntry<'a> {
    path: Cow<'a, str>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'a str>,
    major: u32,
    minor: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    file_mode: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gid: Option<u32>,
}

pub(super) fn device<'a>(node: &'a DeviceNode, user: &User) -> DeviceEntry<'a> {
    // An ownerless node goes to the container's user, who may not be root.
    let owner = |listed: Option<u32>, process: u32| listed.or(Some(process).filter(|id| *id != 0));
    DeviceEntry {
        path: node.path.to_string_lossy(),
        kind: node.kind.as_deref(),
        major: node.major.unwrap_or(0),
        minor: node.minor.unwrap_or(0),
        file_mode: node.file_mode,
        uid: owner(node.uid, user.uid),
        gid: owner(node.gid, user.gid),
    }
}

#[derive(Serialize)]
pub(super) struct CgroupRule<'a> {
    allow: bool,
    #[serde(rename = "type")]
    kind: &'a str,
    major: u32,
    minor: u32,
    access: &'a str,
}

pub(super) fn cgroup_rule(node: &DeviceNode) -> Option<CgroupRule<'_>> {
    Some(CgroupRule {
        allow: true,
        kind: match node.kind.as_deref()? {
            "b" => "b",
            "c" | "u" => "c",
            _ => return None,
        },
        major: node.major?,
        // A rule without a minor would allow every GPU.
        minor: node.minor.unwrap_or(0),
        access: match node.permissions.as_deref() {
            None | Some("") => "rwm",
            Some("none") => return None,
            Some(access) => access,
        },
    })
}

#[derive(Serialize)]
pub(super) struct MountEntry<'a> {
    destination: Cow<'a, str>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'a str>,
    source: Cow<'a, str>,
    options: &'a [String],
}

pub(super) fn mount(mount: &Mount) -> MountEntry<'_> {
    MountEntry {
        destination: mount.container_path.to_string_lossy(),
        kind: mount.file_system().or(mount.is_bind().then_some("bind")),
        source: mount.host_path.to_string_lossy(),
        options: &mount.options,
    }
}

#[derive(Serialize)]
pub(super) struct HookEntry<'a> {
    path: Cow<'a, str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    args: &'a [String],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    env: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    timeout: Option<i64>,
}

pub(super) fn hook(hook: &Hook) -> HookEntry<'_> {
    HookEntry {
        path: hook.path.to_string_lossy(),
        args: &hook.args,
        env: &hook.env,
        timeout: hook.timeout,
    }
}
