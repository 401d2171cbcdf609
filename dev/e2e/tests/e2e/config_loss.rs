//! A config that is emptied, deleted or unreadable never gives way to the defaults.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::*;

pub(crate) const KEY: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged";
pub(crate) const STRICT: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n";
pub(crate) const SANDBOXED: &str = "nvidia-container-runtime.runtimes = ['/opt/sandbox', 'runc']\n";
const RECORDS: &str = "/var/lib/gpukit/records";

/// Stand-ins for low-level runtimes, which say who they are.
pub(crate) fn fake_runtimes() {
    write_program("/opt/sandbox", "#!/bin/sh\necho sandbox\n");
    write_program("/usr/local/sbin/runc", "#!/bin/sh\necho runc\n");
}

/// Has `shim` create a container, and tells which runtime it handed over to and whether it added a
/// GPU. `None` if it refused.
pub(crate) fn create(shim: &str, devices: &str) -> Option<(String, bool)> {
    let bundle = Bundle::new(&Image::distroless()).gpus(devices);
    bundle.save(&[PROBE]);
    let outcome = create_from(shim, bundle.directory());
    let has_gpu = read(bundle.config_path()).contains("/dev/nvidiactl");
    outcome.succeeded().then(|| (outcome.ok(), has_gpu))
}

fn create_from(shim: &str, bundle: &Path) -> Outcome {
    let bundle = bundle.to_str().unwrap();
    run(
        "env",
        &["PATH=/usr/local/sbin", shim, "create", "-b", bundle, "id"],
    )
}

fn by_package(devices: &str) -> Option<(String, bool)> {
    create("/usr/bin/nvidia-container-runtime", devices)
}

pub(crate) fn on(runtime: &str, has_gpu: bool) -> Option<(String, bool)> {
    Some((runtime.to_owned(), has_gpu))
}

fn records() -> String {
    sh(&format!("cat {RECORDS}/*")).ok()
}

#[test]
fn a_lost_config_keeps_its_sandbox_and_rules_and_is_rebuilt_with_them() {
    sandboxed(Sandbox::plain(), || {
        Node::default().install();
        fake_runtimes();
        let rules = format!("{STRICT}{SANDBOXED}supported-driver-capabilities = 'utility'\n");
        for (loss, repair) in [
            (
                ": >$1",
                "nvidia-ctk config --in-place --set gpukit.cuda-compat=false",
            ),
            ("printf ' \\n\\t' >$1", "gpukit install --no-runtime-config"),
            (
                "head -c 99 /dev/zero >$1",
                "gpukit set nvidia-container-runtime.log-level=warn",
            ),
            (
                "rm $1",
                "gpukit set nvidia-container-runtime.log-level=error",
            ),
        ] {
            write(CONFIG, &rules);
            assert_eq!(by_package(""), on("sandbox", false));
            let recorded = records();
            run("sh", &["-c", loss, "sh", CONFIG]).ok();
            assert_eq!(by_package("all"), on("sandbox", false), "{loss}");
            assert_eq!(records(), recorded);
            let doctor = run("gpukit", &["doctor"]);
            assert!(!doctor.succeeded() && !doctor.stdout.contains("sound"));

            sh(repair).ok();
            assert_has(&read(CONFIG), &[STRICT, "/opt/sandbox", "\"utility\""]);
        }
    });
}

#[test]
fn no_repair_puts_the_defaults_in_place_of_rules_that_it_cannot_know() {
    sandboxed(Sandbox::plain(), || {
        Node::default().install();
        fake_runtimes();
        for loss in ["ln -s /srv/unmounted.toml $1", "head -c 99 /dev/zero >$1"] {
            let script = format!("mkdir -p ${{1%/*}}; rm -f $1; {loss}");
            run("sh", &["-c", &script, "sh", CONFIG]).ok();
            for repair in [
                "install --no-runtime-config",
                "set nvidia-container-runtime.log-level=warn",
            ] {
                sh(&format!("gpukit {repair}")).fails(&[CONFIG, "To fix"]);
                assert_eq!(by_package("all"), None, "{loss}");
            }
        }

        sh(&format!("rm {CONFIG}; gpukit install --no-runtime-config")).ok();
        write(CONFIG, "");
        assert_eq!(
            create("/usr/local/nvidia/toolkit/nvidia-container-runtime", "all"),
            None
        );
        assert_has(&sh("gpukit install").ok(), &["has lost its content"]);

        write(CONFIG, STRICT);
        sh("nvidia-ctk-installer --no-daemon --no-runtime-config").fails(&[KEY, "To fix"]);

        // NVIDIA's packages write this key, which has no effect here.
        write(
            CONFIG,
            "nvidia-container-cli.ldconfig = '@/sbin/ldconfig.real'",
        );
        by_package("");
        sh(&format!("rm {CONFIG}")).ok();
        assert_eq!(by_package("all"), on("runc", true));
    });
}

