//! The one planner: from an inventory and chosen devices to what a container is given.

use std::path::{Path, PathBuf};

use crate::capability::Capabilities;
use crate::edits::{DeviceNode, Edits, Mount};
use crate::inventory::{DriverFile, FileKind, Inventory, Node, Roots};
use crate::memory::MEMORY_HOOK;
use crate::problem::closest;
use crate::request::VISIBLE_DEVICES;
use crate::rootfs::{CudaCompat, RootfsEdits, own_hook};
use crate::select::Device;
use crate::{Problem, Result};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Plan {
    /// For the low-level runtime to apply.
    pub edits: Edits,
    /// For our hook, once the mounts are there.
    pub rootfs: RootfsEdits,
    /// The PCI addresses of the chosen GPUs, which name their directories in /proc.
    pub bus_ids: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PlanOptions {
    /// The legacy routes narrow this to what the container asks for.
    pub capabilities: Capabilities,
    pub steps: Steps,
    pub sockets: bool,
    pub firmware: bool,
    /// Give the process the groups that own its device nodes.
    pub additional_gids: bool,
}

/// The parts of the hook, which NVIDIA's toolkit has as separate hooks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Steps {
    pub links: bool,
    pub cuda_compat: bool,
    pub linker_cache: bool,
    pub freeze_device_nodes: bool,
    pub application_profile: bool,
    /// This one is a hook of its own, since it must run on the host.
    pub memory_limits: bool,
}

impl Default for PlanOptions {
    fn default() -> Self {
        Self {
            capabilities: Capabilities::WHOLE_DRIVER,
            steps: Steps::ALL,
            sockets: true,
            firmware: true,
            additional_gids: true,
        }
    }
}

impl PlanOptions {
    /// Applies one of `nvidia-ctk cdi generate --feature-flag`.
    pub fn set_feature(&mut self, name: &str) -> Result<()> {
        const KNOWN: [&str; 4] = [
            "disable-ipc-discoverer",
            "no-additional-gids-for-device-nodes",
            "disable-nvsandboxutils",
            "disable-multiple-csv-devices",
        ];
        match name {
            "disable-ipc-discoverer" => self.sockets = false,
            "no-additional-gids-for-device-nodes" => self.additional_gids = false,
            // The others switch off features that gpukit does not have.
            _ if KNOWN.contains(&name) => {}
            _ => return Err(unsupported("feature flag", name, &KNOWN)),
        }
        Ok(())
    }
}

impl Steps {
    pub const ALL: Self = Self {
        links: true,
        cuda_compat: true,
        linker_cache: true,
        freeze_device_nodes: true,
        application_profile: true,
        memory_limits: true,
    };

    /// Switches a step by the name of NVIDIA's hook for it, or by `all`.
    pub fn switch(&mut self, name: &str, on: bool) -> Result<()> {
        let steps = [
            ("create-symlinks", &mut self.links),
            ("enable-cuda-compat", &mut self.cuda_compat),
            ("update-ldcache", &mut self.linker_cache),
            (
                "disable-device-node-modification",
                &mut self.freeze_device_nodes,
            ),
            ("update-application-profile", &mut self.application_profile),
            (MEMORY_HOOK, &mut self.memory_limits),
        ];
        let names = steps.each_ref().map(|(name, _)| *name);
        // No spec of ours has the `chmod` hook, so only switching it off can be honoured.
        if !(names.contains(&name) || name == "all" || (name == "chmod" && !on)) {
            return Err(unsupported("hook", name, &names));
        }
        for (_, step) in steps
            .into_iter()
            .filter(|(step, _)| name == *step || name == "all")
        {
            *step = on;
        }
        Ok(())
    }
}

fn unsupported(what: &str, name: &str, known: &[&str]) -> Problem {
    let remedy = match closest(name, known.iter().copied()) {
        Some(meant) => format!("write {meant}"),
        None => format!("remove it; the supported ones are {}", known.join(", ")),
    };
    Problem::invalid(format!("the {what} {name:?} is not supported"), remedy)
}

