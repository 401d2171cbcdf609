use gpukit_model::Problem;
use serde_json::{Value, json};

use super::*;

const GPU: &str = "0000:1a:00.0";

/// A ledger with one fault, as the first release wrote it.
fn ledger(cause: Value, state: &str, action: &str, ends: Value) -> Value {
    let fault = json!({
        "address": GPU, "instance": null, "cause": cause, "state": state, "reason": "it broke",
        "action": action, "since": "2026-03-02T10:41:07Z", "raised": {"secs": 9, "nanos": 0},
        "unconfirmed": false, "ends": ends,
    });
    let gpu = json!({
        "address": GPU, "uuid": "GPU-a", "name": "A100", "index": 0, "present": true,
        "mig_devices": [{"uuid": "MIG-a", "index": 0, "profile": "1g.10gb", "instance": 7}],
        "most_nvlinks": 0, "uncorrected_ecc_errors": 0, "energy_mark": null,
    });
    json!({
        "format": 1, "boot": "first", "next_record": 3, "gpus": [gpu], "faults": [fault],
        "strikes": [], "tallies": [], "events": [],
    })
}

fn double_bit_error() -> Value {
    ledger(
        json!({"xid": 48}),
        "unhealthy",
        "reset-gpu",
        json!("on-reset"),
    )
}

fn found(ledgers: &[&Value], boot: Result<&str>) -> Result<Vec<FatalFault>> {
    let decode =
        |ledger: &&Value| format::decode(LEDGER.as_ref(), ledger.to_string().as_bytes()).unwrap();
    fatal_in(ledgers.iter().map(decode).collect(), || {
        boot.clone().map(String::from)
    })
}

#[test]
fn only_faults_that_need_a_reset_a_reboot_or_a_repair_are_fatal() {
    let quiet = json!({"after": {"secs": 309, "nanos": 0}});
    for (cause, state, action, ends, in_each_boot) in [
        (
            json!({"xid": 48}),
            "unhealthy",
            "reset-gpu",
            json!("on-reset"),
            [1, 0],
        ),
        (
            json!({"xid": 79}),
            "unhealthy",
            "reboot",
            json!("on-reboot"),
            [1, 0],
        ),
        (
            json!({"xid": 54}),
            "unhealthy",
            "inspect-hardware",
            json!("on-clear"),
            [1, 1],
        ),
        (
            json!("no-answer"),
            "unhealthy",
            "reboot",
            json!("when-gone"),
            [1, 0],
        ),
        (
            json!("remap-failed"),
            "unhealthy",
            "inspect-hardware",
            json!("when-gone"),
            [1, 1],
        ),
        (json!({"xid": 39}), "unhealthy", "wait", quiet, [0, 0]),
        (
            json!("fabric"),
            "unhealthy",
            "check-fabric-manager",
            json!("when-gone"),
            [0, 0],
        ),
        (
            json!("link-down"),
            "degraded",
            "reset-gpu",
            json!("when-gone"),
            [0, 0],
        ),
    ] {
        let ledger = ledger(cause, state, action, ends);
        let counts = ["first", "second"].map(|boot| found(&[&ledger], Ok(boot)).unwrap().len());
        assert_eq!(counts, in_each_boot, "{ledger}");
    }
}

#[test]
fn a_fault_says_which_devices_it_affects() {
    let place = |ledger: &Value| {
        let fault = found(&[ledger], Ok("first")).unwrap().remove(0);
        assert!(
            fault.remedy.contains("`gpukit health ") && fault.remedy.contains(" 0000:"),
            "{fault:?}"
        );
        (fault.address, fault.uuid, fault.instance)
    };
    let (address, uuid) = (Some(GPU.to_owned()), Some("GPU-a".to_owned()));
    let mut stored = double_bit_error();
    for (instance, expected) in [(7, Some(7)), (8, None)] {
        stored["faults"][0]["instance"] = json!(instance);
        assert_eq!(place(&stored), (address.clone(), uuid.clone(), expected));
    }
    stored["gpus"][0]["present"] = json!(false);
    assert_eq!(place(&stored), (address, None, None));

    let mut switch = ledger(
        json!({"sxid": 20034}),
        "unhealthy",
        "reboot",
        json!("on-reboot"),
    );
    switch["faults"][0]["address"] = json!("0000:c1:00.0");
    assert_eq!(place(&switch), (None, None, None));
}

#[test]
fn the_exceptions_in_one_ledger_hold_for_both() {
    let (host, mut pod) = (double_bit_error(), double_bit_error());
    for (disabled, expected) in [("79", 1), ("48", 0), ("all", 0)] {
        let filter = XidFilter::parse(disabled, "");
        pod["exceptions"] = json!([{"monitor": "gpukit", "boot": "first", "filter": filter}]);
        assert_eq!(found(&[&host, &pod], Ok("first")).unwrap().len(), expected);
    }
}

#[test]
fn an_unknown_boot_is_not_a_reboot() {
    let problem = Problem::new("no boot id", "mount /proc");
    assert_eq!(
        found(&[&double_bit_error()], Err(problem.clone())),
        Err(problem)
    );
}

#[test]
fn only_an_absent_ledger_means_no_faults() {
    let directory = tempfile::tempdir().unwrap();
    let (path, outcome) = (directory.path().join(LEDGER), || read(directory.path()));
    assert!(outcome().unwrap().is_none());
    for (content, remedy) in [
        ("", "gpukit health clear"),
        ("{\"format\":1}", "gpukit health clear"),
        ("{\"format\":2}", "install the release that wrote it"),
    ] {
        std::fs::write(&path, content).unwrap();
        assert!(
            outcome().err().unwrap().remedy.contains(remedy),
            "{content}"
        );
    }
    std::fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink("nowhere", &path).unwrap();
    assert!(outcome().is_err());
}
