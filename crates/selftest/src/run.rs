//! The order of a test's steps.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use gpukit_grant::cache;
use gpukit_health::{
    Cause, Device, Flaw, HealthConfig, Measurement, Snapshot, State, TestResult, cordons, measure,
    record_tests,
};
use gpukit_model::inventory::{Gpu, Inventory};
use gpukit_model::{Problem, Result};
use gpukit_nvml::{ReadSensors, Reading, Worker};

use crate::bandwidth::Sample;
use crate::child::{Child, Step, Stop};
use crate::lease;
use crate::report::{Report, Status};
use crate::subject::{self, HOST_COPIES, PEER_COPIES, START, Subject};

/// CUDA may take half of this to start on GPUs that are not in persistence mode.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const COMPUTE_TIME: Duration = Duration::from_millis(500);
/// Between the looks at the sensors during a burn.
const SLICE: Duration = Duration::from_secs(5);
/// Each process takes some hundred MB of the host's memory, and a node may have 56 MIG devices.
const AT_ONCE: usize = 16;

pub struct Options<'a> {
    /// Indices, UUIDs or PCI addresses. Without any, all devices are tested.
    pub devices: Vec<String>,
    pub burn: Option<Duration>,
    /// For each step.
    pub timeout: Duration,
    /// It is the one test that follows a boot.
    pub is_of_boot: bool,
    pub progress: &'a dyn Fn(&str),
}

struct Run<'a> {
    config: &'a HealthConfig,
    options: &'a Options<'a>,
    inventory: &'a Inventory,
}

/// Tests the devices, and stores what is wrong with them in the health state. The calling process
/// must be `gpukit`.
pub fn run(config: &HealthConfig, options: &Options<'_>) -> Result<Report> {
    // This also loads the modules and makes the device nodes that CUDA needs.
    let inventory = &cache::load(&config.driver)
        .map_err(|why| why.problem)?
        .inventory;
    let before = measure(config, config.driver.timeout).snapshot;
    before.unprobed.clone().map_or(Ok(()), Err)?;
    let (run, mut subjects) = (
        Run {
            config,
            options,
            inventory,
        },
        choose(&before, inventory, &options.devices)?,
    );
    let start = Step::start(&inventory.driver, 1)?;
    let mut is_recorded = false;
    lease::during(&mut subjects, &before, &config.driver, |subjects| {
        run.test(subjects, &start)?;
        watch_xids(subjects, &before, &run.measure().snapshot);
        is_recorded = true;
        let results = results(subjects);
        record_tests(config, &results, options.is_of_boot)?;
        // The cordons must last until a device plugin has seen the faults, at its next probe.
        if !options.is_of_boot
            && lease::has_kubelet()
            && results.iter().any(|(_, flaw)| flaw.is_some())
        {
            (options.progress)("waiting for the device plugin to see the result");
            thread::sleep(config.probe_interval + Duration::from_secs(2));
        }
        Ok(())
    })?;
    if options.is_of_boot && !is_recorded {
        record_tests(config, &[], true)?;
    }
    Ok(Report {
        gpus: subjects.into_iter().map(Subject::into_tested).collect(),
    })
}

/// A GPU that has MIG devices stands for those.
fn choose<'a>(
    snapshot: &'a Snapshot,
    inventory: &'a Inventory,
    names: &[String],
) -> Result<Vec<Subject<'a>>> {
    let named = names.iter().map(|name| cordons::named(snapshot, name));
    let named = named.collect::<Result<Vec<_>>>()?.concat();
    let is_named = |device: &&Device| {
        names.is_empty()
            || named
                .iter()
                .any(|it| it.uuid == device.uuid || Some(&it.uuid) == device.parent.as_ref())
    };
    let is_divided = |gpu: &Device| {
        snapshot
            .devices
            .iter()
            .any(|it| it.parent.as_ref() == Some(&gpu.uuid))
    };
    let subject = |device: &'a Device| {
        let is_lost =
            device.state == State::Unhealthy && device.fault == Some(Cause::NoAnswer.to_string());
        let gpu = inventory
            .find(&device.uuid)
            .ok()
            .filter(|_| !is_lost)
            .map(|it| it.gpu);
        let mut subject = Subject {
            device,
            gpu,
            checks: Vec::new(),
            child: None,
        };
        match gpu {
            None => subject.note(
                "driver",
                Status::Fail,
                device.reason.clone().unwrap_or("it does not answer".into()),
            ),
            Some(gpu) if gpu.mig_enabled && device.parent.is_none() => {
                subject.note(
                    START,
                    Status::Skipped,
                    "it is in MIG mode, and has no instance".into(),
                );
            }
            Some(_) => {}
        }
        subject
    };
    let subjects = Vec::from_iter(
        snapshot
            .devices
            .iter()
            .filter(is_named)
            .filter(|it| !is_divided(it))
            .map(subject),
    );
    match subjects.is_empty() {
        true => Err(Problem::new(
            "this node has no GPU to test",
            "see `gpukit doctor`",
        )),
        false => Ok(subjects),
    }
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

impl<'a> Run<'a> {
    fn measure(&self) -> Measurement {
        measure(self.config, self.config.driver.timeout)
    }