#[test]
fn a_setting_holds_when_the_file_is_deleted_before_any_container_starts() {
    sandboxed(Sandbox::plain(), || {
        Node::default().install();
        fake_runtimes();
        sh("gpukit set nvidia-container-runtime.mode=legacy").ok();
        sh(&format!("rm {CONFIG}")).ok();
        assert_eq!(by_package("all"), None);
        assert_eq!(by_package(""), on("runc", false));
        sh("gpukit unset settings").ok();
        assert_eq!(by_package("all"), on("runc", true));
    });
}

#[test]
fn a_file_that_held_nothing_but_defaults_can_go() {
    sandboxed(Sandbox::plain(), || {
        Node::default().install();
        fake_runtimes();
        for step in [": >$1", ":", "nvidia-ctk config default -o $1", "rm $1"] {
            sh("mkdir -p /etc/nvidia-container-runtime").ok();
            run("sh", &["-c", step, "sh", CONFIG]).ok();
            assert_eq!(by_package("all"), on("runc", true), "{step}");
        }
    });
}

#[test]
fn an_unreadable_record_is_not_overwritten_and_gives_no_other_runtime() {
    sandboxed(Sandbox::plain(), || {
        fake_runtimes();
        let bundle = Bundle::new(&Image::distroless());
        bundle.save(&[PROBE]);
        let directory = bundle.directory().to_owned();
        let start = || create_from("/usr/bin/nvidia-container-runtime", &directory);
        let is_record = |read: &FileRead| read.path.starts_with(RECORDS);
        let failing = |read: &FileRead| is_record(read).then_some(Errno::EIO);
        write(CONFIG, SANDBOXED);
        start().ok();
        let recorded = records();

        write(CONFIG, format!("{STRICT}{SANDBOXED}"));
        assert_eq!(with_failed_reads(failing, start).ok(), "sandbox");
        write(CONFIG, "");
        with_failed_reads(failing, start).fails(&["cannot tell which low-level runtime"]);
        let on_sandbox = |_: &str, outcome: Outcome| assert_eq!(outcome.ok(), "sandbox");
        assert!(at_each_read(is_record, || (), start, on_sandbox).0 > 0);
        assert_eq!(records(), recorded);

        sh(&format!(
            "sed -i 's/\"format\": 1/\"format\": 2/' {RECORDS}/*"
        ))
        .ok();
        let newer = records();
        write(CONFIG, STRICT);
        assert_eq!(start().ok(), "runc");
        assert_eq!(records(), newer);
    });
}

#[test]
fn a_rule_in_upper_case_is_obeyed_and_edited_in_place() {
    sandboxed(Sandbox::plain(), || {
        Node::default().install();
        fake_runtimes();
        let upper = format!("{} = false\n", KEY.to_uppercase());
        write(CONFIG, &upper);
        assert_eq!(by_package("all"), on("runc", false));
        sh("gpukit set nvidia-container-runtime.visible-devices-envvar-when-unprivileged=true")
            .ok();
        assert_eq!(read(CONFIG), upper.replace("false", "true"));
        sh("gpukit unset settings").ok();
        assert_eq!(read(CONFIG), upper);
        sh(&format!("nvidia-ctk config -i --set {KEY}=true")).ok();
        assert_eq!(by_package("all"), on("runc", true));

        write(CONFIG, format!("{upper}{KEY} = true\n"));
        assert_eq!(by_package("all"), None);
    });
}

#[test]
fn a_stray_byte_is_harmless_in_a_comment_and_damage_in_a_value() {
    sandboxed(Sandbox::plain(), || {
        Node::default().install();
        fake_runtimes();
        write(CONFIG, [b"# Gr\xfc\xdfe\n", SANDBOXED.as_bytes()].concat());
        assert_eq!(by_package("all"), on("sandbox", true));
        let garbled = b"nvidia-container-runtime.runtimes = ['/opt/s\xe1ndbox', 'runc']\n";
        write(CONFIG, garbled);
        assert_eq!(by_package(""), on("sandbox", false));
        assert_eq!(by_package("all"), None);
    });
}
