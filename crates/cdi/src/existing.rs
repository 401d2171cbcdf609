//! A spec that is already on disk: who wrote it, and whether it leaves GPUs out.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpukit_linux::file;
use gpukit_model::cdi::{Spec, SpecDevice};
use gpukit_model::edits::Edits;
use gpukit_model::inventory::{Gpu, Inventory};
use gpukit_model::programs::OUR_RUNTIME;
use gpukit_model::request::VISIBLE_DEVICES;
use gpukit_model::rootfs::HOOK_NAME;
use gpukit_model::select::{Device, is_uuid};
use gpukit_model::{Remedy, Result};
use gpukit_node::devices::is_gpu_node;
use gpukit_node::{kernel, lookup};

use crate::format;
use crate::header::Header;
use crate::recipe::Recipe;

#[derive(Debug)]
pub struct Existing {
    pub path: PathBuf,
    pub spec: Spec,
    /// A spec without a header counts as `Foreign` if it has edits that no generator writes.
    pub header: Header,
}

impl Existing {
    pub fn read(path: &Path) -> Result<Self> {
        let text = file::read_text(path, format::MAX_SIZE).remedy("repair or remove it")?;
        let spec = format::parse(&text).map_err(|problem| problem.within(path.display()))?;
        let header = match Header::parse(&text) {
            Header::Absent if !spec.all_edits().all(could_be_generated) => Header::Foreign,
            header => header,
        };
        Ok(Self {
            path: path.to_owned(),
            spec,
            header,
        })
    }

    /// Whether it gives every device that `wanted` would, so that replacing it widens no access.
    pub fn covers(&self, wanted: &Recipe, inventory: &Inventory) -> bool {
        match &self.header {
            Header::Intact(origin) => origin.recipe.covers(wanted),
            Header::Absent => self.lists(wanted, inventory),
            Header::Foreign => false,
        }
    }

    /// Whether it has fewer devices than a spec made without flags, whatever else was edited.
    pub fn is_narrow(&self, inventory: &Inventory) -> bool {
        match &self.header {
            Header::Intact(origin) => !origin.recipe.covers(&Recipe::default()),
            Header::Absent | Header::Foreign => !self.lists(&Recipe::default(), inventory),
        }
    }

    /// How to generate it again without adding a device. `None` if its devices are gone, or
    /// cannot be identified from their names.
    pub fn recipe(&self, inventory: Option<&Inventory>) -> Option<Recipe> {
        let mut recipe = match &self.header {
            Header::Intact(origin) => origin.recipe.clone(),
            _ if inventory.is_some_and(|inventory| !self.is_narrow(inventory)) => Recipe::default(),
            _ => Recipe {
                device_ids: self.device_ids(),
                all_device: self.all_device().is_some(),
                ..Recipe::default()
            },
        };
        if let Some(inventory) = inventory.filter(|_| recipe.mode.is_none()) {
            (recipe.device_ids).retain(|id| id == "all" || inventory.find(id).is_ok());
        }
        (!recipe.device_ids.is_empty()).then_some(recipe)
    }

    fn all_device(&self) -> Option<&SpecDevice> {
        self.spec.devices.iter().find(|device| device.name == "all")
    }

    /// The devices that have a name of their own, and that `all` gives too.
    fn named_devices(&self) -> impl Iterator<Item = &SpecDevice> {
        let in_all = self.all_device().map(nodes);
        self.spec.devices.iter().filter(move |device| {
            let own = nodes(device);
            device.name != "all"
                && own.iter().any(|path| is_gpu_node(path))
                && in_all.as_ref().is_none_or(|all| own.is_subset(all))
        })
    }

    /// Their UUIDs if the spec has those, and else their other names.
    fn device_ids(&self) -> Vec<String> {
        let names = self.named_devices().map(|device| device.name.clone());
        let (uuids, others): (Vec<_>, Vec<_>) = names.partition(|name| is_uuid(name));
        if uuids.is_empty() { others } else { uuids }
    }

    /// Whether its content shows that it was generated for all the devices of `wanted`.
    fn lists(&self, wanted: &Recipe, inventory: &Inventory) -> bool {
        let Ok(devices) = inventory.select(&wanted.device_ids) else {
            return false;
        };
        if !inventory.driver.platform.is_ordinary() {
            // Any device has every GPU here, so a spec is narrowed by leaving out nodes.
            let given = self.all_device().map(nodes).unwrap_or_default();
            let mut wanted = devices.iter().flat_map(|device| device.gpu.nodes());
            return wanted.all(|node| given.contains(&*node.path));
        }
        // `devices` lacks the GPUs that are unusable now, and one of those may have been left out on
        // purpose. So the GPUs are counted too.
        let listed: BTreeSet<_> = self.named_devices().flat_map(nodes).collect();
        // NVML may have stopped counting a GPU, which the kernel then still lists.
        let Ok(in_kernel) = lookup::list(kernel::PROC_GPUS) else {
            return false;
        };
        let on_node = in_kernel
            .len()
            .max(inventory.gpus.len() + inventory.lost_gpus.len());
        let displays = (inventory.gpus.iter()).filter(|gpu| gpu.is_dgx_display());
        let has_every_gpu = listed.into_iter().filter(|path| is_gpu_node(path)).count()
            + displays.count()
            >= on_node;
        (has_every_gpu || !wanted.has_every_gpu())
            && (self.all_device().is_some() || !wanted.all_device)
            && devices.iter().all(|device| self.lists_device(device))
    }

    fn lists_device(&self, device: &Device<'_>) -> bool {
        let of_gpu = |listed: &&SpecDevice| nodes(listed).contains(&*device.gpu.node.path);
        let listed: Vec<_> = self.named_devices().filter(of_gpu).collect();
        let has_nodes = |listed: &&SpecDevice| {
            let mut instance = device.mig.iter().flat_map(|mig| &mig.nodes);
            instance.all(|node| nodes(listed).contains(&*node.path))
        };
        listed.iter().any(has_nodes)
            || (listed.iter()).any(|listed| predates_layout(listed, device.gpu))
    }
}

/// Whether `listed` is the whole of `gpu` or a MIG device that it no longer has. The spec is then
/// older than the GPU's MIG devices, and did not leave them out on purpose.
fn predates_layout(listed: &SpecDevice, gpu: &Gpu) -> bool {
    let own = nodes(listed);
    !gpu.mig_devices.iter().any(|mig| {
        mig.nodes.iter().all(|node| own.contains(&*node.path))
            && (!listed.name.starts_with("MIG-") || listed.name == mig.uuid)
    })
}

fn nodes(device: &SpecDevice) -> BTreeSet<&Path> {
    device.container_edits.node_paths().collect()
}

/// Whether NVIDIA's generator or ours could have written them.
fn could_be_generated(edits: &Edits) -> bool {
    let is_usual_variable = |entry: &String| {
        entry.starts_with("NVIDIA_CTK_") || *entry == format!("{VISIBLE_DEVICES}=void")
    };
    let is_usual_hook = |path: &Path| {
        [HOOK_NAME, "nvidia-ctk", OUR_RUNTIME]
            .iter()
            .any(|name| path.ends_with(name))
    };
    edits.env.iter().all(is_usual_variable)
        && edits.hooks.iter().all(|hook| is_usual_hook(&hook.path))
        && (edits.device_nodes.iter()).all(|node| {
            node.permissions
                .as_deref()
                .is_none_or(|given| given == "rwm")
        })
        && edits.net_devices.is_empty()
        && edits.intel_rdt.is_none()
}
