//! Finds the running containers that have GPUs, and tells which of them a process is in.
//!
//! Most have a record. The others, such as those from before gpukit was installed, are known by
//! the device nodes in their root, which every route and engine has to put there.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, ErrorKind};

use gpukit_linux::host::Host;
use gpukit_linux::process::{Proc, ProcessId};
use gpukit_node::grants::{self, Record, Scope};

use crate::cgroups;
use crate::evidence::{HostFiles, Mounts, id_in_cgroups, if_allowed, request};

/// Longer than any real chain of parents. It ends a walk whose processes change under it.
const MAX_ANCESTORS: usize = 256;

#[derive(Debug)]
pub(crate) struct Container {
    /// Its first process.
    pub(crate) process: ProcessId,
    pub(crate) record: Record,
    /// It may have GPUs, but we may not see which.
    pub(crate) is_opaque: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Containers {
    pub(crate) all: Vec<Container>,
    /// Each of these gives a place in `all`.
    by_namespace: HashMap<u64, usize>,
    by_id: HashMap<String, usize>,
    by_pid: HashMap<u32, usize>,
    /// The first processes of those whose record says that they have the driver and no GPU.
    driver_only: HashSet<ProcessId>,
    /// Those that were found by their roots, with or without GPUs.
    unrecorded: Vec<(ProcessId, Record)>,
}

impl Containers {
    pub(crate) fn find(host: &Host, proc: &Proc) -> io::Result<Self> {
        let found = Self::search(host, proc)?;
        // One that has started during the search has its record by now.
        match found.all.iter().any(|container| container.is_opaque) {
            true => Self::search(host, proc),
            false => Ok(found),
        }
    }

    fn search(host: &Host, proc: &Proc) -> io::Result<Self> {
        let hosts = match if_allowed(proc.namespace(1, "mnt"))? {
            Some(namespace) => Some(namespace),
            None => proc.namespace(proc.this_process()?.id.pid, "mnt")?,
        };
        let mut found = Self::default();
        let records = grants::current(host, proc)?;
        let (reserved, running): (Vec<_>, Vec<_>) = records
            .into_iter()
            .partition(|(_, record)| record.is_reservation);
        for (process, mut record) in running {
            if record.nodes.is_empty() {
                found.driver_only.insert(process);
                continue;
            }
            if record.container_id.is_none() {
                record.container_id = id_in_cgroups(proc, process.pid)?;
            }
            let namespace = if_allowed(proc.namespace(process.pid, "mnt"))?;
            found.add(process, record, namespace.filter(|_| namespace != hosts));
        }
        for (process, record) in reserved {
            // `runc run` lives as long as its container, which has a record of its own by now.
            let own = (record.container_id.as_ref()).and_then(|id| found.by_id.get(id));
            if own.is_none_or(|place| found.all[*place].record.nodes != record.nodes) {
                found.add(process, record, None);
            }
        }

        let (mut namespaces, mut closed) = (BTreeMap::<u64, Vec<u32>>::new(), Vec::new());
        for pid in proc.pids()? {
            match proc.namespace(pid, "mnt") {
                Ok(Some(namespace))
                    if Some(namespace) != hosts && !found.by_namespace.contains_key(&namespace) =>
                {
                    namespaces.entry(namespace).or_default().push(pid);
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => closed.push(pid),
                other => drop(other?),
            }
        }
        let hosts_files = HostFiles::of(host)?;
        for (namespace, pids) in namespaces {
            found.look_into(proc, namespace, &pids, hosts_files)?;
        }
        found.read_mounts(proc, &closed)?;
        Ok(found)
    }

    fn add(
        &mut self,
        process: ProcessId,
        record: Record,
        namespace: Option<u64>,
    ) -> &mut Container {
        let place = self.all.len();
        self.by_pid.insert(process.pid, place);
        self.by_namespace
            .extend(namespace.map(|namespace| (namespace, place)));
        self.by_id
            .extend(record.container_id.clone().map(|id| (id, place)));
        self.all.push(Container {
            process,
            record,
            is_opaque: false,
        });
        &mut self.all[place]
    }

    /// Adds the container of this mount namespace, if it is one and has GPUs.
    fn look_into(
        &mut self,
        proc: &Proc,
        namespace: u64,
        pids: &[u32],
        hosts_files: HostFiles,
    ) -> io::Result<()> {
        let Some(first) = earliest(proc, pids)? else {
            return Ok(());
        };
        let nodes = match hosts_files.nodes_in_root(proc, pids) {
            // Not even root may enter a rootless engine's FUSE mount. But such an engine has to
            // mount each node.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let nodes = Mounts::of(proc, first.pid)?.nodes;
                if nodes.is_empty() && !proc.is_rootless(first.pid)? {
                    let id = id_in_cgroups(proc, first.pid)?;
                    self.add(first, Record::new(Scope::Unknown, nodes, id), None)
                        .is_opaque = true;
                    return Ok(());
                }
                nodes
            }
            Ok(Some(nodes)) => nodes,
            other => return other.map(drop),
        };
        if nodes.is_empty() {
            if !self.driver_only.contains(&first) {
                self.unrecorded
                    .push((first, Record::new(Scope::Unknown, nodes, None)));
            }
            return Ok(());
        }
        let id = id_in_cgroups(proc, first.pid)?;
        // A container may make mount namespaces of its own, as a browser's sandbox does.
        let known = id.as_ref().and_then(|id| self.by_id.get(id)).copied();
        // A user's record can have any id, so it does not speak for one of root's containers.
        let is_users = known
            .map(|place| proc.is_rootless(self.all[place].process.pid))
            .transpose()?;
        let is_same = is_users != Some(true) || proc.is_rootless(first.pid)?;
        match known.filter(|_| is_same) {
            Some(place) => drop(self.by_namespace.insert(namespace, place)),
            None => {
                let record = Record {
                    request: request(proc, first.pid)?,
                    ..Record::new(Scope::Unknown, nodes, id)
                };
                self.unrecorded.push((first, record.clone()));
                self.add(first, record, Some(namespace));
            }
        }
        Ok(())
    }

