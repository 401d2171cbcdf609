//! The order of a test's steps.

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use gpukit_health::{HealthConfig, Measurement, measure};
use gpukit_model::Result;
use gpukit_model::inventory::Inventory;
use gpukit_nvml::{ReadSensors, Worker};

use crate::bandwidth::{Sample, judge};
use crate::child::{Child, Step};
use crate::report::Status;
use crate::run::Options;
use crate::subject::{HOST_COPIES, START, Subject};

const COMPUTE_TIME: Duration = Duration::from_millis(500);
/// Between the looks at the sensors during a burn.
const SLICE: Duration = Duration::from_secs(5);
/// A node may have 56 MIG devices, and each needs a process.
pub(crate) const AT_ONCE: usize = 16;

pub(crate) struct Steps<'a> {
    pub(crate) config: &'a HealthConfig,
    pub(crate) options: &'a Options,
    pub(crate) inventory: &'a Inventory,
    /// No other GPU is in use. One that is may take much of a PCIe link that they share.
    pub(crate) is_alone: bool,
}

fn in_parallel<'a>(
    subjects: &mut [(usize, &mut Subject<'a>)],
    work: impl Fn(usize, &mut Subject<'a>) + Sync,
) {
    thread::scope(|scope| {
        for (place, subject) in subjects {
            let work = &work;
            scope.spawn(move || work(*place, subject));
        }
    });
}

impl<'a> Steps<'a> {
    pub(crate) fn measure(&self) -> Measurement {
        measure(self.config, self.config.driver.timeout)
    }

    pub(crate) fn take(&self, subjects: &mut [Subject<'a>], start: &Step) -> Result<()> {
        // Copies take turns, since GPUs may share their way to the host.
        let turn = Mutex::new((Worker::of(&self.inventory.driver)?, Vec::new()));
        let (timeout, nvml_timeout) = (self.options.timeout, self.config.driver.timeout);
        let mut open = Vec::from_iter(
            subjects
                .iter_mut()
                .enumerate()
                .filter(|(_, it)| it.checks.is_empty()),
        );
        (self.options.progress)(&format!(
            "testing GPU {}",
            Vec::from_iter(open.iter().map(|(_, it)| it.name())).join(", ")
        ));
        for batch in open.chunks_mut(AT_ONCE) {
            for (_, subject) in &mut *batch {
                subject.start(timeout)?;
            }
            in_parallel(batch, |place, subject| {
                subject.take(START, start);
                subject.take("compute", &Step::Compute(COMPUTE_TIME));
                subject.take("memory", &Step::Memory);
                let (nvml, samples) = &mut *turn.lock().unwrap_or_else(PoisonError::into_inner);
                subject.take(HOST_COPIES, &Step::HostCopies);
                let rate = subject
                    .check(HOST_COPIES)
                    .and_then(|it| it.gigabytes_per_second);
                // A MIG device shares its link with its GPU's others, which may be at work.
                if let Some((rate, gpu)) = rate.zip(subject.gpu.filter(|gpu| !gpu.mig_enabled)) {
                    let asked = ReadSensors {
                        pci_bus_ids: vec![gpu.pci_bus_id.clone()],
                    };
                    let readings = nvml
                        .ask(asked, Instant::now() + nvml_timeout)
                        .unwrap_or_default();
                    let link = readings
                        .first()
                        .and_then(|it| it.pcie)
                        .filter(|_| self.is_alone && subject.is_near);
                    samples.push(Sample::of_host(place, rate, gpu, link));
                }
            });
            if let Some(period) = self.options.burn {
                self.burn(batch, period);
            }
            in_parallel(batch, |_, subject| {
                subject.child.take().into_iter().for_each(Child::end)
            });
        }
        let (_, samples) = turn.into_inner().unwrap_or_else(PoisonError::into_inner);
        judge(subjects, HOST_COPIES, &samples);
        self.copy_between(subjects)
    }

    fn burn(&self, batch: &mut [(usize, &mut Subject<'a>)], period: Duration) {
        let (start, mut readings) = (Instant::now(), Vec::new());
        while let Some(left) = period.checked_sub(start.elapsed())
            && batch.iter().any(|(_, it)| it.child.is_some())
        {
            let step = Step::Compute(left.min(SLICE));
            // The sensors are read under load.
            let now = thread::scope(|scope| {
                scope.spawn(|| in_parallel(batch, |_, subject| subject.take("burn", &step)));
                thread::sleep(left.min(SLICE) / 2);
                self.measure().readings
            });
            let hottest = now.iter().filter_map(|it| it.celsius).max();
            let hottest = hottest
                .map(|celsius| format!(", up to {celsius} C"))
                .unwrap_or_default();
            let failed = batch
                .iter()
                .filter(|(_, it)| it.status() == Status::Fail)
                .count();
            let [done, all] = [start.elapsed().min(period), period].map(|it| it.as_secs());
            (self.options.progress)(&format!(
                "burn: {done} of {all} s{hottest}, {failed} failed"
            ));
            readings.extend(now);
        }
        for (_, subject) in batch
            .iter_mut()
            .filter(|(_, it)| it.checks.iter().any(|it| it.name == "burn"))
        {
            let own = || {
                readings
                    .iter()
                    .filter(|it| it.pci_bus_id == subject.device.pci_bus_id)
            };
            let hottest = own().filter_map(|it| it.celsius).max();
            let hottest = hottest
                .map(|celsius| format!(", at up to {celsius} C"))
                .unwrap_or_default();
            let (status, what) = match own().filter_map(|it| it.slowed_down).max() {
                Some(true) => (
                    Status::Fail,
                    "the hardware has slowed its clocks for heat or power",
                ),
                Some(false) => (Status::Pass, "none"),
                None => (Status::Skipped, "the driver does not tell"),
            };
            subject.note("throttling", status, format!("{what}{hottest}"));
        }
    }
}
