//! Generates CDI specs for this node, with the same planner that the shim uses.

use std::path::{Path, PathBuf};

use gpukit_linux::program;
use gpukit_model::cdi::{GPU_KIND, Spec, SpecDevice, is_for_monitoring};
use gpukit_model::edits::{Edits, Hook};
use gpukit_model::inventory::{FileKind, Inventory, Roots};
use gpukit_model::memory::MEMORY_HOOK;
use gpukit_model::plan::{Plan, PlanOptions};
use gpukit_model::programs::OUR_RUNTIME;
use gpukit_model::request::Extra;
use gpukit_model::rootfs::{FaultyGpus, GRANT_BY_CDI_NAME, GRANT_VARIABLE, HOOK_NAME, host_hook};
use gpukit_model::select::Device;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::devices::is_gpu_node;
use gpukit_node::{devices, extras, lookup};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Naming {
    /// `0`, `0:1`
    Index,
    /// `gpu0`, `mig0:1`
    TypeIndex,
    Uuid,
}

/// Paths in the specs are those on the host.
#[derive(Debug, Clone)]
pub struct Generator {
    pub kind: String,
    /// Each device appears once for each of these.
    pub names: Vec<Naming>,
    /// The GPUs or IMEX channels to describe.
    pub device_ids: Vec<String>,
    /// Add the union of the devices, named `all`.
    pub all_device: bool,
    /// `gpukit-runtime` under any name, or `nvidia-ctk`.
    pub hook: PathBuf,
    pub options: PlanOptions,
}

impl Generator {
    /// What `nvidia-ctk cdi generate` does without flags.
    pub fn new(hook: PathBuf, options: PlanOptions) -> Self {
        Self {
            kind: GPU_KIND.to_owned(),
            names: vec![Naming::Index, Naming::Uuid],
            device_ids: vec!["all".to_owned()],
            all_device: true,
            hook,
            options,
        }
    }

    pub fn gpus(&self, inventory: &Inventory) -> Result<Spec> {
        let (roots, options) = (&inventory.driver.roots, &self.options);
        let chosen = inventory.select(&self.device_ids)?;
        let mut shared = Plan::for_driver(inventory, &chosen, options);
        extras::add_sockets(&mut shared, roots, options)?;
        let mut devices = Vec::new();
        for device in &chosen {
            let mut own = Plan::default();
            own.add_device(roots, *device, options);
            // A hook per GPU would cost a process per GPU. So the shared hook gets all links, and
            // skips those to device nodes that the container was not given.
            shared.rootfs.links.append(&mut own.rootfs.links);
            // No GPU has a name of its own where that name would bring the others too.
            let namings = self.names.iter().filter(|_| inventory.can_confine());
            let joint = inventory.driver.platform.joint_id();
            let joint = joint.filter(|id| *id != "all" || !inventory.can_confine());
            for name in namings
                .map(|naming| naming.name(device))
                .chain(joint.map(Into::into))
            {
                devices.push((name, own.edits.clone()));
            }
        }
        let memory_hook = options.steps.memory_limits.then(|| {
            let mut hook = host_hook(self.hook.clone(), MEMORY_HOOK);
            let root = Some(&roots.root_on_host).filter(|root| root.parent().is_some());
            (hook.args).extend(root.map(|root| format!("--driver-root={}", root.display())));
            hook
        });
        let lacking = ("no GPU that can run a workload", "`gpukit info` shows why");
        self.spec(shared, devices, memory_hook, lacking)
    }

    /// One device, `all`, with every node of the driver. The inventory needs no GPUs.
    pub fn management(&self, inventory: &Inventory) -> Result<Spec> {
        (inventory.driver.platform).require_ordinary("the spec for management containers")?;
        let mut inventory = inventory.clone();
        inventory.driver.control_nodes.clear();
        inventory.driver.files.retain(|file| {
            matches!(
                file.kind,
                FileKind::Library | FileKind::Firmware | FileKind::Program
            ) && !file.path.ends_with("nvidia-xconfig")
        });
        let mut options = self.options;
        options.steps.freeze_device_nodes = false;
        options.steps.application_profile = false;
        let roots = &inventory.driver.roots;
        let mut shared = Plan::for_driver(&inventory, &[], &options);
        extras::add_sockets(&mut shared, roots, &options)?;
        let mut own = Plan::default();
        own.add_nodes(roots, &extras::management_nodes(&roots.dev_root)?, &options);
        self.only_all(shared, own, "no NVIDIA device node")
    }

    /// One device, `all`. `None` if the node has no such device.
    pub fn extra(&self, extra: Extra, roots: &Roots) -> Result<Option<Spec>> {
        let mut own = Plan::default();
        extras::add_extra(&mut own, extra, roots, &self.options)?;
        let is_there = !own.edits.device_nodes.is_empty();
        let spec = || self.only_all(Plan::default(), own, extra.class());
        is_there.then(spec).transpose()
    }

