//! Finds the driver and asks NVML, to make an inventory.

mod catalog;
pub mod cdi;
pub mod driver_ready;
mod files;
mod gpus;
mod layout;
pub mod modules;
pub mod nodes;
pub mod nvml;
mod platform;
pub mod roots;
mod topology;
mod tree;

use std::path::PathBuf;

use gpukit_grant::cache::{Discovery, Reply};
use gpukit_model::Result;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::inventory::{Driver, Inventory};
use gpukit_node::fingerprint::{Fingerprint, Look};
use gpukit_node::kernel;
use gpukit_node::lookup::problem;

use crate::nodes::Nodes;
use crate::roots::{Attempt, Located};

#[derive(Debug, Clone)]
pub struct Search {
    pub settings: DriverSettings,
    /// Load missing modules, and make missing nodes and links. Without it, nothing is changed.
    pub prepare: bool,
    /// Without NVML the inventory has the driver but no GPU.
    pub use_nvml: bool,
    /// If not empty, these directories beneath the root replace the usual ones.
    pub library_directories: Vec<PathBuf>,
    pub config_directories: Vec<PathBuf>,
}

impl Search {
    pub fn new(settings: DriverSettings) -> Self {
        let (library_directories, config_directories) = Default::default();
        Self {
            settings,
            prepare: true,
            use_nvml: true,
            library_directories,
            config_directories,
        }
    }
}

#[derive(Debug)]
pub struct Report {
    /// The roots that were tried, in order.
    pub attempts: Vec<Attempt>,
    pub reply: Reply,
}

pub fn discover(search: &Search) -> Report {
    let mut fingerprint = Fingerprint::default();
    let (attempts, located) = roots::locate(search, &mut fingerprint);
    let reply = located.and_then(|located| Ok(describe(search, &located, fingerprint)?));
    Report { attempts, reply }
}

fn describe(search: &Search, located: &Located, mut fingerprint: Fingerprint) -> Result<Discovery> {
    let mut warnings = Vec::new();
    if located.may_load_modules {
        warnings.extend(modules::load_companions(&located.host).map_err(problem)?);
    }
    // The boot, and what can change under a loaded driver: majors, the set of GPUs, MIG instances.
    fingerprint.watch(Look::Content, kernel::BOOT_ID);
    fingerprint.watch(Look::Content, kernel::PROC_DEVICES);
    fingerprint.watch(Look::Identity, kernel::SYS_MODULE);
    fingerprint.watch(Look::Identity, kernel::MIG_MINORS);
    fingerprint.watch(Look::Tree, kernel::PROC_GPUS);
    fingerprint.watch(Look::Tree, kernel::PROC_CAPABILITIES);
    let files =
        files::collect(located, &search.config_directories, &mut fingerprint).map_err(problem)?;
    if !files.iter().any(|file| {
        file.path
            .ends_with(format!("libcuda.so.{}", located.version))
    }) {
        warnings.push("the driver has no libcuda, so CUDA will not work; install it".to_owned());
    }

    // NVML opens these nodes, so they come first.
    let mut nodes = Nodes::new(&located.roots, &located.host, search.prepare).map_err(problem)?;
    let control_nodes = nodes.control().map_err(problem)?;
    let kernel_gpus = nodes.gpus_in_proc().map_err(problem)?;
    let mig_config_node = nodes.mig_control("config").map_err(problem)?;
    let mig_monitor_node = nodes.mig_control("monitor").map_err(problem)?;
    let answer = if search.use_nvml {
        nvml::ask(located.nvml_path(), search.settings.timeout)?
    } else {
        nvml::Answer::default()
    };
    let mut gpus = Vec::new();
    for facts in answer.gpus {
        gpus.extend(gpus::complete(facts, &mut nodes).map_err(problem)?);
    }
    warnings.extend(answer.warnings);
    warnings.extend(nodes.finish(&mut fingerprint));

    let driver = Driver {
        version: located.version.clone(),
        cuda_version: answer.cuda_version,
        roots: located.roots.clone(),
        files,
        control_nodes,
        mig_config_node,
        mig_monitor_node,
    };
    let mut inventory = Inventory {
        driver,
        gpus,
        lost_gpus: answer.lost,
        withheld_gpus: Vec::new(),
    };
    gpus::withhold(&mut inventory, kernel_gpus);
    Ok(Discovery {
        inventory,
        fingerprint,
        warnings,
    })
}
