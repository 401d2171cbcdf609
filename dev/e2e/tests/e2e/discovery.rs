//! Finding the driver, seen through `gpukit info` and from a container.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::*;

fn roots() -> [String; 2] {
    ["root", "dev_root"].map(|key| info()["driver"][key].as_str().unwrap().to_owned())
}

fn in_root(root: &str) -> Node {
    Node::default().with(|node| node.driver.root = root.into())
}

#[track_caller]
fn assert_serves(node: &Node) {
    let bundle = asking("5");
    let report = bundle.probe(&["libcuda.so.1", "libnvidia-encode.so.1"]);
    assert_eq!(report.gpu_minors(), minors(node, [5]));
    assert_eq!(
        report.library("libcuda.so.1").identity,
        format!("libcuda.so.{}", node.module_version)
    );
    assert!(report.loads("libnvidia-encode.so.1"));
    assert_eq!(report.stderr, "");
    assert_eq!(
        bundle.sh("which nvidia-smi").ok().rsplit('/').next(),
        Some("nvidia-smi")
    );
}

#[test]
fn every_layout_is_found_with_no_config_on_the_host_and_in_a_driver_container() {
    for layout in Layout::ALL {
        sandboxed(Sandbox::plain(), || {
            let mut node = Node::default().with_layout(layout).install();
            assert_eq!(roots(), ["/", "/"]);
            assert_serves(&node);

            // There, absolute links such as Debian's alternatives must resolve inside the root.
            node.change(|node| {
                *node = node
                    .clone()
                    .with_driver_container()
                    .with_version("580.65.06")
            });
            assert_eq!(roots(), ["/run/nvidia/driver"; 2]);
            assert_serves(&node);
        });
    }
}

#[test]
fn the_loader_finds_nvidias_real_libraries() {
    for layout in [Layout::Debian, Layout::Lib64] {
        sandboxed(Sandbox::plain().needs(Part::Driver), || {
            let node = Node::default()
                .with_layout(layout)
                .with_real_driver(Part::Driver.directory())
                .install();
            let names = [
                "libcuda.so.1",
                "libcuda.so",
                "libnvidia-ptxjitcompiler.so.1",
                "libnvidia-encode.so.1",
            ];
            let bundle = asking("2,7");
            let report = bundle.probe(&names);
            assert_eq!(report.gpu_minors(), minors(&node, [2, 7]));
            for name in names {
                let library = report.library(name);
                assert!(
                    library.path.ends_with(&node.driver.version) && library.identity.is_empty()
                );
            }
            bundle
                .sh("test -x /usr/bin/nvidia-smi; test -s /etc/vulkan/icd.d/nvidia_icd.json")
                .ok();
        });
    }
}

#[test]
fn info_shows_the_gpus_by_nvmls_index_and_their_mig_devices() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_mig(1, &[3, 1]).install();
        let json = info();
        assert_eq!(json["driver"]["version"], node.driver.version);
        for (index, gpu) in node.gpus.iter().enumerate() {
            let found = ["index", "uuid", "minor", "pci_bus_id", "name", "numa_node"]
                .map(|key| &json["gpus"][index][key]);
            assert_eq!(
                json!(found),
                json!([
                    index,
                    gpu.uuid,
                    gpu.minor,
                    gpu.bus_id,
                    gpu.name,
                    gpu.numa_node
                ])
            );
        }
        let mig = &node.gpus[1].mig_devices()[1];
        assert_eq!(json["gpus"][1]["mig_devices"][1]["uuid"], mig.uuid);
        let text = run("gpukit", &["info"]).ok();
        assert_has(
            &text,
            &[
                &node.driver.version,
                "chosen",
                &node.gpus[7].uuid,
                "1:1",
                "MIG 1g.",
                &mig.uuid,
            ],
        );
    });
}

