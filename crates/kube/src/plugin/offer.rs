//! One resource as the kubelet is to see it now, and the answers that follow from that.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use gpukit_model::inventory::{Inventory, Node};
use gpukit_model::request::{IMEX_CHANNELS, MOUNT_REQUEST_DIRECTORY, VISIBLE_DEVICES};
use gpukit_model::{Problem, Result};

use super::cdi::VENDOR;
use crate::api::{
    self, CdiDevice, Choices, DeviceList, DeviceSpec, Grant, Grants, Ids, Mount, Wishes,
};
use crate::config::{Config, ListStrategy};
use crate::prefer::{Wish, prefer};
use crate::resources::{Device, find};

/// What all resources have in common.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Terms {
    pub(super) config: Config,
    pub(super) inventory: Inventory,
    /// The nodes of the channels that exist. A channel's number is its minor.
    pub(super) imex: Vec<Node>,
    /// What every container gets besides its GPUs.
    pub(super) other_cdi_devices: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Offer {
    pub(super) terms: Arc<Terms>,
    pub(super) devices: Vec<Device>,
    /// UUIDs.
    pub(super) unusable: HashSet<String>,
    /// Why no container can be served for now.
    pub(super) suspended: Option<Problem>,
}

impl Offer {
    pub(super) fn is_usable(&self, device: &Device) -> bool {
        self.suspended.is_none() && !self.unusable.contains(&device.uuid)
    }

    pub(super) fn list(&self) -> DeviceList {
        let devices = self.devices.iter().flat_map(|device| {
            let health = if self.is_usable(device) {
                api::HEALTHY
            } else {
                api::UNHEALTHY
            };
            device.ids().into_iter().map(|id| api::Device {
                id,
                health: health.to_owned(),
                topology: device.numa_node.map(|id| api::Topology {
                    nodes: vec![api::NumaNode { id: id.into() }],
                }),
            })
        });
        DeviceList {
            devices: devices.collect(),
        }
    }

    pub(super) fn prefer(&self, wishes: &Wishes) -> Result<Choices> {
        let choices = wishes.containers.iter().map(|wish| {
            let wish = Wish {
                available: &wish.available,
                required: &wish.required,
                size: usize::try_from(wish.size).unwrap_or(0),
            };
            prefer(wish, &self.devices, self.terms.config.policy).map(|ids| Ids { ids })
        });
        Ok(Choices {
            containers: choices.collect::<Result<_>>()?,
        })
    }

    pub(super) fn allocate(&self, choices: &Choices) -> Result<Grants> {
        if let Some(problem) = &self.suspended {
            return Err(problem.clone());
        }
        let grants = choices
            .containers
            .iter()
            .map(|chosen| self.grant(&chosen.ids));
        Ok(Grants {
            containers: grants.collect::<Result<_>>()?,
        })
    }

    fn grant(&self, ids: &[String]) -> Result<Grant> {
        let config = &self.terms.config;
        let mut places = ids
            .iter()
            .map(|id| find(&self.devices, id))
            .collect::<Result<Vec<_>>>()?;
        places.sort_unstable();
        places.dedup();
        let devices: Vec<_> = places.iter().map(|place| &self.devices[*place]).collect();
        let answers = |index| {
            self.terms
                .inventory
                .gpus
                .iter()
                .any(|gpu| gpu.index == index)
        };
        if let Some(lost) = devices.iter().find(|device| !answers(device.gpu_index)) {
            return Err(Problem::new(
                format!("the device {} does not answer", lost.uuid),
                "create the pod again, and see `gpukit health` on the node",
            ));
        }
        if config.time_slicing.fail_requests_greater_than_one
            && ids.len() > 1
            && devices.iter().any(|device| device.replicas.is_some())
        {
            return Err(Problem::new(
                format!(
                    "a container asks for {} shares of a GPU, and failRequestsGreaterThanOne is set",
                    ids.len()
                ),
                "ask for 1: more shares give no more GPU time",
            ));
        }
        let names: Vec<_> = devices
            .iter()
            .map(|device| device.name(config.id_strategy))
            .collect();
        let mut grant = Grant::default();
        for extra in config.extras() {
            grant
                .envs
                .insert(extra.variable().to_owned(), "enabled".to_owned());
        }
        self.terms.list_for_engine(&names, &devices, &mut grant);
        self.terms.list_for_runtime(&names, &mut grant);
        if config.pass_device_specs && !config.uses_only_cdi() {
            grant.devices = self.terms.device_specs(&devices);
        }
        Ok(grant)
    }
}

impl Terms {
    fn list_for_engine(&self, names: &[&str], devices: &[&Device], grant: &mut Grant) {
        let gpus = names.iter().map(|name| format!("{VENDOR}/gpu={name}"));
        let all: Vec<_> = gpus.chain(self.other_cdi_devices.iter().cloned()).collect();
        if let Some(first) = devices
            .first()
            .filter(|_| self.config.lists_by(ListStrategy::CdiAnnotations))
        {
            // A container with two resources needs two keys, and no device is in two resources.
            // The part after the slash may have 63 characters.
            let prefix = &self.config.annotation_prefix;
            let unique: String = first
                .uuid
                .chars()
                .filter(char::is_ascii_alphanumeric)
                .collect();
            let unique = &unique[unique.len().saturating_sub(36)..];
            grant.annotations.insert(
                format!("{prefix}nvidia-device-plugin_{unique}"),
                all.join(","),
            );
        }
        if self.config.lists_by(ListStrategy::CdiCri) {
            grant.cdi_devices = all.into_iter().map(|name| CdiDevice { name }).collect();
        }
    }

    fn list_for_runtime(&self, names: &[&str], grant: &mut Grant) {
        let channels: Vec<_> = self
            .imex
            .iter()
            .map(|node| node.minor.to_string())
            .collect();
        if self.config.lists_by(ListStrategy::Envvar) {
            grant
                .envs
                .insert(VISIBLE_DEVICES.to_owned(), names.join(","));
            if !channels.is_empty() {
                grant
                    .envs
                    .insert(IMEX_CHANNELS.to_owned(), channels.join(","));
            }
        }
        if self.config.lists_by(ListStrategy::VolumeMounts) {
            grant.envs.insert(
                VISIBLE_DEVICES.to_owned(),
                MOUNT_REQUEST_DIRECTORY.to_owned(),
            );
            let channels = channels.iter().map(|channel| format!("imex/{channel}"));
            let mounts = names
                .iter()
                .map(ToString::to_string)
                .chain(channels)
                .map(|name| Mount {
                    container_path: format!("{MOUNT_REQUEST_DIRECTORY}/{name}"),
                    host_path: "/dev/null".to_owned(),
                    read_only: false,
                });
            grant.mounts = mounts.collect();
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
