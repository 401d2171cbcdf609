//! The shim on a sound node: what a container gets for what it asks.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;

use gpukit_e2e::*;

use crate::common::*;

fn by_mount(bundle: Bundle, name: &str) -> Bundle {
    bundle.bind(
        "/dev/null",
        &format!("/var/run/nvidia-container-devices/{name}"),
        &[],
    )
}

fn listen(path: &str) -> UnixListener {
    std::fs::create_dir_all(std::path::Path::new(path).parent().unwrap()).unwrap();
    UnixListener::bind(path).unwrap()
}

#[test]
fn a_container_opens_exactly_the_gpus_it_asked_for() {
    let runc_1_4 = Sandbox::plain().runc(Part::Conda);
    let crun = Sandbox::plain().podman().cgroup_v2();
    for (sandbox, runtime) in [
        (Sandbox::plain(), "runc"),
        (runc_1_4.cgroup_v2(), "runc"),
        (crun, "crun"),
    ] {
        sandboxed(sandbox, || {
            let node = Node::default().install();
            write(
                CONFIG,
                format!("[nvidia-container-runtime]\nruntimes = ['absent', '{runtime}']"),
            );
            let uuid = &node.gpus[6].uuid;
            for (devices, indices) in [
                ("0", &[0][..]),
                (" 4 ,1,4", &[1, 4]),
                (&format!("{uuid},2"), &[2, 6]),
                ("all", &[0, 1, 2, 3, 4, 5, 6, 7]),
                ("none", &[]),
                ("nvidia.com/gpu=3,nvidia.com/gpu=5", &[3, 5]),
                (&format!("runtime.nvidia.com/gpu={uuid}"), &[6]),
            ] {
                let report = asking(devices).probe(&["libcuda.so.1"]);
                assert_eq!(
                    report.gpu_minors(),
                    minors(&node, indices.iter().copied()),
                    "{devices}"
                );
                assert!(report.opens("/dev/nvidiactl") && report.opens("/dev/nvidia-uvm"));
                assert!(report.loads("libcuda.so.1"));
                assert_eq!(report.env["NVIDIA_VISIBLE_DEVICES"], "void");
                assert_eq!(report.env["NVIDIA_CTK_LIBCUDA_DIR"], "/usr/lib64");
                assert_eq!(
                    report
                        .nodes
                        .keys()
                        .filter(|path| path.starts_with("/dev/dri"))
                        .count(),
                    2 * indices.len()
                );
            }
            // By `create` and `start`, as engines do.
            assert_eq!(
                asking("7").start().probe(&[]).gpu_minors(),
                minors(&node, [7])
            );
            assert_eq!(node.nvml_starts(), 1);
        });
    }
}

#[test]
fn a_mig_device_brings_its_parent_and_only_its_own_capabilities() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default()
            .with_gpus(2)
            .with_mig(1, &[3, 2, 1])
            .install();
        let (gpu, migs) = (&node.gpus[1], node.gpus[1].mig_devices());
        let other = format!("{}:{}", node.caps_major, gpu.cap_minors(&migs[0])[1]);
        for name in [
            "1:2".to_owned(),
            migs[2].uuid.clone(),
            format!("MIG-{}/{}/0", gpu.uuid, migs[2].gi),
        ] {
            let report = asking(&name).probe(&[&other]);
            assert_eq!(report.gpu_minors(), [gpu.minor]);
            assert_eq!(capability_minors(&report), gpu.cap_minors(&migs[2]));
            assert_eq!(report.devices[&other], Access::Denied);
        }
        let report = asking("all").probe(&[]);
        assert_eq!(report.gpu_minors(), minors(&node, [0, 1]));
        assert_eq!(
            capability_minors(&report),
            migs.iter()
                .flat_map(|mig| gpu.cap_minors(mig))
                .collect::<Vec<_>>()
        );
    });
}

#[test]
fn an_unknown_device_is_refused_under_either_policy_and_the_engine_is_told() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        write(
            CONFIG,
            "nvidia-container-runtime.debug = '/var/log/debug'\ngpukit.on-gpu-failure = 'start-without-gpu'",
        );
        let bundle = asking("0,2").runtime_flags(&["--log", "/run/log.json", "--log-format=json"]);
        let outcome = bundle.run(&[PROBE]);
        let words = [
            "unknown device \"2\"",
            &node.gpus[0].uuid,
            &node.gpus[1].uuid,
            "To fix:",
        ];
        outcome.fails(&words);
        assert_eq!((outcome.code, &*outcome.stdout), (Some(1), ""));
        let line: Value = serde_json::from_str(&read("/run/log.json")).unwrap();
        assert_eq!(line["level"], "error");
        assert_has(line["msg"].as_str().unwrap(), &words);
        assert_eq!(read("/var/log/debug"), read("/run/log.json"));

        asking("0,vendor.com/nic=a")
            .run(&[PROBE])
            .fails(&["mixes plain GPU ids with CDI devices"]);
    });
}