    fn test(&self, subjects: &mut [Subject<'a>], start: &Step) -> Result<()> {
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
                subject.child = Some(Child::new(&[&subject.device.uuid], timeout)?);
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
                    samples.push(Sample::of_host(
                        place,
                        rate,
                        gpu,
                        readings.first().and_then(|it| it.pcie),
                    ));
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

    /// Each sound GPU sends to the next, or to that with which it has most NVLinks.
    fn copy_between(&self, subjects: &mut [Subject<'a>]) -> Result<()> {
        let is_sound = |it: &Subject<'_>| {
            it.has_started() && it.checks.iter().all(|it| it.flaw <= Some(Flaw::SlowCopies))
        };
        let sound = subjects.iter().enumerate().filter(|(_, it)| is_sound(it));
        let gpus: Vec<(usize, &Gpu)> = sound
            .filter_map(|(place, it)| Some((place, it.gpu.filter(|gpu| !gpu.mig_enabled)?)))
            .collect();
        if gpus.len() < 2 {
            return Ok(());
        }
        let mut child = Child::new(
            &Vec::from_iter(gpus.iter().map(|(_, gpu)| &*gpu.uuid)),
            self.options.timeout,
        )?;
        let started = child.take(&Step::start(&self.inventory.driver, gpus.len())?);
        // Each of these GPUs has started alone, so this failure is none of theirs.
        let mut obstacle = started
            .err()
            .map(|stop| subject::check(PEER_COPIES, Err(stop)).detail);
        let (mut samples, readings) = (Vec::new(), self.measure().readings);
        for (from, &(place, gpu)) in gpus.iter().enumerate() {
            if let Some(why) = &obstacle {
                subjects[place].note(PEER_COPIES, Status::Skipped, why.clone());
                continue;
            }
            let nvlinks = |to: &usize| {
                gpu.peers
                    .iter()
                    .find(|it| it.index == gpus[*to].1.index)
                    .map_or(0, |it| it.nvlinks)
            };
            let others = (1..gpus.len()).rev().map(|step| (from + step) % gpus.len());
            let to = others.max_by_key(nvlinks).unwrap_or(from);
            let reply = child.take(&Step::PeerCopies(from, to));
            // After a failed call, CUDA is of no more use in that process.
            obstacle = matches!(reply, Err(Stop::Failed(_)))
                .then(|| "a copy between other GPUs has failed".to_owned());
            let mut check = subject::check(PEER_COPIES, reply);
            let ends = [gpu, gpus[to].1];
            check.detail = format!(
                "GPU {} to GPU {}: {}",
                ends[0].index, ends[1].index, check.detail
            );
            match check.gigabytes_per_second {
                Some(rate) => samples.push(Sample::of_peers(
                    place,
                    rate,
                    ends,
                    ends.map(|gpu| reading(&readings, gpu)),
                )),
                None if check.status == Status::Pass => check.status = Status::Skipped,
                // Nothing tells which end is at fault.
                None if check.status == Status::Fail => {
                    subjects[gpus[to].0].checks.push(check.clone())
                }
                None => {}
            }
            subjects[place].checks.push(check);
        }
        child.end();
        judge(subjects, PEER_COPIES, &samples);
        Ok(())
    }
}

fn reading<'a>(readings: &'a [Reading], gpu: &Gpu) -> Option<&'a Reading> {
    readings.iter().find(|it| it.pci_bus_id == gpu.pci_bus_id)
}

fn judge(subjects: &mut [Subject<'_>], name: &str, samples: &[Sample<'_>]) {
    for sample in samples {
        let checks = subjects[sample.place].checks.iter_mut();
        for check in checks.filter(|it| it.name == name && it.gigabytes_per_second.is_some()) {
            sample.judge(samples, check);
        }
    }
}

/// On a GPU that nobody else uses, even an XID that would be an application's fault is the GPU's.
fn watch_xids(subjects: &mut [Subject<'_>], before: &Snapshot, after: &Snapshot) {
    for subject in subjects
        .iter_mut()
        .filter(|it| it.has_started() && it.device.parent.is_none())
    {
        let count = |snapshot: &Snapshot, message: &str| -> u64 {
            let own = snapshot
                .events
                .iter()
                .filter(|it| it.device.as_ref() == Some(&subject.device.uuid));
            own.filter(|it| it.message == message)
                .map(|it| it.count)
                .sum()
        };
        let mut xids = after
            .events
            .iter()
            .map(|it| &it.message)
            .filter(|it| it.starts_with("XID"));
        // 45 only says that a process was ended, as each of the test's is.
        let new =
            xids.find(|it| !it.starts_with("XID 45:") && count(after, it) > count(before, it));
        match new {
            Some(message) => subject.note("xids", Status::Fail, message.clone()),
            None => subject.note("xids", Status::Pass, "none".into()),
        }
    }
}

/// For each GPU that was tested, the worst flaw of its devices.
fn results(subjects: &[Subject<'_>]) -> Vec<TestResult> {
    let mut worst = BTreeMap::<_, Option<(Flaw, String)>>::new();
    for subject in subjects.iter().filter(|it| it.has_started()) {
        let flaws = subject.checks.iter().filter_map(|it| {
            Some((
                it.flaw?,
                format!("the test {} has failed: {}", it.name, it.detail),
            ))
        });
        let entry = worst.entry(subject.device.pci_bus_id.clone()).or_default();
        *entry = flaws.chain(entry.take()).max();
    }
    // GPUs do not all break at once, and a fatal fault on each could have the node replaced.
    let is_wrong = |it: &Option<(Flaw, String)>| matches!(it, Some((Flaw::WrongAnswer, _)));
    if worst.len() > 2 && worst.values().all(is_wrong) {
        for (flaw, reason) in worst.values_mut().flatten() {
            *flaw = Flaw::NoResult;
            reason.push_str("; as no GPU is right, the cause is likelier the driver or the host");
        }
    }
    worst.into_iter().collect()
}
