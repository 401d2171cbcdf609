//! `gpukit test`, on a stand-in `libcuda` that interprets its kernels.

use std::process::{Command, Stdio};

use gpukit_e2e::*;

use crate::common::{asking, assert_has};
use crate::health_common::{Agent, Background, FAST, faults, health};
use crate::holders_fixture::{host_process, id_of};
use crate::mig::h100s;
use crate::plugin_kubelet::{Daemon, GPU, Kubelet, PLUGIN_CONFIG, configure, readiness_is};

fn gpus(count: u32) -> Node {
    Node::default().with_gpus(count).with_cuda()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

/// For each device its status, and then each check that has not passed.
#[track_caller]
fn test(arguments: &str) -> Vec<String> {
    let outcome = sh(&format!("gpukit test --json {arguments}"));
    let report: Value =
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    let text = |it: &Value, key| it[key].as_str().unwrap().to_owned();
    let lines = Vec::from_iter(items(&report["gpus"]).map(|gpu| {
        let others = items(&gpu["checks"]).filter(|check| {
            check["status"] != "pass" && check["detail"] != "no other GPU is in this test"
        });
        let others =
            others.map(|check| format!(", {}: {}", text(check, "name"), text(check, "detail")));
        format!(
            "{} {}{}",
            text(gpu, "index"),
            text(gpu, "status"),
            String::from_iter(others)
        )
    }));
    assert_eq!(
        outcome.code,
        Some(
            items(&report["gpus"])
                .any(|gpu| gpu["status"] == "fail")
                .into()
        )
    );
    lines
}

#[test]
fn the_kernels_assemble_for_turing_to_blackwell() {
    sandboxed(Sandbox::plain().needs(Part::Ptxas), || {
        let ptxas = Part::Ptxas.directory().join("bin/ptxas");
        for architecture in [75, 80, 86, 89, 90, 100, 103, 120] {
            for file in ["kernels.ptx", "tensor.ptx"] {
                let file = repository().join("crates/selftest/src").join(file);
                let flags = [
                    "--warning-as-error",
                    &format!("-arch=sm_{architecture}"),
                    "-o",
                    "/run/cubin",
                ];
                Outcome::of(Command::new(&ptxas).args(flags).arg(file)).ok();
            }
        }
    });
}

#[test]
fn sound_gpus_pass_and_those_that_are_held_are_skipped() {
    sandboxed(Sandbox::plain(), || {
        let mut node = gpus(4).with_nvlink_pairs().with_mig(3, &[3, 2]).install();
        let (pid, bundle) = (host_process(), asking("3:1"));
        node.change(|node| node.gpus[2].processes = vec![GpuProcess::new(pid, 100, 50)]);
        let _running = bundle.start();
        sh("gpukit cordon 1").ok();
        let said = sh("gpukit test").ok();
        assert_has(
            &said,
            &[
                "right on all 2 multiprocessors",
                "25.0 GB/s from the host",
                "GPU 1 to GPU 0: 240.0 GB/s",
                &format!("(pid {pid})"),
                &id_of(&bundle)[..8],
                "3 passed, 0 failed, 2 skipped",
            ],
        );
        let report = sh("gpukit test --json 0,3:0").json();
        let names = Vec::from_iter(
            items(&report["gpus"][0]["checks"]).map(|it| it["name"].as_str().unwrap()),
        );
        assert_eq!(
            names,
            [
                "cuda",
                "compute",
                "memory",
                "host-copies",
                "peer-copies",
                "xids"
            ]
        );
        assert_eq!(
            report["gpus"][1]["uuid"],
            node.gpus[3].mig_devices()[0].uuid
        );
        assert_eq!(faults(&health()), [""; 0]);
        asking("0").run(&["true"]).ok();
        asking("1").run(&["true"]).fails(&["is cordoned"]);
        sh("gpukit test 9").fails(&["\"9\"", "To fix"]);
        sh("setpriv --reuid 4321 --regid 4321 --clear-groups gpukit test").fails(&["root"]);
    });
}

#[test]
fn one_wrong_bit_anywhere_is_a_fatal_fault() {
    sandboxed(Sandbox::plain(), || {
        let mut node = gpus(8).with_nvlink_pairs().install();
        let planted = [
            CudaFault::WrongResult,
            CudaFault::StuckBit,
            CudaFault::WrongUpload,
            CudaFault::WrongDownload,
            CudaFault::WrongPeerCopy,
        ];
        node.change(|node| {
            node.gpus
                .iter_mut()
                .zip(planted)
                .for_each(|(gpu, fault)| gpu.cuda.fault = fault)
        });
        let between = "fail, peer-copies: GPU 4 to GPU 5: a copy between them has a wrong word";
        assert_eq!(
            test(""),
            [
                "0 fail, compute: it has computed wrong results on multiprocessor 1",
                "1 fail, memory: its memory has a wrong word",
                "2 fail, host-copies: a copy from the host has a wrong word",
                "3 fail, host-copies: a copy to the host has a wrong word",
                &format!("4 {between}"),
                &format!("5 {between}"),
                "6 pass",
                "7 pass",
            ]
        );
        let fatal =
            Vec::from_iter((0..6).map(|index| format!("{index} unhealthy inspect-hardware")));
        assert_eq!(faults(&health()), fatal);
        asking("0")
            .run(&["true"])
            .fails(&["fatal fault", "multiprocessor 1"]);

        // It may be wrong only now and then, so neither a pass nor a reboot ends the fault.
        node.change(|node| node.gpus[0].cuda.fault = CudaFault::None);
        node.reboot();
        assert_has(
            &test("0")[0],
            &["0 fail, health: it has a fatal fault from before"],
        );
        assert_eq!(faults(&health()), fatal);
        sh("gpukit health clear").ok();

        // Over PCIe it may be the host's fault, and a test of one GPU says nothing about it.
        assert_has(&test("4 6")[0], &["4 fail", "IOMMU"]);
        test("4");
        assert_eq!(
            faults(&health()),
            ["4 degraded check-links", "6 degraded check-links"]
        );
        sh("gpukit health clear").ok();

        node.change(|node| {
            node.gpus
                .iter_mut()
                .for_each(|gpu| gpu.cuda.fault = CudaFault::WrongResult)
        });
        test("0,1,2");
        assert_eq!(
            faults(&health()),
            [0, 1, 2].map(|index| format!("{index} unhealthy check-driver"))
        );
    });
}

#[test]
fn a_gpu_that_gives_no_result_fails_until_it_passes() {
    sandboxed(Sandbox::plain(), || {
        let mut node = gpus(5).install();
        let planted = [
            CudaFault::NoStart,
            CudaFault::Crash,
            CudaFault::IdleMultiprocessor,
            CudaFault::Hang,
        ];
        node.change(|node| {
            node.gpus
                .iter_mut()
                .zip(planted)
                .for_each(|(gpu, fault)| gpu.cuda.fault = fault)
        });
        assert_eq!(
            test("3 --timeout 3s"),
            ["3 fail, compute: it hangs: there was no answer in 3s"]
        );
        sh("! pgrep gpukit-cuda").ok();
        let lines = test("0 1 2 4");
        assert_eq!(
            lines[0],
            "0 fail, cuda: cuInit fails with CUDA_ERROR_SYSTEM_NOT_READY (802)"
        );
        assert_has(&lines[1], &["1 fail, compute", "has ended"]);
        assert_has(&lines[2], &["only 1 of its 2 multiprocessors"]);
        assert_eq!((&*lines[3], faults(&health()).len()), ("4 pass", 4));
        node.change(|node| {
            node.gpus[0].cuda.fault = CudaFault::None;
            node.gpus[4].lost = true;
        });
        assert_has(
            &test("0 4").join("\n"),
            &["0 pass\n", "fail, driver: the GPU is lost"],
        );
        assert_eq!(faults(&health())[0], "1 unhealthy check-driver");
    });
}

#[test]
fn copies_are_judged_by_the_link_and_by_like_gpus() {
    sandboxed(Sandbox::plain(), || {
        let mut node = gpus(4).with_nvlink_pairs().install();
        node.change(|node| {
            // A link that has dropped a generation is as fast as it says, and slower than the others.
            (
                node.gpus[0].cuda.host_rate,
                node.gpus[0].sensors.pcie_generation,
            ) = (12.0, 3);
            node.gpus[1].cuda.host_rate = 17.0;
            node.gpus[2].cuda.peer_rate = 100.0;
        });
        let lines = test("");
        assert_has(
            &lines[0],
            &["0 fail, host-copies: 12.0 GB/s", "GPUs like it reach 25.0"],
        );
        assert_has(
            &lines[2],
            &["2 fail, peer-copies", "GPUs like it reach 240.0"],
        );
        assert_eq!([&lines[1], &lines[3]], ["1 pass", "3 pass"]);
        assert_eq!(
            faults(&health()),
            ["0 degraded check-links", "2 degraded check-links"]
        );
        node.change(|node| node.gpus[1].cuda.host_rate = 3.0);
        assert_has(&test("1")[0], &["its link carries 31.5"]);

        let harmless: [fn(&mut Gpu); 3] = [
            |gpu| gpu.sensors.is_virtual = true,
            |gpu| gpu.sensors.supported = false,
            |gpu| {
                (gpu.brand, gpu.sensors.pcie_width, gpu.cuda.peer_rate) = (
                    Brand::GeForce,
                    if gpu.cuda.host_rate < 4.0 { 4 } else { 16 },
                    0.0,
                )
            },
        ];
        for (change, version) in harmless.into_iter().zip(["575.1.1", "575.1.2", "575.1.3"]) {
            node.change(|node| {
                // Only a new driver makes gpukit look at a GPU's brand again.
                node.upgrade(version);
                node.gpus
                    .iter_mut()
                    .for_each(|gpu| gpu.sensors = Sensors::default());
                node.gpus.iter_mut().for_each(change);
            });
            assert!(test("1 3").iter().all(|line| line.contains(" pass")));
        }
    });
}

#[test]
fn a_burn_keeps_others_off_and_sees_what_happens_meanwhile() {
    sandboxed(Sandbox::plain(), || {
        let mut node = gpus(3).install();
        let _agent = Agent::start(FAST);
        let burn = |flags: &str| {
            let mut command = Command::new("gpukit");
            command
                .arg("test")
                .args(flags.split(' '))
                .stdout(Stdio::piped())
                .stderr(Stdio::piped());
            let child = command.spawn().unwrap();
            eventually("it has begun", || sh("pgrep gpukit-cuda").succeeded());
            child
        };
        let running = burn("0 1 --burn 6s");
        asking("0").run(&["true"]).fails(&["is being tested"]);
        sh("gpukit uncordon all").ok();
        assert_eq!(asking("all").probe(&[]).gpu_minors(), [node.gpus[2].minor]);
        node.change(|node| node.gpus[0].sensors.thermal_slowdown = true);
        node.raise_xid(1, 13, None);
        let output = running.wait_with_output().unwrap();
        let [said, progress] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert_has(&progress, &["burn: 6 of 6 s, up to 34 C"]);
        let failures = Vec::from_iter(said.lines().filter(|line| line.contains(" fail ")));
        assert_has(failures[0], &["0 ", "throttling", "slowed its clocks"]);
        assert_has(failures[1], &["1 ", "XID 13"]);
        assert_eq!((failures.len(), output.status.code()), (2, Some(1)));
        asking("0,1").run(&["true"]).ok();

        drop(Background(burn("2 --burn 1h")));
        eventually("its child has ended", || {
            !sh("pgrep gpukit-cuda").succeeded()
        });
        assert_eq!(test("2"), ["2 pass"]);
    });
}

#[test]
fn the_agent_tests_once_in_each_boot_before_it_offers_a_gpu() {
    sandboxed(Sandbox::plain(), || {
        let mut node = h100s(2).with_cuda().install();
        configure("version: v1");
        for flags in ["", "--hand-over"] {
            node.change(|node| node.gpus[1].cuda.fault = CudaFault::NoStart);
            node.reboot();
            let kubelet = Kubelet::start();
            let start = || {
                Daemon::start(&format!(
                    "gpukit agent --test-at-boot {flags} --device-plugin-config {PLUGIN_CONFIG}"
                ))
            };
            // A crash in the middle must not count as the boot's test.
            let crashing = flags.is_empty().then(start);
            eventually("it has begun", || {
                crashing.is_none() || sh("pgrep gpukit-cuda").succeeded()
            });
            drop(crashing);
            let agent = start();
            agent.says("GPU 1 has failed the test cuda");
            kubelet.sees(&[(GPU, 1, 2)]);
            assert_eq!(kubelet.most_healthy(GPU), 1);
            agent.stop();

            let agent = start();
            readiness_is(true, "this boot has had its test");
            assert!(!agent.log().contains("testing GPU"));
            if !flags.is_empty() {
                node.change(|node| node.gpus[1].cuda.fault = CudaFault::None);
                kubelet.sees(&[(GPU, 2, 2)]);
            }
        }
    });
}
