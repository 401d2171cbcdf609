//! The shim, and `cdi list`, on CDI specs of any vendor.

use gpukit_e2e::*;

use crate::common::*;

/// A spec whose devices each set `NIC_<name>` to `mark`.
fn nic_spec(mark: &str, names: &[&str]) -> String {
    let device = |name: &&str| json!({"name": name, "containerEdits": {"env": [format!("NIC_{name}={mark}")]}});
    json!({"cdiVersion": "0.3.0", "kind": "vendor.com/nic", "devices": names.iter().map(device).collect::<Value>()}).to_string()
}

fn generate(flags: &str) {
    sh(&format!("nvidia-ctk cdi generate {flags}")).ok();
}

#[test]
fn another_vendors_spec_is_applied_whole_and_needs_no_nvidia_driver() {
    sandboxed(Sandbox::plain(), || {
        sh("mknod -m 640 /dev/nic0 c 401 3; mknod /dev/nic1 c 401 4").ok();
        write("/opt/firmware", "firmware");
        write(
            "/etc/cdi/nic.yaml",
            "\u{feff}# By hand.\r
cdiVersion: 0.7.0
kind: vendor.com/nic
containerEdits:
  mounts:
  - {hostPath: /opt/firmware, containerPath: /opt/nic/firmware, options: [ro, bind]}
  - {hostPath: tmpfs, containerPath: /opt/nic, type: tmpfs}
  hooks:
  - {hookName: createRuntime, path: /bin/sh, args: [sh, -c, echo >>/run/hook-ran]}
devices:
- name: 0
  containerEdits:
    deviceNodes: [{path: /dev/nic, hostPath: /dev/nic0}]
    additionalGids: [77]
- name: spare
  containerEdits: {env: [SPARE=yes]}
",
        );
        let bundle = asking("vendor.com/nic=0,vendor.com/nic=spare");
        let report = bundle.probe(&["401:3", "401:4"]);
        assert_eq!(
            (report.devices["401:3"], report.devices["401:4"]),
            (Access::Allowed, Access::Denied)
        );
        assert_eq!(read("/run/hook-ran"), "\n");
        let seen = bundle
            .user(5, 6)
            .sh("echo $SPARE $(cat /opt/nic/firmware) $(id -G) $(stat -c %u:%g:%a /dev/nic)")
            .ok();
        assert_eq!(seen, "yes firmware 6 77 5:6:640");

        write(
            CONFIG,
            "[nvidia-container-runtime]\nmode = 'cdi'\nmodes.cdi.default-kind = 'vendor.com/nic'",
        );
        assert_eq!(asking("spare").probe(&[]).env["SPARE"], "yes");
        asking("none")
            .run(&[PROBE])
            .fails(&["vendor.com/nic=none", "/etc/cdi/nic.yaml has 0, spare"]);
        asking("other.com/nic=0")
            .run(&[PROBE])
            .fails(&["no spec in /etc/cdi or /var/run/cdi"]);
    });
}

#[test]
fn the_later_directory_wins_a_conflict_names_both_files_and_a_broken_spec_harms_only_itself() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        write("/etc/cdi/a.json", nic_spec("a", &["one", "two", "three"]));
        write("/etc/cdi/b.yaml", nic_spec("b", &["two", "three"]));
        write("/var/run/cdi/c.json", nic_spec("c", &["three"]));
        write("/var/run/cdi/ignored.yml", nic_spec("ignored", &["one"]));
        write(
            "/etc/cdi/broken.json",
            nic_spec("broken", &["four"]).replace("\"env\"", "\n\"evn\""),
        );

        let report = asking("vendor.com/nic=one,vendor.com/nic=three,nvidia.com/gpu=6").probe(&[]);
        assert_eq!(
            [&report.env["NIC_one"], &report.env["NIC_three"]],
            ["a", "c"]
        );
        assert_eq!(report.gpu_minors(), minors(&node, [6]));

        // These two may have been of any kind, but cannot have outranked a sound file beside them.
        write("/etc/cdi/zeros.yaml", [0; 50]);
        sh("mkfifo /etc/cdi/fifo.json").ok();
        assert_eq!(asking("vendor.com/nic=one").probe(&[]).env["NIC_one"], "a");
        asking("vendor.com/nic=two")
            .run(&[PROBE])
            .fails(&["/etc/cdi/a.json", "/etc/cdi/b.yaml"]);
        asking("vendor.com/nic=four").run(&[PROBE]).fails(&[
            "/etc/cdi/broken.json",
            "evn",
            "line 2",
        ]);

        let listed = run("nvidia-ctk", &["cdi", "list"]);
        assert_eq!(listed.ok(), "vendor.com/nic=one\nvendor.com/nic=three");
        assert_has(
            &listed.stderr,
            &[
                "broken.json",
                "zeros.yaml",
                "fifo.json",
                "in both /etc/cdi/a.json and",
            ],
        );
        assert_eq!(
            sh("gpukit cdi list --spec-dir /var/run/cdi").ok(),
            "vendor.com/nic=three"
        );

        sh("rm /etc/cdi/zeros.yaml /etc/cdi/fifo.json").ok();
        // The administrator's spec for the GPUs may be narrower than the node, so nothing stands in for it.
        write("/etc/cdi/nvidia.yaml", "kind: nvidia.com/gpu\ndevices: [");
        asking("nvidia.com/gpu=6")
            .run(&[PROBE])
            .fails(&["/etc/cdi/nvidia.yaml"]);
        assert_eq!(asking("6").probe(&[]).gpu_minors(), minors(&node, [6]));
    });
}

