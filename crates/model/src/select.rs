//! Turns the names of devices into GPUs and MIG devices of an inventory.

use crate::inventory::{Gpu, Inventory, LostGpu, MigDevice, MigPlacement, normal_bus_id};
use crate::version::parse_number;
use crate::{ErrorKind, Problem, Result};

/// Whether `name` is written as the UUID of a GPU or a MIG device.
pub fn is_uuid(name: &str) -> bool {
    name.starts_with("GPU-") || name.starts_with("MIG-")
}

/// A whole GPU, or one MIG device of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Device<'a> {
    pub gpu: &'a Gpu,
    pub mig: Option<&'a MigDevice>,
}

impl<'a> Device<'a> {
    /// `0`, or `0:1`.
    pub fn index(&self) -> String {
        match self.mig {
            Some(mig) => format!("{}:{}", self.gpu.index, mig.index),
            None => self.gpu.index.to_string(),
        }
    }

    /// `gpu0`, or `mig0:1`.
    pub fn typed_index(&self) -> String {
        let kind = if self.mig.is_some() { "mig" } else { "gpu" };
        format!("{kind}{}", self.index())
    }

    pub fn uuid(&self) -> &'a str {
        self.mig.map_or(&self.gpu.uuid, |mig| &mig.uuid)
    }

    /// Its name in a ResourceSlice, which is that of NVIDIA's DRA driver: `gpu-3`, or
    /// `gpu-3-mig-1g10gb-19-0`. That driver has no name for further compute instances.
    pub fn claim_name(&self) -> Option<String> {
        let gpu = format!("gpu-{}", self.gpu.minor);
        let Some(mig) = self.mig else {
            return Some(gpu);
        };
        let MigPlacement {
            profile_id, start, ..
        } = mig.placement?;
        let profile = mig.profile.replace('.', "").to_ascii_lowercase();
        let profile = profile.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        let name = format!("{gpu}-mig-{profile}-{profile_id}-{start}");
        Some(match mig.compute_instance {
            0 => name,
            instance => format!("{name}-ci{instance}"),
        })
    }

    fn answers_to(&self, name: &str) -> bool {
        let gpu = self.gpu;
        if name == self.index() || name == self.typed_index() {
            return true;
        }
        name.eq_ignore_ascii_case(self.uuid())
            || match self.mig {
                Some(mig) => name.eq_ignore_ascii_case(&format!(
                    "MIG-{}/{}/{}",
                    gpu.uuid, mig.gpu_instance, mig.compute_instance
                )),
                None => {
                    let bare = name.strip_prefix("GPU-").unwrap_or(name);
                    normal_bus_id(name).is_some_and(|bus| bus == gpu.pci_bus_id)
                        || (gpu.alias.as_ref()).is_some_and(|it| it.eq_ignore_ascii_case(bare))
                }
            }
    }
}