impl Plan {
    /// The driver, and `devices`.
    pub fn new(inventory: &Inventory, devices: &[Device<'_>], options: &PlanOptions) -> Self {
        let mut plan = Self::for_driver(inventory, devices, options);
        for device in devices {
            plan.add_device(&inventory.driver.roots, *device, options);
        }
        // On Jetson even CUDA needs a group, which a process loses when it changes its user.
        if !inventory.driver.platform.is_ordinary() {
            plan.edits.open_to_others();
        }
        plan
    }

    /// What `devices` share: files and control nodes, but no GPU.
    pub fn for_driver(
        inventory: &Inventory,
        devices: &[Device<'_>],
        options: &PlanOptions,
    ) -> Self {
        let (driver, steps) = (&inventory.driver, options.steps);
        let mut plan = Self::default();
        let mut libcuda_directories = Vec::new();
        for file in driver.files.iter().filter(|file| is_wanted(file, options)) {
            plan.add_file(&driver.roots, file, steps);
            if file.is_libcuda() {
                libcuda_directories.extend(file.path.parent().map(Path::to_string_lossy));
            }
        }
        let nodes = driver
            .control_nodes
            .iter()
            .filter(|node| is_wanted_node(node, options));
        plan.add_nodes(&driver.roots, nodes, options);

        let compat = steps.cuda_compat
            && !libcuda_directories.is_empty()
            && devices
                .iter()
                .all(|device| device.gpu.supports_cuda_compat());
        let compat_directory = driver.compat_directory.clone().filter(|_| compat);
        plan.rootfs.cuda_compat = compat_directory.map(|directory| CudaCompat {
            directory,
            host_cuda_version: driver.cuda_version.clone(),
        });
        // These steps rely on the version in each library's name, and on a node for each GPU.
        if driver.platform.is_ordinary() {
            plan.rootfs.driver_version = Some(driver.version.clone());
            plan.rootfs.freeze_device_nodes = steps.freeze_device_nodes;
            plan.rootfs.application_profile =
                steps.application_profile && options.capabilities.overlaps(Capabilities::RENDERING);
        }
        if !libcuda_directories.is_empty() {
            plan.edits.env.push(format!(
                "NVIDIA_CTK_LIBCUDA_DIR={}",
                libcuda_directories.join(":")
            ));
        }
        plan
    }

    pub fn add_device(&mut self, roots: &Roots, device: Device<'_>, options: &PlanOptions) {
        let Device { gpu, mig } = device;
        self.bus_ids.push(gpu.pci_bus_id.clone());
        self.add_nodes(roots, gpu.nodes(), options);
        self.add_nodes(roots, mig.iter().flat_map(|mig| &mig.nodes), options);
        let renders = mig.is_none_or(|mig| mig.profile.contains("gfx"));
        if renders && options.capabilities.overlaps(Capabilities::RENDERING) {
            self.add_nodes(roots, &gpu.drm_nodes, options);
            if options.steps.links {
                self.rootfs.links.extend(gpu.drm_links.iter().cloned());
            }
        }
    }

    pub fn add_nodes<'a>(
        &mut self,
        roots: &Roots,
        nodes: impl IntoIterator<Item = &'a Node>,
        options: &PlanOptions,
    ) {
        for node in nodes {
            let node = device_node(node, roots);
            if options.additional_gids {
                self.edits.additional_gids.extend(node.needed_group());
            }
            self.edits.device_nodes.push(node);
        }
    }

    /// Stops another NVIDIA runtime, to which we may hand over, from serving the request again.
    pub fn mark_served(&mut self) {
        self.edits.env.push(format!("{VISIBLE_DEVICES}=void"));
    }

    /// The whole plan as edits. The work inside the root becomes a call of `hook`, the path of
    /// `gpukit-runtime`.
    pub fn into_edits(self, hook: PathBuf, extra_args: &[String]) -> Edits {
        let Self {
            mut edits,
            mut rootfs,
            ..
        } = self;
        rootfs.links.sort_unstable();
        rootfs.links.dedup();
        let version_only = RootfsEdits {
            driver_version: rootfs.driver_version.clone(),
            ..RootfsEdits::default()
        };
        if rootfs != version_only {
            let args = [&rootfs.hook_args(), extra_args].concat();
            edits.hooks.push(own_hook("createContainer", hook, args));
        }
        edits.tidy();
        edits
    }

    fn add_file(&mut self, roots: &Roots, file: &DriverFile, steps: Steps) {
        self.edits.mounts.push(Mount::read_only(
            roots.file_on_host(&file.source),
            file.path.clone(),
        ));
        if steps.links {
            self.rootfs.links.extend(file.links.iter().cloned());
        }
        let searched = match file.kind {
            FileKind::Library | FileKind::Library32 | FileKind::PlatformLibrary => {
                file.path.parent()
            }
            FileKind::LibraryDirectory => Some(&*file.path),
            _ => None,
        };
        let directories = &mut self.rootfs.library_directories;
        if let Some(directory) = searched
            && steps.linker_cache
            && !directories.iter().any(|known| known == directory)
        {
            directories.push(directory.to_owned());
        }
    }
}

fn device_node(node: &Node, roots: &Roots) -> DeviceNode {
    DeviceNode {
        path: node.path.clone(),
        host_path: Some(roots.node_on_host(&node.path)).filter(|host| *host != node.path),
        kind: Some("c".to_owned()),
        major: Some(node.major),
        minor: Some(node.minor),
        file_mode: Some(node.mode),
        permissions: Some("rwm".to_owned()),
        uid: None,
        gid: Some(node.gid).filter(|gid| *gid != 0),
    }
}

fn is_wanted(file: &DriverFile, options: &PlanOptions) -> bool {
    options.capabilities.overlaps(file.capabilities)
        && match file.kind {
            FileKind::Library32 => options.capabilities.overlaps(Capabilities::COMPAT32),
            FileKind::Firmware => options.firmware,
            _ => true,
        }
}

fn is_wanted_node(node: &Node, options: &PlanOptions) -> bool {
    match node.path.file_name().and_then(|name| name.to_str()) {
        Some("nvidia-modeset") => options.capabilities.overlaps(Capabilities::DISPLAY),
        Some("nvidia-uvm" | "nvidia-uvm-tools") => options
            .capabilities
            .overlaps(Capabilities::COMPUTE.with(Capabilities::VIDEO)),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture;

    fn plan(inventory: &Inventory, name: &str, capabilities: &str) -> Plan {
        let capabilities = Capabilities::parse(capabilities).unwrap();
        let devices = inventory.select(&[name.to_owned()]).unwrap();
        Plan::new(
            inventory,
            &devices,
            &PlanOptions {
                capabilities,
                ..PlanOptions::default()
            },
        )
    }

    fn paths(plan: &Plan) -> String {
        let nodes = plan.edits.device_nodes.iter().map(|node| &node.path);
        let paths = plan
            .edits
            .mounts
            .iter()
            .map(|mount| &mount.container_path)
            .chain(nodes);
        paths
            .map(|path| path.to_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn capabilities_choose_files_and_nodes() {
        let inventory = fixture::inventory();
        for (name, capabilities, expected) in [
            (
                "0",
                "utility",
                "/usr/bin/nvidia-smi /dev/nvidiactl /dev/nvidia7",
            ),
            (
                "0",
                "compute,compat32,graphics",
                "/usr/lib64/libcuda.so.550.54.15 /usr/lib/libcuda.so.550.54.15 /dev/nvidiactl \
                 /dev/nvidia-uvm /dev/nvidia7 /dev/dri/card7",
            ),
            (
                "1:1",
                "graphics",
                "/dev/nvidiactl /dev/nvidia6 /dev/nvidia-caps/nvidia-cap21",
            ),
            ("none", "display", "/dev/nvidiactl /dev/nvidia-modeset"),
        ] {
            assert_eq!(paths(&plan(&inventory, name, capabilities)), expected);
        }
    }

    #[test]
    fn a_consumer_gpu_gets_no_cuda_compat() {
        let mut inventory = fixture::inventory();
        inventory.gpus[0].brand = "GeForce".into();
        assert_eq!(plan(&inventory, "all", "all").rootfs.cuda_compat, None);
        assert!(plan(&inventory, "1", "all").rootfs.cuda_compat.is_some());
    }

    #[test]
    fn there_is_one_hook_and_it_has_its_own_environment() {
        let edits = plan(&fixture::inventory(), "all", "all").into_edits("/bin/hook".into(), &[]);
        let [hook] = &edits.hooks[..] else {
            panic!("{:?}", edits.hooks)
        };
        assert!(!hook.env.is_empty());
        assert_eq!(edits.additional_gids, [44]);
        assert!(
            edits
                .mounts
                .iter()
                .all(|mount| mount.host_path.starts_with("/driver"))
        );
        assert!(edits.mounts.iter().all(|mount| mount.has_option("ro")));
    }
}
