//! The agent and the refresh service keep specs current, and never widen one.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::*;
use crate::doctor_common::{doctor, without_engines};
use crate::health_common::{Agent, FAST};
use crate::packages_fixture::REFRESH_ENV;

const SPEC: &str = "/var/run/cdi/nvidia.yaml";
const STATIC_SPEC: &str = "/etc/cdi/nvidia.yaml";
const NEW_DRIVER: &str = "580.65.06";

fn generate(path: &str, flags: &str) {
    sh(&format!("gpukit cdi generate --output={path} {flags}")).ok();
}

/// As NVIDIA's tool and our first release write it.
fn generate_without_header(path: &str, flags: &str) {
    generate(path, flags);
    sh(&format!("sed -i '/^#/d' {path}")).ok();
}

/// What the service runs.
fn refresh() -> Outcome {
    sh(&format!(
        "NVIDIA_CTK_CDI_OUTPUT_FILE_PATH={SPEC} nvidia-ctk cdi generate"
    ))
}

/// The indices of the GPUs that the file names.
fn gpus_in(path: &str, node: &Node) -> Vec<usize> {
    let text = read(path);
    let is_listed =
        |index: &usize| text.contains(&format!("/dev/nvidia{}\n", node.gpus[*index].minor));
    (0..node.gpus.len()).filter(is_listed).collect()
}

fn clear() {
    sh("rm -rf /etc/cdi /var/run/cdi").ok();
}

#[test]
fn the_agent_renews_a_narrowed_spec_for_the_same_gpus() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(3).install();
        generate(SPEC, "--device-id=0");
        let _agent = Agent::start(FAST);
        node.change(|node| {
            node.upgrade(NEW_DRIVER);
            node.gpus.swap(0, 2);
        });
        eventually("the spec is renewed", || read(SPEC).contains(NEW_DRIVER));
        assert_eq!(gpus_in(SPEC, &node), [2]);

        // The spec of every GPU comes back when nothing narrows it, and goes when something does.
        clear();
        eventually("there is a spec", || Path::new(SPEC).exists());
        assert_eq!(gpus_in(SPEC, &node), [0, 1, 2]);
        generate(STATIC_SPEC, "--device-id=1");
        eventually("nothing overrides it", || !Path::new(SPEC).exists());
        assert_eq!(
            asking("nvidia.com/gpu=all").probe(&[]).gpu_minors(),
            minors(&node, [1])
        );
    });
}

#[test]
fn a_narrowed_edited_or_damaged_spec_is_neither_replaced_nor_overridden() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).with_mig(1, &[4, 3]).install();
        for path in [SPEC, STATIC_SPEC, "/var/run/cdi/site.yaml"] {
            let stays = |case: &str, outcome: fn(&Outcome)| {
                let state = || sh("ls -l --full-time /etc/cdi /var/run/cdi 2>&1 || :").ok();
                let before = state();
                outcome(&refresh());
                assert_eq!(state(), before, "{path}: {case}");
                clear();
            };
            let succeeds = |outcome: &Outcome| _ = outcome.ok();
            for flags in ["--device-id=0", "--device-id=0,1:0", "--no-all-device"] {
                generate(path, flags);
                stays(flags, succeeds);
                generate_without_header(path, flags);
                stays(flags, succeeds);
            }
            generate(path, "--device-id=0 --format=json");
            stays("JSON", succeeds);
            generate(path, "");
            sh(&format!("sed -i 's/fileMode: 438/fileMode: 384/' {path}")).ok();
            stays("edited", succeeds);
            generate_without_header(path, "");
            sh(&format!(
                "sed -i 's/- NVIDIA_VISIBLE_DEVICES=void/- SITE=ours/' {path}"
            ))
            .ok();
            stays("edited, without a header", succeeds);
            for damage in [
                ": >$f",
                "truncate -s 900 $f",
                "rm $f; ln -s gone $f",
                "rm $f; mkdir $f",
            ] {
                generate(path, "--device-id=0");
                sh(&format!("f={path}; {damage}")).ok();
                stays(damage, |outcome| _ = outcome.fails(&[SPEC, "To fix"]));
            }
        }
    });
}

#[test]
fn a_spec_without_a_header_is_judged_by_the_gpus_that_the_kernel_lists() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        generate_without_header(STATIC_SPEC, "");
        sh(&format!("echo '# Ansible managed' >>{STATIC_SPEC}")).ok();
        refresh().ok();
        assert_eq!(gpus_in(SPEC, &node), [0, 1]);

        // A third GPU, which NVML does not count just now, may be one that the spec leaves out.
        clear();
        generate_without_header(SPEC, "");
        let before = read(SPEC);
        std::fs::create_dir("/proc/driver/nvidia/gpus/0000:fe:00.0").unwrap();
        refresh().ok();
        assert_eq!(read(SPEC), before);
    });
}

