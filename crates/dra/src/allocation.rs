//! Reads what the scheduler has allocated to a claim.

use gpukit_cluster::call;
use gpukit_kube::claims::DRIVER;
use gpukit_kube::claims::records::{ClaimedDevice, ClaimedMps, Record, Uid};
use gpukit_model::{ErrorKind, Problem, Result};
use k8s_openapi::api::resource::v1::{
    DeviceAllocationConfiguration, DeviceAllocationResult, DeviceRequestAllocationResult,
    ResourceClaim,
};
use kube::ResourceExt;

use crate::api::Api;
use crate::config::DeviceConfig;

/// The error has the kind `NotFound` if no claim of this UID is allocated here. The devices have no
/// UUIDs yet.
pub(crate) async fn fetch(api: &Api, namespace: &str, name: &str, uid: &Uid) -> Result<Record> {
    let claims = kube::Api::<ResourceClaim>::namespaced(api.client.clone(), namespace);
    let read = async {
        match claims.get_opt(name).await {
            Err(kube::Error::Api(status)) if api.is_kubelet && status.code == 403 => Ok(None),
            answer => answer,
        }
    };
    let claim = call("read the claim", read).await?;
    let claim = claim.filter(|claim| claim.uid().as_deref() == Some(uid.as_str()));
    let Some(allocated) = claim.and_then(|claim| claim.status?.allocation?.devices) else {
        let problem = Problem::new(
            "the claim has been deleted, or is not allocated to this node",
            "create the pod again",
        );
        return Err(problem.with_kind(ErrorKind::NotFound));
    };
    Ok(Record {
        namespace: namespace.to_owned(),
        name: name.to_owned(),
        ..record(&allocated, &api.node)?
    })
}

fn record(allocated: &DeviceAllocationResult, pool: &str) -> Result<Record> {
    let mut record = Record {
        pool: pool.to_owned(),
        ..Record::default()
    };
    for result in allocated
        .results
        .iter()
        .flatten()
        .filter(|result| result.driver == DRIVER)
    {
        if result.pool != pool {
            let cause = format!("{} is a device of the node {}", result.device, result.pool);
            let problem = Problem::new(cause, "let the scheduler choose the pod's node");
            return Err(problem.with_kind(ErrorKind::NotFound));
        }
        let admin_access = result.admin_access == Some(true);
        let config = config(result, allocated.config.as_deref().unwrap_or_default())?;
        // A monitor must not change a GPU under its holder.
        let config = if admin_access {
            DeviceConfig::default()
        } else {
            config
        };
        if let Some(own) = config.mps {
            let common = record.mps.get_or_insert(own.clone());
            if *common
                != (ClaimedMps {
                    devices: common.devices.clone(),
                    ..own
                })
            {
                return Err(Problem::invalid(
                    "the claim has two MPS configs, and gets one daemon",
                    "give each a claim of its own",
                ));
            }
            common.devices.push(result.device.clone());
        }
        record.devices.push(ClaimedDevice {
            request: parent(&result.request).to_owned(),
            name: result.device.clone(),
            uuid: String::new(),
            admin_access,
            time_slice: config.time_slice,
        });
    }
    Ok(record)
}

/// Of `request/subrequest`.
fn parent(request: &str) -> &str {
    request.split('/').next().unwrap_or(request)
}

