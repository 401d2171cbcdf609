//! `nvidia-ctk cdi generate|transform`, `nvidia-ctk system` and the refresh units.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gpukit_e2e::*;

use crate::common::*;

const SPEC: &str = "/var/run/cdi/nvidia.yaml";

fn generate(flags: &str) -> Outcome {
    sh(&format!("nvidia-ctk cdi generate {flags}"))
}

fn spec(flags: &str) -> Value {
    generate(&format!("--format=json {flags}")).json()
}

fn texts(list: &Value, key: &str) -> String {
    let items = list.as_array().into_iter().flatten();
    items
        .map(|item| item[key].as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

fn nodes_of_all(spec: &Value) -> String {
    let all = spec["devices"]
        .as_array()
        .unwrap()
        .iter()
        .find(|device| device["name"] == "all");
    texts(&all.unwrap()["containerEdits"]["deviceNodes"], "path")
}

#[test]
fn a_generated_spec_serves_containers_through_few_hooks_and_is_rewritten_only_on_change() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_mig(0, &[4, 3]).install();
        sh("chgrp 44 /dev/dri/*; chmod 660 /dev/dri/*").ok();
        sh(&format!("umask 077; gpukit cdi generate --output {SPEC}")).ok();
        let file = || Path::new(SPEC).metadata().unwrap();
        assert_eq!(file().mode() & 0o777, 0o644);
        // Docker 26 and podman 4.9 read no later version than 0.6.0.
        assert_has(
            &read(SPEC),
            &["cdiVersion: \"0.5.0\"", "path: /usr/bin/nvidia-cdi-hook"],
        );
        assert_eq!(read(SPEC).matches("hookName: createContainer").count(), 1);
        // That for memory limits, and that of `all` for faulty GPUs.
        assert_eq!(read(SPEC).matches("hookName").count(), 3);

        let starts = node.nvml_starts();
        let by_spec = |devices| asking(devices).runtime("nvidia-container-runtime.cdi");
        let bundle = by_spec("0:1,5").user(1000, 1000);
        let report = bundle.probe(&["libcuda.so.1", "libEGL_nvidia.so.0"]);
        assert_eq!(
            (report.gpu_minors(), &*report.stderr),
            (minors(&node, [0, 5]), "")
        );
        assert_eq!(
            capability_minors(&report),
            node.gpus[0].cap_minors(&node.gpus[0].mig_devices()[1])
        );
        assert!(report.loads("libcuda.so.1") && report.loads("libEGL_nvidia.so.0"));
        assert!(report.opens("/dev/dri/renderD133"));
        let bus = &node.gpus[5].bus_id;
        assert_eq!(
            bundle.sh("ls /dev/dri/by-path").ok(),
            format!("pci-{bus}-card\npci-{bus}-render")
        );
        by_spec("0").run(&[PROBE]).fails(&[
            "unresolvable CDI device nvidia.com/gpu=0",
            SPEC,
            "0:0, 0:1",
        ]);
        assert_eq!(node.nvml_starts(), starts);

        let before = file().ino();
        assert_has(
            &generate(&format!("--output={SPEC}")).stderr,
            &["Unchanged"],
        );
        assert_eq!(file().ino(), before);
        node.change(|node| node.upgrade("580.65.06"));
        generate(&format!("-output {SPEC}")).ok();
        assert_has(&read(SPEC), &["libcuda.so.580.65.06"]);
    });
}

