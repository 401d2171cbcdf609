//! Keeps the node's ResourceSlices equal to what is on offer.

use std::collections::BTreeSet;

use gpukit_cluster::{Node, Pace, Watch, call};
use gpukit_kube::claims::{ClaimOffer, DRIVER};
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::storage::hash;
pub use k8s_openapi::api::resource::v1::ResourceSlice as Slice;
use k8s_openapi::api::resource::v1::{Device, ResourcePool, ResourceSliceSpec};
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::{Resource, ResourceExt};

use crate::api::Api;
use crate::devices;

/// From Kubernetes 1.35 this is the limit for a slice in which any device has a taint.
const MAX_DEVICES: usize = 64;

pub fn watch_slices(api: &Api) -> Watch<Slice> {
    Watch::new(
        api.client.clone(),
        format!("spec.nodeName={},spec.driver={DRIVER}", api.node),
    )
}

/// The UUIDs of the GPUs that the slices list, whole or by a MIG device.
pub fn gpus_in(slices: &[Slice]) -> BTreeSet<String> {
    let uuid = |device: &Device| {
        let attributes = device.attributes.as_ref()?;
        attributes
            .get("parentUUID")
            .or(attributes.get("uuid"))?
            .string
            .clone()
    };
    slices.iter().flat_map(listed).filter_map(uuid).collect()
}

fn listed(slice: &Slice) -> &[Device] {
    slice.spec.devices.as_deref().unwrap_or_default()
}

#[derive(Default)]
pub struct Publisher {
    /// Whether the API server keeps taints. With their feature gate off, it drops them and succeeds.
    keeps_taints: Option<bool>,
    /// A hash of the devices that were last to be published, which take kilobytes each.
    wanted: String,
    pace: Pace,
}

impl Publisher {
    /// `existing` is what the watch has seen. Returns how many devices can be allocated.
    pub async fn publish(
        &mut self,
        api: &Api,
        offer: &ClaimOffer,
        existing: &[Slice],
    ) -> Result<usize> {
        let mut devices = devices::describe(offer);
        let offered = devices.iter().filter(|it| it.taints.is_none()).count();
        if offered == devices.len() {
            // The gate may change before the next fault.
            self.keeps_taints = None;
        } else if self.keeps_taints.is_none() {
            self.keeps_taints = Some(keeps_taints(api).await.unwrap_or(false));
        }
        if self.keeps_taints != Some(true) {
            devices.retain(|device| device.taints.is_none());
        }
        let wanted = hash(&serde_json::to_vec(&devices).unwrap_or_default());
        if std::mem::replace(&mut self.wanted, wanted) != self.wanted {
            self.pace.forget_writes();
        }
        let chunks = Vec::from_iter(devices.chunks(MAX_DEVICES));
        if !is_current(existing, &chunks, &api.node) {
            let keeps_taints = &mut self.keeps_taints;
            let written = self
                .pace
                .write(write(api, &chunks, existing, keeps_taints))
                .await;
            // After a conflict, the watch is about to show what came first.
            written.or_else(|problem| {
                (problem.kind == ErrorKind::Busy)
                    .then_some(())
                    .ok_or(problem)
            })?;
        }
        Ok(offered)
    }
}

fn name(node: &str, number: usize) -> String {
    // A node's name may itself have the greatest length of a name.
    let short = node[..node.floor_char_boundary(200)].trim_end_matches(['.', '-']);
    format!("{short}-{DRIVER}-{}-{number}", &hash(node.as_bytes())[..6])
}

fn is_current(existing: &[Slice], chunks: &[&[Device]], node: &str) -> bool {
    let without_time = |device: &Device| {
        let mut device = device.clone();
        device
            .taints
            .iter_mut()
            .flatten()
            .for_each(|taint| taint.time_added = None);
        device
    };
    let holds = |(number, chunk): (usize, &&[Device])| {
        let slice = existing
            .iter()
            .find(|slice| slice.name_any() == name(node, number));
        slice.is_some_and(|slice| {
            listed(slice)
                .iter()
                .map(without_time)
                .eq(chunk.iter().cloned())
                && slice.spec.pool == existing[0].spec.pool
                && usize::try_from(slice.spec.pool.resource_slice_count) == Ok(chunks.len())
        })
    };
    existing.len() == chunks.len() && chunks.iter().enumerate().all(holds)
}

