//! `gpukit cordon` and `uncordon`, and which devices the cordons cover.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpukit_grant::kubelet::DEVICE_PLUGINS;
use gpukit_linux::lock::Lock;
use gpukit_linux::{atomic, socket};
use gpukit_model::inventory::normal_bus_id;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
pub use gpukit_node::cordons::{Cordon, LEASE, Purpose};
use gpukit_node::faults::{POD_DIRECTORY, Time};
use gpukit_node::{cordons, lookup};

use crate::directories::Directories;
use crate::snapshot::{Device, Snapshot};

const LOCK: &str = "cordons.lock";
const LOCK_WAIT: Duration = Duration::from_secs(30);
/// In characters. The reason becomes part of one-line errors and of labels.
const MAX_REASON: usize = 500;
const AS_ROOT: &str = "run this as root, and check the disk's free space";

/// The cordons of this node, as the host or a device plugin's pod sees them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Cordons(pub Vec<Cordon>);

impl Cordons {
    pub fn read() -> Result<Self> {
        let Directories { own, other } = Directories::find();
        cordons::in_either(&own, &other).map(Self)
    }

    /// The cordon that keeps this GPU or MIG device from new containers.
    pub fn of(&self, device: &Device, snapshot: &Snapshot) -> Option<&Cordon> {
        let (gpu, instance) = place(device, snapshot);
        let exists = |id: &u32| {
            let mut all = snapshot.devices.iter().map(|other| place(other, snapshot));
            all.any(|other| other == (gpu, Some(*id)))
        };
        self.0.iter().find(|cordon| {
            cordon.is_of_gpu(&device.pci_bus_id, gpu)
                && (cordon.confined_to(exists)).is_none_or(|id| instance == Some(id))
        })
    }
}

/// The UUID of the device's GPU and the id of its MIG GPU instance, as far as they are known.
fn place<'a>(device: &'a Device, snapshot: &Snapshot) -> (Option<&'a str>, Option<u32>) {
    let gpu = device.parent.as_ref().unwrap_or(&device.uuid);
    let inventory = snapshot
        .inventory
        .iter()
        .filter(|_| device.parent.is_some());
    let mut parts = inventory
        .flat_map(|inventory| &inventory.gpus)
        .flat_map(|gpu| &gpu.mig_devices);
    let instance = parts
        .find(|mig| mig.uuid == device.uuid)
        .map(|mig| mig.gpu_instance);
    (Some(&**gpu).filter(|id| *id != device.pci_bus_id), instance)
}

/// Cordons the devices with these names, or none if one is unknown. Returns them.
pub fn cordon<'a>(
    snapshot: &'a Snapshot,
    names: &[String],
    reason: Option<&str>,
) -> Result<Vec<&'a Device>> {
    let reason = reason.map(str::trim).filter(|reason| !reason.is_empty());
    if reason
        .is_some_and(|text| text.chars().count() > MAX_REASON || text.contains(char::is_control))
    {
        let remedy = format!("give one line of at most {MAX_REASON} characters");
        return Err(Problem::invalid(
            "the reason is too long, or has a control character",
            remedy,
        ));
    }
    let mut devices = Vec::new();
    for name in names {
        devices.extend(named(snapshot, name)?);
    }
    change(|cordons| {
        for device in &devices {
            let (gpu, instance) = place(device, snapshot);
            let is_same = |old: &mut Cordon| {
                old.purpose == Purpose::Administrator
                    && old.is_of_gpu(&device.pci_bus_id, gpu)
                    && old.instance == instance
            };
            let old = cordons.extract_if(.., is_same).last();
            cordons.push(Cordon {
                uuid: gpu.map(str::to_owned),
                address: device.pci_bus_id.clone(),
                instance,
                since: old.as_ref().map_or_else(Time::now, |old| old.since),
                reason: (reason.map(str::to_owned)).or(old.and_then(|old| old.reason)),
                purpose: Purpose::Administrator,
            });
        }
        Ok(())
    })?;
    Ok(devices)
}

/// Ends the cordons of the devices with these names, and returns those cordons. A UUID or a PCI
/// address also names a GPU that is gone.
pub fn uncordon(snapshot: &Snapshot, names: &[String]) -> Result<Vec<Cordon>> {
    let mut ended = Vec::new();
    change(|cordons| {
        for name in names {
            let devices = find(snapshot, name);
            let is_named = |cordon: &mut Cordon| match &devices {
                _ if cordon.purpose != Purpose::Administrator => false,
                _ if name == "all" => true,
                Some(devices) => devices.iter().any(|device| {
                    let (gpu, instance) = place(device, snapshot);
                    cordon.is_of_gpu(&device.pci_bus_id, gpu)
                        && (device.parent.is_none()
                            || (instance.is_some() && cordon.instance == instance))
                }),
                None => {
                    cordon.gpu().eq_ignore_ascii_case(name)
                        || normal_bus_id(name).as_ref() == Some(&cordon.address)
                }
            };
            let count = ended.len();
            ended.extend(cordons.extract_if(.., is_named));
            if devices.is_none() && name != "all" && ended.len() == count {
                return Err(unknown(snapshot, name));
            }
            let remaining = Cordons(cordons.clone());
            if let Some(cordon) = devices
                .iter()
                .flatten()
                .find_map(|device| remaining.of(device, snapshot))
                .filter(|cordon| cordon.purpose == Purpose::Administrator)
            {
                return Err(Problem::invalid(
                    format!("the whole GPU of {name} is cordoned"),
                    format!("run `gpukit uncordon {}`", cordon.gpu()),
                ));
            }
        }
        Ok(())
    })?;
    Ok(ended)
}