#[test]
fn leftover_host_libraries_and_empty_roots_lose_to_the_root_that_matches() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_driver_container().install();
        Driver {
            version: "535.54.03".into(),
            ..Driver::default()
        }
        .install();
        write("/opt/empty/usr/lib64/README", "");
        write(
            DRIVER_READY,
            "NVIDIA_DRIVER_ROOT=/opt/empty\nNVIDIA_DRIVER_ROOT=/opt/absent\n",
        );
        let tried = info()["roots_tried"].as_array().unwrap().clone();
        let tried: Vec<_> = tried
            .iter()
            .map(|root| format!("{} {}", root["root"], root["reason"]))
            .collect();
        let expected = [
            r#""/" "has libraries 535.54.03, but the module is 570.124.06""#,
            r#""/opt/absent" "does not exist""#,
            r#""/opt/empty" "has no driver libraries""#,
            r#""/run/nvidia/driver" "has libraries that match the module 570.124.06""#,
        ];
        assert_eq!(tried, expected);
        assert_serves(&node);
    });
}

#[test]
fn driver_ready_names_both_roots_and_is_skipped_when_it_makes_no_sense() {
    sandboxed(Sandbox::plain(), || {
        let node = in_root("/opt/operator")
            .with(|node| node.dev_root = "/opt/nodes".into())
            .install();
        for text in [
            "",
            "\0\u{1}=",
            "NVIDIA_DRIVER_ROOT=opt/operator",
            "NVIDIA_DRIVER_ROOT=/",
        ] {
            write(DRIVER_READY, text);
            run("gpukit", &["info"])
                .fails(&["libraries of the loaded driver 570.124.06 were not found"]);
        }
        write(
            DRIVER_READY,
            "IS_HOST_DRIVER=false\r\nNVIDIA_DRIVER_ROOT=\"/opt/operator\"\r\nNVIDIA_DEV_ROOT=/opt/nodes\r\n",
        );
        assert_eq!(roots(), ["/opt/operator", "/opt/nodes"]);
        assert_serves(&node);
        // No node of that path is on the host, for runc to bind.
        assert_eq!(
            asking("3").user_namespace().probe(&[]).gpu_minors(),
            minors(&node, [3])
        );
    });
}

#[test]
fn a_configured_root_wins_and_is_never_second_guessed() {
    sandboxed(Sandbox::plain(), || {
        let node = in_root("/opt/driver").install();
        Driver {
            layout: Layout::Multiarch,
            ..Driver::default()
        }
        .install();
        assert_eq!(roots(), ["/", "/"]);

        write(CONFIG, "[nvidia-container-cli]\nroot = '/opt/driver'");
        assert_eq!(roots(), ["/opt/driver", "/"]);
        assert_serves(&node);

        write(CONFIG, "[nvidia-container-cli]\nroot = '/opt/other'");
        asking("0").run(&[PROBE]).fails(&[
            "/opt/other does not exist",
            "correct the configured driver root",
        ]);
    });
}

#[test]
fn from_a_container_the_host_is_at_slash_host() {
    sandboxed(Sandbox::plain(), || {
        let mut node = in_root("/host")
            .with(|node| node.dev_root = "/host".into())
            .install();
        // What a runtime mounted into our own container must not count as the host's driver.
        Driver::default().install();
        write("/.dockerenv", "");
        assert_eq!(roots(), ["/host", "/host"]);
        assert_eq!(info()["driver"]["root_on_host"], "/");

        node.change(|node| node.driver.root = "/host/var/operator".into());
        symlink("/var/operator", "/host/opt/current");
        write(
            format!("/host{DRIVER_READY}"),
            "NVIDIA_DRIVER_ROOT=/../opt/current\nNVIDIA_DEV_ROOT=/\n",
        );
        assert_eq!(roots(), ["/host/var/operator", "/host"]);
        let spec = run("nvidia-ctk", &["cdi", "generate"]).ok();
        assert_has(&spec, &["hostPath: /var/operator/usr/lib64/libcuda.so."]);
        assert!(!spec.contains("/host"), "{spec}");
    });
}