#[test]
fn a_spec_that_the_node_has_outgrown_is_served_live_with_a_warning_and_no_wider() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_mig(0, &[3, 3]).install();
        type Change = (fn(&mut Node), &'static str);
        let changes: [Change; 4] = [
            (
                |node| node.upgrade("580.65.06"),
                "names driver 570.124.06, but 580.65.06 is loaded",
            ),
            (
                |node| node.uvm_major = 505,
                "/dev/nvidia-uvm is now device 505:0",
            ),
            (|node| node.driver.layout = Layout::Talos, "is gone"),
            (|node| node.gpus[0].set_mig(&[7]), "is gone"),
        ];
        for (change, reason) in changes {
            generate("--device-id=0:0,0:1,2,3 --output=/etc/cdi/nvidia.yaml");
            node.change(change);
            let uvm = format!("{}:0", node.uvm_major);
            // The spec has no channels, so this absent one must not even be looked for.
            let bundle = asking("nvidia.com/gpu=all").env("NVIDIA_IMEX_CHANNELS", "8");
            let report = bundle.probe(&["libcuda.so.1", &uvm]);
            assert_has(
                &report.stderr,
                &["/etc/cdi/nvidia.yaml is out of date", reason],
            );
            assert_eq!(report.gpu_minors(), minors(&node, [0, 2, 3]));
            assert_eq!(
                report.library("libcuda.so.1").identity,
                "libcuda.so.580.65.06"
            );
            assert_eq!(report.devices[&uvm], Access::Allowed);
            asking("nvidia.com/gpu=4")
                .run(&[PROBE])
                .fails(&["unresolvable"]);
        }
    });
}

#[test]
fn nodes_that_outlive_their_module_or_instance_do_not_hide_that_a_spec_is_stale() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_mig(0, &[3, 3]).install();
        type Change = (fn(&mut Node), &'static str);
        let changes: [Change; 2] = [
            (
                |node| node.uvm_major = 505,
                "nvidia-uvm now has the major 505",
            ),
            (|node| node.gpus[0].set_mig(&[7]), "the MIG instance of"),
        ];
        for (change, reason) in changes {
            generate("--output=/etc/cdi/nvidia.yaml");
            sh("mkdir /dev/kept; cp -a /dev/nvidia* /dev/kept").ok();
            node.change(change);
            sh("cp -a --remove-destination /dev/kept/* /dev; rm -r /dev/kept").ok();
            assert_has(&asking("nvidia.com/gpu=all").probe(&[]).stderr, &[reason]);
        }
    });
}

#[test]
fn the_operators_management_spec_outlives_a_driver_upgrade() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_driver_container().install();
        write(
            CONFIG,
            "nvidia-container-cli.root = '/run/nvidia/driver'\n[nvidia-container-runtime]\nmode = 'cdi'\n\
             modes.cdi.default-kind = 'management.nvidia.com/gpu'",
        );
        generate("--mode=management --vendor=management.nvidia.com --output=/var/run/cdi/m.yaml");
        node.change(|node| node.modules.clear());
        starts_without_gpu(&asking("all"));
        node.change(|node| {
            node.modules = Module::ALL.into();
            node.upgrade("580.65.06");
        });
        let report = asking("all").probe(&["libcuda.so.1"]);
        assert_eq!(report.gpu_minors(), minors(&node, 0..8));
        assert_eq!(capability_minors(&report), [1, 2]);
        assert_eq!(
            report.library("libcuda.so.1").identity,
            "libcuda.so.580.65.06"
        );
    });
}

#[test]
fn an_outgrown_spec_never_gives_a_gpu_that_the_name_did_not_mean() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_mig(0, &[3, 3]).install();
        let spec = "/etc/cdi/nvidia.yaml";
        let refused = |devices| asking(devices).run(&[PROBE]).fails(&[spec, "no GPU here"]);

        let channels = "/dev/nvidia-caps-imex-channels";
        sh(&format!(
            "mkdir {channels}; mknod {channels}/channel1 c 402 1"
        ))
        .ok();
        generate(&format!("--mode=imex --output={spec}"));
        sh(&format!("rm -r {channels}")).ok();
        refused("nvidia.com/gpu=1");

        generate(&format!("--device-id=0:1 --output={spec}"));
        node.change(|node| node.gpus[0].set_mig(&[7]));
        refused("nvidia.com/gpu=all");

        // Two GPUs come up in the other order after the module is loaded again.
        generate(&format!("--output={spec}"));
        node.change(|node| node.modules.clear());
        node.change(|node| {
            (node.gpus[1].minor, node.gpus[2].minor) = (node.gpus[2].minor, node.gpus[1].minor);
        });
        node.change(|node| node.modules = Module::ALL.into());
        let starts = node.nvml_starts();
        for (index, moved) in [(1, true), (3, false)] {
            let name = format!("nvidia.com/gpu={}", node.gpus[index].uuid);
            let report = asking(&name).probe(&[]);
            assert_eq!(report.gpu_minors(), minors(&node, [index]));
            assert_eq!(report.stderr.contains("out of date"), moved);
        }
        assert_eq!(node.nvml_starts(), starts + 1);
    });
}
