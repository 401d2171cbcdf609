//! The rules that depend on time and on reboots. The end-to-end tests have the rest.

use std::time::Duration;

use gpukit_node::faults::{Action, Ends, State, Uptime, format};
use proptest::prelude::*;

use super::*;
use crate::kernel_log::{Message, Record, Source, Xid};

const GPU: &str = "0000:1a:00.0";
const QUIET: Duration = Duration::from_secs(300);

fn xid(code: u32, source: Source, text: &str) -> Xid {
    Xid {
        address: GPU.into(),
        instance: None,
        code,
        text: text.into(),
        source,
    }
}

fn at(seconds: u64) -> Uptime {
    Uptime(Duration::from_secs(seconds))
}

fn log(ledger: &mut Ledger, seconds: u64, code: u32) {
    ledger.enter_xid(&xid(code, Source::Log, ""), at(seconds), QUIET);
}

fn actions(ledger: &Ledger) -> Vec<Action> {
    let faults = ledger
        .faults
        .iter()
        .filter(|fault| fault.state != State::Healthy);
    faults.map(|fault| fault.action).collect()
}

#[test]
fn a_burst_is_one_strike_and_prolongs_the_quiet_period() {
    let mut ledger = Ledger::default();
    (0..50).for_each(|n| log(&mut ledger, n * 200, 39));
    assert_eq!(ledger.faults[0].ends, Ends::After(at(49 * 200 + 300)));
    log(&mut ledger, 20_000, 39);
    assert_eq!(actions(&ledger), [Action::Wait]);
    log(&mut ledger, 30_000, 39);
    assert_eq!(actions(&ledger), [Action::ResetGpu]);
    log(&mut ledger, 40_000, 39);
    assert_eq!(actions(&ledger), [Action::ResetGpu]);
}

#[test]
fn an_applications_faults_never_escalate() {
    let mut ledger = Ledger::default();
    (0..50).for_each(|n| log(&mut ledger, n * 1000, 31));
    assert_eq!(actions(&ledger), []);
}

#[test]
fn a_fault_that_two_reboots_did_not_cure_holds_until_it_is_cleared() {
    let mut ledger = Ledger::default();
    for (boot, expected) in [Action::Reboot, Action::Reboot, Action::InspectHardware]
        .iter()
        .enumerate()
    {
        ledger.enter_boot(boot.to_string());
        assert_eq!(actions(&ledger), []);
        log(&mut ledger, 100, 79);
        assert_eq!(actions(&ledger), [*expected]);
    }
    ledger.enter_boot("next".into());
    assert_eq!(actions(&ledger), [Action::InspectHardware]);
    assert_eq!(ledger.clear(Some(GPU)).unwrap().cleared.len(), 1);
    log(&mut ledger, 100, 79);
    assert_eq!(actions(&ledger), [Action::Reboot]);
}

#[test]
fn the_logs_line_adds_what_nvmls_event_lacks() {
    let mut ledger = Ledger::default();
    ledger.enter_xid(&xid(154, Source::Listener(1), ""), at(5), QUIET);
    assert_eq!(actions(&ledger), []);
    ledger.enter_xid(
        &xid(154, Source::Log, "from 0x0 to 0x1 (Reset)"),
        at(5),
        QUIET,
    );
    assert_eq!(actions(&ledger), [Action::ResetGpu]);
    assert_eq!(ledger.error_counts()[0].count, 1);
    ledger.enter_xid(
        &xid(154, Source::Log, "from 0x1 to 0x0 (None)"),
        at(60),
        QUIET,
    );
    assert_eq!(actions(&ledger), []);
}

#[test]
fn loading_the_driver_cures_only_what_came_before() {
    let mut ledger = Ledger::default();
    let loaded = |number, seconds| Record {
        number,
        at: at(seconds),
        message: Message::DriverLoaded,
    };
    for seconds in [100, 300] {
        ledger.enter_xid(&xid(48, Source::Listener(1), ""), at(seconds), QUIET);
    }
    for (number, seconds) in [(0, 5), (1, 200)] {
        ledger.enter_record(&loaded(number, seconds), QUIET);
        assert_eq!(actions(&ledger), [Action::ResetGpu]);
    }
    ledger.enter_record(&loaded(2, 400), QUIET);
    assert_eq!(actions(&ledger), []);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn sources_that_tell_of_the_same_errors_in_any_order_count_them_once(
        tellers in (1..20usize).prop_flat_map(|errors| Just([0, 1, 2].repeat(errors)).prop_shuffle()),
    ) {
        let mut ledger = Ledger::default();
        for teller in &tellers {
            let source = [Source::Log, Source::Listener(1), Source::Listener(2)][*teller];
            ledger.enter_xid(&xid(13, source, ""), at(5), QUIET);
        }
        prop_assert_eq!(ledger.error_counts()[0].count, tellers.len() as u64 / 3);
    }

    #[test]
    fn storing_the_ledger_and_reading_the_log_again_changes_nothing(codes in prop::collection::vec(0..180u32, 0..40)) {
        let record = |(number, code)| Record { number, at: at(number * 100), message: Message::Xid(xid(code, Source::Log, "")) };
        let records: Vec<_> = (0..).zip(codes).map(record).collect();
        let mut ledger = Ledger::default();
        records.iter().for_each(|record| ledger.enter_record(record, QUIET));
        let mut again: Ledger = format::decode("ledger".as_ref(), format::FORMAT.encode(&ledger).unwrap().as_bytes()).unwrap();
        records.iter().for_each(|record| again.enter_record(record, QUIET));
        prop_assert_eq!(again, ledger);
    }
}
