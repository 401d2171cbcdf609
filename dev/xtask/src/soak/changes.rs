//! What changes underneath the containers, and our own record of where that leaves the node.

use std::fmt::{self, Display};

use fastrand::Rng;
use gpukit_e2e::{Files, Gpu, Module, Node, Simulation, install_product, run, sh};

pub(super) const SOCKET: &str = "/run/gpukit/api.sock";
pub(super) const GPUS: u32 = 8;
const VERSIONS: [&str; 3] = ["570.124.06", "575.57.08", "580.65.06"];
const RELEASES: [&str; 2] = ["/srv/one", "/srv/other"];
const RUNTIME: &str = "nvidia-container-runtime";
const PLUGIN: &str = "kubelet-device-plugins.nvidia";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Change {
    /// Another version's files, while the old module stays loaded.
    DriverFiles,
    /// The module is unloaded, and left for gpukit to load.
    DriverUnloaded,
    /// Files, module and nodes go.
    DriverGone,
    /// The module is loaded afresh. The GPUs have another order and other minors, and one may be
    /// missing.
    DriverReloaded,
    CdiSpec,
    SettingsByCommand,
    SettingsByApi,
    ToolkitUpgrade,
    /// After an upgrade, if none is left to take back.
    ToolkitRollback,
}

impl Change {
    pub(super) const ALL: [Self; 9] = [
        Self::CdiSpec,
        Self::ToolkitUpgrade,
        Self::DriverUnloaded,
        Self::DriverFiles,
        Self::DriverGone,
        Self::DriverReloaded,
        Self::SettingsByCommand,
        Self::ToolkitRollback,
        Self::SettingsByApi,
    ];

    /// A broken driver is soon fixed, since only a working one can give a wrong GPU.
    pub(super) fn choose(state: &State, rng: &mut Rng) -> Self {
        if state.driver.is_none() && rng.u8(..4) != 0 {
            return Self::DriverReloaded;
        }
        Self::ALL[rng.usize(..Self::ALL.len())]
    }

    pub(super) fn is_the_drivers(self) -> bool {
        matches!(
            self,
            Self::DriverFiles | Self::DriverUnloaded | Self::DriverGone | Self::DriverReloaded
        )
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Settings {
    pub(super) mode: &'static str,
    pub(super) accept_variable: bool,
    pub(super) accept_mounts: bool,
    pub(super) start_without_gpu: bool,
    /// These two only keep the agent busy.
    plugin: bool,
    time_slicing: bool,
}

impl Settings {
    const AT_REST: Self = Self {
        mode: "auto",
        accept_variable: true,
        accept_mounts: true,
        start_without_gpu: false,
        plugin: true,
        time_slicing: false,
    };

    fn choose(rng: &mut Rng) -> Self {
        Self {
            mode: ["auto", "auto", "auto", "jit-cdi", "legacy"][rng.usize(..5)],
            accept_variable: rng.u8(..4) != 0,
            accept_mounts: rng.u8(..4) != 0,
            start_without_gpu: rng.bool(),
            plugin: rng.u8(..4) != 0,
            time_slicing: rng.bool(),
        }
    }

    fn set(self, flags: &str) {
        let policy = ["refuse", "start-without-gpu"][usize::from(self.start_without_gpu)];
        let sharing = ["none", "time-slicing"][usize::from(self.time_slicing)];
        sh(&format!(
            "gpukit {flags} set {RUNTIME}.mode={} {RUNTIME}.on-gpu-failure={policy} \
             {RUNTIME}.visible-devices-envvar-when-unprivileged={} \
             {RUNTIME}.visible-devices-as-volume-mounts={} \
             {PLUGIN}.enabled={} {PLUGIN}.device-sharing-strategy={sharing}",
            self.mode, self.accept_variable, self.accept_mounts, self.plugin
        ))
        .ok();
    }
}

/// All that decides what a container should get.
pub(super) struct State {
    /// The version of a driver that works, or will once it is loaded.
    pub(super) driver: Option<String>,
    /// In NVML's order.
    pub(super) gpus: Vec<Gpu>,
    pub(super) settings: Settings,
    /// The UUIDs that the CDI spec is sure to have, whenever the agent last renewed it.
    pub(super) spec: Option<Vec<String>>,
}

impl Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gpus = self.gpus.iter().map(|gpu| (&gpu.uuid[..8], gpu.minor));
        let (gpus, driver, settings) = (Vec::from_iter(gpus), &self.driver, self.settings);
        write!(f, "driver {driver:?}, minors {gpus:?}, {settings:?}")
    }
}

pub(super) struct World {
    node: Simulation,
    settings: Settings,
    spec: Option<Vec<String>>,
    release: usize,
    can_roll_back: bool,
}