/// The last config counts that names the request, or that names none and is for this type of
/// device. The claim's come after the class's, and nothing is merged.
fn config(
    result: &DeviceRequestAllocationResult,
    configs: &[DeviceAllocationConfiguration],
) -> Result<DeviceConfig> {
    let mut configs = Vec::from_iter(configs);
    configs.sort_by_key(|config| config.source != "FromClass");
    let (is_mig, mut chosen) = (result.device.contains("-mig-"), DeviceConfig::default());
    for config in configs {
        let Some(opaque) = config.opaque.as_ref().filter(|it| it.driver == DRIVER) else {
            continue;
        };
        let within =
            |problem: Problem| problem.within(format!("the config for request {}", result.request));
        let requests = config.requests.as_deref().unwrap_or_default();
        let is_named = (requests.iter())
            .any(|name| *name == result.request || name == parent(&result.request));
        if is_named || requests.is_empty() {
            let parsed = DeviceConfig::parse(&opaque.parameters.0).map_err(within)?;
            if parsed.is_for_mig == is_mig {
                chosen = parsed;
            } else if is_named {
                let cause = format!("its kind does not fit the device {}", result.device);
                return Err(within(Problem::invalid(
                    cause,
                    "use GpuConfig for a GPU, and MigDeviceConfig for a MIG device",
                )));
            }
        }
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn config(source: &str, requests: &[&str], kind: &str, sharing: Value) -> Value {
        let parameters =
            json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": sharing});
        json!({"source": source, "requests": requests, "opaque": {"driver": DRIVER, "parameters": parameters}})
    }

    fn slicing(interval: &str) -> Value {
        json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}})
    }

    fn mps(config: Value) -> Value {
        json!({"strategy": "MPS", "mpsConfig": config})
    }

    #[test]
    fn a_memory_limit_is_a_quantity_of_bytes() {
        for (quantity, mib) in [
            (json!("10Gi"), 10240),
            (json!("1.5Gi"), 1536),
            (json!("2G"), 1907),
            (json!("5e9"), 4768),
            (json!(1 << 21), 2),
        ] {
            let sharing = mps(json!({"defaultPinnedDeviceMemoryLimit": quantity}));
            let parsed =
                DeviceConfig::parse(&config("", &[], "GpuConfig", sharing)["opaque"]["parameters"]);
            assert_eq!(parsed.unwrap().mps.unwrap().memory_mib, Some(mib));
        }
    }

    /// The time slices of a GPU by a subrequest, a MIG device and a GPU with admin access.
    fn slices(configs: &[Value]) -> Result<Vec<u8>> {
        let result = |request, driver, device, admin| json!({"request": request, "driver": driver, "pool": "n", "device": device, "adminAccess": admin});
        let results = [
            result("a/small", DRIVER, "gpu-0", false),
            result("b", DRIVER, "gpu-1-mig-1g10gb-19-0", false),
            result("c", DRIVER, "gpu-2", true),
            result("d", "nic.example.com", "eth0", false),
        ];
        let allocated =
            serde_json::from_value(json!({"results": results, "config": configs})).unwrap();
        Ok(record(&allocated, "n")?
            .devices
            .iter()
            .map(|it| it.time_slice)
            .collect())
    }

    #[test]
    fn the_last_config_that_applies_counts() {
        let gpu =
            |source, requests, interval| config(source, requests, "GpuConfig", slicing(interval));
        for (configs, expected) in [
            (vec![], 0),
            (vec![gpu("FromClaim", &[], "Long")], 3),
            (
                vec![
                    gpu("FromClaim", &["a"], "Short"),
                    gpu("FromClass", &["a"], "Long"),
                ],
                1,
            ),
            (
                vec![
                    gpu("FromClaim", &["a/small"], "Medium"),
                    gpu("FromClaim", &["a/big"], "Long"),
                ],
                2,
            ),
            (
                vec![
                    gpu("FromClass", &[], "Long"),
                    config("FromClaim", &[], "GpuConfig", Value::Null),
                ],
                0,
            ),
            (
                vec![config("FromClaim", &[], "MigDeviceConfig", slicing("Long"))],
                0,
            ),
        ] {
            assert_eq!(slices(&configs), Ok(vec![expected, 0, 0]), "{configs:?}");
        }
    }

    #[test]
    fn a_config_that_cannot_be_served_is_refused_by_name() {
        for (requests, kind, sharing, words) in [
            (
                &["b"][..],
                "GpuConfig",
                Value::Null,
                "request b: its kind does not fit",
            ),
            (
                &[],
                "GpuConfig",
                mps(json!({"defaultActiveThreadPercentage": 0})),
                "Percentage is 0",
            ),
            (
                &[],
                "GpuConfig",
                mps(json!({"defaultPinnedDeviceMemoryLimit": "10GB"})),
                "is no quantity",
            ),
            (
                &[],
                "GpuConfig",
                mps(json!({"defaultPinnedDeviceMemoryLimit": 512})),
                "at least 1Mi",
            ),
            (
                &[],
                "GpuConfig",
                slicing("long"),
                "expected one of `Default`",
            ),
            (
                &[],
                "GpuConfig",
                json!({"strategy": "TimeSlicing", "interval": "Long"}),
                "unknown field `interval`",
            ),
            (&["a"], "VfioDeviceConfig", Value::Null, "support VFIO"),
            (
                &[],
                "ComputeDomainChannelConfig",
                Value::Null,
                "support ComputeDomains",
            ),
            (&[], "GPUConfig", Value::Null, "neither GpuConfig"),
        ] {
            let cause = slices(&[config("FromClaim", requests, kind, sharing)])
                .unwrap_err()
                .cause;
            assert!(cause.contains(words), "{cause}");
        }
    }
}
