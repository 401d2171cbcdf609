//! A test from the choice of its devices to its record.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use gpukit_grant::cache;
use gpukit_health::{Cause, Device, HealthConfig, Snapshot, State, cordons, measure, record_tests};
use gpukit_linux::cgroup;
use gpukit_model::inventory::Inventory;
use gpukit_model::{Problem, Result};

use crate::child::Step;
use crate::lease;
use crate::report::{Report, Status};
use crate::steps::{AT_ONCE, Steps};
use crate::subject::{START, Subject};
use crate::verdict::{results, watch_xids};

/// CUDA may take half of this to start on GPUs that are not in persistence mode.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// Of the host's memory, for a process with a context and its buffer for copies. This is an estimate.
const MIB_EACH: u64 = 400;

pub struct Options {
    /// Indices, UUIDs or PCI addresses. Without any, all devices are tested.
    pub devices: Vec<String>,
    pub burn: Option<Duration>,
    /// For each step.
    pub timeout: Duration,
    /// It is the one test that follows a boot.
    pub is_of_boot: bool,
    pub progress: fn(&str),
}

/// Tests the devices, and stores what is wrong with them in the health state. The calling process
/// must be `gpukit`.
pub fn run(config: &HealthConfig, options: &Options) -> Result<Report> {
    // This also loads the modules and makes the device nodes that CUDA needs.
    let inventory = &cache::load(&config.driver)
        .map_err(|why| why.problem)?
        .inventory;
    if let Err(problem) = inventory.driver.platform.require_ordinary("`gpukit test`") {
        // One setting serves all nodes of a cluster, and must not keep this one's GPU from its pods.
        return match options.is_of_boot {
            true => {
                record_tests(config, &BTreeMap::new(), true).map(|()| Report { gpus: Vec::new() })
            }
            false => Err(problem),
        };
    }
    let before = measure(config, config.driver.timeout).snapshot;
    before.unprobed.clone().map_or(Ok(()), Err)?;
    let mut subjects = choose(&before, inventory, &options.devices)?;
    check_room(subjects.len())?;
    let (start, mut is_recorded) = (Step::start(&inventory.driver, 1)?, false);
    lease::during(
        &mut subjects,
        &before,
        &config.driver,
        |subjects, is_alone| {
            Steps {
                config,
                options,
                inventory,
                is_alone,
            }
            .take(subjects, &start)?;
            watch_xids(
                subjects,
                &before,
                &measure(config, config.driver.timeout).snapshot,
            );
            let results = results(subjects, inventory);
            record_tests(config, &results, options.is_of_boot)?;
            is_recorded = true;
            // The cordons must last until a device plugin has seen the faults, at its next probe.
            if !options.is_of_boot
                && cordons::has_kubelet()
                && results.values().any(|it| it.flaw.is_some())
            {
                (options.progress)("waiting for the device plugin to see the result");
                thread::sleep(config.probe_interval + Duration::from_secs(2));
            }
            Ok(())
        },
    )?;
    // A job that a passed test admits would otherwise get a GPU that containers are kept from.
    for subject in subjects
        .iter_mut()
        .filter(|it| it.has_started() && it.device.has_fatal_fault())
    {
        let reason = subject.device.reason.as_deref().unwrap_or_default();
        subject.note(
            "health",
            Status::Fail,
            format!("it has a fatal fault from before: {reason}"),
        );
    }
    if options.is_of_boot && !is_recorded {
        record_tests(config, &BTreeMap::new(), true)?;
    }
    Ok(Report {
        gpus: subjects.into_iter().map(Subject::into_tested).collect(),
    })
}

/// A process that is killed for its memory would count against its GPU, and may take an agent along.
fn check_room(devices: usize) -> Result<()> {
    let needed = MIB_EACH * devices.min(AT_ONCE) as u64;
    match cgroup::memory_limit().map(|bytes| bytes >> 20) {
        Some(mib) if mib < needed => Err(Problem::refused(
            format!(
                "the test needs about {needed} MiB of memory, and this process's cgroup may have {mib}"
            ),
            format!(
                "{}raise that limit; in the chart, raise resources.limits.memory or set health.testAtBoot",
                if mib < MIB_EACH {
                    ""
                } else {
                    "name fewer GPUs or "
                }
            ),
        )),
        _ => Ok(()),
    }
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
            is_near: false,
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
