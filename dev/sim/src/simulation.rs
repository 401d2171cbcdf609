//! A node that has been installed, and what can happen to it.

use std::fs;
use std::io::Write;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount, mount_bind};
use rustix::time::{ClockId, clock_gettime};

use crate::driver::run_ldconfig;
use crate::tree::{Entry, Tree};
use crate::{
    Files, MigDevice, Module, Node, Platform, STATE, changes, in_sandbox, jetson, kernel, must,
    nvml, wsl2,
};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// The installed node. It dereferences to its description: `node.gpus[0].uuid`.
pub struct Simulation {
    node: Node,
    on_disk: Tree,
}

impl Deref for Simulation {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

pub(crate) fn state(name: &str) -> PathBuf {
    Path::new(STATE).join(name)
}

pub(crate) fn read(path: impl AsRef<Path>) -> String {
    must(&path, fs::read_to_string(&path))
}

/// Writes in place, as a file that is bound elsewhere must keep its inode.
pub(crate) fn overwrite(name: &str, text: &str) {
    must(name, fs::write(state(name), text));
}

fn append(name: &str, text: &str) {
    let file = fs::File::options().append(true).open(state(name));
    must(
        name,
        file.and_then(|mut file| file.write_all(text.as_bytes())),
    );
}

fn new_boot_id() {
    overwrite("boot_id", &read("/proc/sys/kernel/random/uuid"));
}

fn loaded_modules(node: &Node) -> Tree {
    let mut tree = Tree::default();
    for &module in &node.modules {
        tree.graft(
            "/",
            kernel::module_files(node, module, &node.module_version),
        );
        tree.file(
            state("loaded").join(module.name()),
            node.module_version.as_str(),
        );
    }
    tree
}

/// What `modprobe` finds. A driver container's modules are not among the host's.
fn staged_modules(node: &Node) -> Tree {
    let mut tree = Tree::default();
    if node.driver.files == Files::Absent || node.driver.root != Path::new("/") {
        return tree;
    }
    for module in Module::ALL {
        let directory = state("staged").join(module.name());
        tree.file(directory.join("version"), node.driver.version.as_str());
        tree.file(
            directory.join("majors"),
            kernel::module_majors(node, module),
        );
        if !node.modules.contains(&module) {
            tree.graft(
                directory.join("files"),
                kernel::module_files(node, module, &node.driver.version),
            );
        }
    }
    tree
}

impl Simulation {
    pub(crate) fn start(node: Node) -> Self {
        assert!(
            in_sandbox(),
            "the simulator runs only inside testbed/sandbox"
        );
        assert!(
            fs::create_dir(STATE).is_ok(),
            "this sandbox has a node already; change that one"
        );
        for directory in ["/proc/driver", "/sys/module", "/sys/bus/pci"] {
            must(
                directory,
                mount(
                    "tmpfs",
                    directory,
                    "tmpfs",
                    MountFlags::empty(),
                    c"mode=755",
                ),
            );
        }
        let mut fixed = Tree::default();
        fixed.add(
            "/usr/sbin/modprobe",
            Entry::program(include_str!("modprobe.sh")),
        );
        for name in [
            "boot_id",
            "changes",
            "clients",
            "devices",
            "events",
            "kmsg",
            "modprobe.log",
        ] {
            fixed.file(state(name), "");
        }
        // NVML counts its starts for any user.
        fixed.add(
            state("starts"),
            Entry::File {
                bytes: Vec::new(),
                mode: 0o666,
            },
        );
        fixed.replace(&Tree::default());
        new_boot_id();
        for (name, target) in [
            ("boot_id", BOOT_ID),
            ("devices", "/proc/devices"),
            ("kmsg", "/dev/kmsg"),
        ] {
            must(target, mount_bind(state(name), target));
        }
        let mut simulation = Self {
            node,
            on_disk: Tree::default(),
        };
        simulation.apply();
        simulation.update_linker_cache();
        simulation
    }

    fn apply(&mut self) {
        let node = &self.node;
        let (mut tree, in_kernel) = match node.platform {
            Platform::Linux => (node.driver.tree(), node.clone()),
            Platform::Wsl2 => (wsl2::tree(node), node.clone().with_gpus(0)),
            _ => (jetson::tree(node), jetson::for_kernel(node)),
        };
        tree.graft("/", kernel::hardware(&in_kernel));
        tree.graft("/", loaded_modules(&in_kernel));
        match node.platform {
            Platform::Wsl2 => tree.file(state("windows-driver"), node.module_version.as_str()),
            Platform::JetPack5 => {}
            _ => {
                tree.graft("/", staged_modules(&in_kernel));
                tree.graft(&node.dev_root, kernel::device_nodes(&in_kernel));
            }
        }
        tree.add(state("loaded"), Entry::Directory);
        tree.file(state("nvml"), nvml::state(node));
        tree.replace(&self.on_disk);
        overwrite("devices", &kernel::proc_devices(node));
        self.on_disk = tree;
    }

