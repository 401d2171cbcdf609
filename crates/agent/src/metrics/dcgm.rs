//! dcgm-exporter's series, with its labels.

use std::collections::BTreeMap;

use gpukit_health::LatestXid;
use gpukit_health::unwatched;
use gpukit_holders::Identity;
use gpukit_model::inventory::nvmls_bus_id;
use gpukit_model::inventory::{Gpu, MigDevice};

use super::Scrape;
use gpukit_cluster::pod_labels::PodLabels;

use super::counters_file::{Kind, Selection};
use super::fields::{DRIVER_VERSION, Sample, XID_ERRORS};
use super::holders::containers;
use super::text::{Labels, Text};

/// A pod's own label of one of these names would repeat ours, or take the place of Prometheus's.
const OWN_LABELS: [&str; 17] = [
    "gpu",
    "UUID",
    "pci_bus_id",
    "device",
    "modelName",
    "GPU_I_PROFILE",
    "GPU_I_ID",
    "Hostname",
    "hostname",
    "pod",
    "namespace",
    "container",
    "err_code",
    "err_msg",
    "job",
    "instance",
    "le",
];

#[derive(Debug, Clone)]
pub struct DcgmOptions {
    pub selection: Selection,
    pub with_hostname: bool,
    pub with_pods: bool,
    /// Write the model as `NVIDIA-H100`.
    pub joins_model_name: bool,
}

impl Default for DcgmOptions {
    fn default() -> Self {
        Self {
            selection: Selection::default(),
            with_hostname: true,
            with_pods: true,
            joins_model_name: false,
        }
    }
}

/// What has a series of each field: a GPU, or under MIG each of its GPU instances.
struct Entity<'a> {
    labels: Labels,
    sample: Sample<'a>,
    xid: Option<&'a LatestXid>,
}

impl DcgmOptions {
    pub(super) fn render(
        &self,
        scrape: &Scrape,
        node: &str,
        pod_labels: &PodLabels,
        text: &mut Text,
    ) {
        let mut entities = Vec::new();
        for gpu in scrape.gpus() {
            let mut instances = BTreeMap::<_, Vec<_>>::new();
            for mig in gpu.mig_devices {
                instances.entry(mig.gpu_instance).or_default().push(mig);
            }
            let whole = instances.is_empty().then(Vec::new);
            for parts in instances.into_values().chain(whole) {
                entities.push(self.entity(scrape, &gpu, &parts, node, pod_labels));
            }
        }
        for line in &self.selection.lines {
            let (field, kind) = match line.kind {
                Kind::Label => continue,
                Kind::Gauge => (line.field(), "gauge"),
                Kind::Counter => (line.field(), "counter"),
            };
            let samples = entities.iter().filter_map(
                |Entity {
                     labels,
                     sample,
                     xid,
                 }| {
                    let (value, mut labels) = ((field.value)(sample)?, labels.clone());
                    if field.name == XID_ERRORS {
                        let meaning = xid.map_or("No Error", |xid| xid.meaning);
                        labels = labels
                            .with("err_code", sample.xid?)
                            .with("err_msg", meaning);
                    }
                    Some((labels, value))
                },
            );
            let samples = Vec::from_iter(samples);
            if !samples.is_empty() {
                text.family(field.name, kind, &line.help, samples);
            }
        }
    }

