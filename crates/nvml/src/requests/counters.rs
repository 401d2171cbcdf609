//! Reads the values that only the metrics need. Rates come from the difference to the same worker's
//! previous reading, so its first has none.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpukit_model::inventory::Inventory;
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::Clock;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};
use nvml_wrapper_sys::bindings::field_id as field;
use serde::{Deserialize, Serialize};

use crate::calls;
use crate::protocol::Request;
use crate::session::Session;

/// GPM refreshes its counters this often, so closer samples do not differ.
const GPM_PERIOD: Duration = Duration::from_millis(100);
/// A GPU without a sensor in its memory may report nonsense instead of failing.
pub(super) const PLAUSIBLE_CELSIUS: std::ops::RangeInclusive<u64> = 1..=200;

#[derive(Serialize, Deserialize)]
pub struct ReadCounters {
    /// Each GPU's PCI address, with the ids of its MIG GPU instances.
    gpus: Vec<(String, Vec<u32>)>,
}

/// A value that the GPU or its driver does not report is `None`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub pci_bus_id: String,
    pub sm_clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub memory_celsius: Option<u64>,
    /// Since the driver started the GPU.
    pub millijoules: Option<u64>,
    pub pcie_replays: Option<u32>,
    pub encoder_percent: Option<u32>,
    pub decoder_percent: Option<u32>,
    pub correctable_remapped_rows: Option<u64>,
    pub uncorrectable_remapped_rows: Option<u64>,
    pub remap_failures: Option<u64>,
    /// In both directions, over all links.
    pub nvlink_kib_per_second: Option<f64>,
    pub is_licensed: Option<bool>,
    /// For the GPU, or else for each of its MIG GPU instances.
    pub activity: Vec<Activity>,
}

/// What GPM measures, from Hopper on.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    pub instance: Option<u32>,
    pub graphics_percent: Option<f64>,
    pub sm_percent: Option<f64>,
    pub sm_occupancy_percent: Option<f64>,
    pub tensor_percent: Option<f64>,
    pub dram_percent: Option<f64>,
    pub fp64_percent: Option<f64>,
    pub fp32_percent: Option<f64>,
    pub fp16_percent: Option<f64>,
    pub pcie_tx_mib_per_second: Option<f64>,
    pub pcie_rx_mib_per_second: Option<f64>,
    pub nvlink_rx_mib_per_second: Option<f64>,
    pub nvlink_tx_mib_per_second: Option<f64>,
}

/// What the previous reading of one GPU left.
#[derive(Default)]
struct Previous {
    nvlink_kib: Option<(Instant, u64)>,
    /// By GPU instance.
    samples: BTreeMap<Option<u32>, (Instant, GpmSample<'static>, Option<Activity>)>,
}

thread_local! {
    /// By PCI address. One thread answers all requests.
    static PREVIOUS: RefCell<BTreeMap<String, Previous>> = RefCell::default();
}

impl ReadCounters {
    pub fn new(inventory: &Inventory) -> Self {
        let gpus = inventory.gpus.iter().map(|gpu| {
            let mut instances = Vec::from_iter(gpu.mig_devices.iter().map(|mig| mig.gpu_instance));
            instances.sort_unstable();
            instances.dedup();
            (gpu.pci_bus_id.clone(), instances)
        });
        Self {
            gpus: gpus.collect(),
        }
    }
}

impl Request for ReadCounters {
    /// A GPU that does not answer is left out.
    type Reply = Vec<Counters>;

