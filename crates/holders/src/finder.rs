//! Puts containers, NVML's processes and the kubelet's allocations together.

use std::collections::{BTreeMap, HashMap};
use std::io;

use gpukit_health::{Snapshot, Time};
use gpukit_kube::pod_resources::PodDevice;
use gpukit_linux::host::Host;
use gpukit_linux::namespace::we_are_in_a_user_namespace;
use gpukit_linux::process::{Proc, ProcessId};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::gpu_nodes::GpuNodes;
use gpukit_node::grants::Scope;
use gpukit_nvml::{GpuProcess, ProcessKind, Usage};
use rustix::process::geteuid;

use crate::containers::{Container, Containers};
use crate::devices::{Device, Devices, is_privileged};
use crate::evidence::id_in_cgroups;
use crate::holder::{DeviceHolders, Holder, HolderKind, Holders, MAX_IDLE_MEMORY, Unattributed};
use crate::identity::{Identities, Identity};

/// It remembers the containers' names, so a daemon should keep one.
pub struct Finder {
    /// `None` in a pod that does not mount the host.
    host: Option<Host>,
    identities: Identities,
    /// Whether it writes the records that it finds missing.
    pub(crate) records: bool,
}

/// One search.
struct Search<'a> {
    proc: Proc,
    devices: Devices<'a>,
    containers: Containers,
    /// For each container, what it holds even while idle.
    named: Vec<GpuNodes>,
    /// Whether NVML's pids are those of `proc`, and it lists every process.
    sees_processes: bool,
    identities: &'a mut Identities,
}

impl Finder {
    pub fn new(host: Option<Host>) -> Self {
        let identities = Identities::default();
        Self {
            host,
            identities,
            records: false,
        }
    }

    /// Whether /proc leaves out other users' processes, as with `hidepid`.
    pub(crate) fn is_blind(&self) -> bool {
        (self.host.as_ref()).is_some_and(|host| Proc::at(host.seen("/proc")).hides_others())
    }

    /// `usage` may lack devices, or be some seconds old.
    pub fn find(
        &mut self,
        snapshot: &Snapshot,
        usage: &[Usage],
        allocations: &[PodDevice],
    ) -> Result<Holders> {
        let inventory = snapshot.inventory.as_ref().map_err(Problem::clone)?;
        let devices = Devices::new(inventory, snapshot);
        let found = self.search(devices, usage, allocations);
        let remedy = "check that /proc is mounted, and that the limit on open files is not reached";
        let mut found =
            (found.remedy(remedy)).map_err(|why| why.within("cannot tell who holds the GPUs"))?;
        if self.is_blind() {
            found.warnings.push(blindness());
        }
        Ok(found)
    }

    fn search(
        &mut self,
        devices: Devices<'_>,
        usage: &[Usage],
        allocations: &[PodDevice],
    ) -> io::Result<Holders> {
        let proc =
            (self.host.as_ref()).map_or_else(Proc::here, |host| Proc::at(host.seen("/proc")));
        let containers = self.host.as_ref().map(|host| Containers::find(host, &proc));
        let containers = containers.transpose()?.unwrap_or_default();
        if self.records && is_hosts_root() && self.host.as_ref().is_some_and(Host::is_here) {
            containers.record_the_rest(&proc)?;
        }
        self.identities
            .keep_only(containers.all.iter().map(|container| container.process));
        let named = containers
            .all
            .iter()
            .map(|container| devices.named_by(container, &proc));
        let mut search = Search {
            named: named
                .map(|nodes| Ok(nodes?.unwrap_or_default()))
                .collect::<io::Result<_>>()?,
            sees_processes: self.host.is_some() && proc.is_of_our_namespace()?,
            identities: &mut self.identities,
            proc,
            devices,
            containers,
        };
        let waiting = search.allocate(allocations);
        let mut found = Holders::default();
        for place in 0..search.devices.all.len() {
            let uuid = search.devices.all[place].uuid.clone();
            let usage = usage.iter().find(|usage| usage.uuid == uuid);
            let pods = waiting.get(&uuid).into_iter().flatten();
            found
                .devices
                .insert(uuid.clone(), search.holders_of(place, usage, pods)?);
        }
        add_unlisted_memory(&search.devices, &mut found);
        found.idle_with_all = search.idle_with_all(&found);
        let containers = search.containers.all.iter();
        found.opaque = containers.filter(|container| container.is_opaque).count();
        found.warnings = search.warnings(&found);
        Ok(found)
    }
}

