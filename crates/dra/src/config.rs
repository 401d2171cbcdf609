//! The opaque config of a claim or a device class, in the format of NVIDIA's driver.

use std::collections::BTreeMap;

use gpukit_kube::claims::records::ClaimedMps;
use gpukit_model::{ErrorKind, Problem, Result};
use serde::Deserialize;
use serde_json::Value;

const API_VERSION: &str = "resource.nvidia.com/v1beta1";
const EXAMPLE: &str = "write the parameters like {apiVersion: resource.nvidia.com/v1beta1, kind: GpuConfig, \
                       sharing: {strategy: TimeSlicing, timeSlicingConfig: {interval: Long}}}";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DeviceConfig {
    pub(crate) is_for_mig: bool,
    /// As `nvidia-smi` numbers it. A MIG device has none of its own.
    pub(crate) time_slice: u8,
    /// Without devices.
    pub(crate) mps: Option<ClaimedMps>,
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
    mps_config: Option<Mps>,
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

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Mps {
    default_active_thread_percentage: Option<u32>,
    default_pinned_device_memory_limit: Option<Value>,
    default_per_device_pinned_memory_limit: BTreeMap<String, Value>,
    multi_user: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
enum Interval {
    Default,
    Short,
    Medium,
    Long,
}

impl DeviceConfig {
    pub fn parse(parameters: &Value) -> Result<Self> {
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
        let mut config = Self {
            is_for_mig,
            ..Self::default()
        };
        match sharing.map(|it| (it.strategy, it.time_slicing_config, it.mps_config)) {
            None => {}
            Some((Strategy::TimeSlicing, slicing, None)) => {
                let interval = slicing.and_then(|it| it.interval).filter(|_| !is_for_mig);
                config.time_slice = interval.unwrap_or(Interval::Default) as u8;
            }
            Some((Strategy::Mps, None, mps)) => {
                config.mps = Some(mps.unwrap_or_default().checked()?)
            }
            Some((Strategy::TimeSlicing, ..)) => {
                return Err(Problem::invalid(
                    "the strategy TimeSlicing takes no mpsConfig",
                    EXAMPLE,
                ));
            }
            Some((Strategy::Mps, ..)) => {
                return Err(Problem::invalid(
                    "the strategy MPS takes no timeSlicingConfig",
                    "remove it",
                ));
            }
        }
        Ok(config)
    }
}

impl Mps {
    fn checked(self) -> Result<ClaimedMps> {
        let thread_percent = self.default_active_thread_percentage;
        if let Some(percent) = thread_percent.filter(|it| !(1..=100).contains(it)) {
            return Err(Problem::invalid(
                format!("defaultActiveThreadPercentage is {percent}"),
                "give 1 to 100",
            ));
        }
        let by_device = self.default_per_device_pinned_memory_limit.into_iter();
        Ok(ClaimedMps {
            devices: Vec::new(),
            thread_percent,
            memory_mib: self
                .default_pinned_device_memory_limit
                .as_ref()
                .map(mebibytes)
                .transpose()?,
            memory_mib_of: by_device
                .map(|(id, limit)| Ok((id, mebibytes(&limit)?)))
                .collect::<Result<_>>()?,
            is_multi_user: self.multi_user.unwrap_or(true),
        })
    }
}

/// Of a Kubernetes quantity of bytes, rounded down.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the range is checked"
)]
fn mebibytes(quantity: &Value) -> Result<u64> {
    let text = quantity
        .as_str()
        .map_or_else(|| quantity.to_string(), str::to_owned);
    let units = [("Ki", "k"), ("Mi", "M"), ("Gi", "G"), ("Ti", "T")]
        .into_iter()
        .zip(1..);
    let mut units = units.flat_map(|((binary, decimal), power)| {
        [
            (binary, 1024_f64.powi(power)),
            (decimal, 1000_f64.powi(power)),
        ]
    });
    let (number, unit) = units
        .find_map(|(name, unit)| Some((text.strip_suffix(name)?, unit)))
        .unwrap_or((&text, 1.0));
    let mib = number
        .parse()
        .map(|number: f64| number * unit / f64::from(1 << 20));
    let mib = mib
        .ok()
        .filter(|mib| (1.0..f64::from(u32::MAX)).contains(mib));
    let shown = String::from_iter(text.chars().take(40));
    mib.map(|mib| mib as u64).ok_or_else(|| {
        Problem::invalid(
            format!("the memory limit {shown:?} is no quantity of at least 1Mi"),
            "write one like 10Gi",
        )
    })
}

fn unsupported(feature: &str) -> Problem {
    let remedy = "remove that config, or use NVIDIA's DRA driver on this node";
    Problem::new(format!("gpukit does not support {feature}"), remedy)
        .with_kind(ErrorKind::Unsupported)
}
