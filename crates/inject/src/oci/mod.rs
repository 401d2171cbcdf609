//! A bundle's config.json: what we read from it, and how it is given a GPU.

mod apply;
mod entries;
mod json;
mod placement;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpukit_linux::atomic;
use gpukit_linux::cgroup::CharDevice;
use gpukit_linux::file::{self, MIB};
use gpukit_linux::namespace::we_are_in_a_user_namespace;
use gpukit_model::edits::{Edits, or_empty};
use gpukit_model::memory::MemoryLimits;
use gpukit_model::request::Container;
use gpukit_model::rootfs::FaultyGpus;
use gpukit_model::{Problem, Remedy, Result};
pub use placement::fit;
pub(crate) use placement::{Place, fit_by};
use serde::Deserialize;

pub const MAX_SIZE: u64 = 64 * MIB;

#[derive(Debug)]
pub struct Bundle {
    directory: PathBuf,
    text: String,
    spec: Spec,
}

/// The few fields that we act on. The others are never parsed into types, so none can be refused.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(deserialize_with = "or_empty")]
    process: Process,
    #[serde(deserialize_with = "or_empty")]
    root: RootSpec,
    #[serde(deserialize_with = "or_empty")]
    mounts: Vec<MountSpec>,
    #[serde(deserialize_with = "or_empty")]
    annotations: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_empty")]
    linux: Linux,
    #[serde(deserialize_with = "or_empty")]
    hooks: Hooks,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Hooks {
    #[serde(deserialize_with = "or_empty")]
    create_runtime: Vec<HookSpec>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct HookSpec {
    #[serde(deserialize_with = "or_empty")]
    args: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Process {
    #[serde(deserialize_with = "or_empty")]
    env: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    user: User,
    #[serde(deserialize_with = "or_empty")]
    capabilities: CapabilitySets,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct User {
    uid: u32,
    gid: u32,
    #[serde(deserialize_with = "or_empty")]
    additional_gids: Vec<u32>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct CapabilitySets {
    #[serde(deserialize_with = "or_empty")]
    bounding: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct RootSpec {
    path: PathBuf,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct MountSpec {
    destination: PathBuf,
    source: Option<PathBuf>,
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(deserialize_with = "or_empty")]
    options: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Linux {
    #[serde(deserialize_with = "or_empty")]
    namespaces: Vec<Namespace>,
    #[serde(deserialize_with = "or_empty")]
    devices: Vec<DeviceSpec>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct DeviceSpec {
    path: PathBuf,
    #[serde(deserialize_with = "or_empty")]
    major: i64,
    #[serde(deserialize_with = "or_empty")]
    minor: i64,
}

#[derive(Debug, Deserialize)]
struct Namespace {
    #[serde(rename = "type")]
    kind: String,
}

impl Bundle {
    pub fn read(directory: &Path) -> Result<Self> {
        let path = directory.join("config.json");
        let remedy = "check the bundle that the engine made";
        let text = file::read_utf8(&path, MAX_SIZE).remedy(remedy)?;
        Self::parse(directory, text)
            .map_err(|error| Problem::invalid(error, remedy).within(path.display()))
    }

    fn parse(directory: &Path, text: String) -> serde_json::Result<Self> {
        let mut spec: Spec = serde_json::from_str(&text)?;
        // A relative destination is beneath the container's root, and a relative source beneath the
        // bundle.
        for mount in &mut spec.mounts {
            if mount.destination.is_relative() {
                mount.destination = Path::new("/").join(&mount.destination);
            }
            if mount.is_bind() {
                mount.source = mount.source.take().map(|source| directory.join(source));
            }
        }
        Ok(Self {
            directory: directory.to_owned(),
            spec,
            text,
        })
    }

    pub fn container(&self) -> Container {
        let Spec {
            process,
            mounts,
            annotations,
            ..
        } = &self.spec;
        let is_null = |mount: &&MountSpec| mount.source.as_deref() == Some(Path::new("/dev/null"));
        Container {
            env: process.env.clone(),
            annotations: annotations.clone(),
            null_mounts: mounts
                .iter()
                .filter(is_null)
                .map(|m| m.destination.clone())
                .collect(),
            mount_sources: (mounts.iter().filter(|mount| mount.is_bind()))
                .filter_map(|mount| mount.source.clone())
                .collect(),
            privileged: process
                .capabilities
                .bounding
                .iter()
                .any(|name| name == "CAP_SYS_ADMIN"),
        }
    }

    /// Whether it has the capabilities that only an engine's `--privileged` brings together.
    pub(crate) fn has_full_privileges(&self) -> bool {
        let bounding = &self.spec.process.capabilities.bounding;
        ["CAP_SYS_ADMIN", "CAP_SYS_MODULE", "CAP_SYS_RAWIO"]
            .iter()
            .all(|wanted| bounding.iter().any(|name| name == wanted))
    }

    pub fn memory_limits(&self) -> Result<Option<MemoryLimits>> {
        let mounts = self.spec.mounts.iter().map(|mount| &*mount.destination);
        let env = self.spec.process.env.clone();
        MemoryLimits::of(
            &Container {
                env,
                ..Container::default()
            },
            mounts,
        )
    }

    pub(crate) fn has_hook(&self, hook: FaultyGpus) -> bool {
        self.runs_hook(hook.command())
    }

    /// Whether a `createRuntime` hook has this subcommand.
    pub(crate) fn runs_hook(&self, command: &str) -> bool {
        let mut args = self
            .spec
            .hooks
            .create_runtime
            .iter()
            .flat_map(|hook| &hook.args);
        args.any(|arg| arg == command)
    }

    /// Where the container may have a device. A rootless engine mounts the host's nodes.
    pub(crate) fn device_paths(&self) -> impl Iterator<Item = &Path> {
        let made = self.spec.linux.devices.iter().map(|device| &*device.path);
        made.chain(self.spec.mounts.iter().map(|mount| &*mount.destination))
    }

    pub(crate) fn device_number(&self, path: &Path) -> Option<CharDevice> {
        let device = (self.spec.linux.devices.iter()).find(|device| device.path == path)?;
        Some(CharDevice {
            major: device.major.try_into().ok()?,
            minor: device.minor.try_into().ok()?,
        })
    }

    pub(crate) fn binds_dev(&self) -> bool {
        (self.spec.mounts.iter())
            .any(|mount| mount.is_bind() && mount.destination == Path::new("/dev"))
    }

    pub fn rootfs(&self) -> PathBuf {
        self.directory.join(&self.spec.root.path)
    }

    /// The user and group of the container's process.
    pub fn user(&self) -> (u32, u32) {
        let user = &self.spec.process.user;
        (user.uid, user.gid)
    }

    /// In a user namespace the runtime cannot make device nodes, and the host's groups mean
    /// nothing.
    pub(crate) fn in_user_namespace(&self) -> bool {
        self.spec
            .linux
            .namespaces
            .iter()
            .any(|namespace| namespace.kind == "user")
            || we_are_in_a_user_namespace()
    }

    /// Rewrites config.json. Applying the same edits again adds no mount, node or hook of ours.
    pub fn apply(&self, edits: &Edits) -> Result<()> {
        let path = self.directory.join("config.json");
        let edited = apply::edited(self, edits, self.in_user_namespace())
            .remedy("check the bundle that the engine made")
            .map_err(|problem| problem.within(path.display()))?;
        // A bundle is made for one start, so a sync would only slow that start.
        atomic::write_volatile(path, &edited, 0o644)
            .remedy("make the bundle writable, with free space")
    }
}

impl MountSpec {
    fn is_bind(&self) -> bool {
        self.has_any(&["bind", "rbind"]) || self.kind.as_deref() == Some("bind")
    }

    fn has_any(&self, options: &[&str]) -> bool {
        self.options
            .iter()
            .any(|option| options.contains(&option.as_str()))
    }
}
