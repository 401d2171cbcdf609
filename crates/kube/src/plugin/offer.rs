//! What one resource offers now, and the responses to the kubelet that follow from it.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use gpukit_model::cdi::Spec;
use gpukit_model::inventory::{Inventory, Node};
use gpukit_model::request::{IMEX_CHANNELS, MOUNT_REQUEST_DIRECTORY, VISIBLE_DEVICES};
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_mps::Root;

use super::shares::{MPS_CLASS, add_limits, check_count};
use crate::prefer::prefer;
use crate::proto::device_plugin::{
    self, AllocateRequest, AllocateResponse, CdiDevice, ContainerAllocateResponse,
    ContainerPreferredAllocationResponse, DeviceSpec, ListAndWatchResponse, Mount, NumaNode,
    PreferredAllocationRequest, PreferredAllocationResponse, TopologyInfo,
};
use crate::resources::{Device, find};
use gpukit_config::plugin::{Config, ListStrategy, ResourceName};

pub(super) const CDI_VENDOR: &str = "k8s.device-plugin.nvidia.com";

pub(super) type Offers = BTreeMap<ResourceName, Offer>;

/// What all resources have in common.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Common {
    pub(super) config: Config,
    pub(super) inventory: Inventory,
    /// The device nodes of the IMEX channels that exist. A channel's number is its minor.
    pub(super) imex: Vec<Node>,
    /// What every container gets besides its GPUs.
    pub(super) other_cdi_devices: Vec<String>,
    /// What the DRA driver makes each claim's spec from.
    pub(super) claim_spec: Option<Arc<Spec>>,
    pub(super) mps_root: Root,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) common: Arc<Common>,
    pub(super) devices: Vec<Device>,
    /// The UUIDs of the devices that are listed as unhealthy.
    pub(super) unusable: HashSet<String>,
    /// Why no container can be served for now.
    pub(super) suspended: Option<Problem>,
}

impl Offer {
    fn is_usable(&self, device: &Device) -> bool {
        self.suspended.is_none() && !self.unusable.contains(&device.uuid)
    }

    /// The allocatable count and the capacity.
    pub(super) fn counts(&self) -> (u32, u32) {
        let ids = |device: &Device| device.replicas.unwrap_or(1);
        let usable = self.devices.iter().filter(|device| self.is_usable(device));
        (usable.map(ids).sum(), self.devices.iter().map(ids).sum())
    }

    pub(super) fn list(&self) -> ListAndWatchResponse {
        let mut devices = Vec::new();
        for device in &self.devices {
            let health = match self.is_usable(device) {
                true => "Healthy",
                false => "Unhealthy",
            };
            devices.extend(device.ids().into_iter().map(|id| device_plugin::Device {
                id,
                health: health.to_owned(),
                topology: device.numa_node.map(|id| TopologyInfo {
                    nodes: vec![NumaNode { id: id.into() }],
                }),
            }));
        }
        ListAndWatchResponse { devices }
    }

    pub(super) fn prefer(
        &self,
        request: &PreferredAllocationRequest,
    ) -> Result<PreferredAllocationResponse> {
        let responses = request.container_requests.iter().map(|request| {
            let device_i_ds = prefer(
                &request.available_device_i_ds,
                &request.must_include_device_i_ds,
                usize::try_from(request.allocation_size).unwrap_or(0),
                &self.devices,
                self.common.config.policy,
            )?;
            Ok(ContainerPreferredAllocationResponse { device_i_ds })
        });
        Ok(PreferredAllocationResponse {
            container_responses: responses.collect::<Result<_>>()?,
        })
    }

    pub(super) fn allocate(&self, request: &AllocateRequest) -> Result<AllocateResponse> {
        if let Some(problem) = &self.suspended {
            return Err(problem.clone());
        }
        let requests = request.container_requests.iter();
        let responses = requests.map(|request| self.allocate_to_container(&request.devices_ids));
        Ok(AllocateResponse {
            container_responses: responses.collect::<Result<_>>()?,
        })
    }

