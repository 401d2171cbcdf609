//! The checks, in the order in which one fault leads to the next.

mod agent;
pub(crate) mod cdi;
mod config;
mod devices;
mod driver;
mod engines;
mod fabric;
mod health;
mod kubernetes;
mod selinux;

use crate::facts::Facts;
use crate::report::Finding;

pub(crate) struct Check {
    /// Part of the JSON output.
    pub(crate) name: &'static str,
    pub(crate) inspect: fn(&Facts) -> Vec<Finding>,
}

/// The error is the one finding of a check that cannot go on.
type Findings = Result<Vec<Finding>, Finding>;

macro_rules! checks {
    ($($name:literal => $inspect:path,)*) => {
        pub(crate) const CHECKS: &[Check] = &[$(Check {
            name: $name,
            inspect: |facts| $inspect(facts).unwrap_or_else(|finding| vec![finding]),
        }),*];
    };
}

checks! {
    "pci" => driver::pci,
    "modules" => driver::modules,
    "driver-version" => driver::version,
    "libraries" => driver::libraries,
    "device-nodes" => devices::nodes,
    "dev-char-links" => devices::links,
    "persistence-mode" => health::persistence,
    "fabric-manager" => fabric::manager,
    "gpu-health" => health::gpus,
    "config" => config::file,
    "toolkit" => engines::toolkit,
    "low-level-runtime" => config::low_level_runtime,
    "engines" => engines::handlers,
    "cdi-specs" => cdi::specs,
    "routes" => engines::routes,
    "agent" => agent::services,
    "device-plugin" => kubernetes::device_plugin,
    "pod-isolation" => kubernetes::isolation,
    "selinux" => selinux::devices,
}

/// `faults`, or if there are none that all is well.
fn or_ok(mut faults: Vec<Finding>, detail: impl std::fmt::Display) -> Findings {
    if faults.is_empty() {
        faults.push(Finding::ok(detail));
    }
    Ok(faults)
}