impl Inventory {
    /// Each GPU, followed by its MIG devices.
    pub fn devices(&self) -> impl Iterator<Item = Device<'_>> {
        self.gpus.iter().flat_map(|gpu| {
            let parts = std::iter::once(None).chain(gpu.mig_devices.iter().map(Some));
            parts.map(move |mig| Device { gpu, mig })
        })
    }

    pub fn by_claim_name(&self, name: &str) -> Option<Device<'_>> {
        (self.devices()).find(|device| device.claim_name().as_deref() == Some(name))
    }

    /// The devices that can run a workload: a GPU in MIG mode cannot, but its instances can.
    pub fn usable_devices(&self) -> impl Iterator<Item = Device<'_>> {
        self.devices().filter(|device| {
            !device.gpu.is_dgx_display() && (device.mig.is_some() || !device.gpu.mig_enabled)
        })
    }

    pub fn find(&self, name: &str) -> Result<Device<'_>> {
        (self.devices().find(|device| device.answers_to(name)))
            .or_else(|| self.find_by_short_uuid(name))
            .ok_or_else(|| self.unknown(name))
    }

    /// Docker's manual has Swarm advertise a GPU by the first group of its UUID.
    fn find_by_short_uuid(&self, name: &str) -> Option<Device<'_>> {
        let starts = |device: &Device<'_>| {
            let start = device.uuid().get(..name.len());
            name.len() >= "GPU-01234567".len()
                && start.is_some_and(|start| start.eq_ignore_ascii_case(name))
        };
        let mut matches = self.devices().filter(starts);
        matches.next().filter(|_| matches.next().is_none())
    }

    /// `all` and `none` may be among the names. The result has no repeats.
    pub fn select(&self, names: &[String]) -> Result<Vec<Device<'_>>> {
        let mut chosen: Vec<Device<'_>> = Vec::new();
        for name in names {
            let found = match name.as_str() {
                "all" => self.usable_devices().collect(),
                "none" => Vec::new(),
                name if Some(name) == self.driver.platform.joint_id() => self.devices().collect(),
                name => vec![self.find(name)?],
            };
            for device in found {
                if chosen.iter().all(|earlier| earlier.uuid() != device.uuid()) {
                    chosen.push(device);
                }
            }
        }
        self.check_confinable(&chosen)?;
        Ok(chosen)
    }

    /// Whether a container can be given some GPUs and be kept from the others.
    pub fn can_confine(&self) -> bool {
        self.driver.platform.is_ordinary() || self.gpus.len() < 2
    }

    /// Refuses `devices` if a container that has them would reach other GPUs too.
    pub fn check_confinable(&self, devices: &[Device<'_>]) -> Result<()> {
        let (platform, count) = (self.driver.platform, self.gpus.len());
        if self.can_confine() || devices.is_empty() || devices.len() == count {
            return Ok(());
        }
        let cause = format!(
            "{platform} cannot confine a container to {} of its {count} GPUs, which share their device nodes",
            devices.len()
        );
        let remedy = "ask for all, and choose among them with CUDA_VISIBLE_DEVICES";
        Err(Problem::new(cause, remedy).with_kind(ErrorKind::Unsupported))
    }

    /// Whether `name` may mean a lost GPU, whose UUID we cannot know.
    pub fn may_be_lost(&self, name: &str) -> bool {
        if self.lost_gpus.is_empty() || name == "none" || self.find(name).is_ok() {
            return false;
        }
        match parse_number(name.split(':').next().unwrap_or(name)) {
            Some(index) => self.lost_gpus.iter().any(|lost| lost.index == index),
            None if name == "all" => self.gpus.is_empty(),
            None => is_uuid(name),
        }
    }

    fn unknown(&self, name: &str) -> Problem {
        let known = self
            .devices()
            .map(|device| format!("{} ({})", device.index(), device.uuid()));
        let known = known.collect::<Vec<_>>().join(", ");
        let known = if known.is_empty() { "no GPU" } else { &known };
        let mut cause = format!("unknown device {name:?}; this node has {known}");
        for lost in &self.lost_gpus {
            let state = if lost.forbidden { "forbidden" } else { "lost" };
            cause.push_str(&format!(
                "; GPU {} is {state} ({})",
                lost.index, lost.reason
            ));
        }
        let mut remedy = "ask for one of those by index or UUID, or for all".to_owned();
        if self.lost_gpus.iter().any(|lost| lost.forbidden) {
            remedy.push_str(&format!(
                "; for a forbidden GPU, {}",
                LostGpu::FORBIDDEN_REMEDY
            ));
        }
        if self.lost_gpus.iter().any(|lost| !lost.forbidden) {
            remedy.push_str("; a lost GPU needs a reset or a reboot (see `dmesg | grep Xid`)");
        }
        Problem::new(cause, remedy).with_kind(ErrorKind::NotFound)
    }
}

#[cfg(test)]
mod tests {
    use crate::fixture;

    fn indices(names: &str) -> String {
        let inventory = fixture::inventory();
        let names: Vec<_> = names.split(' ').map(str::to_owned).collect();
        match inventory.select(&names) {
            Ok(devices) => devices
                .iter()
                .map(|d| d.index())
                .collect::<Vec<_>>()
                .join(" "),
            Err(problem) => problem.cause,
        }
    }

    #[test]
    fn every_spelling_finds_its_device() {
        for (names, expected) in [
            ("all", "0 1:0 1:1"),
            ("none", ""),
            ("0 GPU-a0 gpu-A0 gpu0 00000000:1A:00.0", "0"),
            ("1", "1"),
            ("1:1 MIG-b1 mig1:1 MIG-GPU-a1/2/0", "1:1"),
            ("3", "3"),
        ] {
            assert_eq!(indices(names), expected, "{names}");
        }
    }

    #[test]
    fn an_unknown_device_is_named_beside_those_there_are() {
        assert_eq!(
            indices("0 GPU-a"),
            "unknown device \"GPU-a\"; this node has 0 (GPU-a0), 1 (GPU-a1), 1:0 (MIG-b0), \
             1:1 (MIG-b1), 3 (GPU-a3); GPU 2 is lost (fell off the bus)"
        );
        let inventory = fixture::inventory();
        let names = ["2", "2:0", "GPU-new", "9", "0", "all", "junk"];
        let lost = names.map(|name| inventory.may_be_lost(name));
        assert_eq!(lost, [true, true, true, false, false, false, false]);
    }
}
