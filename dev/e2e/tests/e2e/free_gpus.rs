//! `free` and `free:N`, and the key `exclusive-gpus`.

use std::thread;

use gpukit_e2e::*;

use crate::common::*;
use crate::faulty_gpus::record_fatal_fault;
use crate::holders_fixture::*;
use crate::pod_allocation::{allocated, in_pod, write_checkpoint};

#[test]
fn free_gives_the_best_connected_gpus_that_nobody_holds_and_names_the_holders() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_nvlink_pairs().install();
        let (named, monitor) = (asking("0"), asking("all"));
        let (_named, monitor) = (named.start(), monitor.start());
        let gets = |node: &Node, bundle: Bundle| indices(node, &bundle.probe(&[]));
        assert_eq!(gets(&node, asking("free:2")), [2, 3]);
        // The pairs stay whole.
        assert_eq!(gets(&node, asking("FREE")), [1]);
        assert_eq!(gets(&node, hooked(asking("free:7"))), [1, 2, 3, 4, 5, 6, 7]);

        let (script, xorg) = (host_process(), host_process());
        node.change(|node| {
            node.gpus[1].processes = vec![GpuProcess {
                work: Work::Graphics,
                ..GpuProcess::new(xorg, 4, 0)
            }];
            node.gpus[2].processes = vec![GpuProcess::new(pid_of(&monitor), 100, 0)];
            node.gpus[3].processes = vec![GpuProcess::new(script, 100, 0)];
            node.gpus[4].sensors.memory_used_mib = 30_000;
        });
        record_fatal_fault(&node, 5);
        sh("gpukit cordon 6 --reason 'new fan'").ok();
        let both = asking("free:2");
        let both = both.start();
        assert_eq!(indices(&node, &both.probe(&[])), [1, 7]);
        // Waiting for a GPU is no fault of the node, so this setting does not start it without one.
        write(CONFIG, "gpukit.on-gpu-failure = 'start-without-gpu'");
        for bundle in [asking("free"), hooked(asking("free"))] {
            bundle.run(&[PROBE]).fails(&[
                "1 wanted, 0 of 8 free",
                &format!("GPU 0 is held by {}", id_of(&named)),
                &format!("GPU 3 is held by sleep (pid {script})"),
                "GPU 4 is held by an unattributed process",
                "GPU 5 is unhealthy (XID 48",
                "(new fan)",
            ]);
        }
        for (request, words) in [
            ("free:9", "at most 8"),
            ("free:0", "free:2"),
            ("1,free", "mixes"),
        ] {
            asking(request).run(&[PROBE]).fails(&[words]);
        }

        // Nothing tells the runtime of this end, and nothing deletes the container.
        sh(&format!("kill -KILL {}", pid_of(&both))).ok();
        eventually("it has ended", || both.state()["status"] == "stopped");
        // Nor does a start that fails after its claim keep anything.
        asking("free:2").run(&["/absent"]).fails(&["/absent"]);
        assert_eq!(gets(&node, asking("free:2")), [1, 7]);

        node.change(|node| node.gpus[1].process_list = ProcessList::Fails);
        asking("free:2").run(&[PROBE]).fails(&["GPU 1 may be held"]);
        write(CONFIG, "gpukit.discovery-timeout-seconds = 1");
        node.change(|node| node.nvml = Nvml::Hung);
        asking("free").run(&[PROBE]).fails(&["NVML hangs"]);
    });
}

#[test]
fn concurrent_starts_never_get_the_same_gpu_and_ended_ones_leave_no_records() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        sh(GENERATE).ok();
        let routes: [fn() -> Bundle; 3] = [
            || asking("free"),
            || hooked(asking("free")),
            || asking("free").runtime("nvidia-container-runtime.cdi"),
        ];
        let bundles = Vec::from_iter(routes.iter().cycle().take(12).map(|route| route()));
        bundles
            .iter()
            .for_each(|bundle| bundle.save(&["/bin/sleep", "3600"]));
        let create = |bundle: &Bundle| {
            Outcome::of(
                bundle
                    .command()
                    .args(["create", "--bundle"])
                    .arg(bundle.directory())
                    .arg(bundle.id()),
            )
        };
        let outcomes: Vec<_> = thread::scope(|scope| {
            let starts = Vec::from_iter(
                bundles
                    .iter()
                    .map(|bundle| scope.spawn(move || create(bundle))),
            );
            starts
                .into_iter()
                .map(|start| start.join().unwrap())
                .collect()
        });
        let mut given = Vec::new();
        for (bundle, outcome) in bundles.iter().zip(outcomes) {
            match outcome.succeeded() {
                true => given.extend(indices(
                    &node,
                    &run("runc", &["exec", &id_of(bundle), PROBE]).report(),
                )),
                false => drop(outcome.fails(&["too few GPUs are free"])),
            }
        }
        given.sort_unstable();
        assert_eq!(given, Vec::from_iter(0..8));
        assert_eq!(holders(&ps(), "kind").len(), 8);
        sh("runc list -q | xargs -P8 -n1 runc delete --force").ok();

        // A container that has every GPU by `free` is not taken for one that was given `all`.
        let earlier = asking("free");
        earlier.run(&["/bin/true"]).ok();
        let everything = asking("free:8");
        let everything = everything.start();
        asking("free").run(&[PROBE]).fails(&["0 of 8 free"]);
        // This bundle still names the GPU of its first start.
        earlier.run_saved().fails(&["is held by"]);
        drop(everything);
        earlier.run_saved().ok();
        asking("0").probe(&[]);
        assert!(sh("ls /run/gpukit/grants").ok().lines().count() <= 2);
    });
}

