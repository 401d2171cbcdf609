//! Takes the devices that nobody holds out of use for as long as they are tested.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Instant;

use gpukit_health::cordons::{self, Cordons, LEASE, Purpose};
use gpukit_health::{Device, Snapshot};
use gpukit_holders::{DeviceHolders, Overview};
use gpukit_model::Result;
use gpukit_model::inventory::DriverSettings;

use crate::report::Status;
use crate::subject::{START, Subject};

/// Those that are still to be tested.
fn open<'a>(subjects: &[Subject<'a>]) -> Vec<&'a Device> {
    subjects
        .iter()
        .filter(|it| it.checks.is_empty())
        .map(|it| it.device)
        .collect()
}

/// Tells whether no device of the node is held.
fn skip_held(subjects: &mut [Subject<'_>], settings: &DriverSettings) -> Result<bool> {
    let overview = Overview::before_change(settings)?;
    for subject in subjects.iter_mut().filter(|it| it.checks.is_empty()) {
        if let Some(who) = overview.who_holds(&subject.device.uuid) {
            subject.note(START, Status::Skipped, format!("it {who}"));
        }
    }
    Ok(overview
        .devices
        .iter()
        .all(|row| !row.holders.as_ref().is_some_and(DeviceHolders::is_held)))
}

/// The cordons of a test that was killed would have its devices skipped, which counts as no failure.
fn await_other_test(devices: &[&Device], snapshot: &Snapshot) -> Result<()> {
    let deadline = Instant::now() + LEASE;
    while Instant::now() < deadline {
        let mut tests = Cordons::read()?;
        tests.0.retain(|cordon| cordon.purpose == Purpose::Test);
        if devices
            .iter()
            .all(|device| tests.of(device, snapshot).is_none())
        {
            break;
        }
        thread::sleep(LEASE / 100);
    }
    Ok(())
}

/// Gives each subject that cannot be had a check which says so, and runs `test` for the others. That
/// is told whether the node's GPUs have no other work.
pub(crate) fn during<'a>(
    subjects: &mut [Subject<'a>],
    snapshot: &Snapshot,
    settings: &DriverSettings,
    test: impl FnOnce(&mut [Subject<'a>], bool) -> Result<()>,
) -> Result<()> {
    await_other_test(&open(subjects), snapshot)?;
    // A device that is in use is not cordoned even for a moment, since its containers may restart.
    skip_held(subjects, settings)?;
    let (taken, others) = (
        cordons::move_test(snapshot, &[], &open(subjects))?,
        Cordons::read()?,
    );
    let others = Cordons(
        others
            .0
            .into_iter()
            .filter(|it| it.purpose != Purpose::Administrator)
            .collect(),
    );
    for subject in subjects
        .iter_mut()
        .filter(|it| it.checks.is_empty() && !taken.contains(&it.device))
    {
        let why = others
            .of(subject.device, snapshot)
            .map_or("is being tested".to_owned(), |it| it.describe());
        subject.note(START, Status::Skipped, format!("it {why}"));
    }
    if taken.is_empty() {
        return Ok(());
    }
    let (mut kept, mut result) = (taken.clone(), Ok(false));
    renewing(snapshot, &taken, || {
        cordons::await_withdrawal();
        result = skip_held(subjects, settings);
    });
    if let Ok(is_alone) = result {
        kept = cordons::move_test(snapshot, &taken, &open(subjects))?;
        renewing(snapshot, &kept, || {
            result = test(subjects, is_alone).and(Ok(is_alone))
        });
    }
    result.and(cordons::move_test(snapshot, &kept, &[]).map(drop))
}

fn renewing(snapshot: &Snapshot, devices: &[&Device], work: impl FnOnce()) {
    let (at_work, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(LEASE / 4) == Err(RecvTimeoutError::Timeout) {
                // The lease outlasts three failures, and the test's own process still shows as a holder.
                let _ = cordons::move_test(snapshot, devices, devices);
            }
        });
        work();
        drop(at_work);
    });
}
