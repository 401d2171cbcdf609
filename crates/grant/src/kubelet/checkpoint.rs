//! The file in which the kubelet's device manager keeps its allocations.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use gpukit_linux::file::{self, MIB};
use gpukit_model::edits::or_empty;
use gpukit_model::select::is_uuid;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::lookup;
use prost::Message;
use serde::Deserialize;

/// The device plugin API fixes this path, so the kubelet's `--root-dir` does not move it.
pub const DEVICE_PLUGINS: &str = "/var/lib/kubelet/device-plugins";
/// In it, while gpukit's DRA driver has GPUs: the records of the claims that it has prepared.
pub const CLAIMS: &str = "gpukit/claims";
const FILE_NAME: &str = "kubelet_internal_checkpoint";
/// It lists every device, and a resource of 50,000 replicas takes 2.5 MB.
const MAX_SIZE: u64 = 64 * MIB;
const REMEDY: &str = "make the file readable; if it is damaged, drain the node, remove the file \
                      and restart the kubelet";

#[derive(Debug, Default, Deserialize)]
pub struct Checkpoint {
    /// The entries of finished pods stay until the kubelet next allocates something.
    #[serde(rename = "PodDeviceEntries", deserialize_with = "or_empty")]
    pub entries: Vec<PodDevicesEntry>,
    #[serde(rename = "RegisteredDevices", deserialize_with = "or_empty")]
    registered: BTreeMap<String, Option<Vec<String>>>,
}

/// One resource of one container, which may be an init container.
#[derive(Debug, Deserialize)]
pub struct PodDevicesEntry {
    #[serde(rename = "PodUID")]
    pub pod_uid: String,
    #[serde(rename = "ContainerName")]
    pub container_name: String,
    #[serde(rename = "ResourceName")]
    pub resource_name: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    device_ids: Option<BTreeMap<String, Vec<String>>>,
    /// A [`ContainerAllocateResponse`] in base64.
    #[serde(rename = "AllocResp", deserialize_with = "or_empty")]
    response: String,
}

/// What a device plugin told the kubelet to give a container, as far as a runtime acts on it.
#[derive(Clone, PartialEq, Message)]
pub struct ContainerAllocateResponse {
    #[prost(btree_map = "string, string", tag = "1")]
    pub envs: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "2")]
    pub mounts: Vec<Mount>,
    #[prost(btree_map = "string, string", tag = "4")]
    pub annotations: BTreeMap<String, String>,
    /// Each is a `CDIDevice`, still encoded.
    #[prost(bytes = "vec", repeated, tag = "5")]
    cdi_devices: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub container_path: String,
}

impl ContainerAllocateResponse {
    pub fn uses_cdi(&self) -> bool {
        !self.cdi_devices.is_empty() || !self.annotations.is_empty()
    }
}

impl Checkpoint {
    /// `directory` is [`DEVICE_PLUGINS`] as this process sees it. `None` if there is no checkpoint.
    /// The kubelet replaces the file by a rename, so it is never seen half written.
    pub fn read(directory: &Path) -> Result<Option<Self>> {
        let path = directory.join(FILE_NAME);
        let bytes = file::optional(file::read(&path, MAX_SIZE)).remedy(REMEDY)?;
        let checkpoint = bytes.map(|bytes| Self::parse(&bytes)).transpose();
        checkpoint.map_err(|problem| problem.within(path.display()))
    }