#[test]
fn both_accept_keys_hold() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        let gpus = |bundle: Bundle| bundle.probe(&[]).gpu_minors();
        assert_eq!(gpus(by_mount(asking("0"), "1")), minors(&node, [0]));

        write(
            CONFIG,
            "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n\
             accept-nvidia-visible-devices-as-volume-mounts = true\n",
        );
        assert_has(
            &starts_without_gpu(&asking("all")),
            &["ignoring NVIDIA_VISIBLE_DEVICES"],
        );
        starts_without_gpu(&Bundle::new(&Image::debian()).env("CUDA_VERSION", "8.0"));
        assert_eq!(gpus(with_sys_admin(asking("0"))), minors(&node, [0]));
        assert_eq!(
            gpus(by_mount(by_mount(asking("all"), "1"), &node.gpus[2].uuid)),
            minors(&node, [1, 2])
        );
        assert_eq!(
            gpus(by_mount(asking("all"), "cdi/nvidia.com/gpu/3")),
            minors(&node, [3])
        );
        assert_eq!(
            gpus(asking("all").annotation("cdi.k8s.io/x", "nvidia.com/gpu=4")),
            minors(&node, [4])
        );
        // The channel does not exist, so heeding the variable would refuse the container.
        let with_channel = by_mount(asking("all"), "1").env("NVIDIA_IMEX_CHANNELS", "8");
        assert_eq!(gpus(with_channel), minors(&node, [1]));
        // A pod can mount what it likes there, but not the host's /dev/null.
        starts_without_gpu(&asking("").bind(
            "/etc/hostname",
            "/var/run/nvidia-container-devices/1",
            &[],
        ));
    });
}

#[test]
fn the_default_mode_gives_the_whole_driver_and_warns_while_legacy_filters_and_enforces() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        let libraries = [
            "libcuda.so.1",
            "libnvidia-encode.so.1",
            "libEGL_nvidia.so.0",
        ];
        let picky = || {
            asking("0")
                .env("NVIDIA_DRIVER_CAPABILITIES", "compute")
                .env("NVIDIA_REQUIRE_CUDA", "cuda>=99.0")
        };
        let report = picky().probe(&libraries);
        assert_eq!(libraries.map(|name| report.loads(name)), [true; 3]);
        assert_has(
            &report.stderr,
            &["warning", "unsatisfied condition: cuda>=99.0", "cuda 12.8"],
        );

        let legacy = || picky().runtime("nvidia-container-runtime.legacy");
        legacy()
            .run(&[PROBE])
            .fails(&["requirement error: unsatisfied condition: cuda>=99.0"]);
        let relaxed = || legacy().env("NVIDIA_DISABLE_REQUIRE", "true");
        let report = relaxed().probe(&libraries);
        assert_eq!(
            libraries.map(|name| report.loads(name)),
            [true, false, false]
        );
        assert_eq!(report.gpu_minors(), minors(&node, [0]));
        relaxed()
            .env("NVIDIA_DRIVER_CAPABILITIES", "none")
            .run(&[PROBE])
            .fails(&["unsupported driver capability"]);

        let managing = || relaxed().env("NVIDIA_MIG_MONITOR_DEVICES", "all");
        managing()
            .run(&[PROBE])
            .fails(&["NVIDIA_MIG_MONITOR_DEVICES", "CAP_SYS_ADMIN"]);
        assert_eq!(
            capability_minors(&with_sys_admin(managing()).probe(&[])),
            [2]
        );

        write(CONFIG, "nvidia-container-runtime.mode = 'csv'");
        asking("0").run(&[PROBE]).fails(&["CSV", "the mode auto"]);
    });
}