/// NVML hides some processes, and counts some memory for none. Compute instances each report all of
/// their GPU instance's memory, so its rest is counted for the first, and keeps them all busy.
fn add_unlisted_memory(devices: &Devices<'_>, found: &mut Holders) {
    let share_memory = |a: &Device, b: &Device| a.instance.is_some() && a.instance == b.instance;
    for group in devices.all.chunk_by(share_memory) {
        let usages = || {
            group
                .iter()
                .filter_map(|device| found.devices.get(&device.uuid)?.usage.as_ref())
        };
        let processes = usages().flat_map(|usage| usage.processes.iter().flatten());
        let listed: u64 = processes.filter_map(|process| process.memory_bytes).sum();
        let used = usages()
            .find_map(|usage| usage.memory)
            .map_or(0, |memory| memory.used);
        let mut rest = used.saturating_sub(listed);
        let is_work = rest >= MAX_IDLE_MEMORY;
        for device in group {
            if let Some(held) = found.devices.get_mut(&device.uuid) {
                held.unattributed.memory_bytes += std::mem::take(&mut rest);
                held.unattributed.computes |= is_work;
            }
        }
    }
}

pub(crate) fn is_hosts_root() -> bool {
    geteuid().is_root() && !we_are_in_a_user_namespace()
}

/// Records the GPU containers that run already, so that users other than root can see them.
pub fn record_running() -> io::Result<()> {
    if is_hosts_root() {
        let proc = Proc::here();
        Containers::find(&Host::here(), &proc)?.record_the_rest(&proc)?;
    }
    Ok(())
}

pub(crate) fn opacity(count: usize) -> Problem {
    match is_hosts_root() {
        true => Problem::new(
            format!("root may not look into {count} of the containers, which may hold GPUs"),
            "look for a denial in the audit log, or restart the containers from before the install",
        ),
        false => Problem::new(
            format!(
                "{count} of the containers may hold GPUs that only root can see, since gpukit did not start them"
            ),
            "ask root to run `gpukit ps` once, which records them",
        ),
    }
}

pub(crate) fn blindness() -> Problem {
    Problem::new(
        "/proc hides other users' processes, so their containers cannot be seen",
        "run this as root, or join the group that the option gid of /proc names",
    )
    .with_kind(ErrorKind::PermissionDenied)
}