    fn update_linker_cache(&self) {
        match self.platform {
            Platform::Linux => self.driver.update_linker_cache(),
            _ => run_ldconfig(),
        }
    }

    /// Brings the description up to date with what `modprobe` has done.
    fn notice_loaded_modules(&mut self) {
        for module in Module::ALL {
            let Ok(version) = fs::read_to_string(state("loaded").join(module.name())) else {
                continue;
            };
            if !self.node.modules.contains(&module) {
                self.node.modules.push(module);
                self.node.module_version = version;
                self.on_disk.graft("/", loaded_modules(&self.node));
            }
        }
    }

    /// Changes the running node. Only the files that differ are touched.
    pub fn change(&mut self, change: impl FnOnce(&mut Node)) {
        self.notice_loaded_modules();
        let driver = self.node.driver.clone();
        change(&mut self.node);
        self.apply();
        if self.driver != driver {
            self.update_linker_cache();
        }
    }

    /// Makes `modprobe` wait until the result is dropped. A change that other processes run
    /// alongside needs it, as the kernel too loads or unloads one module at a time.
    pub fn hold_modprobe(&self) -> fs::File {
        let lock = must("modprobe.log", fs::File::open(state("modprobe.log")));
        must("modprobe.log", lock.lock());
        lock
    }

    /// Gives a new boot id, an empty `/run` and kernel log, fresh device nodes, and modules of the installed
    /// version. No process is stopped, so systemd and D-Bus keep their directories.
    pub fn reboot(&mut self) {
        let mut node = self.node.clone();
        changes::unload(&mut node);
        self.change(|node| {
            if node.driver.root.starts_with("/run") {
                node.driver.files = Files::Absent;
            }
            node.modules.clear();
        });
        for (directory, prefixes) in [("/run", &[""][..]), ("/dev", &["nvidia", "char"])] {
            for path in
                must(directory, fs::read_dir(directory)).map(|entry| must(directory, entry).path())
            {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                if prefixes.iter().any(|prefix| name.starts_with(prefix))
                    && !["systemd", "dbus", "lock"].contains(&&*name)
                {
                    must(
                        &path,
                        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
                    );
                }
            }
        }
        self.on_disk.forget_missing();
        overwrite("kmsg", "");
        new_boot_id();
        self.change(|fresh| {
            *fresh = Node {
                module_version: node.driver.version.clone(),
                ..node
            }
        });
    }

    /// Writes an XID to the kernel log and delivers it to the event sets that watch this GPU,
    /// naming a MIG device if one is given.
    pub fn raise_xid(&self, index: usize, xid: u32, mig: Option<&MigDevice>) {
        let address = self.gpus[index].bus_id.trim_end_matches(".0");
        let instance = mig
            .map(|device| format!(" GPU-I:{:02}", device.gi))
            .unwrap_or_default();
        self.log_kernel(&format!(
            "NVRM: Xid (PCI:{address}{instance}): {xid}, pid=4711, name=python3"
        ));
        let (gi, ci) = mig.map_or((u32::MAX, u32::MAX), |device| (device.gi, device.ci));
        append("events", &format!("{index} {xid} {gi} {ci}\n"));
    }

    /// Adds each line of `messages` to the node's `/dev/kmsg`, which is a file of the sandbox.
    pub fn log_kernel(&self, messages: &str) {
        let now = clock_gettime(ClockId::Monotonic);
        let microseconds = now.tv_sec * 1_000_000 + now.tv_nsec / 1000;
        let numbered = (read(state("kmsg")).lines().count()..).zip(messages.lines());
        let record = |(number, message)| format!("4,{number},{microseconds},-;{message}\n");
        append("kmsg", &numbered.map(record).collect::<String>());
    }

    /// How often any process has tried to start NVML.
    pub fn nvml_starts(&self) -> usize {
        read(state("starts")).len()
    }

    /// The arguments of each call of `modprobe`, joined by spaces.
    pub fn modprobe_calls(&self) -> Vec<String> {
        read(state("modprobe.log"))
            .lines()
            .map(String::from)
            .collect()
    }
}
