//! What the checks of a test come to.

use std::collections::BTreeMap;

use gpukit_health::{Flaw, Snapshot, TestResult};
use gpukit_model::inventory::Inventory;

use crate::report::Status;
use crate::subject::{HOST_COPIES, Subject};

/// On a GPU that nobody else uses, even an XID that would be an application's fault is the GPU's.
pub(crate) fn watch_xids(subjects: &mut [Subject<'_>], before: &Snapshot, after: &Snapshot) {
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

/// By PCI address, for each GPU that was tested.
pub(crate) fn results(
    subjects: &[Subject<'_>],
    inventory: &Inventory,
) -> BTreeMap<String, TestResult> {
    let tested = || subjects.iter().filter(|it| it.has_started());
    // Alone, a GPU that was slower than the others would seem to have recovered.
    let has_company = tested().count() > 1 || inventory.gpus.len() == 1;
    let mut results = BTreeMap::new();
    for gpu in tested().filter_map(|it| it.gpu) {
        let checks = || {
            tested()
                .filter(|it| it.device.pci_bus_id == gpu.pci_bus_id)
                .flat_map(|it| &it.checks)
        };
        let is_passed = |name: &&str| {
            let statuses =
                Vec::from_iter(checks().filter(|it| it.name == *name).map(|it| it.status));
            statuses.len() >= gpu.mig_devices.len()
                && statuses.iter().all(|status| *status == Status::Pass)
                && (*name != HOST_COPIES || has_company)
        };
        let result = TestResult {
            flaw: checks()
                .filter_map(|it| Some((it.flaw?, it.name, it.detail.clone())))
                .max(),
            passed: checks().map(|it| it.name).filter(is_passed).collect(),
        };
        results.insert(gpu.pci_bus_id.clone(), result);
    }
    // GPUs do not all break at once, and a fatal fault on each could have the node replaced.
    let is_wrong = |it: &TestResult| matches!(it.flaw, Some((Flaw::WrongAnswer, ..)));
    if results.len() > 2 && results.values().all(is_wrong) {
        for (flaw, _, detail) in results.values_mut().filter_map(|it| it.flaw.as_mut()) {
            *flaw = Flaw::NoResult;
            detail.push_str("; as no GPU is right, the cause is likelier the driver or the host");
        }
    }
    results
}
