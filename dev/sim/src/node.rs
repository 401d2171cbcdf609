//! The description of a node.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Driver, Gpu, Layout, Link, Simulation};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Module {
    Nvidia,
    Uvm,
    Modeset,
}

impl Module {
    pub const ALL: [Self; 3] = [Self::Nvidia, Self::Uvm, Self::Modeset];

    /// As in `/sys/module`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nvidia => "nvidia",
            Self::Uvm => "nvidia_uvm",
            Self::Modeset => "nvidia_modeset",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nvml {
    Sound,
    /// Each start takes this long.
    Slow(Duration),
    /// Every call blocks, until the node is changed.
    Hung,
    /// The functions that NVML 13.0 deprecates are gone.
    WithoutDeprecated,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Platform {
    Linux,
    Wsl2,
    /// Xavier under `nvgpu`, without NVML.
    JetPack5,
    /// Orin under `nvgpu`.
    JetPack6,
    /// Thor under the `nvidia` module.
    JetPack7,
}

/// What becomes of a call that changes a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Failure,
    /// It takes effect, and then the caller and its parent are killed.
    Kill,
}

/// The default is a sound node: eight GPUs, and a loaded driver installed on the host.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub platform: Platform,
    pub driver: Driver,
    /// The loaded modules. The stand-in `modprobe` loads others, in the version of `driver`.
    pub modules: Vec<Module>,
    /// The version of the loaded modules.
    pub module_version: String,
    /// The directory whose `dev/` holds the device nodes.
    pub dev_root: PathBuf,
    /// Whether `/dev/nvidia*` exist. DRM nodes always do, as the kernel makes them.
    pub device_nodes: bool,
    /// The module parameter of that name, as `/proc/driver/nvidia/params` shows it.
    pub modify_device_files: bool,
    pub uvm_major: u32,
    pub caps_major: u32,
    /// In NVML's order.
    pub gpus: Vec<Gpu>,
    pub nvswitches: u32,
    pub nvml: Nvml,
    /// With the number of the call, as [`Simulation::changes`] counts them.
    pub mishap: Option<(u32, Mishap)>,
}

impl Default for Node {
    fn default() -> Self {
        let driver = Driver::default();
        Self {
            platform: Platform::Linux,
            module_version: driver.version.clone(),
            driver,
            modules: Module::ALL.into(),
            dev_root: "/".into(),
            device_nodes: true,
            modify_device_files: true,
            uvm_major: 510,
            caps_major: 508,
            gpus: (0..8).map(Gpu::new).collect(),
            nvswitches: 0,
            nvml: Nvml::Sound,
            mishap: None,
        }
    }
}

impl Node {
    /// A sound node of that platform. Only an ordinary one has more than one GPU.
    pub fn on(platform: Platform) -> Self {
        let integrated = |name: &str, compute_capability| Gpu {
            name: name.into(),
            compute_capability,
            minor: 0,
            bus_id: "0000:01:00.0".into(),
            mig_capable: false,
            ..Gpu::new(0)
        };
        let (version, modules, gpu) = match platform {
            Platform::Linux => return Self::default(),
            Platform::Wsl2 => ("560.94", &[][..], Gpu::geforce(0)),
            Platform::JetPack5 => ("35.4.1", &[][..], integrated("Xavier", (7, 2))),
            Platform::JetPack6 => (
                "540.4.0",
                &[Module::Nvidia, Module::Modeset][..],
                integrated("Orin (nvgpu)", (8, 7)),
            ),
            Platform::JetPack7 => (
                "580.00",
                &Module::ALL[..],
                integrated("NVIDIA Thor", (11, 0)),
            ),
        };
        Self {
            platform,
            modules: modules.into(),
            gpus: vec![gpu],
            ..Self::default().with_version(version)
        }
    }

    /// Makes the sandbox this node. It panics outside a sandbox, and if there is a node already.
    pub fn install(self) -> Simulation {
        Simulation::start(self)
    }

    /// Makes any change in the middle of a chain of calls.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn with_gpus(self, count: u32) -> Self {
        Self {
            gpus: (0..count).map(Gpu::new).collect(),
            ..self
        }
    }

    /// `model` is such as [`Gpu::h100`].
    pub fn with_models(self, count: u32, model: fn(u32) -> Gpu) -> Self {
        self.with(|node| node.gpus = (0..count).map(model).collect())
    }

    pub fn with_layout(self, layout: Layout) -> Self {
        self.with(|node| node.driver.layout = layout)
    }

    /// See [`Driver::runs_kernels`].
    pub fn with_cuda(self) -> Self {
        self.with(|node| node.driver.runs_kernels = true)
    }

    /// Sets the version of both the files and the modules.
    pub fn with_version(self, version: &str) -> Self {
        self.with(|node| node.upgrade(version))
    }

    /// Uses NVIDIA's own files, from the directory that `testbed/get driver` made.
    pub fn with_real_driver(mut self, unpacked: impl AsRef<Path>) -> Self {
        self.driver.files = crate::Files::Real(unpacked.as_ref().into());
        self.with_version(&crate::packaged::version(unpacked.as_ref()))
    }

    /// Puts the driver and its device nodes where the GPU Operator's driver container does.
    pub fn with_driver_container(mut self) -> Self {
        self.driver.root = "/run/nvidia/driver".into();
        Self {
            dev_root: self.driver.root.clone(),
            ..self
        }
    }

    /// See [`Gpu::set_mig`].
    pub fn with_mig(self, index: usize, slices: &[u32]) -> Self {
        self.with(|node| node.gpus[index].set_mig(slices))
    }

    /// Bridges GPUs 0 and 1, 2 and 3, and so on, with twelve links each.
    pub fn with_nvlink_pairs(mut self) -> Self {
        let paired = self.gpus.len() & !1;
        for (index, gpu) in self.gpus[..paired].iter_mut().enumerate() {
            gpu.nvlinks = vec![Link::Gpu(index ^ 1); 12];
        }
        self
    }

    /// Joins every GPU to six NVSwitches, with two links to each.
    pub fn with_nvswitches(mut self) -> Self {
        for gpu in &mut self.gpus {
            gpu.nvlinks = (0..12).map(|link| Link::Switch(link / 2)).collect();
        }
        Self {
            nvswitches: 6,
            ..self
        }
    }

    /// Changes both the files and the modules. Set `driver.version` alone for a mismatch.
    pub fn upgrade(&mut self, version: &str) {
        self.driver.version = version.into();
        self.module_version = version.into();
    }
}
