//! The driver's device nodes, by the numbers that the kernel has for them now.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use gpukit_model::beneath;
use gpukit_model::inventory::{Node, Roots};
use gpukit_node::devices::{self, CHAR_LINKS};
use gpukit_node::extras::CAPS_FOLDER;
use gpukit_node::fingerprint::{Fingerprint, Look};
use gpukit_node::kernel::{self, Majors, MigMinors};

use crate::host::Host;

/// Reserved for NVIDIA in the kernel's list of devices.
const GPU_MAJOR: u32 = 195;

/// Works out nodes, and makes the missing ones if asked to.
#[derive(Debug)]
pub struct Nodes {
    roots: Roots,
    host: Host,
    create: bool,
    majors: Majors,
    mig_minors: MigMinors,
    /// From the module's parameters, by which a site restricts its GPUs to a group.
    mode: u32,
    gid: u32,
    paths: BTreeSet<PathBuf>,
    warnings: Vec<String>,
}

impl Nodes {
    pub fn new(roots: &Roots, host: &Host, create: bool) -> Self {
        let params = kernel::read(kernel::PROC_PARAMS);
        Self {
            roots: roots.clone(),
            host: host.clone(),
            create,
            majors: Majors::read(),
            mig_minors: MigMinors::read(),
            mode: kernel::number_field(&params, "DeviceFileMode").unwrap_or(0o666) & 0o777,
            gid: kernel::number_field(&params, "DeviceFileGID").unwrap_or(0),
            paths: BTreeSet::new(),
            warnings: Vec::new(),
        }
    }

    /// The control nodes to give to containers.
    pub fn control(&mut self) -> Vec<Node> {
        let mut nodes = self.all_control();
        // Few programs need this one, and a rootless engine fails on a node that it cannot bind.
        let exists = |node: &Node| devices::present(&self.roots.dev_root, node).is_some();
        nodes.retain(|node| !node.path.ends_with("nvidia-modeset") || exists(node));
        nodes
    }

    pub fn all_control(&mut self) -> Vec<Node> {
        let mut nodes = vec![
            self.of_gpu_major("nvidiactl", 255),
            self.of_gpu_major("nvidia-modeset", 254),
        ];
        // A node left from before a reload may by now be some other driver's major.
        if let Some(major) = self.majors.get("nvidia-uvm") {
            for (name, minor) in [("nvidia-uvm", 0), ("nvidia-uvm-tools", 1)] {
                let path = Path::new("/dev").join(name);
                nodes.push(self.settle(Node {
                    path,
                    major,
                    minor,
                    mode: 0o666,
                    gid: 0,
                }));
            }
        }
        nodes
    }

    /// Every node that the driver may come to have, whatever MIG instances are made.
    pub fn all_possible(&mut self) -> Vec<Node> {
        let gpus = self.gpus_in_proc();
        let prefixes: Vec<_> = gpus
            .iter()
            .map(|gpu| format!("gpu{}/", gpu.minor))
            .collect();
        let possible =
            |name: &str| !name.starts_with("gpu") || prefixes.iter().any(|p| name.starts_with(p));
        let major = self.majors.get("nvidia-caps");
        let capabilities = self.mig_minors.all().filter(|(name, _)| possible(name));
        let capabilities =
            capabilities.filter_map(|(_, minor)| Some(capability_node(major?, minor, 0o444)));
        [capabilities.collect(), self.all_control(), gpus].concat()
    }

    /// The GPUs that the kernel module lists.
    pub(crate) fn gpus_in_proc(&mut self) -> Vec<Node> {
        let minor = |gpu: &PathBuf| {
            kernel::number_field(&kernel::read(gpu.join("information")), "Device Minor")
        };
        let minors: Vec<_> = kernel::list(kernel::PROC_GPUS)
            .iter()
            .filter_map(minor)
            .collect();
        minors.into_iter().map(|minor| self.gpu(minor)).collect()
    }