    fn allocate_to_container(&self, ids: &[String]) -> Result<ContainerAllocateResponse> {
        let config = &self.common.config;
        let mut places = ids
            .iter()
            .map(|id| find(&self.devices, id))
            .collect::<Result<Vec<_>>>()?;
        places.sort_unstable();
        let shares = Vec::from_iter(
            places
                .chunk_by(usize::eq)
                .map(|same| u32::try_from(same.len()).unwrap_or(u32::MAX)),
        );
        places.dedup();
        let devices: Vec<_> = places.iter().map(|place| &self.devices[*place]).collect();
        let gpus = &self.common.inventory.gpus;
        let answers = |index| gpus.iter().any(|gpu| gpu.index == index);
        if let Some(lost) = devices.iter().find(|device| !answers(device.gpu_index)) {
            return Err(Problem::new(
                format!("the device {} does not answer", lost.uuid),
                "create the pod again, and see `gpukit health` on the node",
            )
            .with_kind(ErrorKind::FaultyGpu));
        }
        check_count(config, &devices, ids.len())?;
        let names: Vec<_> = devices
            .iter()
            .map(|device| device.name(config.id_strategy))
            .collect();
        let mut response = ContainerAllocateResponse::default();
        for extra in config.extras() {
            response
                .envs
                .insert(extra.variable().to_owned(), "enabled".to_owned());
        }
        self.common.list_for_engine(&names, &devices, &mut response);
        self.common.list_for_runtime(&names, &mut response);
        for (device, shares) in devices.iter().zip(shares) {
            add_limits(&self.common, device, shares, &mut response)?;
        }
        if config.pass_device_specs && !config.uses_only_cdi() {
            response.devices = self.common.device_specs(&devices);
        }
        Ok(response)
    }
}

impl Common {
    fn list_for_engine(
        &self,
        names: &[&str],
        devices: &[&Device],
        response: &mut ContainerAllocateResponse,
    ) {
        let gpus = names.iter().map(|name| format!("{CDI_VENDOR}/gpu={name}"));
        let with_mps = devices.iter().filter(|device| device.mps.is_some());
        let daemons = with_mps.map(|device| format!("{CDI_VENDOR}/{MPS_CLASS}={}", device.uuid));
        let all: Vec<_> = gpus
            .chain(daemons)
            .chain(self.other_cdi_devices.iter().cloned())
            .collect();
        if let Some(first) = devices
            .first()
            .filter(|_| self.config.lists_by(ListStrategy::CdiAnnotations))
        {
            // A container with two resources needs two keys. No device is in two resources, so a
            // UUID makes the key unique. The part after the slash is limited to 63 characters.
            let prefix = &self.config.annotation_prefix;
            let unique: String = first
                .uuid
                .chars()
                .filter(char::is_ascii_alphanumeric)
                .collect();
            let unique = &unique[unique.len().saturating_sub(36)..];
            response.annotations.insert(
                format!("{prefix}nvidia-device-plugin_{unique}"),
                all.join(","),
            );
        }
        if self.config.lists_by(ListStrategy::CdiCri) {
            response.cdi_devices = all.into_iter().map(|name| CdiDevice { name }).collect();
        }
    }

    fn list_for_runtime(&self, names: &[&str], response: &mut ContainerAllocateResponse) {
        let channels: Vec<_> = self
            .imex
            .iter()
            .map(|node| node.minor.to_string())
            .collect();
        let mut set = |name: &str, value| response.envs.insert(name.to_owned(), value);
        if self.config.lists_by(ListStrategy::Envvar) {
            set(VISIBLE_DEVICES, names.join(","));
            if !channels.is_empty() {
                set(IMEX_CHANNELS, channels.join(","));
            }
        }
        if self.config.lists_by(ListStrategy::VolumeMounts) {
            set(VISIBLE_DEVICES, MOUNT_REQUEST_DIRECTORY.to_owned());
            let channels = channels.iter().map(|channel| format!("imex/{channel}"));
            let mounts = names
                .iter()
                .map(ToString::to_string)
                .chain(channels)
                .map(|name| Mount {
                    container_path: format!("{MOUNT_REQUEST_DIRECTORY}/{name}"),
                    host_path: "/dev/null".to_owned(),
                });
            response.mounts = mounts.collect();
        }
    }

    fn device_specs(&self, devices: &[&Device]) -> Vec<DeviceSpec> {
        let driver = &self.inventory.driver;
        let own = devices.iter().flat_map(|device| &device.nodes);
        let nodes = driver.control_nodes.iter().chain(own).chain(&self.imex);
        let mut seen = HashSet::new();
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let specs = nodes
            .filter(|node| seen.insert(&node.path))
            .map(|node| DeviceSpec {
                container_path: text(&node.path),
                host_path: text(&driver.roots.node_on_host(&node.path)),
                permissions: "rw".to_owned(),
            });
        specs.collect()
    }
}
