//! A GPU with a recorded fatal fault goes to no new container, on any route and with no daemon.

use gpukit_e2e::*;

use crate::common::*;
use crate::health_common::{Agent, LEDGER};
use crate::pod_allocation::in_pod;

const SPEC: &str = "/var/run/cdi/nvidia.yaml";
const REFUSAL: [&str; 3] = ["XID 48", "To fix", "gpukit health reset"];
const SOUND: [usize; 7] = [0, 1, 2, 4, 5, 6, 7];

/// Leaves no agent running.
pub(crate) fn record_fatal_fault(node: &Simulation, gpu: usize) {
    let agent = Agent::start("--no-cdi-spec");
    node.raise_xid(gpu, 48, None);
    agent.reaches(&[&format!("{gpu} unhealthy reset-gpu")]);
}

fn generate(flags: &str) {
    sh(&format!("nvidia-ctk cdi generate --output {SPEC} {flags}")).ok();
}

#[test]
fn the_shim_and_the_hook_leave_a_faulty_gpu_out_of_all_and_refuse_it_by_name() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        generate("");
        let running = asking("3");
        let running = running.start();
        record_fatal_fault(&node, 3);
        assert_eq!(running.probe(&[]).gpu_minors(), minors(&node, [3]));

        let routes: [fn(&str) -> Bundle; 4] = [
            asking,
            |devices| hooked(asking(devices)),
            |devices| asking(devices).runtime("nvidia-container-runtime.legacy"),
            |devices| asking(devices).runtime("nvidia-container-runtime.cdi"),
        ];
        for route in routes {
            let report = route("all").probe(&["libcuda.so.1"]);
            assert_eq!(report.gpu_minors(), minors(&node, SOUND));
            assert_eq!(
                report
                    .nodes
                    .keys()
                    .filter(|node| node.contains("renderD"))
                    .count()
                    % 7,
                0
            );
            assert_eq!(route("2").probe(&[]).gpu_minors(), minors(&node, [2]));
            for named in ["3", "2,3", &node.gpus[3].uuid] {
                route(named).run(&[PROBE]).fails(&REFUSAL);
            }
            let diagnosing = with_sys_admin(route("3")).probe(&[]);
            assert_eq!(diagnosing.gpu_minors(), minors(&node, [3]));
        }
        assert_has(&asking("all").probe(&[]).stderr, &["leaving out", "XID 48"]);
        run("nvidia-container-cli", &["list", "--device=3"]).fails(&REFUSAL);

        std::fs::create_dir_all("/var/lib/kubelet/pod-resources").unwrap();
        let exporter = asking("all").bind("/var/lib/kubelet/pod-resources", "/mnt", &[]);
        assert_eq!(
            in_pod(exporter, "exporter", "main")
                .probe(&[])
                .gpu_minors()
                .len(),
            8
        );
        sh(
            "nvidia-ctk cdi generate --mode management --vendor management.nvidia.com \
            --output /var/run/cdi/management.yaml",
        )
        .ok();
        assert_eq!(
            asking("management.nvidia.com/gpu=all")
                .probe(&[])
                .gpu_minors()
                .len(),
            8
        );

        // `all` of a spec for that GPU alone would be no GPU at all.
        generate("--device-id 3");
        asking("nvidia.com/gpu=all").run(&[PROBE]).fails(&REFUSAL);
        sh("gpukit health clear 3").ok();
        assert_eq!(asking("3").probe(&[]).gpu_minors(), minors(&node, [3]));
    });
}