#[test]
fn sockets_channels_and_extra_devices_are_looked_up_at_each_start() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        let socket = "/run/nvidia-persistenced/socket";
        let bundle = asking("0");
        bundle.sh(&format!("test ! -e {socket}")).ok();
        let listener = listen(socket);
        sh("mkdir /dev/infiniband /dev/nvidia-caps-imex-channels; cd /dev; mknod nvidia-fs0 c 401 0
            mknod infiniband/uverbs0 c 402 192; mknod nvidia-caps-imex-channels/channel7 c 403 7").ok();
        bundle
            .sh(&format!(
                "test -S {socket}; test ! -e /dev/nvidia-fs0; test ! -e /dev/infiniband"
            ))
            .ok();
        drop(listener);
        std::fs::remove_file(socket).unwrap();

        let mut bundle = asking("0").env("NVIDIA_IMEX_CHANNELS", "7");
        for variable in ["NVIDIA_GDS", "NVIDIA_MOFED", "NVIDIA_GDRCOPY"] {
            bundle = bundle.env(variable, "enabled");
        }
        let report = bundle.probe(&["402:192"]);
        assert!(
            report.opens("/dev/nvidia-fs0")
                && report.opens("/dev/nvidia-caps-imex-channels/channel7")
        );
        assert_eq!(report.devices["402:192"], Access::Allowed);
        let report = asking("0")
            .env("NVIDIA_IMEX_CHANNELS", "all")
            .probe(&["403:7"]);
        assert_eq!(report.devices["403:7"], Access::Denied);
        asking("0")
            .env("NVIDIA_IMEX_CHANNELS", "8")
            .run(&[PROBE])
            .fails(&["channel8 does not exist"]);
        assert_eq!(node.nvml_starts(), 1);
    });
}

#[test]
fn the_pipes_of_mps_are_mounted_only_if_no_user_can_have_planted_them() {
    sandboxed(Sandbox::plain(), || {
        Node::default().with_driver_container().install();
        let (bundle, pipes) = (asking("0"), "/run/nvidia/driver/tmp/nvidia-mps");
        let has_pipes = || bundle.sh("test -e /tmp/nvidia-mps/control").succeeded();
        write(format!("{pipes}/control"), "");
        assert!(has_pipes());
        run("chown", &["1000", pipes]).ok();
        assert!(!has_pipes());
        sh(&format!(
            "chown 0 {pipes}; mv {pipes} {pipes}.real; ln -s nvidia-mps.real {pipes}"
        ))
        .ok();
        assert!(!has_pipes());
    });
}

#[test]
fn a_user_who_is_not_root_opens_nodes_that_belong_to_a_group() {
    sandboxed(Sandbox::plain(), || {
        Node::default().install();
        sh("chgrp 44 /dev/dri/*; chmod 660 /dev/dri/*").ok();
        assert!(
            asking("0")
                .user(1000, 1000)
                .probe(&[])
                .opens("/dev/dri/renderD128")
        );
        write(
            CONFIG,
            "features.no-additional-gids-for-device-nodes = true",
        );
        assert_eq!(asking("0").user(1000, 1000).sh("id -G").ok(), "1000");
    });
}

#[test]
fn unknown_fields_and_large_numbers_survive_and_an_ordinary_config_is_not_rewritten() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        let foreign = r#""newThing":{"big": 123456789012345678901234567890,"exact":1.10}"#;
        let limit = r#""rlimits":[{"type":"RLIMIT_CORE","hard":18446744073709551615,"soft":0}]"#;
        for (devices, indices) in [("1", &[1][..]), ("void", &[])] {
            let bundle = asking(devices);
            bundle.save(&[PROBE]);
            let text = read(bundle.config_path())
                .replace(r#""linux":{"#, &format!(r#""linux":{{{foreign},"#))
                .replace(r#""process":{"#, &format!(r#""process":{{{limit},"#));
            write(bundle.config_path(), &text);
            let inode = || bundle.config_path().metadata().unwrap().ino();
            let before = inode();
            assert_eq!(
                bundle.run_saved().report().gpu_minors(),
                minors(&node, indices.iter().copied())
            );
            let after = read(bundle.config_path());
            assert_has(&after, &[foreign, limit]);
            assert_eq!(
                (after == text, inode() == before),
                (indices.is_empty(), indices.is_empty())
            );
        }
    });
}