impl Search<'_> {
    fn identity(&mut self, place: usize) -> Identity {
        self.identities
            .of_container(&self.proc, &self.containers.all[place])
    }

    /// A privileged pod has every device node, so only the kubelet knows which GPUs are its own.
    /// Returns, by UUID, the pods' containers that were not found running.
    fn allocate(&mut self, allocations: &[PodDevice]) -> HashMap<String, Vec<Identity>> {
        let mut running = HashMap::new();
        for place in (0..self.named.len()).filter(|_| !allocations.is_empty()) {
            let Identity {
                namespace,
                pod,
                name,
                ..
            } = self.identity(place);
            running.insert((namespace, pod, name), place);
        }
        let mut waiting = HashMap::<_, Vec<_>>::new();
        for allocation in allocations {
            let Some(Device { uuid, nodes, .. }) = self.devices.by_kubelet_id(&allocation.id)
            else {
                continue;
            };
            let [namespace, pod, name] = [
                &allocation.namespace,
                &allocation.pod,
                &allocation.container,
            ]
            .map(|text| Some(text.clone()));
            let key = (namespace, pod, name);
            if let Some(place) = running.get(&key) {
                self.named[*place].add(nodes.clone());
                continue;
            }
            let (namespace, pod, name) = key;
            let identity = Identity {
                namespace,
                pod,
                name,
                ..Identity::default()
            };
            // A container may have several shares of one GPU.
            let pods = waiting.entry(uuid.clone()).or_default();
            if !pods.contains(&identity) {
                pods.push(identity);
            }
        }
        waiting
    }

    fn holders_of<'a>(
        &mut self,
        device: usize,
        usage: Option<&Usage>,
        waiting: impl Iterator<Item = &'a Identity>,
    ) -> io::Result<DeviceHolders> {
        let nodes = &self.devices.all[device].nodes;
        let named = (0..self.named.len()).filter(|place| self.named[*place].includes(nodes));
        let mut containers: BTreeMap<usize, Vec<GpuProcess>> =
            named.map(|place| (place, Vec::new())).collect();
        let (mut others, mut unattributed) = (Vec::new(), Unattributed::default());
        let listed = usage.and_then(|usage| usage.processes.as_deref());
        for on_gpu in listed.unwrap_or_default() {
            let process = self.sees_processes.then(|| self.proc.process(on_gpu.pid));
            let Some(process) = process.transpose()?.flatten() else {
                unattributed.pids.push(on_gpu.pid);
                unattributed.computes |= on_gpu.kind != ProcessKind::Graphics;
                unattributed.memory_bytes += on_gpu.memory_bytes.unwrap_or(0);
                continue;
            };
            match self.containers.of_process(&self.proc, on_gpu.pid)? {
                Some(place) => containers.entry(place).or_default().push(*on_gpu),
                None => others.push((process, *on_gpu)),
            }
        }

        // A holder without a process is idle only if we would have seen one.
        let known = usage.filter(|_| self.sees_processes && listed.is_some());
        let holder = |kind, identity, started: Option<ProcessId>, processes: &[GpuProcess]| {
            let utilization = processes
                .iter()
                .map(|process| process.utilization_percent)
                .sum::<Option<u32>>();
            Holder {
                kind,
                identity,
                since: started.map(|process| Time::ago(process.age())),
                pids: processes.iter().map(|process| process.pid).collect(),
                memory_bytes: known.and(processes.iter().map(|process| process.memory_bytes).sum()),
                utilization_percent: known.and(utilization).map(|percent| percent.min(100)),
                leader: started.map(|process| process.pid),
            }
        };
        let mut holders = Vec::new();
        for (place, processes) in containers {
            let started = Some(self.containers.all[place].process);
            holders.push(holder(
                HolderKind::Container,
                self.identity(place),
                started,
                &processes,
            ));
        }
        for (process, on_gpu) in others {
            let kind = match on_gpu.kind {
                ProcessKind::Graphics => HolderKind::Display,
                _ => HolderKind::Process,
            };
            let identity = Identity {
                // It is set for a container whose device nodes we could not see.
                container_id: id_in_cgroups(&self.proc, on_gpu.pid)?,
                user: self.identities.user_of(&self.proc, on_gpu.pid),
                name: Some(process.name),
                ..Identity::default()
            };
            holders.push(holder(kind, identity, Some(process.id), &[on_gpu]));
        }
        holders.sort_by_key(|holder| (holder.since, holder.leader));
        holders.extend(waiting.map(|pod| holder(HolderKind::Container, pod.clone(), None, &[])));

        Ok(DeviceHolders {
            holders,
            unattributed,
            usage: usage.cloned(),
        })
    }

    fn idle_with_all(&mut self, found: &Holders) -> Vec<Holder> {
        let holders = found.devices.values().flat_map(|device| &device.holders);
        let busy = Vec::from_iter(holders.filter_map(|holder| holder.leader));
        let mut idle = Vec::new();
        for place in 0..self.containers.all.len() {
            let Container {
                process, record, ..
            } = &self.containers.all[place];
            let process = *process;
            // Privileged containers have every node without having asked, and a node has many.
            let has_all = record.scope == Scope::All
                || self.named[place].is_empty()
                    && !record.nodes.is_empty()
                    && matches!(is_privileged(&self.proc, process.pid), Ok(false));
            if has_all && !busy.contains(&process.pid) {
                idle.push(Holder {
                    kind: HolderKind::Container,
                    identity: self.identity(place),
                    since: Some(Time::ago(process.age())),
                    pids: Vec::new(),
                    memory_bytes: None,
                    utilization_percent: None,
                    leader: Some(process.pid),
                });
            }
        }
        idle
    }

    fn warnings(&self, found: &Holders) -> Vec<Problem> {
        let unseen = (found.opaque > 0).then(|| opacity(found.opaque));
        // A lost GPU has no processes to list.
        let expected = self.devices.all.iter().filter(|device| device.is_in_all);
        let unlisted = expected
            .filter_map(|device| found.devices.get(&device.uuid))
            .filter(|held| !held.is_known())
            .count();
        let lists_processes = self.devices.inventory.driver.lists_processes();
        let unlisted = (unlisted > 0 && lists_processes).then(|| {
            Problem::new(
                format!("NVML does not list the processes of {unlisted} of the devices"),
                "see `gpukit health`",
            )
        });
        let outside = (!self.sees_processes).then(|| {
            Problem::new(
                "no process is attributed, since this one is not in the host's PID namespace",
                "give its pod hostPID: true, and the host's root at /host",
            )
        });
        [unseen, unlisted, outside].into_iter().flatten().collect()
    }
}
