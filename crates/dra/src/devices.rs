//! Describes the devices for the scheduler, with the attributes and capacities of NVIDIA's driver.

use std::collections::BTreeMap;
use std::path::Path;

use gpukit_kube::claims::{Availability, ClaimOffer, DRIVER};
use gpukit_model::Version;
use gpukit_model::inventory::{Driver, Gpu, MigDevice};
use gpukit_model::topology::nvlink_groups;
use gpukit_node::kernel::PCI_DEVICES;
use gpukit_node::pci;
use k8s_openapi::api::resource::v1::{Device, DeviceAttribute, DeviceCapacity, DeviceTaint};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// The API server refuses the whole slice for a longer value.
const MAX_VALUE: usize = 64;

/// In the order of their indices, in which the scheduler tries them. An unhealthy or cordoned device
/// has a taint.
pub(crate) fn describe(offer: &ClaimOffer) -> Vec<Device> {
    let (Ok(inventory), Ok(_)) = (&offer.snapshot.inventory, &offer.spec) else {
        return Vec::new();
    };
    let groups = nvlink_groups(&inventory.gpus);
    let described = inventory.devices().filter_map(|device| {
        let taint = match offer.devices.get(device.uuid())? {
            Availability::Offered => None,
            Availability::Cordoned => Some(taint("cordoned", None)),
            Availability::Unhealthy => Some(fault_taint(
                offer.snapshot.device(device.uuid())?.fault.as_deref(),
            )),
            Availability::Withheld => return None,
        };
        let mut description = Description::default();
        description.text("uuid", device.uuid());
        description.add_shared(device.gpu, &inventory.driver);
        match device.mig {
            Some(mig) => description.add_mig(device.gpu, mig),
            None => description.add_whole(device.gpu, groups.get(&device.gpu.index).copied()),
        }
        Some(Device {
            name: device.claim_name()?,
            attributes: Some(description.attributes),
            capacity: Some(description.capacity).filter(|all| !all.is_empty()),
            taints: taint.map(|taint| vec![taint]),
            ..Device::default()
        })
    });
    described.collect()
}

fn fault_taint(fault: Option<&str>) -> DeviceTaint {
    match fault.and_then(|fault| fault.strip_prefix("xid-")) {
        Some(code) => taint("xid", Some(code)),
        None => taint("unhealthy", fault),
    }
}

pub(crate) fn taint(name: &str, value: Option<&str>) -> DeviceTaint {
    DeviceTaint {
        key: format!("{DRIVER}/{name}"),
        value: value.map(Into::into),
        effect: "NoSchedule".to_owned(),
        time_added: None,
    }
}

#[derive(Default)]
struct Description {
    attributes: BTreeMap<String, DeviceAttribute>,
    capacity: BTreeMap<String, DeviceCapacity>,
}

impl Description {
    fn add_shared(&mut self, gpu: &Gpu, driver: &Driver) {
        self.text("productName", &gpu.name);
        self.text("brand", brand(&gpu.brand));
        self.text("architecture", gpu.architecture().unwrap_or("Unknown"));
        self.version("cudaComputeCapability", gpu.compute_capability.as_ref());
        self.version("driverVersion", Some(&driver.version));
        self.version("cudaDriverVersion", driver.cuda_version.as_ref());
        self.text("resource.kubernetes.io/pciBusID", &gpu.pci_bus_id);
        if let Some(root) = pci::root_of(&Path::new(PCI_DEVICES).join(&gpu.pci_bus_id)) {
            self.text("resource.kubernetes.io/pcieRoot", &root);
        }
        self.number("resource.kubernetes.io/numaNode", gpu.numa_node);
        if let Some(mode) = &gpu.addressing_mode {
            self.text("addressingMode", mode);
        }
    }

    fn add_whole(&mut self, gpu: &Gpu, nvlink_group: Option<u32>) {
        self.text("type", "gpu");
        self.number("nvlinkGroup", nvlink_group);
        // Earlier releases of NVIDIA's driver had these two, and its examples select by them.
        self.number("index", Some(gpu.index));
        self.number("minor", Some(gpu.minor));
        if let Some(mib) = gpu.memory_mib {
            self.amount("memory", memory(mib));
        }
    }

    fn add_mig(&mut self, gpu: &Gpu, mig: &MigDevice) {
        self.text("type", "mig");
        self.text("parentUUID", &gpu.uuid);
        self.text("profile", &mig.profile);
        if let Some(has) = mig.attributes {
            self.amount("memory", memory(has.memory_mib));
            for (name, count) in [
                ("multiprocessors", has.multiprocessors),
                ("copyEngines", has.copy_engines),
                ("decoders", has.decoders),
                ("encoders", has.encoders),
                ("jpegEngines", has.jpeg_engines),
                ("ofaEngines", has.ofa_engines),
            ] {
                self.amount(name, count.to_string());
            }
        }
        for slice in mig
            .placement
            .iter()
            .flat_map(|at| at.start..at.start + at.size)
        {
            self.amount(&format!("memorySlice{slice}"), "1".to_owned());
        }
    }

    fn attribute(&mut self, name: &str) -> &mut DeviceAttribute {
        self.attributes.entry(name.to_owned()).or_default()
    }

    fn text(&mut self, name: &str, value: &str) {
        self.attribute(name).string =
            Some(value[..value.floor_char_boundary(MAX_VALUE)].to_owned());
    }

    fn number(&mut self, name: &str, value: Option<u32>) {
        if let Some(value) = value {
            self.attribute(name).int = Some(value.into());
        }
    }

    /// Semantic versions have three parts and no leading zeros.
    fn version(&mut self, name: &str, value: Option<&Version>) {
        if let Some(value) = value {
            let patch = value
                .as_str()
                .split('.')
                .nth(2)
                .and_then(|it| it.parse::<u32>().ok());
            let text = format!("{}.{}.{}", value.major(), value.minor(), patch.unwrap_or(0));
            self.attribute(name).version = Some(text);
        }
    }

    fn amount(&mut self, name: &str, value: String) {
        let (value, request_policy) = (Quantity(value), None);
        (self.capacity).insert(
            name.to_owned(),
            DeviceCapacity {
                value,
                request_policy,
            },
        );
    }
}

/// In the form that the API server stores, so that its copy compares as equal.
fn memory(mib: u64) -> String {
    match mib.trailing_zeros() {
        ..10 => format!("{mib}Mi"),
        10..20 => format!("{}Gi", mib >> 10),
        20..64 => format!("{}Ti", mib >> 20),
        _ => "0".to_owned(),
    }
}

/// NVIDIA's driver spells some brands otherwise than its images do.
fn brand(name: &str) -> &str {
    match name {
        "GRID" => "Grid",
        "TITAN" => "Titan",
        "VApps" => "NvidiaVApps",
        "VPC" => "NvidiaVPC",
        "VCS" => "NvidiaVCS",
        "VWS" => "NvidiaVWS",
        "CloudGaming" => "NvidiaCloudGaming",
        same => same,
    }
}
