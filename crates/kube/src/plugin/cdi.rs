//! The CDI specs behind the names that the plugin gives out.

use std::path::{Path, PathBuf};

use gpukit_cdi::{Format, Generator};
use gpukit_linux::atomic;
use gpukit_model::cdi::{DYNAMIC_DIRECTORY, Spec};
use gpukit_model::edits;
use gpukit_model::plan::PlanOptions;
use gpukit_model::rootfs::HOOK_COMMAND;
use gpukit_model::{Remedy, Result};

use super::hook::{Hook, Maker};
use super::offer::{CDI_VENDOR, Common};
use super::shares::mps_spec;
use crate::claims::CDI_KIND;

const MOUNT_DIRECTORY: &str =
    "run as root; in a pod, mount the host's /var/run/cdi there, writable";

/// NVIDIA's subcommands in the order in which they must run, each with the flag of our hook that
/// makes it necessary and the flag that is passed on to it. NVIDIA's program fails on a flag that
/// its release lacks, so the newer flags of `enable-cuda-compat` are left out.
const NVIDIAS_HOOKS: [(&str, &str, Option<&str>); 5] = [
    ("create-symlinks", "--link", Some("--link")),
    (
        "enable-cuda-compat",
        "--cuda-compat-container-root",
        Some("--host-driver-version"),
    ),
    ("update-ldcache", "--folder", Some("--folder")),
    (
        "disable-device-node-modification",
        "--disable-device-node-modification",
        None,
    ),
    (
        "update-application-profile",
        "--update-application-profile",
        None,
    ),
];

/// A container that restarts asks for the names that it was first given. So a spec names each GPU
/// by both index and UUID, and stays when the plugin stops.
pub(super) struct Specs {
    gpus: Spec,
    others: Vec<Spec>,
    mps: Spec,
}

impl Specs {
    pub(super) fn new(common: &Common, hook: &Hook, options: PlanOptions) -> Result<Self> {
        let Common {
            config,
            inventory,
            imex,
            ..
        } = common;
        let roots = &inventory.driver.roots;
        let generator = |class: &str| Generator {
            kind: format!("{CDI_VENDOR}/{class}"),
            all_device: false,
            ..Generator::new(hook.path.clone(), options)
        };
        // The kubelet is never given `all`. It is for monitoring pods, which name it in an annotation.
        let gpus = Generator {
            all_device: true,
            ..generator("gpu")
        };
        let mut spec = gpus.gpus(inventory)?;
        if hook.maker != Maker::Gpukit {
            for edits in spec.all_edits_mut() {
                edits.hooks = edits.hooks.iter().flat_map(as_nvidias_hooks).collect();
            }
        }
        let mut others = Vec::new();
        for extra in config.extras() {
            // These are switched on for whole clusters, in which some nodes lack the device.
            others.extend(generator(extra.class()).extra(extra, roots)?);
        }
        if !imex.is_empty() {
            let device_ids = imex.iter().map(|node| node.minor.to_string()).collect();
            others.push(
                Generator {
                    device_ids,
                    ..generator("imex-channel")
                }
                .imex(roots)?,
            );
        }
        let mps = mps_spec(common)?;
        Ok(Self {
            gpus: spec,
            others,
            mps,
        })
    }

    /// Writes what has changed.
    pub(super) fn write(&self) -> Result<()> {
        [&self.gpus]
            .into_iter()
            .chain(&self.others)
            .try_for_each(write)?;
        match self.mps.devices.is_empty() {
            true => atomic::remove(path(&self.mps))
                .map(drop)
                .remedy(MOUNT_DIRECTORY),
            false => write(&self.mps),
        }
    }

    pub(super) fn for_claims(&self) -> Spec {
        Spec {
            kind: CDI_KIND.to_owned(),
            ..self.gpus.clone()
        }
    }

    pub(super) fn check_writable() -> Result<()> {
        // Engines ignore a file of this name.
        let path = Path::new(DYNAMIC_DIRECTORY).join(".gpukit-trial");
        (atomic::write_volatile(&path, &[], 0o644).and_then(|()| atomic::remove(&path).map(drop)))
            .remedy(MOUNT_DIRECTORY)
    }

    /// The names of the devices other than GPUs.
    pub(super) fn other_devices(&self) -> Vec<String> {
        let names = self.others.iter().flat_map(|spec| {
            (spec.devices.iter()).map(|device| format!("{}={}", spec.kind, device.name))
        });
        names.collect()
    }
}

/// Splits our hook into NVIDIA's subcommands, which both programs know. NVIDIA's program would
/// ignore our subcommand and exit 0.
fn as_nvidias_hooks(hook: &edits::Hook) -> Vec<edits::Hook> {
    let Some(command) = hook.args.iter().position(|arg| arg == HOOK_COMMAND) else {
        return vec![hook.clone()];
    };
    let (program, flags) = hook.args.split_at(command);
    let named = |name| {
        flags
            .iter()
            .filter(move |flag| flag.split('=').next() == Some(name))
    };
    let steps = NVIDIAS_HOOKS
        .into_iter()
        .filter(|(_, needed_for, _)| named(*needed_for).next().is_some());
    let hooks = steps.map(|(subcommand, _, takes)| {
        let mut args = [program, &[subcommand.to_owned()]].concat();
        args.extend(takes.into_iter().flat_map(named).cloned());
        edits::Hook {
            args,
            ..hook.clone()
        }
    });
    hooks.collect()
}

fn path(spec: &Spec) -> PathBuf {
    Path::new(DYNAMIC_DIRECTORY).join(format!("{}.json", spec.kind.replace('/', "-")))
}

fn write(spec: &Spec) -> Result<()> {
    let written = gpukit_cdi::write(&path(spec), spec, Format::Json);
    written
        .map(drop)
        .map_err(|problem| problem.with_remedy(MOUNT_DIRECTORY))
}