#[test]
fn a_command_that_widens_a_spec_says_so() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).install();
        for output in [STATIC_SPEC, SPEC] {
            generate(STATIC_SPEC, "--device-id=0");
            let widened = sh(&format!("gpukit cdi generate --output={output}"));
            assert_has(
                &widened.stderr,
                &["GPUs that /etc/cdi/nvidia.yaml left out"],
            );
        }
    });
}

#[test]
fn no_failed_read_lets_the_service_widen_a_spec() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        for path in [SPEC, STATIC_SPEC] {
            clear();
            generate(path, "--device-id=0");
            let (runs, _) = at_each_read(
                |read| read.path.to_string_lossy().contains("/cdi"),
                || {},
                refresh,
                |failure, _| {
                    assert_eq!(gpus_in(path, &node), [0], "{failure}");
                    assert_eq!(Path::new(SPEC).exists(), path == SPEC, "{failure}");
                },
            );
            assert!(runs > 10, "{runs}");
        }
    });
}

#[test]
fn an_ordinary_spec_follows_the_driver_and_mig_whoever_wrote_it() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).with_mig(1, &[4, 3]).install();
        let writers = [generate, generate_without_header];
        for (round, path) in [SPEC, STATIC_SPEC].into_iter().enumerate() {
            for (turn, write_spec) in writers.into_iter().enumerate() {
                clear();
                write_spec(path, "");
                let version = format!("58{round}.6{turn}.06");
                node.change(|node| {
                    node.upgrade(&version);
                    node.gpus[1].set_mig([&[7][..], &[3, 2, 1]][turn]);
                });
                refresh().ok();
                assert_eq!(
                    read(SPEC).trim_end(),
                    sh("gpukit cdi generate").ok(),
                    "{path}"
                );
                assert_has(&read(SPEC), &[&version]);
            }
        }
    });
}

#[test]
fn damaged_settings_of_the_service_give_no_spec_of_every_gpu() {
    sandboxed(Sandbox::plain().systemd(), || {
        let node = Node::default().with_gpus(2).install();
        let unit = repository().join("packaging/systemd/nvidia-cdi-refresh.service");
        sh(&format!(
            "cp {} /etc/systemd/system; systemctl daemon-reload",
            unit.display()
        ))
        .ok();
        let restart = || sh("systemctl restart nvidia-cdi-refresh.service");
        let agent_runs_once = || {
            let agent = Agent::start(FAST);
            node.raise_xid(0, 39, None);
            agent.awaits_event("cleared by a good probe");
            drop(agent);
            sh("rm -r /var/lib/gpukit/health").ok();
        };
        write(
            REFRESH_ENV,
            b"# caf\xe9\nNVIDIA_CTK_CDI_GENERATE_DEVICE_IDS=0\n",
        );
        restart().ok();
        assert_eq!(gpus_in(SPEC, &node), [0]);
        // As at boot, when the agent comes before the service.
        clear();
        agent_runs_once();
        assert!(!Path::new(SPEC).exists());

        for damaged in [
            &b""[..],
            b"\0\0\0\0",
            b"NVIDIA_CTK_CDI_GENER",
            b"\xef\xbb\xbfNVIDIA_CTK_CDI_GENERATE_DEVICE_IDS=0\n",
            b"OWNER=caf\xe9\nNVIDIA_CTK_CDI_GENERATE_DEVICE_IDS=0\n",
        ] {
            write(REFRESH_ENV, damaged);
            let _ = restart();
            assert!(
                !Path::new(SPEC).exists() || gpus_in(SPEC, &node) == [0],
                "{damaged:?}"
            );
        }

        // The administrator may widen it.
        write(REFRESH_ENV, "NVIDIA_CTK_CDI_GENERATE_DEVICE_IDS=0\n");
        restart().ok();
        write(REFRESH_ENV, "# Every GPU\n");
        restart().ok();
        assert_eq!(gpus_in(SPEC, &node), [0, 1]);
    });
}

#[test]
fn doctors_remedy_keeps_a_stale_spec_narrow() {
    without_engines(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(3).install();
        generate_without_header(STATIC_SPEC, "--device-id=0,2");
        node.change(|node| node.upgrade(NEW_DRIVER));
        let report = doctor().stdout;
        let (_, remedy) = report.split_once("run `sudo gpukit cdi generate").unwrap();
        sh(&format!(
            "gpukit cdi generate{}",
            remedy.split('`').next().unwrap()
        ))
        .ok();
        assert_has(&read(STATIC_SPEC), &[NEW_DRIVER]);
        assert_eq!(gpus_in(STATIC_SPEC, &node), [0, 2]);

        generate(SPEC, "");
        assert_has(
            &doctor().stdout,
            &["has only some devices", &format!("sudo rm {SPEC}")],
        );
    });
}