    /// Adds the containers of processes that this one may not look into.
    fn read_mounts(&mut self, proc: &Proc, pids: &[u32]) -> io::Result<()> {
        let mut groups = BTreeMap::<_, Vec<u32>>::new();
        for pid in pids {
            let key = match id_in_cgroups(proc, *pid)? {
                Some(id) if self.by_id.contains_key(&id) => continue,
                Some(id) => (Some(id), String::new()),
                // LXC and ctr name cgroups otherwise, and rootless engines may have none.
                None if proc.is_nested(*pid)? || proc.is_rootless(*pid)? => {
                    (None, Mounts::of(proc, *pid)?.first)
                }
                None => continue,
            };
            groups.entry(key).or_default().push(*pid);
        }
        for ((id, _), pids) in groups {
            let is_recorded = pids.iter().any(|pid| self.by_pid.contains_key(pid));
            let Some(first) = earliest(proc, &pids)?.filter(|_| !is_recorded) else {
                continue;
            };
            let Mounts {
                nodes, has_driver, ..
            } = Mounts::of(proc, first.pid)?;
            // Root's engines need not mount the nodes. Where they do, only the container's
            // environment tells whether it has named them.
            let is_opaque =
                has_driver && !self.driver_only.contains(&first) && !proc.is_rootless(first.pid)?;
            if is_opaque || !nodes.is_empty() {
                self.add(first, Record::new(Scope::Unknown, nodes, id), None)
                    .is_opaque = is_opaque;
            }
        }
        Ok(())
    }

    /// Writes the missing records, for the users who may not look into those containers. One that
    /// cannot be written leaves them with their warning.
    pub(crate) fn record_the_rest(&self, proc: &Proc) -> io::Result<()> {
        if self.unrecorded.is_empty() {
            return Ok(());
        }
        // One that has started since has a better record of its own.
        let recorded = grants::current(&Host::here(), proc)?;
        for (process, record) in &self.unrecorded {
            if !recorded.contains_key(process)
                && (!record.nodes.is_empty() || Mounts::of(proc, process.pid)?.has_driver)
            {
                let _ = record.write(*process);
            }
        }
        Ok(())
    }

    /// The place of the container that a process is in.
    pub(crate) fn of_process(&self, proc: &Proc, pid: u32) -> io::Result<Option<usize>> {
        let namespace = if_allowed(proc.namespace(pid, "mnt"))?;
        if let Some(place) = namespace.and_then(|namespace| self.by_namespace.get(&namespace)) {
            return Ok(Some(*place));
        }
        let cgroups = proc.read(pid, "cgroup")?.unwrap_or_default();
        if let Some(place) = cgroups::container_id(&cgroups).and_then(|id| self.by_id.get(id)) {
            return Ok(Some(*place));
        }
        let mut ancestor = pid;
        for _ in 0..MAX_ANCESTORS {
            if let Some(place) = self.by_pid.get(&ancestor) {
                return Ok(Some(*place));
            }
            match proc.process(ancestor)? {
                Some(process) if process.parent > 1 => ancestor = process.parent,
                _ => break,
            }
        }
        // What `exec` starts in a container does not descend from its first process.
        let mut ids = self.by_id.iter().filter(|_| namespace.is_none());
        Ok(ids
            .find(|(id, _)| cgroups::has_name(&cgroups, id))
            .map(|(_, place)| *place))
    }
}

fn earliest(proc: &Proc, pids: &[u32]) -> io::Result<Option<ProcessId>> {
    let processes = pids.iter().filter_map(|pid| proc.process(*pid).transpose());
    let processes = processes.collect::<io::Result<Vec<_>>>()?;
    Ok(processes.into_iter().map(|process| process.id).min())
}