    /// `None` unless the kubelet manages NVIDIA GPUs, by a device plugin or by DRA. Claims are not in
    /// the checkpoint: the engine serves them by CDI.
    pub fn of_gpus(directory: &Path) -> Result<Option<Self>> {
        match Self::read(directory)? {
            Some(checkpoint) if checkpoint.has_nvidia_gpus() => Ok(Some(checkpoint)),
            other => {
                let has_claims = lookup::exists(directory.join(CLAIMS)).map_err(lookup::problem)?;
                Ok(has_claims.then(|| other.unwrap_or_default()))
            }
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct File {
            #[serde(rename = "Data")]
            data: Checkpoint,
        }
        Ok(serde_json::from_slice::<File>(bytes).map_err(damaged)?.data)
    }

    /// Whether a plugin offers NVIDIA GPUs, or a pod holds one. The kubelet forgets a resource
    /// that no pod holds five minutes after its plugin has gone.
    pub fn has_nvidia_gpus(&self) -> bool {
        let mut offered = self.registered.iter();
        offered.any(|(name, ids)| is_nvidia_gpu(name, ids.as_deref().unwrap_or_default()))
            || (self.entries.iter())
                .any(|entry| is_nvidia_gpu(&entry.resource_name, &entry.device_ids()))
    }
}

fn damaged(cause: impl Display) -> Problem {
    Problem::new(cause, REMEDY).with_kind(ErrorKind::Damaged)
}

/// A GPU resource can be renamed, and NVIDIA's network cards are under `nvidia.com` too, so the ids
/// decide. A resource has none after a restart of the kubelet, or while all are unhealthy.
fn is_nvidia_gpu(resource: &str, ids: &[impl AsRef<str>]) -> bool {
    let by_name =
        |name: &str| ids.is_empty() || name.starts_with("gpu") || name.starts_with("mig-");
    resource.strip_prefix("nvidia.com/").is_some_and(by_name)
        || ids.iter().any(|id| is_uuid(id.as_ref()))
}

impl PodDevicesEntry {
    pub fn device_ids(&self) -> Vec<&str> {
        let ids = self.device_ids.iter().flat_map(BTreeMap::values);
        ids.flatten().map(String::as_str).collect()
    }

    pub fn response(&self) -> Result<ContainerAllocateResponse> {
        let decode = || {
            let bytes = BASE64_STANDARD.decode(&self.response).map_err(damaged)?;
            ContainerAllocateResponse::decode(&*bytes).map_err(damaged)
        };
        decode().map_err(|problem: Problem| {
            let (resource, pod) = (&self.resource_name, &self.pod_uid);
            problem.within(format!("{FILE_NAME}, {resource} of the pod {pod}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn checkpoint(ids: Value, response: &[u8]) -> Vec<u8> {
        let entry = json!({
            "PodUID": "u", "ContainerName": "c", "ResourceName": "nvidia.com/gpu",
            "DeviceIDs": ids, "AllocResp": BASE64_STANDARD.encode(response),
        });
        let data = json!({"PodDeviceEntries": [entry], "RegisteredDevices": {"a.com/b": null}});
        json!({"Data": data, "Checksum": 1, "BootID": "b"})
            .to_string()
            .into()
    }

    #[test]
    fn reads_the_ids_of_every_numa_node() {
        let read = Checkpoint::parse(&checkpoint(json!({"-1": ["a"], "0": ["b"]}), b"")).unwrap();
        assert_eq!(read.entries[0].device_ids(), ["a", "b"]);
        assert!(read.has_nvidia_gpus());
        let idle = br#"{"Data":{"PodDeviceEntries":null,"RegisteredDevices":{}},"Checksum":1}"#;
        assert!(!Checkpoint::parse(idle).unwrap().has_nvidia_gpus());
    }

    #[test]
    fn gpus_are_known_by_their_resource_or_their_ids() {
        for (resource, ids, expected) in [
            ("nvidia.com/gpu", &["nvidia0"][..], true),
            ("nvidia.com/a100", &["GPU-1::0"], true),
            ("nvidia.com/a100", &[], true),
            ("example.com/gpu-memory", &["GPU-1-0"], true),
            ("nvidia.com/hostdev", &["0000:3b:00.2"], false),
            ("amd.com/gpu", &[], false),
        ] {
            assert_eq!(is_nvidia_gpu(resource, ids), expected, "{resource} {ids:?}");
        }
    }

    #[test]
    fn another_layout_is_not_taken_for_an_idle_node() {
        for text in ["", "{}", r#"{"Data": {}}"#, r#"{"Data": {"Entries": []}}"#] {
            assert!(Checkpoint::parse(text.as_bytes()).is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_response_is_read_whole_and_a_cut_file_is_refused(
            envs in prop::collection::btree_map("\\PC{0,8}", "\\PC{0,8}", 0..4),
            cut in any::<prop::sample::Index>(),
        ) {
            let response = ContainerAllocateResponse { envs, ..Default::default() };
            let bytes = checkpoint(Value::Null, &response.encode_to_vec());
            let read = Checkpoint::parse(&bytes).unwrap();
            prop_assert_eq!(read.entries[0].response().unwrap(), response);
            prop_assert!(Checkpoint::parse(&bytes[..cut.index(bytes.len())]).is_err());
        }
    }
}
