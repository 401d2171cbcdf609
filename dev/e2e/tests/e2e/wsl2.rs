//! What is particular to WSL2.

use std::collections::BTreeSet;
use std::os::unix::net::UnixListener;

use gpukit_e2e::*;

use crate::common::*;
use crate::doctor_common::{doctor, no_alarm, without_engines};
use crate::health_common::{Agent, FAST};
use crate::platforms::{CUDA, assert_served, bare_routes};
use crate::routes_fixture::NODE_SPEC;

#[test]
fn the_next_container_is_right_after_an_update_of_windows_driver() {
    sandboxed(Sandbox::plain(), || {
        // NVIDIA's packages for Linux are often installed in a distribution by mistake.
        Driver::default().install();
        let mut node = Node::on(Platform::Wsl2).install();
        let routes = bare_routes(&Image::debian(), "all");
        let (spec, agent) = (read(NODE_SPEC), Agent::start(FAST));
        agent.reaches(&[]);
        let needs_new = || hooked(asking("all")).env("NVIDIA_REQUIRE_CUDA", "cuda>=12.8");
        needs_new().run(&[PROBE]).fails(&["cuda>=12.8", "560.94"]);

        // Windows takes the GPU away while it installs the driver.
        node.change(|node| node.gpus[0].lost = true);
        eventually("the agent notices", || {
            agent.report()["devices"][0]["state"] == "unhealthy"
        });
        node.change(|node| {
            node.gpus[0].lost = false;
            node.upgrade("572.16");
        });
        for (route, bundle) in routes {
            let script = format!("{PROBE} {CUDA} libnvcuvid.so.1 libd3d12.so; nvidia-smi >&2");
            let report = bundle.sh(&script).report();
            assert_served(&report, &node, route);
            assert!(report.loads("libnvcuvid.so.1") && report.loads("libd3d12.so"));
            assert_has(&report.stderr, &["nvidia-smi 572.16"]);
        }
        needs_new().run(&[PROBE]).ok();
        eventually("the agent follows", || {
            agent.report()["driver_version"] == "572.16"
        });
        let report = agent.reaches(&[]);
        assert!(!report["events"].to_string().contains("lost"), "{report:#}");
        assert_eq!(read(NODE_SPEC), spec);
        assert!(node.modprobe_calls().is_empty());
        assert_has(&doctor().stdout, &[&driver_store("572.16")]);
    });
}

#[test]
fn a_rollback_to_a_store_that_is_there_already_is_noticed() {
    sandboxed(Sandbox::plain(), || {
        Node::on(Platform::Wsl2).install();
        let needs_new = || {
            hooked(asking("all"))
                .env("NVIDIA_REQUIRE_DRIVER", "driver>=560")
                .run(&[PROBE])
        };
        needs_new().ok();
        // Each file is written in place, so no directory shows the change.
        let old = driver_store("516.94");
        sh(&format!(
            "echo 3100 {old} >/usr/lib/wsl/drivers/.adapters; printf 516.94 >/.testbed/sim/windows-driver
            cat {old}/nvidia-smi >/usr/lib/wsl/lib/nvidia-smi"
        ))
        .ok();
        needs_new().fails(&["this node has driver 516.94"]);
    });
}

#[test]
fn a_request_for_some_of_the_gpus_is_refused() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::on(Platform::Wsl2)
            .with_models(2, Gpu::geforce)
            .install();
        let why = [
            "WSL2 cannot confine a container to 1 of its 2 GPUs",
            "CUDA_VISIBLE_DEVICES",
        ];
        for bundle in [
            asking("1"),
            hooked(asking(&node.gpus[0].uuid)),
            asking("nvidia.com/gpu=0"),
        ] {
            bundle.run(&[PROBE]).fails(&why);
        }
        sh("nvidia-ctk cdi generate --device-id=0").fails(&why);
        assert_served(&asking("1,0").probe(&[CUDA]), &node, "both");
        let routes = bare_routes(&Image::debian(), "all");
        assert_eq!(sh("nvidia-ctk cdi list").ok(), "nvidia.com/gpu=all");

        // Nor can `all` leave one out.
        assert_has(
            &sh("gpukit cordon 1").ok(),
            &["No new container gets any GPU"],
        );
        assert_has(&doctor().stdout, &["fail  gpu-health"]);
        for (_, bundle) in routes {
            bundle.run(&[PROBE]).fails(&["GPU 1", "cordoned"]);
        }

        // A GPU that is unplugged is no fault, and its cordon no longer holds the other back.
        let agent = Agent::start(FAST);
        agent.reaches(&[]);
        node.change(|node| node.gpus.truncate(1));
        eventually("one GPU is left", || {
            agent.report()["devices"].as_array().unwrap().len() == 1
        });
        agent.reaches(&[]);
        assert_served(&asking("0").probe(&[CUDA]), &node, "the one that is left");
    });
}

#[test]
fn a_distribution_without_the_gpu_is_told_why_and_still_runs_containers() {
    without_engines(Sandbox::plain(), || {
        let mut node = Node::on(Platform::Wsl2)
            .with(|node| node.device_nodes = false)
            .install();
        let fails = |words: &[&str]| {
            asking("all").run(&[PROBE]).fails(words);
            starts_without_gpu(&asking(""));
            let report = doctor();
            assert_has(&report.stdout, words);
            assert!(
                !report.succeeded() && !report.stdout.contains("modprobe"),
                "{report:?}"
            );
        };
        fails(&["/dev/dxg", "not WSL 1"]);
        node.change(|node| (node.device_nodes, node.driver.files) = (true, Files::Absent));
        fails(&["Windows has no NVIDIA GPU", "none in the distribution"]);
    });
}

#[test]
fn doctor_knows_docker_desktop() {
    without_engines(Sandbox::plain(), || {
        Node::on(Platform::Wsl2).install();
        assert!(!no_alarm(&doctor()).contains("Docker Desktop"));
        let client = "/mnt/wsl/docker-desktop/cli-tools/usr/bin/docker";
        sh("mount -t tmpfs tmpfs /mnt; rm -f /usr/bin/docker /usr/local/bin/docker").ok();
        write_program(client, "#!/bin/sh\n");
        symlink(client, "/usr/bin/docker");
        // Desktop's proxy serves this socket, and must get no signal that is meant for Docker.
        let _proxy = UnixListener::bind("/run/docker.sock").unwrap();
        let planned = run("gpukit", &["install", "--dry-run"]);
        let said = planned.ok() + &planned.stderr;
        assert!(
            said.contains("Docker Desktop is left alone") && !said.contains("daemon.json"),
            "{said}"
        );
        assert_has(
            &no_alarm(&doctor()),
            &["Docker Desktop's", "cannot replace"],
        );
    });
}

#[test]
fn a_gpu_that_stays_away_is_looked_for_ever_more_rarely() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::on(Platform::Wsl2).install();
        let agent = Agent::start(FAST);
        agent.reaches(&[]);
        node.change(|node| node.gpus[0].lost = true);
        // Each discovery that fails leaves its answer in this file.
        let last_failure = || sh("cat /run/gpukit/inventory-*.failure").stdout;
        eventually("a discovery fails", || !last_failure().is_empty());
        let (before, mut failures) = (node.nvml_starts(), BTreeSet::new());
        eventually("NVML has started 20 times", || {
            failures.insert(last_failure());
            node.nvml_starts() >= before + 20
        });
        assert!(failures.len() <= 7, "{} discoveries", failures.len());
    });
}