#[test]
fn an_engine_that_reads_the_spec_itself_gives_out_no_faulty_gpu() {
    let podman = || Sandbox::plain().podman();
    for (sandbox, engine, runtime) in [
        (podman(), Engine::Podman, "runc"),
        (
            podman().cgroup_v2().needs(Part::NewCrun),
            Engine::Podman,
            "crun",
        ),
        (
            Sandbox::plain().cgroup_v2().suite(Part::Forky),
            Engine::Docker,
            "runc",
        ),
    ] {
        sandboxed(sandbox, || {
            let node = Node {
                modify_device_files: false,
                ..Node::default()
            }
            .install();
            generate("");
            sh(
                "nvidia-ctk cdi generate --mode management --vendor management.nvidia.com \
                --output /var/run/cdi/management.yaml",
            )
            .ok();
            let image = engine.start().load(&Image::debian(), &[]);
            record_fatal_fault(&node, 3);
            let with = |device: &str, more: &[&str]| {
                let flags = [&["--runtime", runtime, "--device", device], more].concat();
                engine.run(&flags, &image, &[PROBE])
            };

            let all = with("nvidia.com/gpu=all", &[]).report();
            assert_eq!(all.gpu_minors(), minors(&node, SOUND));
            // podman attaches to a container's output only after the hooks have run.
            let all = [
                "run",
                "--name=all",
                "--network=none",
                "--device=nvidia.com/gpu=all",
            ];
            engine
                .call(&[&all[..], &["--runtime", runtime, &image]].concat())
                .ok();
            assert_has(
                &engine.call(&["logs", "all"]).stderr,
                &["leaving out", "XID 48"],
            );
            assert_eq!(
                with("nvidia.com/gpu=2", &[]).report().gpu_minors(),
                minors(&node, [2])
            );
            // crun tells only that a hook has failed.
            with("nvidia.com/gpu=3", &[]).fails(if runtime == "crun" {
                &["hook"]
            } else {
                &REFUSAL
            });
            for device in ["nvidia.com/gpu=3", "nvidia.com/gpu=all"] {
                let diagnosing = with(device, &["--cap-add", "SYS_ADMIN"]).report();
                assert!(diagnosing.gpu_minors().contains(&node.gpus[3].minor));
            }
            assert_eq!(
                with("management.nvidia.com/gpu=all", &[])
                    .report()
                    .gpu_minors()
                    .len(),
                8
            );
            if engine == Engine::Podman && runtime == "runc" {
                let maps = ["--uidmap=0:100000:65536", "--gidmap=0:100000:65536"];
                assert_eq!(
                    with("nvidia.com/gpu=all", &maps).report().gpu_minors(),
                    minors(&node, SOUND)
                );
                with("nvidia.com/gpu=3", &maps).fails(&REFUSAL);
            }
            if engine == Engine::Docker {
                let all = engine.probe(&["--gpus", "all"], &image, &[]);
                assert_eq!(all.gpu_minors(), minors(&node, SOUND));
                assert_has(&all.stderr, &["leaving out", "XID 48"]);
                engine
                    .run(&["--gpus", "device=3"], &image, &[PROBE])
                    .fails(&REFUSAL);
            }
        });
    }
}

#[test]
fn a_fault_of_one_mig_instance_withholds_only_that_instance() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_mig(0, &[3, 3]).install();
        generate("");
        let sound = capability_minors(&asking("0:1").probe(&[]));
        let agent = Agent::start("--no-cdi-spec");
        node.raise_xid(0, 48, node.gpus[0].mig_devices().first());
        agent.reaches(&["0 degraded reset-gpu", "0:0 unhealthy reset-gpu"]);
        for kind in ["", "nvidia.com/gpu="] {
            asking(&format!("{kind}0:0")).run(&[PROBE]).fails(&REFUSAL);
            for devices in ["0:1", "all"] {
                let report = asking(&format!("{kind}{devices}")).probe(&[]);
                assert_eq!(capability_minors(&report), sound, "{kind}{devices}");
                assert!(report.gpu_minors().contains(&node.gpus[0].minor));
            }
        }
    });
}

#[test]
fn a_fault_is_recorded_on_a_full_disk() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        sh("mkdir -p /var/lib/gpukit; mount -t tmpfs -o size=4m tmpfs /var/lib/gpukit").ok();
        let _agent = Agent::start("--no-cdi-spec");
        for gpu in [3, 4] {
            sh("cat /dev/zero >>/var/lib/gpukit/filler").fails(&["No space"]);
            node.raise_xid(gpu, 48, None);
            eventually("it is refused", || {
                !asking(&gpu.to_string()).run(&[PROBE]).succeeded()
            });
            asking(&gpu.to_string()).run(&[PROBE]).fails(&REFUSAL);
        }
    });
}

#[test]
fn a_transient_fault_blocks_nothing_and_a_damaged_record_blocks_every_gpu() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        generate("");
        let agent = Agent::start("--no-cdi-spec");
        node.raise_xid(3, 70, None);
        eventually("the fault shows", || {
            agent.get("/health").contains("unhealthy")
        });
        drop(agent);
        assert_eq!(asking("all").probe(&[]).gpu_minors().len(), 8);

        write(LEDGER, "");
        for bundle in [
            asking("all"),
            asking("nvidia.com/gpu=0"),
            hooked(asking("0")),
        ] {
            bundle.run(&[PROBE]).fails(&[LEDGER, "To fix"]);
        }
        starts_without_gpu(&asking("void"));
        assert!(
            asking("none")
                .probe(&["libcuda.so.1"])
                .loads("libcuda.so.1")
        );
        assert_eq!(
            with_sys_admin(asking("all")).probe(&[]).gpu_minors().len(),
            8
        );
    });
}
