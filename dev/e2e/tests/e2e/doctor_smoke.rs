//! `gpukit doctor --smoke`.

use gpukit_e2e::*;

use crate::common::*;
use crate::doctor_common::*;

const NO_VARIABLE: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n";

fn smoke() -> Outcome {
    run("gpukit", &["doctor", "--smoke"])
}

#[track_caller]
fn assert_passes_with(gpu: &str, outcome: &Outcome) {
    let words = format!("for GPU {gpu} may open that GPU and no other, and loads libcuda and NVML");
    assert_has(&outcome.stdout, &["ok    smoke", &words]);
    assert_eq!(
        sh("find /run /sys/fs/cgroup -name '*gpukit-smoke*'").ok(),
        ""
    );
}

#[test]
fn the_smoke_test_passes_under_any_rules_and_leaves_nothing() {
    without_engines(Sandbox::plain(), || {
        let mut node = Node::default().install();
        // As a run that was killed leaves it.
        write("/run/gpukit-smoke-4194303/config.json", "{}");
        let mode = |mode: &str| format!("[nvidia-container-runtime]\nmode = '{mode}'\n");
        let mounts =
            format!("{NO_VARIABLE}accept-nvidia-visible-devices-as-volume-mounts = true\n");
        let management = mode("cdi") + "modes.cdi.default-kind = 'management.nvidia.com/gpu'\n";
        for config in [NO_VARIABLE, &mounts, &mode("legacy"), &management] {
            write(CONFIG, config);
            assert_passes_with("7", &smoke());
        }
        write(CONFIG, mode("cdi"));
        assert_has(&smoke().stdout, &["fail  smoke", "no spec"]);
        let by_index = [
            "--device-name-strategy=index",
            "--output=/etc/cdi/nvidia.yaml",
        ];
        run("gpukit", &[&["cdi", "generate"], &by_index[..]].concat()).ok();
        assert_passes_with("7", &smoke());
        sh(&format!(
            "rm -r /etc/cdi; nvidia-ctk config default -o {CONFIG}"
        ))
        .ok();

        node.change(|node| {
            node.gpus[7].lost = true;
            node.gpus[6].set_mig(&[3, 2]);
        });
        assert_passes_with("6:1", &smoke());
    });
}

#[test]
fn the_smoke_test_needs_only_the_two_executables() {
    without_engines(Sandbox::plain().cgroup_v2(), || {
        let _node = Node::default().with_driver_container().install();
        sh("mkdir /opt/two; mv /usr/bin/gpukit /usr/bin/gpukit-runtime /opt/two").ok();
        let outcome = run("/opt/two/gpukit", &["doctor", "--smoke"]);
        assert_has(&no_alarm(&outcome), &["asked /opt/two/gpukit-runtime"]);
        assert_passes_with("7", &outcome);
    });
}

#[test]
fn the_smoke_test_finds_what_no_other_check_can() {
    without_engines(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(4).install();
        write(
            CONFIG,
            "[nvidia-container-runtime]\nruntimes = ['/opt/runtime']\n",
        );
        // It is called with `--root STATE run --bundle DIRECTORY ID`.
        let runtime_that = |step: &str| {
            let script = format!("#!/bin/sh\n[ \"$3\" != run ] || {step}\nexec runc \"$@\"\n");
            write_program("/opt/runtime", script);
        };
        runtime_that("true");
        let mut transcript = Transcript::begin();
        transcript.note("A sound runtime", &smoke());
        for (title, edit) in [
            (
                "The runtime allows every device",
                r#"s/"allow": *false/"allow":true/"#,
            ),
            (
                "The runtime allows no device",
                r#"s/"allow": *true/"allow":false/g"#,
            ),
            ("The runtime runs no hook", r#"s/"hooks"/"ignored"/"#),
        ] {
            runtime_that(&format!("sed -i '{edit}' \"$5/config.json\""));
            transcript.note(title, &smoke());
        }
        runtime_that("{ echo 'no space left for a cgroup' >&2; exit 1; }");
        transcript.note("The runtime fails", &smoke());
        assert_eq!(sh("find /run -name '*gpukit-smoke*'").ok(), "");
        transcript.matches("doctor_smoke");
    });
}