pub fn has_kubelet() -> bool {
    socket::is_served(Path::new(DEVICE_PLUGINS).join("kubelet.sock"))
}

/// Returns once no pod can get a device that has just been cordoned. A device plugin reads the cordons
/// every second, and the kubelet may be admitting a pod.
pub fn await_withdrawal() {
    if has_kubelet() {
        std::thread::sleep(Duration::from_secs(3));
    }
}

/// Makes these the cordons for a change of the MIG layout.
pub fn set_for_mig(mut wanted: Vec<Cordon>) -> Result<()> {
    let Cordons(mut old) = Cordons::read()?;
    old.retain(|cordon| cordon.purpose == Purpose::Mig);
    for new in &mut wanted {
        let same = old
            .iter()
            .find(|old| (&old.uuid, old.instance) == (&new.uuid, new.instance));
        new.since = same.map_or(new.since, |old| old.since);
    }
    if old == wanted {
        return Ok(());
    }
    change(|cordons| {
        cordons.retain(|cordon| cordon.purpose != Purpose::Mig);
        cordons.append(&mut wanted);
        Ok(())
    })
}

/// Ends a test's cordons on `old`, and sets one on each of `new` that gpukit has not cordoned
/// otherwise. Returns those.
pub fn move_test<'a>(
    snapshot: &Snapshot,
    old: &[&Device],
    new: &[&'a Device],
) -> Result<Vec<&'a Device>> {
    let mut taken = new.to_vec();
    change(|cordons| {
        let is_old = |cordon: &Cordon| {
            old.iter()
                .any(|it| place(it, snapshot) == (cordon.uuid.as_deref(), cordon.instance))
        };
        cordons.retain(|cordon| cordon.purpose != Purpose::Test || !is_old(cordon));
        let ours = cordons
            .iter()
            .filter(|it| it.purpose != Purpose::Administrator);
        let ours = Cordons(ours.cloned().collect());
        // A change of the layout that has come since waits for the test.
        taken.retain(|device| old.contains(device) || ours.of(device, snapshot).is_none());
        cordons.extend(taken.iter().map(|device| {
            let (gpu, instance) = place(device, snapshot);
            Cordon {
                uuid: gpu.map(str::to_owned),
                address: device.pci_bus_id.clone(),
                instance,
                reason: Some("a test".to_owned()),
                since: Time::now(),
                purpose: Purpose::Test,
            }
        }));
        Ok(())
    })?;
    Ok(taken)
}

/// The devices that an index, a UUID, a PCI address or `all` names.
pub fn named<'a>(snapshot: &'a Snapshot, name: &str) -> Result<Vec<&'a Device>> {
    find(snapshot, name).ok_or_else(|| unknown(snapshot, name))
}

fn find<'a>(snapshot: &'a Snapshot, name: &str) -> Option<Vec<&'a Device>> {
    let joint = (snapshot.inventory.iter()).find_map(|it| it.driver.platform.joint_id());
    let means_all = name == "all" || Some(name) == joint;
    let is_named = |it: &&Device| it.answers_to(name) || (it.parent.is_none() && means_all);
    Some(Vec::from_iter(snapshot.devices.iter().filter(is_named))).filter(|found| !found.is_empty())
}

fn unknown(snapshot: &Snapshot, name: &str) -> Problem {
    match &snapshot.inventory {
        Err(problem) => problem.clone().within(format!("cannot look up {name:?}")),
        Ok(_) => Problem::new(
            format!("no GPU or MIG device is called {name:?}"),
            "give an index, a UUID or a PCI address that `gpukit health` shows",
        )
        .with_kind(ErrorKind::NotFound),
    }
}

/// Edits the node's cordons, and stores the result wherever a reader looks.
fn change(edit: impl FnOnce(&mut Vec<Cordon>) -> Result<()>) -> Result<()> {
    let directories = Directories::find();
    let mut writable = vec![directories.own.clone()];
    // A plugin's pod may mount nothing else of the host. Its directory is made before it first runs.
    let for_pods = PathBuf::from(POD_DIRECTORY);
    let has_kubelet =
        lookup::exists(for_pods.parent().unwrap_or(&for_pods)).map_err(lookup::problem)?;
    if has_kubelet && directories.own != for_pods {
        writable.push(for_pods);
    }
    let deadline = Instant::now() + LOCK_WAIT;
    let lock = |directory: &Path| {
        atomic::create_directories(directory)?;
        Lock::acquire(directory.join(LOCK), deadline)
    };
    let locks = writable
        .iter()
        .map(|directory| lock(directory).remedy(AS_ROOT));
    let _locks = locks.collect::<Result<Vec<_>>>()?;

    let Cordons(mut cordons) = Cordons::read()?;
    edit(&mut cordons)?;
    if !writable.contains(&directories.other)
        && lookup::exists(&directories.other).map_err(lookup::problem)?
    {
        let on_host = cordons::read(&directories.other)?;
        let is_kept = |old: &Cordon| {
            cordons
                .iter()
                .any(|new| (new.gpu(), new.instance) == (old.gpu(), old.instance))
        };
        if let Some(cordon) = on_host.iter().find(|old| !is_kept(old)) {
            return Err(Problem::refused(
                format!(
                    "{} was cordoned on the host, which this pod cannot change",
                    cordon.gpu()
                ),
                "run this command on the host",
            ));
        }
    }
    (writable.iter()).try_for_each(|directory| cordons::save(directory, cordons.clone()))
}
