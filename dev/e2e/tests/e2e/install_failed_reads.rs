//! Each job of the installer, with each of its opens and reads failing in turn.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::Path;

use gpukit_e2e::*;

use crate::common::assert_has;
use crate::install_fixture::*;

/// All that a job may change.
const DIRECTORIES: [&str; 7] = [
    "/etc/docker",
    "/etc/containerd",
    "/etc/nvidia-container-runtime",
    "/usr/local/nvidia",
    "/usr/local/bin",
    "/var/lib/gpukit",
    "/run/gpukit",
];
const SITE_CONFIG: &str = "/etc/nvidia-container-runtime/config.toml";
const STRICT: &str =
    "accept-nvidia-visible-devices-envvar-when-unprivileged = false # the administrator's\n";
const SANDBOX: &str = "/srv/sandbox";
const SANDBOX_RAN: &str = "/run/sandbox-ran";
const DOCKER: &str = r#"{
    "log-driver": "local",
    "runtimes": {"sandbox": {"path": "/srv/sandbox"}},
    "default-runtime": "sandbox"
}
"#;
/// No job is told to edit it.
const CONTAINERD: &str = "version = 2 # the administrator's\n";

const FLAGS: &str = "--engine=docker --set-as-default";
const INSTALL: &str = "gpukit install --engine=docker --set-as-default";
const INSTALLER: &str = "nvidia-ctk-installer -n --restart-mode=none --driver-root=/ \
                         --accept-nvidia-visible-devices-envvar-when-unprivileged=false";

/// The search for the driver only gives a line of the output, and has tests of its own. A lookup
/// opens each directory on its way by a relative name, and any of those fails it as the last does.
fn concerns_the_install(path: &Path) -> bool {
    if path.is_relative() {
        return ["daemon.json", "config.toml", "nvidia"]
            .map(Path::new)
            .contains(&path);
    }
    let mut ours = DIRECTORIES.iter().chain(&["/srv"]);
    ours.any(|directory| path.starts_with(directory))
}

/// The names and sizes of the files, and the texts of the small ones.
fn contents() -> String {
    let directories = DIRECTORIES.join(" ");
    sh(&format!(
        "find {directories} ! -type d -printf '%p %s %l\\n' 2>/dev/null | sort
         find {directories} -type f -size -64k 2>/dev/null | sort | xargs cat"
    ))
    .ok()
}

/// Through the runtime that Docker's config makes the default.
fn assert_safe(image: &Image) {
    assert_has(&read(SITE_CONFIG), &[STRICT]);
    assert_eq!(read(CONTAINERD_CONFIG), CONTAINERD);
    let docker: Value = read(DAEMON_JSON).parse().unwrap();
    assert_eq!(docker["log-driver"], "local");
    assert_eq!(docker["runtimes"]["sandbox"]["path"], SANDBOX);
    let default = &docker["runtimes"][docker["default-runtime"].as_str().unwrap()];
    let runtime = default["path"].as_str().unwrap();

    let _ = std::fs::remove_file(SANDBOX_RAN);
    run_through(Bundle::new(image), runtime);
    assert!(Path::new(SANDBOX_RAN).exists(), "the sandbox is bypassed");
    let greedy = Bundle::new(image)
        .runtime(runtime)
        .gpus("all")
        .run(&[PROBE]);
    assert!(!greedy.succeeded() || greedy.report().gpu_minors().is_empty());
}

/// `earlier` are the releases and commands that lead up to the job. `is_done` tells whether the
/// job's result is there.
fn survives_failed_reads(earlier: &[(&str, &str)], job: &str, is_done: impl Fn() -> bool) {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        unpack_releases();
        let script = format!("#!/bin/sh\n: >{SANDBOX_RAN}\nexec runc \"$@\"\n");
        write_program(SANDBOX, script);
        write(SITE_CONFIG, STRICT);
        write(DAEMON_JSON, DOCKER);
        write(CONTAINERD_CONFIG, CONTAINERD);
        for (release, line) in earlier {
            call(release, line).ok();
        }
        let make_directories = || run("mkdir", &[&["-p"], &DIRECTORIES[..]].concat()).ok();
        make_directories();
        let (image, before) = (Image::distroless(), DIRECTORIES.map(Snapshot::of));
        let (untouched, is_untouched) = (contents(), Cell::new(true));
        let reset = || {
            if !is_untouched.replace(true) {
                make_directories();
                before.iter().for_each(Snapshot::restore);
            }
        };
        // Every later read of a large file fails as its first does.
        let follows_open = Cell::new(false);
        let wanted = |read: &FileRead| {
            let is_first = follows_open.replace(read.is_open) || read.is_open;
            is_first && concerns_the_install(&read.path)
        };
        // Many failures leave the same files, and those need only one check.
        let checked = RefCell::new(BTreeSet::new());
        let check = |_: &str, outcome: Outcome| {
            let now = contents();
            is_untouched.set(now == untouched);
            if outcome.succeeded() {
                assert!(is_done(), "it exits 0 half done: {}", outcome.stdout);
            } else {
                outcome.fails(&["To fix"]);
            }
            if !checked.borrow_mut().insert(now) {
                return;
            }
            is_untouched.set(false);
            assert_safe(&image);
            let cannot_be_repeated = job.contains("rollback") && is_done();
            if !outcome.succeeded() && !cannot_be_repeated {
                call("new", job).ok();
                assert!(is_done());
                assert_safe(&image);
            }
            if job != INSTALLER && Path::new(TOOLKIT).exists() {
                assert_has(&call("new", "gpukit install --dry-run").ok(), &[FLAGS]);
            }
            call("new", "gpukit uninstall").ok();
            assert_eq!(read(DAEMON_JSON), DOCKER);
        };
        let (runs, last) = at_each_read(wanted, reset, || call("new", job), check);
        last.ok();
        let states = checked.borrow().len();
        println!("{job}: {runs} failed calls, {states} states");
        assert!(is_done() && runs >= 20);
    });
}

fn serves(release: &str) -> bool {
    release_in(TOOLKIT) == Some(release)
        && read(DAEMON_JSON).contains(r#""default-runtime": "nvidia""#)
}

#[test]
fn a_first_install_survives_failed_reads() {
    survives_failed_reads(&[], INSTALL, || serves("new"));
}

#[test]
fn an_upgrade_survives_failed_reads() {
    survives_failed_reads(&[("old", INSTALL)], "gpukit install", || serves("new"));
}

#[test]
fn a_rollback_survives_failed_reads() {
    let earlier = [("old", INSTALL), ("new", INSTALL)];
    survives_failed_reads(&earlier, "gpukit rollback", || serves("old"));
}

#[test]
fn an_uninstall_survives_failed_reads() {
    survives_failed_reads(&[("new", INSTALL)], "gpukit uninstall", || {
        read(DAEMON_JSON) == DOCKER && !Path::new(TOOLKIT).exists()
    });
}

#[test]
fn the_operators_installer_survives_failed_reads() {
    survives_failed_reads(&[], INSTALLER, || serves("new"));
}