#[test]
fn flags_and_variables_shape_the_spec() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).with_mig(1, &[7]).install();
        let (gpu, mig) = (&node.gpus[0].uuid, &node.gpus[1].mig_devices()[0].uuid);
        for (flags, names, version) in [
            ("", &*format!("0 1:0 {gpu} {mig} all"), "0.5.0"),
            (
                "--device-name-strategy type-index --no-all-device",
                "gpu0 mig1:0",
                "0.3.0",
            ),
            (
                "--device-id=1 --device-name-strategy=index --device-name-strategy=type-index",
                "1 all gpu1",
                "0.5.0",
            ),
            (
                "--cdi-vendor=a.com --class=gpu.big --device=0 --device-name-strategy=index",
                "0 all",
                "0.6.0",
            ),
        ] {
            let spec = spec(flags);
            assert_eq!(
                (
                    &*texts(&spec["devices"], "name"),
                    spec["cdiVersion"].as_str()
                ),
                (names, Some(version))
            );
        }
        let by_variables = sh(
            "NVIDIA_CTK_CDI_GENERATE_OUTPUT_FORMAT=json NVIDIA_CTK_CDI_GENERATE_DISABLED_HOOKS=all \
             NVIDIA_CTK_CDI_GENERATE_ENABLED_HOOKS=update-ldcache NVIDIA_CTK_DRIVER_ROOT= \
             NVIDIA_CTK_CDI_HOOK_PATH=/opt/nvidia-ctk nvidia-ctk --quiet cdi generate",
        );
        let expected = [
            "nvidia-ctk",
            "hook",
            "prepare-rootfs",
            "--host-driver-version=570.124.06",
            "--folder=/usr/lib64",
        ];
        assert_eq!(
            by_variables.json()["containerEdits"]["hooks"][0]["args"]
                .as_array()
                .unwrap()[..5],
            expected
        );
        assert_eq!(
            spec("--disable-hook all")["containerEdits"].get("hooks"),
            None
        );

        for (flags, file, start) in [
            ("--output=/etc/a.json", "/etc/a.json", "{"),
            ("--output=/etc/b.yaml --format=JSON", "/etc/b.yaml", "{"),
            ("--output=/etc/c.yml", "/etc/c.yml", "---"),
            ("--output=/etc/d", "/etc/d.yaml", "---"),
        ] {
            generate(flags).ok();
            assert!(read(file).starts_with(start), "{flags}");
        }
        for (flags, word) in [
            ("--class=x", "would crash Docker"),
            ("--vendor=1.com", "not a valid kind"),
            ("--device-id=5", "unknown device \"5\""),
            ("--disable-hook=update-ldcach", "write update-ldcache"),
            (
                "--feature-flag=enable-coherent-annotations",
                "\"enable-coherent-annotations\" is not supported",
            ),
            ("--library-search-path=/usr/lib/nowhere", "were not found"),
            ("--mode=wsl", "/dev/dxg"),
            ("--mode=csv --csv.file=a.csv", "a.csv does not exist"),
            ("--mode=gds", "no gds device"),
        ] {
            generate(&format!("--output=/etc/cdi/refused.yaml {flags}")).fails(&[word, "To fix:"]);
        }
        assert!(!Path::new("/etc/cdi").exists());
    });
}

#[test]
fn the_other_modes_list_their_own_nodes_without_nvml() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default()
            .with_gpus(1)
            .with(|node| node.nvml = Nvml::Hung)
            .install();
        sh(
            "cd /dev; mkdir infiniband nvidia-caps-imex-channels; touch /etc/cufile.json; minor=0
            for node in nvidia-fs0 nvidia-nvswitch0 nvidia-nvswitchctl gdrdrv infiniband/uverbs0 \
                infiniband/rdma_cm infiniband/umad0; do mknod $node c 401 $((minor += 1)); done
            for minor in 0 7; do mknod nvidia-caps-imex-channels/channel$minor c 402 $minor; done",
        )
        .ok();
        let channels =
            "/dev/nvidia-caps-imex-channels/channel0 /dev/nvidia-caps-imex-channels/channel7";
        let management = format!(
            "/dev/nvidia-modeset /dev/nvidia-uvm /dev/nvidia-uvm-tools /dev/nvidia2 /dev/nvidiactl \
             /dev/nvidia-caps/nvidia-cap1 /dev/nvidia-caps/nvidia-cap2 {channels}"
        );
        for (mode, nodes) in [
            ("management", &*management),
            ("imex", channels),
            ("gds", "/dev/nvidia-fs0"),
            ("mofed", "/dev/infiniband/rdma_cm /dev/infiniband/uverbs0"),
            ("nvswitch", "/dev/nvidia-nvswitch0 /dev/nvidia-nvswitchctl"),
            ("gdrcopy", "/dev/gdrdrv"),
        ] {
            assert_eq!(nodes_of_all(&spec(&format!("--mode={mode}"))), nodes);
        }
        assert_eq!(
            texts(&spec("--mode=imex --device-id=7")["devices"], "name"),
            "7 all"
        );
        assert_has(&spec("--mode=gds").to_string(), &["/etc/cufile.json"]);

        generate("--mode=management --vendor=management.nvidia.com --output=/etc/cdi/m.yaml").ok();
        let bundle = asking("management.nvidia.com/gpu=all");
        let report = bundle.probe(&["libcuda.so.1"]);
        assert!(report.loads("libcuda.so.1") && report.opens("/dev/nvidia-caps/nvidia-cap1"));
        bundle.sh("test ! -e /etc/vulkan").ok();
        assert_eq!(node.nvml_starts(), 0);
    });
}

