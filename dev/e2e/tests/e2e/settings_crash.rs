//! A change of settings that is killed, or loses power, at every point.

use std::path::Path;
use std::process::Command;

use gpukit_e2e::*;

use crate::plugin_kubelet::Daemon;
use crate::settings::{
    CONFIG, INSTALLED_CONFIG, JOURNAL, P, R, SITE_CONFIG, STORE, UNIT, YAML, files, gpukit, said,
};

/// Holds all that settings write outside a toolkit.
const DISK: &str = "/srv/disk";
const UNSET: &str = "unset settings";

fn set() -> String {
    format!("set {P}.device-id-strategy=uuid {R}.log-level=debug")
}

fn command(words: &str) -> Command {
    let mut command = Command::new("gpukit");
    command.args(words.split(' '));
    command
}

/// What a node can be seen to hold, once a command has had the chance to recover it.
fn recovered() -> (String, Vec<Option<String>>) {
    let values = gpukit("get").ok();
    assert!(!Path::new(JOURNAL).exists());
    let installed = std::fs::read_to_string(INSTALLED_CONFIG).ok();
    (values, [&files()[..3], &[installed]].concat())
}

fn prepare() {
    for directory in [
        "/etc/nvidia-container-runtime",
        "/etc/nvidia-k8s-device-plugin",
        "/etc/systemd/system",
        "/var/lib/gpukit",
    ] {
        sh(&format!("rm -rf {directory}; mkdir -p {DISK}{directory}")).ok();
        symlink(format!("{DISK}{directory}"), directory);
    }
    write(CONFIG, SITE_CONFIG);
    write(YAML, "version: v1 # the site's\n");
    write(format!("/etc/systemd/system/{UNIT}"), "[Service]\n");
}

/// Leaves every file changed, but not the store.
fn tear() {
    let killed = traced(&mut command(&set()), |_| {
        let entries = std::fs::read_dir("/var/lib/gpukit/settings")
            .ok()?
            .flatten();
        let mut names = entries.map(|entry| entry.file_name());
        (names.any(|name| name.to_string_lossy().starts_with(".settings.json")))
            .then_some(Signal::SIGKILL)
    });
    assert!(killed.code.is_none() && read(CONFIG).contains("debug"));
}

#[test]
fn a_kill_at_any_call_leaves_all_of_a_change_or_none() {
    sandboxed(Sandbox::plain(), || {
        prepare();
        // The Operator's toolkit has a config of its own, which must follow too.
        sh("env -i /usr/bin/nvidia-ctk-installer -n --no-runtime-config").ok();
        let unset = recovered();
        said(&set());
        let states = [(UNSET.to_owned(), unset), (set(), recovered())];
        for (from, to) in [(0, 1), (1, 0)] {
            let ((reset, before), (change, after)) = (&states[from], &states[to]);
            let mut kept = 0;
            let start = || {
                said(reset);
                assert_eq!(recovered(), *before);
                command(change)
            };
            let points = at_each_call(Signal::SIGKILL, start, |_, _| {
                let now = recovered();
                assert!(now == *before || now == *after, "{now:#?}");
                kept += usize::from(now == *after);
            });
            println!("{change}: {points} points, {kept} finished");
            assert!(points > 40 && kept > 0 && kept < points);
        }
    });
}

#[test]
fn a_power_cut_leaves_all_or_none_and_keeps_what_was_confirmed() {
    sandboxed(Sandbox::plain(), || {
        prepare();
        let (clean, unset) = (Snapshot::of(DISK), recovered());
        said(&set());
        let (changed, after) = (Snapshot::of(DISK), recovered());
        for (start, change, end) in [(&clean, &*set(), &after), (&changed, UNSET, &unset)] {
            start.restore();
            let states = after_each_power_cut(DISK, &mut command(change), |confirmed| {
                let now = recovered();
                assert!(
                    now == *end || (!confirmed && (now == unset || now == after)),
                    "{now:#?}"
                );
                said(UNSET);
                assert_eq!(recovered(), unset);
            });
            println!("{change}: {states} states");
            assert!(states > 10);
        }
    });
}

#[test]
fn recovery_can_be_killed_too_and_spares_edits_made_meanwhile() {
    sandboxed(Sandbox::plain(), || {
        prepare();
        let before = recovered();
        tear();
        let torn = Snapshot::of(DISK);
        let start = || {
            torn.restore();
            command("get")
        };
        let points = at_each_call(Signal::SIGKILL, start, |_, _| {
            assert_eq!(recovered(), before)
        });
        println!("recovery: {points} points");
        assert!(points > 10);
        assert_eq!(run("find", &[DISK, "-name", ".*"]).ok(), "");

        torn.restore();
        write(CONFIG, read(CONFIG) + "later = true\r\n");
        assert!(
            said(&format!("set {R}.mode=cdi"))
                .contains("interrupted change of settings was undone")
        );
        said(UNSET);
        assert_eq!(read(CONFIG), format!("{SITE_CONFIG}later = true\r\n"));
    });
}

#[test]
fn the_agent_serves_while_recovery_waits_for_systemd_and_then_tells_of_it() {
    sandboxed(Sandbox::plain(), || {
        prepare();
        let before = recovered();
        tear();
        write_program(
            "/usr/local/sbin/systemctl",
            "#!/bin/sh\n: >/run/asked\nuntil [ -e /run/answer ]; do sleep 0.1; done\n",
        );
        sh("mkdir -p /run/systemd/system").ok();
        let agent = Daemon::start("env PATH=/usr/local/sbin:/usr/bin:/bin gpukit agent");
        eventually("systemd is asked", || Path::new("/run/asked").exists());
        agent.says("the API is serving");
        assert_eq!(gpukit("get /tx/list").ok(), "[]");
        write("/run/answer", "");
        agent.says("interrupted change of settings was undone");
        assert_eq!(recovered(), before);
    });
}

#[test]
fn an_install_does_not_take_a_torn_change_for_the_administrators_rules() {
    sandboxed(Sandbox::plain(), || {
        prepare();
        let killed = traced(&mut command(&set()), |_| {
            read(CONFIG).contains("debug").then_some(Signal::SIGKILL)
        });
        assert!(killed.code.is_none());
        gpukit("install --no-runtime-config").ok();
        recovered();
        assert!(!read(CONFIG).contains("debug"));
    });
}

#[test]
fn recovery_of_a_committed_change_spares_a_file_that_was_edited_back() {
    sandboxed(Sandbox::plain(), || {
        prepare();
        let is_stored = |_: &Call| Path::new(STORE).exists().then_some(Signal::SIGKILL);
        let killed = traced(&mut command(&set()), is_stored);
        assert!(killed.code.is_none());
        assert!(Path::new(JOURNAL).exists());
        write(CONFIG, SITE_CONFIG);
        let said = gpukit("get").stderr;
        assert!(said.contains("interrupted change of settings was finished"));
        assert_eq!(read(CONFIG), SITE_CONFIG);
    });
}