    /// A device for each channel, named by its number.
    pub fn imex(&self, roots: &Roots) -> Result<Spec> {
        let nodes = if self.device_ids.iter().any(|id| id == "all") {
            devices::matching(&roots.dev_root, extras::IMEX_DIRECTORY, "channel")
                .map_err(lookup::problem)?
        } else {
            let numbers = self
                .device_ids
                .iter()
                .map(|id| id.trim_start_matches("channel"));
            numbers
                .map(|number| extras::imex_channel(&roots.dev_root, number, false))
                .collect::<Result<_>>()?
        };
        let devices = nodes.iter().map(|node| {
            let mut own = Plan::default();
            own.add_nodes(roots, [node], &self.options);
            (node.minor.to_string(), own.edits)
        });
        self.spec(
            Plan::default(),
            devices.collect(),
            None,
            ("no IMEX channel", "`nvidia-modprobe -i 0:1` makes one"),
        )
    }

    fn only_all(&self, shared: Plan, own: Plan, lacking: &str) -> Result<Spec> {
        let devices = (!own.edits.device_nodes.is_empty()).then(|| ("all".to_owned(), own.edits));
        self.spec(
            shared,
            devices.into_iter().collect(),
            None,
            (lacking, "load its kernel module first"),
        )
    }

    fn spec(
        &self,
        mut shared: Plan,
        mut devices: Vec<(String, Edits)>,
        last_hook: Option<Hook>,
        (lacking, remedy): (&str, &str),
    ) -> Result<Spec> {
        if devices.is_empty() {
            let cause = format!("cannot make a CDI spec: this node has {lacking}");
            return Err(Problem::new(cause, remedy).with_kind(ErrorKind::NotFound));
        }
        if self.all_device {
            let mut union = Edits::default();
            for (_, edits) in &devices {
                union.append(edits.clone());
            }
            devices.push(("all".to_owned(), union));
        }
        devices.sort_by(|(a, _), (b, _)| a.cmp(b));
        devices.dedup_by(|(a, _), (b, _)| a == b);
        shared.mark_served();
        let mut container_edits = shared.into_edits(self.hook.clone(), &[]);
        for hook in &mut container_edits.hooks {
            (hook.env).push(format!("{GRANT_VARIABLE}={GRANT_BY_CDI_NAME}"));
        }
        for (name, edits) in &mut devices {
            // The shared hook refuses a faulty GPU unless one of these two hooks comes with it.
            let has_gpus = edits.node_paths().any(is_gpu_node);
            if name == "all" && has_gpus && !container_edits.hooks.is_empty() {
                let policy = match is_for_monitoring(&self.kind, name) {
                    true => FaultyGpus::Keep,
                    false => FaultyGpus::LeaveOut,
                };
                edits.hooks.push(policy.hook(self.hook.clone()));
            }
        }
        container_edits.hooks.extend(last_hook);
        let devices = devices
            .into_iter()
            .map(|(name, container_edits)| SpecDevice {
                name,
                container_edits,
                ..SpecDevice::default()
            });
        let mut spec = Spec {
            kind: self.kind.clone(),
            devices: devices.collect(),
            container_edits,
            ..Spec::default()
        };
        if self.hook.ends_with("nvidia-ctk") {
            for hook in spec.all_edits_mut().flat_map(|edits| &mut edits.hooks) {
                hook.args
                    .splice(..1, ["nvidia-ctk", "hook"].map(str::to_owned));
            }
        }
        spec.all_edits_mut().for_each(open_instead_of_groups);
        spec.cdi_version = spec.lowest_version().to_owned();
        spec.validate_for_writing()?;
        Ok(spec)
    }
}

/// `additionalGids` needs CDI 0.7, and podman 4.9 and Docker 26 ignore a spec of that version.
fn open_instead_of_groups(edits: &mut Edits) {
    edits.tidy();
    edits.open_to_others();
    edits.additional_gids.clear();
}

impl Naming {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Index => "index",
            Self::TypeIndex => "type-index",
            Self::Uuid => "uuid",
        }
    }

    pub fn name(self, device: &Device<'_>) -> String {
        match self {
            Self::Index => device.index(),
            Self::TypeIndex => device.typed_index(),
            Self::Uuid => device.uuid().to_owned(),
        }
    }
}

/// The `gpukit-runtime` that came with this program, as `nvidia-cdi-hook` where that name
/// links to it, since that path survives an upgrade. NVIDIA's own `nvidia-cdi-hook` is never chosen:
/// it would ignore our subcommand and exit 0.
pub fn default_hook() -> PathBuf {
    let Some(ours) = program::beside_this_one(OUR_RUNTIME) else {
        return Path::new("/usr/bin").join(HOOK_NAME);
    };
    let called_as = std::env::args_os()
        .next()
        .and_then(|path| std::path::absolute(path).ok());
    let beside = called_as
        .iter()
        .chain([&ours])
        .map(|path| path.with_file_name(HOOK_NAME));
    let found = program::find_all(HOOK_NAME)
        .chain(beside)
        .find(|path| program::is_same(path, &ours));
    found.unwrap_or(ours)
}
