//! The driver's device nodes, by the numbers that the kernel has for them now.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use gpukit_linux::host::Host;
use gpukit_model::inventory::{Node, Roots};
use gpukit_model::{Result, beneath};
use gpukit_node::devices::{self, CHAR_LINKS};
use gpukit_node::extras::CAPS_DIRECTORY;
use gpukit_node::fingerprint::{Aspect, Fingerprint};
use gpukit_node::kernel::{self, Majors, MigMinors, Params};
use gpukit_node::lookup;
use gpukit_nvml::KernelGpu;

/// Reserved for NVIDIA in the kernel's list of devices.
const GPU_MAJOR: u32 = 195;
/// Only displays and profilers need these. One that is missing and cannot be made is left out, since
/// a runtime in a user namespace, as in an LXC guest, fails on a node that it cannot bind.
const OPTIONAL: [&str; 2] = ["nvidia-modeset", "nvidia-uvm-tools"];
pub const MAKE_CONTROL_NODES: &str =
    "run `sudo nvidia-ctk system create-device-nodes --control-devices`";

/// Works out which device nodes the driver needs, and makes the missing ones if asked to.
///
/// With `ModifyDeviceFiles: 0` in the module's parameters the administrator manages the nodes. Only
/// those of UVM are made then, and a device whose node is missing is withheld: no container gets it.
#[derive(Debug)]
pub struct Nodes {
    roots: Roots,
    host: Host,
    create: bool,
    majors: Majors,
    mig_minors: MigMinors,
    params: Params,
    paths: BTreeSet<PathBuf>,
    warnings: Vec<String>,
}

impl Nodes {
    pub fn new(roots: &Roots, host: &Host, create: bool) -> io::Result<Self> {
        Ok(Self {
            roots: roots.clone(),
            host: host.clone(),
            create,
            majors: Majors::read()?,
            mig_minors: MigMinors::read()?,
            params: Params::read()?,
            paths: BTreeSet::new(),
            warnings: Vec::new(),
        })
    }

    /// The control nodes to give to containers.
    pub fn control(&mut self) -> io::Result<Vec<Node>> {
        let mut nodes = Vec::new();
        for wanted in self.all_control() {
            let is_optional = OPTIONAL.iter().any(|name| wanted.path.ends_with(name));
            match self.ensure(&wanted)? {
                Some(node) => nodes.push(node),
                None if is_optional => {}
                None if self.may_make(&wanted) => nodes.push(wanted),
                None => self.warnings.push(format!(
                    "{} is missing or out of date, and ModifyDeviceFiles is 0; {MAKE_CONTROL_NODES}",
                    self.roots.node_on_host(&wanted.path).display()
                )),
            }
        }
        Ok(nodes)
    }

    /// The control nodes as they should be, whether or not they exist.
    pub fn all_control(&self) -> Vec<Node> {
        let mut nodes = vec![
            self.of_gpu_major("nvidiactl", 255),
            self.of_gpu_major("nvidia-modeset", 254),
        ];
        // The major is dynamic: that of a node from before a reload may now be another driver's.
        if let Some(major) = self.majors.get("nvidia-uvm") {
            for (name, minor) in [("nvidia-uvm", 0), ("nvidia-uvm-tools", 1)] {
                nodes.push(Node {
                    path: Path::new("/dev").join(name),
                    major,
                    minor,
                    mode: 0o666,
                    gid: 0,
                });
            }
        }
        nodes
    }

    /// Every node that the driver may come to have, whatever MIG instances are made.
    pub fn all_possible(&self) -> io::Result<Vec<Node>> {
        let minors = gpu_minors(gpukit_nvml::kernel_gpus(&[])?);
        let minors = minors
            .map_err(|problem| io::Error::other(problem.cause))?
            .into_iter();
        let gpus: Vec<_> = minors.map(|(_, minor)| self.gpu_node(minor)).collect();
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
        Ok([capabilities.collect(), self.all_control(), gpus].concat())
    }

    /// `None` if the GPU is withheld. A node that this process lacks the right to make is returned
    /// all the same, since a runtime that runs as root needs only its numbers.
    pub(crate) fn gpu(&mut self, minor: u32) -> io::Result<Option<Node>> {
        let wanted = self.gpu_node(minor);
        let node = self.ensure(&wanted)?;
        Ok(node.or(self.params.allow_making_nodes().then_some(wanted)))
    }

    /// `name` is `config` or `monitor`.
    pub(crate) fn mig_control(&mut self, name: &str) -> io::Result<Option<Node>> {
        self.capability(name, &format!("mig/{name}"))
    }

