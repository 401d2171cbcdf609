//! The devices that can be held, and which of them a container or a pod has.

use std::io;
use std::path::Path;

use gpukit_health::Snapshot;
use gpukit_kube::resources::replicated;
use gpukit_linux::process::Proc;
use gpukit_model::comma_list;
use gpukit_model::inventory::Inventory;
use gpukit_node::gpu_nodes::GpuNodes;
use gpukit_node::grants::Scope;
use gpukit_node::kernel;

use crate::containers::Container;

/// `CAP_SYS_MODULE`, `CAP_SYS_RAWIO` and `CAP_SYS_ADMIN`, which only `--privileged` brings together.
const PRIVILEGED: u64 = 1 << 16 | 1 << 17 | 1 << 21;

/// A GPU that is not in MIG mode, or a MIG device.
pub(crate) struct Device {
    pub(crate) uuid: String,
    pub(crate) nodes: GpuNodes,
    /// Its GPU's minor and its GPU instance. Compute instances that have these in common share memory.
    pub(crate) instance: Option<(u32, u32)>,
    /// Whether `all` brings it while it is in use.
    pub(crate) is_in_all: bool,
}

pub(crate) struct Devices<'a> {
    pub(crate) all: Vec<Device>,
    pub(crate) inventory: &'a Inventory,
}

impl<'a> Devices<'a> {
    pub(crate) fn new(inventory: &'a Inventory, snapshot: &Snapshot) -> Self {
        let mut all = Vec::new();
        for known in &snapshot.devices {
            let listed = inventory.devices().find(|one| one.uuid() == known.uuid);
            let (nodes, is_in_all) = match listed {
                Some(one) if one.mig.is_none() && one.gpu.mig_enabled => continue,
                Some(one) => (GpuNodes::of_device(&one), !one.gpu.is_dgx_display()),
                None if known.parent.is_some() => continue,
                // Those who hold a GPU that is lost are the ones to be told.
                None => match minor_at(&known.pci_bus_id) {
                    Some(minor) => (
                        GpuNodes {
                            gpus: [minor].into(),
                            ..GpuNodes::default()
                        },
                        false,
                    ),
                    None => continue,
                },
            };
            all.push(Device {
                uuid: known.uuid.clone(),
                nodes,
                instance: listed.and_then(|one| Some((one.gpu.minor, one.mig?.gpu_instance))),
                is_in_all,
            });
        }
        Self { all, inventory }
    }

    /// What a container holds without having a process there. `None` if it was given `all`.
    pub(crate) fn named_by(
        &self,
        container: &Container,
        proc: &Proc,
    ) -> io::Result<Option<GpuNodes>> {
        let (nodes, pid) = (&container.record.nodes, container.process.pid);
        let in_all = || self.all.iter().filter(|device| device.is_in_all);
        let has_gpus = in_all().all(|device| nodes.gpus.is_superset(&device.nodes.gpus));
        // NVIDIA's hook gives no MIG device for `all`.
        let has_all = has_gpus
            && (nodes.capabilities.is_empty()
                || in_all().all(|device| nodes.includes(&device.nodes)));
        // Such a container has the nodes that the host had at its start, so perhaps not all for MIG.
        let has_hosts_nodes = || io::Result::Ok(has_gpus && is_privileged(proc, pid)?);
        // Without processes to go by, a container with `all` cannot be called idle.
        let holds_all = !self.inventory.driver.lists_processes();
        Ok(match container.record.scope {
            Scope::All if holds_all => Some(nodes.clone()),
            Scope::All => None,
            Scope::NamedCdi if has_hosts_nodes()? => None,
            Scope::Unknown if has_all || has_hosts_nodes()? => {
                self.named_in(container.record.request.as_deref().unwrap_or_default())
            }
            Scope::Named | Scope::NamedCdi | Scope::Unknown => Some(nodes.clone()),
        })
    }

    fn named_in(&self, request: &str) -> Option<GpuNodes> {
        let mut nodes = GpuNodes::default();
        for name in comma_list(request).take(self.all.len() + 1) {
            nodes.add(GpuNodes::of_device(&self.inventory.find(name).ok()?));
        }
        Some(nodes).filter(|nodes| !nodes.is_empty())
    }

    /// The device that the kubelet knows by this id. A share of a device ends in `::N`. GKE's plugin
    /// writes `nvidia0`, `nvidia0/gi1` for a MIG instance, and `/vgpuN` after either for a share.
    pub(crate) fn by_kubelet_id(&self, id: &str) -> Option<&Device> {
        let id = replicated(id);
        let uuid = match id.strip_prefix("nvidia") {
            None if Some(id) == self.inventory.driver.platform.joint_id() => {
                return self.all.first();
            }
            None => self
                .inventory
                .by_claim_name(id)
                .map_or(id, |device| device.uuid()),
            Some(path) => {
                let mut parts = path.split('/');
                let minor: u32 = parts.next()?.parse().ok()?;
                let instance: Option<u32> =
                    parts.find_map(|part| part.strip_prefix("gi")?.parse().ok());
                let mut of_gpu = self
                    .inventory
                    .devices()
                    .filter(|device| device.gpu.minor == minor);
                of_gpu
                    .find(|device| device.mig.map(|mig| mig.gpu_instance) == instance)?
                    .uuid()
            }
        };
        self.all.iter().find(|device| device.uuid == uuid)
    }
}

pub(crate) fn is_privileged(proc: &Proc, pid: u32) -> io::Result<bool> {
    let set = proc
        .status(pid, "CapBnd")?
        .first()
        .and_then(|bits| u64::from_str_radix(bits, 16).ok());
    Ok(set.is_some_and(|set| set & PRIVILEGED == PRIVILEGED))
}

/// No container is given a lost GPU, so not knowing its holders frees nothing.
fn minor_at(address: &str) -> Option<u32> {
    let path = Path::new(kernel::PROC_GPUS)
        .join(address)
        .join("information");
    kernel::number_field(&kernel::read(path).ok()??, "Device Minor")
}
