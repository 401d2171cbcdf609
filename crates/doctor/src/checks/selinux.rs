//! Whether SELinux lets containers open the GPU's nodes.

use std::path::Path;

use gpukit_model::beneath;
use gpukit_node::lookup;

use super::Findings;
use crate::facts::{CONTROL_NODE, Facts};
use crate::report::Finding;

/// Either is enough. The first is the narrower, and older policies lack it.
const BOOLEANS: [&str; 2] = ["container_use_xserver_devices", "container_use_devices"];

pub(super) fn devices(facts: &Facts) -> Findings {
    let directory = facts.setup().host.reach("/sys/fs/selinux");
    let read =
        |path| lookup::text(path).map_err(|error| Finding::of(false, &lookup::problem(error)));
    match read(directory.join("enforce"))?.trim() {
        "1" => {}
        "0" => return Ok(vec![Finding::ok("it is permissive")]),
        _ => return Err(Finding::skip("it is not enabled")),
    }
    // Each file has the value in force, then the pending one.
    let mut values = Vec::new();
    for name in BOOLEANS {
        values.push((name, read(directory.join("booleans").join(name))?));
    }
    if let Some((name, _)) = values.iter().find(|(_, value)| value.starts_with('1')) {
        return Ok(vec![Finding::ok(format!(
            "it is enforcing, and {name} is on"
        ))]);
    }
    let node = facts
        .installation()
        .map(|found| beneath(&found.roots().dev_root, CONTROL_NODE));
    if node.is_ok_and(|node| is_labelled_for_containers(&node)) {
        return Ok(vec![Finding::ok(
            "it is enforcing, and the nodes are labelled for containers",
        )]);
    }
    let Some((name, _)) = values.iter().find(|(_, value)| !value.is_empty()) else {
        return Err(Finding::skip(
            "it is enforcing, under a policy that doctor does not know",
        ));
    };
    // A runtime that is root makes nodes of its own, which get the container's label.
    Err(Finding::warn(
        format!(
            "it is enforcing and {name} is off, so NVML is denied where the host's nodes are mounted, as in rootless containers"
        ),
        format!("run `sudo setsebool -P {name} on`"),
    ))
}

fn is_labelled_for_containers(node: &Path) -> bool {
    let mut label = [0; 256];
    let length = rustix::fs::getxattr(node, "security.selinux", &mut label).unwrap_or(0);
    String::from_utf8_lossy(&label[..length]).contains(":container_file_t:")
}
