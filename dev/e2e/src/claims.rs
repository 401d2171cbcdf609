//! ResourceClaims, and the DRA driver as the kubelet calls it.

use gpukit_sim::must;
use serde_json::{Value, json};

use crate::{Cluster, sh};

pub const DRA_DRIVER: &str = "gpu.nvidia.com";

/// A claim with one request, `r`, for the class `gpu.nvidia.com` unless `exactly` names another.
pub fn claim(name: &str, mut exactly: Value) -> Value {
    if exactly["deviceClassName"].is_null() {
        exactly["deviceClassName"] = json!(DRA_DRIVER);
    }
    json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
        "spec": {"devices": {"requests": [{"name": "r", "exactly": exactly}]}},
    })
}

/// The template for claims like this one.
pub fn template(mut claim: Value) -> Value {
    claim["kind"] = json!("ResourceClaimTemplate");
    claim["spec"] = json!({"spec": claim["spec"]});
    claim
}

/// The request for a device that meets this CEL expression, in which `gpu` is its attributes.
pub fn selecting(expression: &str) -> Value {
    let expression = format!("cel.bind(gpu, device.attributes['{DRA_DRIVER}'], {expression})");
    json!({"selectors": [{"cel": {"expression": expression}}]})
}

/// The claim with a `GpuConfig` of this sharing.
pub fn sharing(mut claim: Value, sharing: Value) -> Value {
    let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing});
    claim["spec"]["devices"]["config"] =
        json!([{"opaque": {"driver": DRA_DRIVER, "parameters": parameters}}]);
    claim
}

/// The socket of the one agent that serves, once there is one.
pub fn dra_socket() -> String {
    let listening = "grep -o '/[^ ]*/gpu.nvidia.com@.*-reg.sock' /proc/net/unix | sort -u";
    let mut path = String::new();
    crate::eventually("the DRA driver listens", || {
        path = sh(listening).ok();
        path.lines().count() == 1
    });
    path
}

impl Cluster {
    /// The devices of all ResourceSlices.
    #[track_caller]
    pub fn slice_devices(&self) -> Vec<Value> {
        let slices = self.sh("kubectl get resourceslices -o json").json();
        let slices = slices["items"].as_array().into_iter().flatten();
        let devices = slices.filter_map(|slice| slice["spec"]["devices"].as_array());
        devices.flatten().cloned().collect()
    }

    /// Waits until the slices list exactly these devices.
    #[track_caller]
    pub fn lists(&self, names: &[String]) {
        let list = "kubectl get resourceslices -o jsonpath='{.items[*].spec.devices[*].name}'";
        self.until(&format!(
            "now=$({list}); echo \"$now\"; [ \"$now\" = '{}' ]",
            names.join(" ")
        ));
    }

    /// Creates a claim, and allocates a device to it as the scheduler would. Returns its UID.
    #[track_caller]
    pub fn allocate(&self, claim: &Value, device: &str) -> String {
        self.apply(std::slice::from_ref(claim));
        let mut configs = claim["spec"]["devices"]["config"].clone();
        for config in configs.as_array_mut().into_iter().flatten() {
            config["source"] = json!("FromClaim");
        }
        let result =
            json!({"request": "r", "driver": DRA_DRIVER, "pool": "testbed", "device": device});
        let status = json!({"status": {"allocation": {"devices": {"results": [result], "config": configs}}}});
        let name = must(
            "the claim",
            claim["metadata"]["name"].as_str().ok_or("has no name"),
        );
        self.sh(&format!(
            "kubectl patch resourceclaim {name} --subresource=status --type=merge -p '{status}' -o jsonpath='{{.metadata.uid}}'"
        ))
        .ok()
    }
}
