//! Two files that limit the driver's libraries to the devices that the container was given.

use std::io;
use std::path::Path;

use gpukit_linux::cover::cover;
use gpukit_linux::file::{self, KIB, optional};
use gpukit_model::version::parse_number;
use gpukit_node::kernel::PROC_PARAMS;
use rustix::fs::FileType;

use super::container::Container;

const MAX_PARAMS_SIZE: u64 = 256 * KIB;
const PROFILE: &str = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf";

/// Stops the driver's libraries from making a device node for every GPU of the host.
pub(crate) fn freeze_nodes(container: &Container<'_>) {
    let freeze = || {
        let Some(params) = optional(file::read_text(PROC_PARAMS, MAX_PARAMS_SIZE))? else {
            return Ok(());
        };
        match (frozen(&params), optional(container.root.find(PROC_PARAMS))?) {
            (Some(params), Some(_)) => {
                cover(&container.writer, Path::new(PROC_PARAMS), params.as_bytes())
            }
            _ => Ok(()),
        }
    };
    container.warn_if_failed(
        freeze(),
        "the container may make nodes for GPUs that it cannot open",
        "load the nvidia module with NVreg_ModifyDeviceFiles=0",
    );
}

fn frozen(params: &str) -> Option<String> {
    const ON: &str = "ModifyDeviceFiles: 1";
    let freeze = |line| match line {
        ON => ["ModifyDeviceFiles: 0", "\n"],
        line => [line, "\n"],
    };
    let is_on = params.lines().any(|line| line == ON);
    is_on.then(|| params.lines().flat_map(freeze).collect())
}

/// EGL and Vulkan count GPUs by this mask, not by the nodes that they can open.
pub(crate) fn write_profile(container: &Container<'_>) {
    let write = || match gpu_mask(container)? {
        0 => Ok(()),
        mask => {
            // The driver's own dialect of JSON, which has hexadecimal numbers.
            let profile = format!(
                r#"{{"profiles":[{{"name":"_container_","settings":["EGLVisibleDGPUDevices",{mask:#x}]}}],"rules":[{{"pattern":[],"profile":"_container_"}}]}}"#
            );
            container.writer.write(PROFILE, profile.as_bytes(), 0o444)
        }
    };
    container.warn_if_failed(
        write(),
        "EGL and Vulkan may list GPUs that the container cannot open",
        "if it uses graphics, keep /etc/nvidia writable and mount nothing over it",
    );
}

fn gpu_mask(container: &Container<'_>) -> io::Result<u64> {
    let Some(dev) = optional(container.root.find("/dev"))? else {
        return Ok(0);
    };
    let mut mask = 0;
    for (name, _) in dev.list()? {
        let number = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        if number.and_then(parse_number).is_none() {
            continue;
        }
        // In a user namespace a device node is mounted on a regular file, so the type in the
        // listing would be wrong.
        if let Ok(node) = container.root.find(dev.path.join(name))
            && node.file_type() == FileType::CharacterDevice
        {
            let minor = rustix::fs::minor(node.stat.st_rdev);
            mask |= 1_u64.checked_shl(minor).unwrap_or(0);
        }
    }
    Ok(mask)
}
