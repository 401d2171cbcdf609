//! Tells when a CDI spec, which is a snapshot, no longer describes the node.

use std::io;
use std::path::Path;

use gpukit_model::edits::{DeviceNode, Edits};
use gpukit_model::version::LOWEST_DRIVER_MAJOR;
use gpukit_model::{Result, Version};
use gpukit_node::kernel::{self, Majors, MigMinors};
use gpukit_node::{devices, extras, lookup};

/// What is wrong with these edits from a spec for NVIDIA GPUs, if anything. It is an error if the
/// node cannot be read, since the spec is then known to be neither current nor out of date.
pub fn why<'a>(edits: impl IntoIterator<Item = &'a Edits>) -> Result<Option<String>> {
    for edits in edits {
        for check in [other_driver, missing_file, changed_nodes] {
            if let Some(reason) = check(edits).map_err(lookup::problem)? {
                return Ok(Some(reason));
            }
        }
    }
    Ok(None)
}

fn other_driver(edits: &Edits) -> io::Result<Option<String>> {
    let named = edits.mounts.iter().find_map(|mount| {
        let name = mount.host_path.file_name()?.to_str()?;
        let version: Version = name.strip_prefix("libcuda.so.")?.parse().ok()?;
        (version.major() >= LOWEST_DRIVER_MAJOR).then_some(version)
    });
    let Some(named) = named else {
        return Ok(None);
    };
    Ok(match kernel::module_version()? {
        Some(loaded) if loaded == named => None,
        Some(loaded) => Some(format!("it names driver {named}, but {loaded} is loaded")),
        None => Some(format!("it names driver {named}, but none is loaded")),
    })
}

fn missing_file(edits: &Edits) -> io::Result<Option<String>> {
    for mount in edits.mounts.iter().filter(|mount| mount.is_bind()) {
        if !lookup::exists(&mount.host_path)? {
            return Ok(Some(format!("{} is gone", mount.host_path.display())));
        }
    }
    Ok(None)
}

fn changed_nodes(edits: &Edits) -> io::Result<Option<String>> {
    let mut mig_minors = None;
    let mut nodes = edits.device_nodes.iter();
    nodes
        .find_map(|listed| changed_node(listed, &mut mig_minors).transpose())
        .transpose()
}

/// `mig_minors` is read when it is first needed.
fn changed_node(
    listed: &DeviceNode,
    mig_minors: &mut Option<MigMinors>,
) -> io::Result<Option<String>> {
    let path = listed.source().display();
    let Some(actual) = devices::existing(Path::new("/"), listed.source())? else {
        return Ok(Some(format!("{path} is gone")));
    };
    let (major, minor) = (actual.major, actual.minor);
    let numbered = listed.major.filter(|major| *major != 0);
    if numbered.is_some_and(|old| (old, listed.minor.unwrap_or(0)) != (major, minor)) {
        return Ok(Some(format!("{path} is now device {major}:{minor}")));
    }
    // The device node survives a reload of its module, which may then have another major.
    if listed.path.ends_with("nvidia-uvm")
        && let Some(now) = Majors::read()?.get("nvidia-uvm")
        && now != major
    {
        return Ok(Some(format!("nvidia-uvm now has the major {now}")));
    }
    if !listed.path.starts_with(extras::CAPS_DIRECTORY) {
        return Ok(None);
    }
    let minors = match mig_minors {
        Some(minors) => minors,
        None => mig_minors.insert(MigMinors::read()?),
    };
    let is_gone = minors.is_gone(minor)?;
    Ok(is_gone.then(|| format!("the MIG instance of {path} is gone")))
}