#[test]
fn a_spec_made_under_one_root_is_moved_to_another() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_driver_container().install();
        sh("mkdir /driver-root; mount --rbind /run/nvidia/driver /driver-root
            nvidia-ctk cdi generate --driver-root=/driver-root |
                nvidia-ctk cdi transform root --from /driver-root --to /run/nvidia/driver --output /etc/cdi/a.json
            umount -R /driver-root")
        .ok();
        assert!(!read("/etc/cdi/a.json").contains("/driver-root"));
        let report = asking("nvidia.com/gpu=4").probe(&["libcuda.so.1"]);
        assert_eq!(
            (report.gpu_minors(), &*report.stderr),
            (minors(&node, [4]), "")
        );
        assert!(report.loads("libcuda.so.1"));
        sh("echo 'kind: [' | nvidia-ctk cdi transform root").fails(&["standard input", "line"]);
    });
}

#[test]
fn system_commands_load_modules_and_make_nodes_and_links() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default()
            .with(|node| (node.modules, node.device_nodes) = (vec![], false))
            .install();
        let system = |line: &str| sh(&format!("nvidia-ctk system {line}"));
        system("create-device-nodes --control-devices")
            .fails(&["not loaded", "--load-kernel-modules"]);
        system("create-device-nodes --load-kernel-modules").ok();
        assert_eq!(
            node.modprobe_calls(),
            ["nvidia", "nvidia-uvm", "nvidia-modeset"]
        );
        system("create-device-nodes --control-devices --dry-run").ok();
        assert!(!Path::new("/dev/nvidiactl").exists());

        sh("DEV_ROOT=/opt/nodes nvidia-ctk system create-device-nodes --control-devices=true").ok();
        let made = sh("cd /opt/nodes/dev; stat -c '%n %a %t:%T' *").ok();
        assert_eq!(
            made,
            "nvidia-modeset 666 c3:fe\nnvidia-uvm 666 1fe:0\nnvidia-uvm-tools 666 1fe:1\nnvidiactl 666 c3:ff"
        );
        system("create-dev-char-symlinks --driver-root /opt/nodes").ok();
        assert_eq!(
            sh("readlink /dev/char/195:255; ls /dev/char | wc -l").ok(),
            "/opt/nodes/dev/nvidiactl\n4"
        );

        system("create-dev-char-symlinks --create-all --dev-char-path /opt/char").ok();
        let expected = "/dev/nvidia7\n/dev/nvidia-caps/nvidia-cap300";
        assert_eq!(
            sh("readlink /opt/char/195:7 /opt/char/508:300").ok(),
            expected
        );
    });
}

#[test]
fn the_units_make_a_whole_spec_at_boot_retry_and_follow_an_upgrade() {
    sandboxed(Sandbox::plain().systemd(), || {
        let mut node = Node::default()
            .with(|node| (node.modules, node.device_nodes) = (vec![], false))
            .install();
        let modules_dep = format!("/lib/modules/{}/modules.dep", sh("uname -r").ok());
        write(&modules_dep, "");
        let units = repository().join("packaging/systemd");
        sh(&format!(
            "cp {}/nvidia-cdi-refresh.* /etc/systemd/system; systemctl daemon-reload",
            units.display()
        ))
        .ok();
        sh("systemctl start nvidia-cdi-refresh.path nvidia-cdi-refresh.service").ok();
        assert_has(
            &read(SPEC),
            &[
                "/dev/nvidia-modeset",
                "/dev/nvidia-uvm",
                "libcuda.so.570.124.06",
            ],
        );

        // The package is upgraded first, and the module some time later.
        node.change(|node| node.driver.version = "580.65.06".into());
        write(&modules_dep, "new");
        let state = || sh("systemctl show --value -p SubState nvidia-cdi-refresh.service").ok();
        eventually("the first try has failed", || state() == "auto-restart");
        node.change(|node| node.upgrade("580.65.06"));
        eventually("the spec names the new driver", || {
            read(SPEC).contains("libcuda.so.580.65.06")
        });
        sh("systemctl is-active nvidia-cdi-refresh.path").ok();

        // The same image on a machine without GPUs.
        sh("systemctl stop nvidia-cdi-refresh.path nvidia-cdi-refresh.service").ok();
        node.change(|node| (node.gpus, node.modules) = (vec![], vec![]));
        let calls = node.modprobe_calls();
        sh("systemctl start nvidia-cdi-refresh.service").ok();
        assert_eq!((&*state(), node.modprobe_calls()), ("dead", calls));
    });
}