    pub fn gpu(&mut self, minor: u32) -> Node {
        self.of_gpu_major(&format!("nvidia{minor}"), minor)
    }

    /// `name` is `config` or `monitor`.
    pub(crate) fn mig_control(&mut self, name: &str) -> Option<Node> {
        self.capability(name, &format!("mig/{name}"))
    }

    /// `instance` is like `gi1` or `gi1/ci0`.
    pub(crate) fn mig_instance(&mut self, gpu_minor: u32, instance: &str) -> Option<Node> {
        let listed_as = format!("gpu{gpu_minor}/{instance}/access");
        let node = self.capability(&listed_as, &format!("gpu{gpu_minor}/mig/{instance}/access"));
        if node.is_none() {
            self.warnings
                .push(format!("{} does not list {listed_as}", kernel::MIG_MINORS));
        }
        node
    }

    /// A node that is not ours to make.
    pub(crate) fn foreign(&mut self, path: PathBuf) -> Option<Node> {
        self.paths.insert(path.clone());
        let node = devices::existing(&self.roots.dev_root, path)?;
        self.link(&node);
        Some(node)
    }

    /// Watches the nodes as they are now that all are made, and returns warnings.
    pub(crate) fn finish(mut self, fingerprint: &mut Fingerprint) -> Vec<String> {
        self.paths
            .extend(["/dev/dri", CAPS_FOLDER].map(PathBuf::from));
        for path in &self.paths {
            fingerprint.watch(Look::Identity, beneath(&self.roots.dev_root, path));
        }
        self.warnings
    }

    fn capability(&mut self, listed_as: &str, described_in: &str) -> Option<Node> {
        let description = kernel::read(Path::new(kernel::PROC_CAPABILITIES).join(described_in));
        let minor = kernel::number_field(&description, "DeviceFileMinor")
            .or_else(|| self.mig_minors.get(listed_as))?;
        let usual_mode = if listed_as == "config" { 0o400 } else { 0o444 };
        let mode =
            kernel::number_field(&description, "DeviceFileMode").unwrap_or(usual_mode) & 0o777;
        Some(self.settle(capability_node(
            self.majors.get("nvidia-caps")?,
            minor,
            mode,
        )))
    }

    fn of_gpu_major(&mut self, name: &str, minor: u32) -> Node {
        let (path, major) = (
            Path::new("/dev").join(name),
            self.majors.gpus().unwrap_or(GPU_MAJOR),
        );
        self.settle(Node {
            path,
            major,
            minor,
            mode: self.mode,
            gid: self.gid,
        })
    }

    /// A runtime that runs as root needs only the numbers, so a node that cannot be made stays in.
    fn settle(&mut self, wanted: Node) -> Node {
        if self.paths.insert(wanted.path.clone()) && self.create {
            let made = devices::ensure(&self.roots.dev_root, &wanted);
            if made.is_ok() {
                self.link(&wanted);
            }
            self.note(made.map(drop));
        }
        devices::present(&self.roots.dev_root, &wanted).unwrap_or(wanted)
    }

    fn link(&mut self, node: &Node) {
        if self.create {
            let (folder, target) = (
                self.host.seen(CHAR_LINKS),
                self.roots.node_on_host(&node.path),
            );
            self.note(devices::link_by_number(
                &folder, node.major, node.minor, &target,
            ));
        }
    }

    /// Lacking the right to change /dev is normal for a user, and for a pod.
    fn note(&mut self, result: io::Result<()>) {
        let expected = [ErrorKind::PermissionDenied, ErrorKind::ReadOnlyFilesystem];
        let error = result
            .err()
            .filter(|error| !expected.contains(&error.kind()));
        self.warnings.extend(error.map(|error| error.to_string()));
    }
}

fn capability_node(major: u32, minor: u32, mode: u32) -> Node {
    let path = Path::new(CAPS_FOLDER).join(format!("nvidia-cap{minor}"));
    Node {
        path,
        major,
        minor,
        mode,
        gid: 0,
    }
}