#[test]
fn a_mismatch_names_both_versions_and_the_remedy() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_version("550.1").install();
        assert_serves(&node);
        node.change(|node| node.driver.version = "550.2".into());
        let words = [
            "mismatch",
            "libraries 550.2",
            "module is 550.1",
            "To fix: reboot",
        ];
        asking("all").run(&[PROBE]).fails(&words);
        let outcome = run("gpukit", &["info"]);
        outcome.fails(&words);
        assert_has(
            &outcome.stdout,
            &["skipped: it has libraries 550.2", "/run/nvidia/driver"],
        );
        node.reboot();
        assert_serves(&node);

        // Half of an upgrade is no driver.
        sh("cd /usr/lib64; mv libcuda.so.550.2 libcuda.so.550.3").ok();
        run("gpukit", &["info"]).fails(&["mismatch", "libraries 550.3"]);
    });
}

#[test]
fn one_lost_gpu_costs_only_that_gpu() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default()
            .with(|node| node.gpus[3].lost = true)
            .install();
        let report = asking("all").probe(&[]);
        assert_eq!(report.gpu_minors(), minors(&node, [0, 1, 2, 4, 5, 6, 7]));
        assert_has(
            &report.stderr,
            &["leaving out GPU 3: it has fallen off the bus"],
        );
        assert_eq!(asking("4").probe(&[]).gpu_minors(), minors(&node, [4]));
        assert_eq!(node.nvml_starts(), 1);
        asking("3").run(&[PROBE]).fails(&["GPU 3 is lost", "reset"]);
        assert_eq!(info()["lost_gpus"][0]["index"], 3);

        node.change(|node| node.gpus[3].lost = false);
        assert_eq!(
            asking(&node.gpus[3].uuid).probe(&[]).gpu_minors(),
            minors(&node, [3])
        );
    });
}

#[test]
fn a_host_drivers_modules_are_loaded_and_its_nodes_and_links_made() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default()
            .with_mig(0, &[7])
            .with(|node| (node.modules, node.device_nodes) = (vec![], false))
            .install();
        starts_without_gpu(&asking("void"));
        write(CONFIG, "[nvidia-container-cli]\nload-kmods = false");
        asking("all")
            .run(&[PROBE])
            .fails(&["kernel module is not loaded", "modprobe nvidia"]);
        assert_eq!(node.modprobe_calls(), [""; 0]);

        write(CONFIG, "# The defaults.");
        assert_serves(&node);
        assert_eq!(
            node.modprobe_calls(),
            ["nvidia", "nvidia-uvm", "nvidia-modeset"]
        );
        let instance = node.gpus[0].cap_minors(&node.gpus[0].mig_devices()[0])[1];
        for (name, major, minor) in [
            ("nvidiactl".to_owned(), 195, 255),
            ("nvidia-modeset".to_owned(), 195, 254),
            ("nvidia7".to_owned(), 195, 7),
            ("nvidia-uvm-tools".to_owned(), node.uvm_major, 1),
            (
                format!("nvidia-caps/nvidia-cap{instance}"),
                node.caps_major,
                instance,
            ),
        ] {
            let by_number = Path::new(&format!("/dev/char/{major}:{minor}"))
                .canonicalize()
                .unwrap();
            assert_eq!(by_number, Path::new("/dev").join(&name));
            assert_eq!(
                sh(&format!("stat -c %t:%T /dev/{name}")).ok(),
                format!("{major:x}:{minor:x}")
            );
        }
    });
}

#[test]
fn a_hosts_module_is_not_loaded_while_a_driver_container_is_in_charge() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with(|node| node.modules.clear()).install();
        Driver {
            root: "/run/nvidia/driver".into(),
            ..Driver::default()
        }
        .install();
        asking("all")
            .run(&[PROBE])
            .fails(&["kernel module is not loaded"]);
        assert_eq!(node.modprobe_calls(), [""; 0]);
    });
    sandboxed(Sandbox::plain(), || {
        let node = Node::default()
            .with_driver_container()
            .with(|node| node.modules.truncate(1))
            .install();
        assert_has(
            &asking("0").probe(&[]).env["NVIDIA_VISIBLE_DEVICES"],
            &["void"],
        );
        assert_eq!(node.modprobe_calls(), [""; 0]);
    });
}
