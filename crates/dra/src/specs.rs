//! Each claim's CDI spec. Its file and its names are those of NVIDIA's driver, so that a claim which
//! one of the two has prepared can be prepared again, and unprepared, by the other.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpukit_cdi::Format;
use gpukit_kube::claims::CDI_KIND;
use gpukit_kube::claims::records::{Record, Uid};
use gpukit_linux::atomic;
use gpukit_model::cdi::{DYNAMIC_DIRECTORY, Spec, SpecDevice};
use gpukit_model::{Remedy, Result};

use crate::mps;

pub(crate) fn path(uid: &Uid) -> PathBuf {
    let name = format!("{}_{}.yaml", CDI_KIND.replace('/', "-"), uid.as_str());
    Path::new(DYNAMIC_DIRECTORY).join(name)
}

pub(crate) fn cdi_name(uid: &Uid, device: &str) -> String {
    format!("{CDI_KIND}={}", own_name(uid, device))
}

fn own_name(uid: &Uid, device: &str) -> String {
    format!("{}-{device}", uid.as_str())
}

/// `node` names each device by UUID. One that is gone is left out, so that a container which
/// restarts is refused and never gets the device that has taken its place.
pub(crate) fn write(uid: &Uid, record: &Record, node: &Spec) -> Result<()> {
    let devices = record.devices.iter().filter_map(|claimed| {
        let device = node
            .devices
            .iter()
            .find(|device| device.name == claimed.uuid)?;
        let mut device = device.clone();
        (device.container_edits).append(mps::edits(uid, record, &claimed.name));
        Some((own_name(uid, &claimed.name), device))
    });
    let devices = BTreeMap::from_iter(devices).into_iter();
    let devices = Vec::from_iter(devices.map(|(name, device)| SpecDevice { name, ..device }));
    if devices.is_empty() {
        return remove(uid);
    }
    gpukit_cdi::write(
        &path(uid),
        &Spec {
            devices,
            ..node.clone()
        },
        Format::Yaml,
    )
    .map(drop)
}

pub(crate) fn remove(uid: &Uid) -> Result<()> {
    let remedy = format!("run as root; in a pod, mount the host's {DYNAMIC_DIRECTORY}, writable");
    atomic::remove(path(uid)).map(drop).remedy(remedy)
}
