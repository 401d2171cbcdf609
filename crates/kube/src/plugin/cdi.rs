//! The CDI specs behind the names that the plugin gives out.

use std::path::{Path, PathBuf};

use gpukit_discover::cdi::{self, Generator};
use gpukit_model::cdi::{DYNAMIC_FOLDER, Spec};
use gpukit_model::{Problem, Result, plan};
use gpukit_node::specs::Format;

use super::offer::Terms;

pub(super) const VENDOR: &str = "k8s.device-plugin.nvidia.com";

/// Writes what has changed, and returns the names of the devices other than GPUs.
///
/// A GPU is there by both index and UUID, and specs outlive the plugin: a container that restarts
/// comes with the names that it was once given.
pub(super) fn write_specs(
    terms: &Terms,
    hook: PathBuf,
    options: plan::Options,
) -> Result<Vec<String>> {
    let Terms {
        config,
        inventory,
        imex,
        ..
    } = terms;
    let roots = &inventory.driver.roots;
    let generator = |class: &str| Generator {
        kind: format!("{VENDOR}/{class}"),
        all_device: false,
        options,
        ..Generator::new(hook.clone())
    };
    // The kubelet is never given `all`. It is for monitoring pods, which name it in an annotation.
    let gpus = Generator {
        all_device: true,
        ..generator("gpu")
    };
    write(&gpus.gpus(inventory)?)?;
    let mut others = Vec::new();
    for extra in config.extras() {
        // These are switched on for whole clusters, in which some nodes lack the device.
        others.extend(generator(extra.class()).extra(extra, roots)?);
    }
    if !imex.is_empty() {
        let device_ids = imex.iter().map(|node| node.minor.to_string()).collect();
        others.push(
            Generator {
                device_ids,
                ..generator("imex-channel")
            }
            .imex(roots)?,
        );
    }
    others.iter().try_for_each(write)?;
    let names = others.iter().flat_map(|spec| {
        spec.devices
            .iter()
            .map(|device| format!("{}={}", spec.kind, device.name))
    });
    Ok(names.collect())
}

fn write(spec: &Spec) -> Result<()> {
    let path = Path::new(DYNAMIC_FOLDER).join(format!("{}.json", spec.kind.replace('/', "-")));
    cdi::write(&path, spec, Format::Json)
        .map(drop)
        .map_err(|problem| {
            Problem::new(
                problem.cause,
                format!("run as root; in a pod, mount the host's {DYNAMIC_FOLDER} there, writable"),
            )
        })
}