impl World {
    pub(super) fn new() -> Self {
        install_product("/usr/bin");
        for release in RELEASES {
            install_product(release);
            sh(&format!(
                "echo {release} | tee -a {release}/gpukit {release}/gpukit-runtime"
            ))
            .ok();
        }
        sh("mkdir -p /var/lib/kubelet/device-plugins").ok();
        let mut world = Self {
            node: Node::default().with_gpus(GPUS).install(),
            settings: Settings::AT_REST,
            spec: None,
            release: 0,
            can_roll_back: false,
        };
        world.upgrade();
        world.settings.set("");
        world.can_roll_back = false;
        world
    }

    pub(super) fn state(&self) -> State {
        let driver = &self.node.driver;
        let matches = self.node.modules.is_empty() || self.node.module_version == driver.version;
        State {
            driver: (driver.files != Files::Absent && matches).then(|| driver.version.clone()),
            gpus: self.node.gpus.clone(),
            settings: self.settings,
            spec: self.spec.clone(),
        }
    }

    pub(super) fn make(&mut self, change: Change, rng: &mut Rng) {
        let version = VERSIONS[rng.usize(..VERSIONS.len())];
        match change {
            Change::DriverFiles => self.change_driver(|node| {
                // Were gpukit to load a module meanwhile, we could not know which.
                node.change(|node| {
                    if node.modules.is_empty() && node.driver.files != Files::Absent {
                        node.modules = Module::ALL.into();
                        node.module_version = node.driver.version.clone();
                    }
                    node.driver.version = version.into();
                });
            }),
            Change::DriverUnloaded => {
                self.change_driver(|node| node.change(|node| node.modules.clear()));
            }
            Change::DriverGone => self.remove_driver(),
            Change::DriverReloaded => {
                let current = self.node.driver.version.clone();
                self.reload(if rng.bool() { version } else { &current }, Some(rng));
            }
            Change::CdiSpec => self.write_spec(),
            Change::SettingsByCommand | Change::SettingsByApi => {
                self.settings = Settings::choose(rng);
                let by_api = (change == Change::SettingsByApi).then(|| format!("-s {SOCKET}"));
                self.settings.set(&by_api.unwrap_or_default());
            }
            Change::ToolkitUpgrade => self.upgrade(),
            Change::ToolkitRollback => {
                if !self.can_roll_back {
                    self.upgrade();
                }
                run("gpukit", &["rollback"]).ok();
                (self.release, self.can_roll_back) = (1 - self.release, false);
            }
        }
    }

    /// Brings the node to the one state in which its resources are counted.
    pub(super) fn rest(&mut self) {
        // The first failure leaves a file, which is then reused.
        self.remove_driver();
        run("gpukit", &["refresh"]).fails(&[]);
        self.reload(VERSIONS[0], None);
        self.write_spec();
        self.settings = Settings::AT_REST;
        self.settings.set("");
        self.upgrade();
    }

    fn change_driver(&mut self, change: impl FnOnce(&mut Simulation)) {
        let _held = self.node.hold_modprobe();
        change(&mut self.node);
    }

    fn remove_driver(&mut self) {
        self.change_driver(|node| {
            node.change(|node| {
                node.modules.clear();
                (node.driver.files, node.device_nodes) = (Files::Absent, false);
            });
        });
    }

    fn reload(&mut self, version: &str, shuffle: Option<&mut Rng>) {
        let mut gpus: Vec<_> = (0..GPUS).map(Gpu::new).collect();
        if let Some(rng) = shuffle {
            rng.shuffle(&mut gpus);
            (0..)
                .zip(&mut gpus)
                .for_each(|(minor, gpu)| gpu.minor = minor);
            rng.shuffle(&mut gpus);
            gpus.truncate(gpus.len() - usize::from(rng.u8(..4) == 0));
        }
        if let Some(listed) = &mut self.spec {
            listed.retain(|uuid| gpus.iter().any(|gpu| gpu.uuid == *uuid));
        }
        self.change_driver(|node| {
            node.change(|node| node.modules.clear());
            node.change(|node| {
                node.upgrade(version);
                (node.gpus, node.driver.files, node.device_nodes) = (gpus, Files::Generated, true);
            });
            node.change(|node| node.modules = Module::ALL.into());
        });
    }

    fn write_spec(&mut self) {
        let outcome = sh("nvidia-ctk cdi generate --output=/run/cdi/nvidia.yaml");
        if self.state().driver.is_some() {
            outcome.ok();
            self.spec = Some(self.node.gpus.iter().map(|gpu| gpu.uuid.clone()).collect());
        }
    }

    fn upgrade(&mut self) {
        (self.release, self.can_roll_back) = (1 - self.release, true);
        let program = format!("{}/gpukit", RELEASES[self.release]);
        run(program, &["install", "--no-runtime-config"]).ok();
    }
}