    fn answer(self, session: &'static Session) -> gpukit_model::Result<Self::Reply> {
        let nvml = session.nvml()?;
        Ok(PREVIOUS.with_borrow_mut(|previous| {
            let read = |(address, instances): (String, Vec<u32>)| {
                let gpu = calls::gpu_at(nvml, &address).ok()?;
                let previous = previous.entry(address.clone()).or_default();
                Some(Counters {
                    pci_bus_id: address,
                    activity: previous.activity(&gpu, &instances),
                    ..previous.counters(&gpu)
                })
            };
            self.gpus.into_iter().filter_map(read).collect()
        }))
    }
}

impl Previous {
    fn counters(&mut self, gpu: &Device<'_>) -> Counters {
        let ids = [
            field::NVML_FI_DEV_MEMORY_TEMP,
            field::NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION,
            field::NVML_FI_DEV_REMAPPED_COR,
            field::NVML_FI_DEV_REMAPPED_UNC,
            field::NVML_FI_DEV_REMAPPED_FAILURE,
            field::NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
            field::NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
        ];
        let [
            celsius,
            energy,
            correctable,
            uncorrectable,
            failures,
            sent,
            received,
        ] = calls::fields(gpu, ids).unwrap_or_default();
        let total = sent
            .zip(received)
            .map(|(sent, received)| sent.saturating_add(received));
        let now = total.map(|total| (Instant::now(), total));
        let growth = std::mem::replace(&mut self.nvlink_kib, now).zip(now);
        Counters {
            sm_clock_mhz: gpu.clock_info(Clock::SM).ok(),
            memory_clock_mhz: gpu.clock_info(Clock::Memory).ok(),
            memory_celsius: celsius.filter(|celsius| PLAUSIBLE_CELSIUS.contains(celsius)),
            millijoules: energy.or_else(|| gpu.total_energy_consumption().ok()),
            pcie_replays: gpu.pcie_replay_counter().ok(),
            encoder_percent: gpu.encoder_utilization().ok().map(|info| info.utilization),
            decoder_percent: gpu.decoder_utilization().ok().map(|info| info.utilization),
            correctable_remapped_rows: correctable,
            uncorrectable_remapped_rows: uncorrectable,
            remap_failures: failures,
            // A reset turns the counters back, and then there is no rate.
            nvlink_kib_per_second: growth.and_then(|((then, before), (now, after))| {
                let rate = after.checked_sub(before)? as f64 / (now - then).as_secs_f64();
                rate.is_finite().then_some(rate)
            }),
            is_licensed: calls::is_licensed(gpu).ok(),
            ..Counters::default()
        }
    }

    fn activity(&mut self, gpu: &Device<'static>, instances: &[u32]) -> Vec<Activity> {
        let mut before = std::mem::take(&mut self.samples);
        if !matches!(gpu.gpm_support(), Ok(true)) {
            return Vec::new();
        }
        let whole = instances.is_empty().then_some(None);
        for instance in instances.iter().copied().map(Some).chain(whole) {
            let entry = match before.remove(&instance) {
                Some(recent) if recent.0.elapsed() <= GPM_PERIOD => recent,
                older => {
                    let sample =
                        instance.map_or_else(|| gpu.gpm_sample(), |id| gpu.gpm_mig_sample(id));
                    let Ok(sample) = sample else { continue };
                    let activity =
                        older.and_then(|(_, older, _)| compare(&older, &sample, instance));
                    (Instant::now(), sample, activity)
                }
            };
            self.samples.insert(instance, entry);
        }
        let measured = self.samples.values();
        measured
            .filter_map(|(.., activity)| activity.clone())
            .collect()
    }
}

fn compare<'a>(
    older: &GpmSample<'a>,
    newer: &GpmSample<'a>,
    instance: Option<u32>,
) -> Option<Activity> {
    let mut activity = Activity {
        instance,
        ..Activity::default()
    };
    let wanted = [
        (GpmMetricId::GraphicsUtil, &mut activity.graphics_percent),
        (GpmMetricId::SmUtil, &mut activity.sm_percent),
        (GpmMetricId::SmOccupancy, &mut activity.sm_occupancy_percent),
        (GpmMetricId::AnyTensorUtil, &mut activity.tensor_percent),
        (GpmMetricId::DramBwUtil, &mut activity.dram_percent),
        (GpmMetricId::Fp64Util, &mut activity.fp64_percent),
        (GpmMetricId::Fp32Util, &mut activity.fp32_percent),
        (GpmMetricId::Fp16Util, &mut activity.fp16_percent),
        (
            GpmMetricId::PcieTxPerSec,
            &mut activity.pcie_tx_mib_per_second,
        ),
        (
            GpmMetricId::PcieRxPerSec,
            &mut activity.pcie_rx_mib_per_second,
        ),
        (
            GpmMetricId::NvlinkTotalRxPerSec,
            &mut activity.nvlink_rx_mib_per_second,
        ),
        (
            GpmMetricId::NvlinkTotalTxPerSec,
            &mut activity.nvlink_tx_mib_per_second,
        ),
    ];
    let ids = wanted.each_ref().map(|(id, _)| *id);
    let results = gpm_metrics_get(newer.nvml(), older, newer, &ids).ok()?;
    for ((_, value), result) in wanted.into_iter().zip(results) {
        *value = (result.ok().map(|metric| metric.value)).filter(|value| value.is_finite());
    }
    Some(activity)
}