    /// `instance` is like `gi1` or `gi1/ci0`.
    pub(crate) fn mig_instance(
        &mut self,
        gpu_minor: u32,
        instance: &str,
    ) -> io::Result<Option<Node>> {
        let listed_as = format!("gpu{gpu_minor}/{instance}/access");
        let node = self.capability(&listed_as, &format!("gpu{gpu_minor}/mig/{instance}/access"))?;
        if node.is_none() && self.mig_minors.get(&listed_as).is_none() {
            self.warnings
                .push(format!("{} does not list {listed_as}", kernel::MIG_MINORS));
        }
        Ok(node)
    }

    /// A node that another program manages, if it exists.
    pub(crate) fn foreign(&mut self, path: PathBuf) -> io::Result<Option<Node>> {
        self.paths.insert(path.clone());
        let node = devices::existing(&self.roots.dev_root, path)?;
        Ok(node.inspect(|node| self.link(node)))
    }

    /// Adds the nodes to the fingerprint, now that all are made, and returns the warnings.
    pub(crate) fn finish(mut self, fingerprint: &mut Fingerprint) -> Vec<String> {
        self.paths
            .extend(["/dev/dri", CAPS_DIRECTORY].map(PathBuf::from));
        for path in &self.paths {
            fingerprint.watch(Aspect::Identity, beneath(&self.roots.dev_root, path));
        }
        // Allowing nodes to be made ends the withholding. Forbidding it has no effect until a node
        // is removed, which the loop above notices.
        if !self.params.allow_making_nodes() {
            fingerprint.watch(Aspect::Content, kernel::PROC_PARAMS);
        }
        self.warnings
    }

    fn capability(&mut self, listed_as: &str, described_in: &str) -> io::Result<Option<Node>> {
        let description = lookup::text(Path::new(kernel::PROC_CAPABILITIES).join(described_in))?;
        let number = |name| kernel::number_field(&description, name);
        let minor = number("DeviceFileMinor").or_else(|| self.mig_minors.get(listed_as));
        let (Some(major), Some(minor)) = (self.majors.get("nvidia-caps"), minor) else {
            return Ok(None);
        };
        let usual_mode = if listed_as == "config" { 0o400 } else { 0o444 };
        let mode = number("DeviceFileMode").unwrap_or(usual_mode) & 0o777;
        let wanted = capability_node(major, minor, mode);
        // Each capability has its own `DeviceFileModify`. While that is on, the driver's libraries
        // make the node when they need it, so a missing node does not withhold the device.
        let is_withheld =
            !self.params.allow_making_nodes() && number("DeviceFileModify") == Some(0);
        Ok(self.ensure(&wanted)?.or((!is_withheld).then_some(wanted)))
    }

    fn gpu_node(&self, minor: u32) -> Node {
        self.of_gpu_major(&format!("nvidia{minor}"), minor)
    }

    /// An administrator restricts the GPUs by the mode and the group in the module's parameters.
    fn of_gpu_major(&self, name: &str, minor: u32) -> Node {
        Node {
            path: Path::new("/dev").join(name),
            major: self.majors.gpus().unwrap_or(GPU_MAJOR),
            minor,
            mode: self.params.number("DeviceFileMode").unwrap_or(0o666) & 0o777,
            gid: self.params.number("DeviceFileGID").unwrap_or(0),
        }
    }

    /// `ModifyDeviceFiles` does not apply to UVM's nodes. The driver's libraries make them whenever
    /// they are needed, and they give access to no GPU.
    fn may_make(&self, node: &Node) -> bool {
        self.params.allow_making_nodes() || self.majors.get("nvidia-uvm") == Some(node.major)
    }

    /// Makes the node if that is allowed, and returns it if it then exists.
    fn ensure(&mut self, wanted: &Node) -> io::Result<Option<Node>> {
        let is_new = self.paths.insert(wanted.path.clone());
        if is_new && self.create && self.may_make(wanted) {
            self.note(devices::ensure(&self.roots.dev_root, wanted).map(drop));
        }
        let node = devices::present(&self.roots.dev_root, wanted)?;
        if is_new && node.is_some() {
            self.link(wanted);
        }
        Ok(node)
    }

    fn link(&mut self, node: &Node) {
        if self.create {
            let (directory, target) = (
                self.host.seen(CHAR_LINKS),
                self.roots.node_on_host(&node.path),
            );
            self.note(devices::link_by_number(
                &directory, node.major, node.minor, &target,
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

/// The PCI address and the minor of each GPU that the kernel module lists.
pub(crate) fn gpu_minors(gpus: Vec<KernelGpu>) -> Result<Vec<(String, u32)>> {
    let minors = gpus.into_iter().filter_map(|gpu| match gpu.unreadable {
        Some(problem) => Some(Err(problem)),
        None => Some(Ok((gpu.pci_bus_id, gpu.minor?))),
    });
    minors.collect()
}

fn capability_node(major: u32, minor: u32, mode: u32) -> Node {
    let path = Path::new(CAPS_DIRECTORY).join(format!("nvidia-cap{minor}"));
    Node {
        path,
        major,
        minor,
        mode,
        gid: 0,
    }
}
