//! The labels that describe each resource: `gpu.*` and `mig-<profile>.*`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpukit_config::plugin::{Config, MigStrategy};
use gpukit_health::Snapshot;
use gpukit_model::inventory::{Gpu, MigDevice};

use super::{Builder, value};

/// `gpus` is not empty.
pub(super) fn add(
    gpus: &[&Gpu],
    snapshot: &Snapshot,
    config: &Config,
    labels: &mut Builder,
    warnings: &mut Vec<String>,
) {
    let mut resources = Resources { config, labels };
    if let Some(gpu) = representative(gpus, snapshot) {
        let count = gpus.iter().filter(|other| other.name == gpu.name).count();
        if count < gpus.len() {
            warnings.push(format!(
                "this node has several models of GPU, and its labels describe only the {}",
                gpu.name
            ));
        }
        resources.add_gpus(gpu, count);
    }

    let mut profiles = BTreeMap::<_, Vec<_>>::new();
    for gpu in gpus {
        for mig in &gpu.mig_devices {
            let profile = mig.profile.replace(['+', ','], ".");
            profiles.entry(profile).or_default().push((*gpu, mig));
        }
    }
    match config.mig_strategy {
        MigStrategy::None => {}
        MigStrategy::Single => {
            resources.labels.set("mig.strategy", "single");
            let is_valid =
                profiles.len() == 1 && gpus.iter().all(|gpu| !gpu.mig_devices.is_empty());
            match (
                profiles.pop_first(),
                gpus.iter().find(|gpu| gpu.mig_enabled),
            ) {
                (Some((profile, devices)), _) if is_valid => {
                    resources.add_migs("gpu", &profile, &devices)
                }
                (_, Some(gpu)) => resources.add_invalid_layout(gpu),
                (_, None) => {}
            }
        }
        MigStrategy::Mixed => {
            resources.labels.set("mig.strategy", "mixed");
            for (profile, devices) in &profiles {
                resources.add_migs(&format!("mig-{profile}"), profile, devices);
            }
        }
    }
}

/// A whole GPU if there is one, and of those the first of the commonest model. Lost GPUs count, so
/// that a fault does not change the model.
fn representative<'a>(gpus: &[&'a Gpu], snapshot: &Snapshot) -> Option<&'a Gpu> {
    gpus.iter().copied().min_by_key(|gpu| {
        let alike = snapshot
            .devices
            .iter()
            .filter(|it| it.parent.is_none() && it.name == gpu.name);
        (gpu.mig_enabled, Reverse(alike.count()), &gpu.name)
    })
}

struct Resources<'a> {
    config: &'a Config,
    labels: &'a mut Builder,
}

impl Resources<'_> {
    fn add_gpus(&mut self, gpu: &Gpu, count: usize) {
        self.labels.set("gpu.count", count);
        if gpu.mig_enabled {
            self.labels.set("gpu.product", &gpu.name);
            self.labels.set("gpu.replicas", 0);
            self.labels.set("gpu.sharing-strategy", "none");
        } else {
            self.add_product("gpu", &gpu.name, String::new());
        }
        if let Some(memory) = gpu.memory_mib {
            self.labels.set("gpu.memory", memory);
        }
        if let Some(capability) = &gpu.compute_capability {
            let (major, minor) = (capability.major(), capability.minor());
            self.labels.set("gpu.compute.major", major);
            self.labels.set("gpu.compute.minor", minor);
            let family = gpu.architecture().unwrap_or("undefined");
            self.labels.set("gpu.family", family.to_lowercase());
        }
    }

    fn add_migs(&mut self, resource: &str, profile: &str, devices: &[(&Gpu, &MigDevice)]) {
        let Some((gpu, mig)) = devices.first() else {
            return;
        };
        self.add_product(
            resource,
            &gpu.name,
            format!("-MIG-{}", value::valid(profile)),
        );
        self.labels.set(&format!("{resource}.count"), devices.len());
        let Some(has) = mig.attributes else { return };
        self.labels
            .set(&format!("{resource}.memory"), has.memory_mib);
        for (name, number) in [
            ("multiprocessors", has.multiprocessors),
            ("slices.gi", has.gpu_instance_slices),
            ("slices.ci", has.compute_instance_slices),
            ("engines.copy", has.copy_engines),
            ("engines.decoder", has.decoders),
            ("engines.encoder", has.encoders),
            ("engines.jpeg", has.jpeg_engines),
            ("engines.ofa", has.ofa_engines),
        ] {
            self.labels.set(&format!("{resource}.{name}"), number);
        }
    }

    /// The strategy `single` cannot offer this node's MIG devices.
    fn add_invalid_layout(&mut self, gpu: &Gpu) {
        self.labels
            .set("gpu.product", value::with_suffix(&gpu.name, "-MIG-INVALID"));
        self.labels.set("gpu.sharing-strategy", "");
        for name in ["gpu.count", "gpu.replicas", "gpu.memory"] {
            self.labels.set(name, 0);
        }
    }

    /// The product says `SHARED` where the resource's name does not. As in NVIDIA's labels, the
    /// first item for a resource counts, whichever devices it names.
    fn add_product(&mut self, resource: &str, model: &str, mut suffix: String) {
        let sharings = [
            (&self.config.mps, "mps"),
            (&self.config.time_slicing, "time-slicing"),
        ];
        let share = sharings.into_iter().find_map(|(sharing, strategy)| {
            let share = sharing
                .shares
                .iter()
                .find(|share| share.name.short() == resource)?;
            Some((
                share,
                share.rename.is_some() || sharing.rename_by_default,
                strategy,
            ))
        });
        if share.is_some_and(|(_, is_renamed, _)| !is_renamed) {
            suffix += "-SHARED";
        }
        let (replicas, strategy) =
            share.map_or((1, "none"), |(it, _, strategy)| (it.replicas, strategy));
        self.labels.set(
            &format!("{resource}.product"),
            value::with_suffix(model, &suffix),
        );
        self.labels.set(&format!("{resource}.replicas"), replicas);
        self.labels
            .set(&format!("{resource}.sharing-strategy"), strategy);
    }
}