#[test]
fn free_keeps_to_the_specs_to_mig_devices_and_out_of_a_kubelets_way() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(3).with_mig(2, &[3, 3]).install();
        sh(&format!("{GENERATE} --device-id 1")).ok();
        assert_eq!(
            indices(&node, &asking("nvidia.com/gpu=free").probe(&[])),
            [1]
        );
        let by_specs = asking("free:2").runtime("nvidia-container-runtime.cdi");
        by_specs.run(&[PROBE]).fails(&["at most 1"]);
        asking("free:3").run(&[PROBE]).fails(&["at most 2"]);
        let configure = "unshare -m nvidia-container-cli configure --no-cgroups --device=free";
        sh(&format!("{configure} {}", by_specs.rootfs().display())).fails(&["`free`", "--pid"]);

        node.change(|node| drop(node.gpus.drain(..2)));
        let (first, second) = (asking("free"), asking("free"));
        let (first, second) = (first.start(), second.start());
        let [one, other] =
            [&first, &second].map(|container| capability_minors(&container.probe(&[])));
        assert!(one.len() == 2 && other.len() == 2 && one != other);
        asking("free").run(&[PROBE]).fails(&["0 of 2 free"]);
        drop((first, second));

        write_checkpoint("nvidia.com/gpu", &[allocated("one", "0:0")]);
        for bundle in [
            asking("free"),
            hooked(asking("free")),
            in_pod(asking("free"), "two", "main"),
        ] {
            bundle
                .run(&[PROBE])
                .fails(&["the kubelet manages", "resource limits"]);
        }
    });
}

#[test]
fn free_works_under_docker_compose_and_rootless_podman_of_several_users_at_once() {
    let sandbox = Sandbox::plain().suite(Part::Forky).podman().cgroup_v2();
    sandboxed(sandbox.needs(Part::Tools).needs(Part::Compose), || {
        let node = Node::default().install();
        let debian = Image::debian();
        let image = Engine::Docker.start().load(&debian, &[]);
        let for_podman = Engine::Podman.start().load(&debian, &[]);
        sh(&format!(
            "podman save -q -o /srv/image.tar {for_podman}; gpukit refresh"
        ))
        .ok();
        let users = [User::add("ann", 1), User::add("bob", 2)];
        for user in &users {
            user.sh("podman load -i /srv/image.tar").ok();
        }
        let file = first_yaml_in("shared-server.md");
        let service = format!(
            "image: {image}\n    network_mode: none\n    container_name: composed\n    command: sleep 3600"
        );
        write(
            "/srv/app/compose.yaml",
            file.replace("image: ubuntu", &service),
        );
        let compose = Part::Compose.directory().join("usr/bin/docker-compose");
        let podman = format!(
            "podman run -d --name job --runtime {SHIM} -e NVIDIA_VISIBLE_DEVICES=free:2 {for_podman} sleep 3600"
        );
        // A rootless monitor that started during a cordon lacks a GPU, and still blocks nobody.
        sh("gpukit cordon 3").ok();
        users[0]
            .sh(&podman.replace("job", "monitor").replace("free:2", "all"))
            .ok();
        sh("gpukit uncordon 3").ok();
        assert_eq!(ps()["idle_with_all"][0]["name"], "monitor");
        thread::scope(|scope| {
            scope.spawn(|| sh(&format!("docker run -d --name job --network none --gpus device=free:2 {image} sleep 3600")).ok());
            scope.spawn(|| run(&compose, &["-f", "/srv/app/compose.yaml", "up", "-d"]).ok());
            for user in &users {
                scope.spawn(|| user.sh(&podman).ok());
            }
        });
        let in_docker = ["job", "composed"].map(|name| sh(&format!("docker exec {name} {PROBE}")));
        let in_podman = users
            .each_ref()
            .map(|user| user.sh(&format!("podman exec job {PROBE}")));
        let mut given = Vec::from_iter(
            in_docker
                .iter()
                .chain(&in_podman)
                .flat_map(|probe| indices(&node, &probe.report())),
        );
        given.sort_unstable();
        assert_eq!(given, Vec::from_iter(0..8));

        let [ann, bob] = &users;
        for report in [ps(), ann.sh("gpukit ps --json").json()] {
            let owners = holders(&report, "user").concat();
            assert_eq!(
                ["ann", "bob", "root"].map(|user| owners.matches(user).count()),
                [2, 2, 4]
            );
        }
        let another = podman.replace("job", "another");
        ann.sh(&another).fails(&["0 of 8 free", "held by job"]);
        asking("free").run(&[PROBE]).fails(&["job of bob"]);
        ann.sh("podman kill monitor").ok();
        // logind empties a user's /dev/shm at their logout.
        sh("rm /dev/shm/gpukit-grant-*").ok();
        ann.sh("podman start another").fails(&["0 of 8 free"]);
        // Root's containers from before an install have no record, until the install writes them.
        sh("rm -r /run/gpukit/grants").ok();
        ann.sh("podman start another")
            .fails(&["only root can see", "gpukit ps"]);
        sh("gpukit install --no-runtime-config").ok();
        ann.sh("podman start another").fails(&["0 of 8 free"]);
        bob.sh("podman kill job").ok();
        ann.sh("podman start another").ok();
    });
}