    /// `parts` are the MIG devices of one GPU instance, which share its memory.
    fn entity<'a>(
        &self,
        scrape: &'a Scrape,
        gpu: &Exported<'_>,
        parts: &[&MigDevice],
        node: &str,
        pod_labels: &PodLabels,
    ) -> Entity<'a> {
        let (address, instance) = (gpu.pci_bus_id, parts.first().map(|mig| mig.gpu_instance));
        let uuid = parts.first().map_or(gpu.uuid, |mig| &mig.uuid);
        let counters = scrape
            .telemetry
            .counters
            .iter()
            .find(|one| one.pci_bus_id == address);
        let xid = (scrape.measured.xids.iter()).rfind(|xid| {
            xid.pci_bus_id == address
                && xid
                    .instance
                    .zip(instance)
                    .is_none_or(|(one, other)| one == other)
        });
        let sees_xids =
            (scrape.snapshot.inventory.iter()).all(|it| unwatched(&it.driver).is_none());
        let sample = Sample {
            reading: scrape
                .measured
                .readings
                .iter()
                .find(|one| one.pci_bus_id == address),
            usage: scrape.telemetry.usage.iter().find(|one| one.uuid == uuid),
            activity: counters
                .and_then(|all| all.activity.iter().find(|one| one.instance == instance)),
            counters,
            xid: sees_xids.then(|| xid.map_or(0, |xid| xid.code)),
        };

        let model = match self.joins_model_name {
            true => Vec::from_iter(gpu.name.split_whitespace()).join("-"),
            false => gpu.name.to_owned(),
        };
        let mut labels = (Labels::default()
            .with("gpu", gpu.index)
            .with("UUID", gpu.uuid))
        .with("pci_bus_id", nvmls_bus_id(&address.to_uppercase()))
        .with("device", format_args!("nvidia{}", gpu.index))
        .with("modelName", model);
        if let Some(mig) = parts.first() {
            // A compute instance that is part of a GPU instance has a profile like `1c.3g.40gb`.
            let profile = mig
                .profile
                .split_once("c.")
                .map_or(&*mig.profile, |(_, rest)| rest);
            labels = labels
                .with("GPU_I_PROFILE", profile)
                .with("GPU_I_ID", mig.gpu_instance);
        }
        if self.with_hostname {
            // dcgm-exporter has renamed the label, and dashboards use either.
            labels = labels.with("Hostname", node).with("hostname", node);
        }
        if let (true, Ok(inventory)) = (
            self.selection.labels_driver_version,
            &scrape.snapshot.inventory,
        ) {
            labels = labels.with(DRIVER_VERSION, &inventory.driver.version);
        }
        for line in self
            .selection
            .lines
            .iter()
            .filter(|line| line.kind == Kind::Label)
        {
            let value = (line.field().value)(&sample).map(|value| value.to_string());
            labels = labels.with_some(line.field().name, &value);
        }
        let uuids = parts.iter().map(|mig| &*mig.uuid).chain([gpu.uuid]);
        if let Some(pod) = sole_pod(scrape, uuids).filter(|_| self.with_pods) {
            labels = with_pod(labels, pod, pod_labels);
        }
        Entity {
            labels,
            sample,
            xid,
        }
    }
}

/// A GPU as the series name it. One that is lost keeps its series of XIDs.
struct Exported<'a> {
    index: &'a str,
    uuid: &'a str,
    pci_bus_id: &'a str,
    name: &'a str,
    mig_devices: &'a [MigDevice],
}

impl Scrape {
    fn gpus(&self) -> impl Iterator<Item = Exported<'_>> {
        let whole = self
            .snapshot
            .devices
            .iter()
            .filter(|device| device.parent.is_none());
        whole.filter_map(|device| {
            let mut listed = self
                .snapshot
                .inventory
                .iter()
                .flat_map(|inventory| &inventory.gpus);
            let gpu: Option<&Gpu> = listed.find(|gpu| gpu.uuid == device.uuid);
            Some(Exported {
                index: device.index.as_ref()?,
                uuid: &device.uuid,
                pci_bus_id: &device.pci_bus_id,
                name: &device.name,
                mig_devices: gpu.map_or(&[], |gpu| &gpu.mig_devices),
            })
        })
    }
}

/// These series describe a whole device. If several containers share it, naming one would be wrong,
/// and a copy for each would count it twice.
fn sole_pod<'a, 'b>(
    scrape: &'a Scrape,
    uuids: impl Iterator<Item = &'b str>,
) -> Option<&'a Identity> {
    let held = uuids.filter_map(|uuid| scrape.holders_of(uuid));
    let mut identities = held.flat_map(containers).map(|holder| &holder.identity);
    let first = identities.next().filter(|first| first.pod.is_some())?;
    let key = |one: &'a Identity| (&one.namespace, &one.pod);
    identities
        .all(|other| key(other) == key(first))
        .then_some(first)
}

fn with_pod(mut labels: Labels, pod: &Identity, pod_labels: &PodLabels) -> Labels {
    labels = (labels.with_some("container", &pod.name))
        .with_some("namespace", &pod.namespace)
        .with_some("pod", &pod.pod);
    let key = pod.namespace.clone().zip(pod.pod.clone());
    let own = key
        .and_then(|key| pod_labels.get(&key))
        .into_iter()
        .flatten();
    // Two keys may become the same name.
    let named = own.map(|(key, value)| {
        (
            key.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_"),
            value,
        )
    });
    let named = named.map(|(name, value)| {
        let is_taken = OWN_LABELS.contains(&&*name) || name.starts_with("DCGM_");
        match is_taken || !name.starts_with(|letter: char| letter.is_ascii_alphabetic()) {
            true => (format!("pod_label_{name}"), value),
            false => (name, value),
        }
    });
    (BTreeMap::from_iter(named).iter())
        .fold(labels, |labels, (name, value)| labels.with(name, value))
}
