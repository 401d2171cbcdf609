//! The opaque config of a claim or a device class, in the format of NVIDIA's driver.

use gpukit_model::{ErrorKind, Problem, Result};
use serde::Deserialize;
use serde_json::Value;

const API_VERSION: &str = "resource.nvidia.com/v1beta1";
const EXAMPLE: &str = "write the parameters like {apiVersion: resource.nvidia.com/v1beta1, kind: GpuConfig, \
                       sharing: {strategy: TimeSlicing, timeSlicingConfig: {interval: Long}}}";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct DeviceConfig {
    pub(crate) is_for_mig: bool,
    /// As `nvidia-smi` numbers it. A MIG device has none of its own.
    pub(crate) time_slice: u8,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    api_version: String,
    #[serde(rename = "kind")]
    _kind: String,
    sharing: Option<Sharing>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Sharing {
    strategy: Strategy,
    time_slicing_config: Option<TimeSlicing>,
    mps_config: Option<Value>,
}

#[derive(Deserialize)]
enum Strategy {
    TimeSlicing,
    #[serde(rename = "MPS")]
    Mps,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TimeSlicing {
    interval: Option<Interval>,
}

#[derive(Clone, Copy, Deserialize)]
enum Interval {
    Default,
    Short,
    Medium,
    Long,
}

impl DeviceConfig {
    pub(crate) fn parse(parameters: &Value) -> Result<Self> {
        let is_for_mig = match parameters["kind"].as_str().unwrap_or_default() {
            "GpuConfig" => false,
            "MigDeviceConfig" => true,
            "VfioDeviceConfig" => return Err(unsupported("VFIO passthrough")),
            "ComputeDomainChannelConfig" | "ComputeDomainDaemonConfig" => {
                return Err(unsupported("ComputeDomains"));
            }
            other => {
                return Err(Problem::invalid(
                    format!("the kind {other:?} is neither GpuConfig nor MigDeviceConfig"),
                    EXAMPLE,
                ));
            }
        };
        let Parameters {
            api_version,
            sharing,
            ..
        } = Parameters::deserialize(parameters)
            .map_err(|error| Problem::invalid(error, EXAMPLE))?;
        if api_version != API_VERSION {
            return Err(Problem::invalid(
                format!("the apiVersion {api_version:?} is not {API_VERSION}"),
                EXAMPLE,
            ));
        }
        let interval = match sharing {
            Some(Sharing {
                strategy: Strategy::Mps,
                ..
            }) => {
                let remedy = "let pods share the claim without that config, or use MIG";
                return Err(unsupported("MPS").with_remedy(remedy));
            }
            Some(Sharing {
                mps_config: Some(_),
                ..
            }) => {
                return Err(Problem::invalid(
                    "the strategy TimeSlicing takes no mpsConfig",
                    EXAMPLE,
                ));
            }
            sharing => sharing.and_then(|sharing| sharing.time_slicing_config?.interval),
        };
        let time_slice = interval
            .filter(|_| !is_for_mig)
            .unwrap_or(Interval::Default) as u8;
        Ok(Self {
            is_for_mig,
            time_slice,
        })
    }
}

fn unsupported(feature: &str) -> Problem {
    let remedy = "remove that config, or use NVIDIA's DRA driver on this node";
    Problem::new(format!("gpukit does not support {feature}"), remedy)
        .with_kind(ErrorKind::Unsupported)
}