/// The scheduler counts only the highest generation, and only once all its slices are there.
async fn write(
    api: &Api,
    chunks: &[&[Device]],
    existing: &[Slice],
    keeps_taints: &mut Option<bool>,
) -> Result<()> {
    let (slices, params) = (
        kube::Api::<Slice>::all(api.client.clone()),
        PostParams::default(),
    );
    let newest = existing
        .iter()
        .map(|slice| slice.spec.pool.generation)
        .max();
    let pool = ResourcePool {
        name: api.node.clone(),
        generation: newest.unwrap_or(0).saturating_add(1),
        resource_slice_count: chunks.len().try_into().unwrap_or(i64::MAX),
    };
    let names = Vec::from_iter((0..chunks.len()).map(|number| name(&api.node, number)));
    for (name, chunk) in names.iter().zip(chunks) {
        let mut slice = slice(api, name, pool.clone(), chunk.to_vec());
        let stored = match existing.iter().find(|old| old.name_any() == *name) {
            Some(old) => {
                slice.metadata = old.metadata.clone();
                call(
                    "replace a ResourceSlice",
                    slices.replace(name, &params, &slice),
                )
                .await?
            }
            None => {
                slice
                    .owner_references_mut()
                    .extend(node(api).await?.controller_owner_ref(&()));
                call("create a ResourceSlice", slices.create(&params, &slice)).await?
            }
        };
        if has_taint(&slice) && !has_taint(&stored) {
            *keeps_taints = Some(false);
        }
    }
    for name in existing
        .iter()
        .map(ResourceExt::name_any)
        .filter(|name| !names.contains(name))
    {
        match call(
            "delete a ResourceSlice",
            slices.delete(&name, &DeleteParams::default()),
        )
        .await
        {
            Err(problem) if problem.kind != ErrorKind::NotFound => return Err(problem),
            _ => {}
        }
    }
    Ok(())
}

fn slice(api: &Api, name: &str, pool: ResourcePool, devices: Vec<Device>) -> Slice {
    Slice {
        metadata: ObjectMeta {
            name: Some(name.to_owned()),
            ..ObjectMeta::default()
        },
        spec: ResourceSliceSpec {
            driver: DRIVER.to_owned(),
            node_name: Some(api.node.clone()),
            pool,
            devices: Some(devices),
            ..ResourceSliceSpec::default()
        },
    }
}

fn has_taint(slice: &Slice) -> bool {
    listed(slice).iter().any(|device| device.taints.is_some())
}

/// Asks by a dry run, so that a faulty device is never stored without its taint.
async fn keeps_taints(api: &Api) -> Result<bool> {
    let device = Device {
        name: "trial".to_owned(),
        taints: Some(vec![devices::taint("trial", None)]),
        ..Device::default()
    };
    let pool = ResourcePool {
        name: api.node.clone(),
        generation: 0,
        resource_slice_count: 1,
    };
    let trial = slice(api, &name(&api.node, usize::MAX), pool, vec![device]);
    let params = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let slices = kube::Api::all(api.client.clone());
    Ok(has_taint(
        &call("try a taint", slices.create(&params, &trial)).await?,
    ))
}

/// The Node owns the slices, so that they are deleted with it.
async fn node(api: &Api) -> Result<Node> {
    let params = ListParams::default().fields(&format!("metadata.name={}", api.node));
    let mut nodes = call(
        "read the Node",
        kube::Api::all(api.client.clone()).list(&params),
    )
    .await?;
    let missing = || {
        Problem::new(
            format!("there is no Node {}", api.node),
            "check --node-name",
        )
    };
    nodes.items.pop().ok_or_else(missing)
}