#[test]
fn arguments_environment_output_and_exit_code_are_the_low_level_runtimes() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        write_program(
            "/opt/low",
            "#!/bin/sh\nprintf '%s|' \"$@\" \"$MARK\"\nexit 7\n",
        );
        write(
            "/opt/xdg/nvidia-container-runtime/config.toml",
            "nvidia-container-runtime.runtimes = ['nvidia-container-runtime', '/opt/low']",
        );
        let bundle = asking("all");
        bundle.save(&[PROBE]);
        let before = read(bundle.config_path());
        let call = |args: &[&str]| {
            let mut command = bundle.command();
            Outcome::of(
                command
                    .args(args)
                    .env("XDG_CONFIG_HOME", "/opt/xdg")
                    .env("MARK", "m")
                    .current_dir(bundle.directory()),
            )
        };
        for args in [
            &["--root", "create", "delete", "create"][..],
            &["exec", "id", "run", "", "a b"],
            &[],
        ] {
            let outcome = call(args);
            let expected: String = args
                .iter()
                .chain(&["m"])
                .map(|arg| format!("{arg}|"))
                .collect();
            assert_eq!(
                (outcome.code, outcome.stdout, outcome.stderr),
                (Some(7), expected, String::new())
            );
        }
        assert_eq!(
            (read(bundle.config_path()), node.nvml_starts()),
            (before.clone(), 0)
        );

        // The bundle is the working directory unless it is named.
        assert_eq!(
            call(&["--debug", "create", "id"]).stdout,
            "--debug|create|id|m|"
        );
        assert_ne!(read(bundle.config_path()), before);
        let version = call(&["--version"]).stdout;
        assert!(
            version.starts_with("NVIDIA Container Runtime version 1."),
            "{version}"
        );
        assert!(
            version.ends_with("\nspec: 1.3.0\n\n--version|m|"),
            "{version}"
        );
    });
}

#[test]
fn the_two_executables_work_from_any_directory() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        sh("mkdir '/opt/any directory'; mv /usr/bin/gpukit /usr/bin/gpukit-runtime '/opt/any directory'")
            .ok();
        let report = asking("2")
            .runtime("/opt/any directory/gpukit-runtime")
            .probe(&["libcuda.so.1"]);
        assert_eq!(report.gpu_minors(), minors(&node, [2]));
        assert!(report.loads("libcuda.so.1"));
    });
}

#[test]
fn a_container_keeps_its_gpus_when_systemd_reloads() {
    let old_runc = || Sandbox::plain().runc(Part::Bookworm).systemd();
    for sandbox in [old_runc(), old_runc().cgroup_v2()] {
        sandboxed(sandbox, || {
            let node = Node::default().install();
            asking("0").probe(&[]);
            // Even with a warm cache, links that udev has removed are made again.
            sh("rm -r /dev/char").ok();
            let mut bundle = asking("1,6").runtime_flags(&["--systemd-cgroup"]);
            bundle.config["linux"]["cgroupsPath"] = json!("system.slice:test:gpus");
            let container = bundle.start();
            run("systemctl", &["daemon-reload"]).ok();
            run(
                "systemctl",
                &[
                    "set-property",
                    "--runtime",
                    "test-gpus.scope",
                    "DevicePolicy=strict",
                ],
            )
            .ok();
            let report = container.probe(&[]);
            assert_eq!(report.gpu_minors(), minors(&node, [1, 6]));
            assert!(report.opens("/dev/nvidiactl") && report.opens("/dev/nvidia-uvm"));
        });
    }
}

#[test]
fn a_shared_volume_brings_no_mount_of_ours_to_the_host() {
    sandboxed(Sandbox::plain(), || {
        Node::default().install();
        let _listener = listen("/run/nvidia-persistenced/socket");
        let elsewhere = scratch("volume");
        let mounts = || read("/proc/self/mountinfo").lines().count();
        for (source, destination) in [("/run".as_ref(), "/run"), (&*elsewhere, "/usr/lib64")] {
            let mut bundle = asking("0").bind(source, destination, &["rshared"]);
            bundle.config["linux"]["rootfsPropagation"] = json!("rshared");
            // Engines make the root a mount of its own, or runc would leave one behind.
            let rootfs = bundle.rootfs().to_string_lossy().into_owned();
            sh(&format!(
                "mount --bind {rootfs} {rootfs}; mount --make-private {rootfs}"
            ))
            .ok();
            bundle.config["mounts"]
                .as_array_mut()
                .unwrap()
                .retain(|mount| mount["destination"] != "/sys");
            let before = mounts();
            for _ in 0..2 {
                bundle.sh("test -S /run/nvidia-persistenced/socket").ok();
                assert_eq!(mounts(), before, "{destination}");
            }
            if destination == "/run" {
                continue;
            }
            assert_eq!(elsewhere.read_dir().unwrap().count(), 0);
        }
    });
}