#[test]
fn exclusive_gpus_refuses_a_second_container_on_every_route() {
    sandboxed(Sandbox::plain().podman(), || {
        let mut node = Node::default()
            .with(|node| node.modify_device_files = false)
            .install();
        sh(GENERATE).ok();
        let image = Engine::Podman.start().load(&Image::debian(), &[]);
        let first = asking("0");
        let _running = first.start();
        let by_cdi = |flags: &str| {
            sh(&format!(
                "podman run --rm --runtime runc {flags} {image} true"
            ))
        };
        asking("0").probe(&[]);
        by_cdi("--device nvidia.com/gpu=0").ok();
        write(CONFIG, "[");
        by_cdi("--device nvidia.com/gpu=0").ok();
        write(CONFIG, "# Repaired.");

        sh("gpukit set nvidia-container-runtime.exclusive-gpus=true").ok();
        let refusal = [
            &*format!("GPU 0 is held by {}", id_of(&first)),
            "may not share",
            "free:N",
        ];
        for devices in ["0", "1,0", "all"] {
            asking(devices).run(&[PROBE]).fails(&refusal);
            hooked(asking(devices)).run(&[PROBE]).fails(&refusal);
        }
        by_cdi("--device nvidia.com/gpu=0").fails(&refusal);
        by_cdi("--device nvidia.com/gpu=all").fails(&refusal);
        with_sys_admin(asking("0")).run(&[PROBE]).fails(&refusal);
        let configure = "unshare -m nvidia-container-cli configure --no-cgroups --device=0";
        sh(&format!("{configure} {}", first.rootfs().display())).fails(&refusal);

        // Monitors may, and a GPU that nobody holds is served as before.
        assert_eq!(
            with_sys_admin(asking("all")).probe(&[]).gpu_minors().len(),
            8
        );
        by_cdi("--cap-add SYS_ADMIN --device nvidia.com/gpu=all").ok();
        for bundle in [
            asking("1"),
            hooked(asking("1")),
            asking("nvidia.com/gpu=1"),
            asking("free"),
        ] {
            assert_eq!(indices(&node, &bundle.probe(&[])), [1]);
        }
        sh(&format!(
            "podman run -d --name cdi --runtime runc --device nvidia.com/gpu=1 {image} sleep 3600"
        ))
        .ok();
        asking("1").run(&[PROBE]).fails(&["held by cdi"]);
        node.change(|node| node.gpus[7].processes = vec![GpuProcess::new(host_process(), 100, 0)]);
        asking("7").run(&[PROBE]).fails(&["held by sleep"]);
        by_cdi("--device nvidia.com/gpu=7").fails(&["GPU 7 is held"]);
        assert_has(&sh("gpukit doctor --smoke").stdout, &["for GPU 6 may open"]);

        // Pods share as the scheduler has decided.
        write_checkpoint("nvidia.com/gpu", &[allocated("one", "0")]);
        assert_eq!(
            indices(&node, &in_pod(asking("0"), "one", "main").probe(&[])),
            [0]
        );
        // Damage to the config does not lift the rule.
        write(CONFIG, "[");
        by_cdi("--device nvidia.com/gpu=0").fails(&["held by"]);
    });
}

#[test]
fn no_failed_read_hands_out_a_held_gpu() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(3).install();
        let unrecorded = Bundle::new(&Image::debian()).runtime("runc");
        let bundles = [
            asking("0"),
            unrecorded.device(&node.gpus[1].node(), 195, node.gpus[1].minor),
        ];
        let running = bundles.each_ref().map(Bundle::start);
        sh("gpukit cordon 2").ok();
        let own = running
            .each_ref()
            .map(|container| format!("/proc/{}/", pid_of(container)));
        let decides = |read: &FileRead| {
            let path = read.path.to_string_lossy();
            path.contains("grant")
                || path.contains("cordons")
                || path == "/proc"
                || path.contains("dev") && !path.contains("device")
                || own.iter().any(|own| path.starts_with(own))
        };
        let bundle = asking("free");
        let body = || bundle.run(&[PROBE]);
        let (runs, last) = at_each_read(
            decides,
            || (),
            body,
            |what, outcome| assert!(!outcome.succeeded(), "{what}"),
        );
        last.fails(&["0 of 3 free"]);
        assert!(runs > 20, "{runs}");
    });
}
