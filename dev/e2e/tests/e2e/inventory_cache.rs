//! The cached inventory: NVML stays off the start path, and the cache never lies.

use std::time::Duration;

use gpukit_e2e::*;

use crate::common::*;

#[test]
fn with_a_warm_cache_no_start_calls_nvml_so_a_hung_one_does_no_harm() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_mig(0, &[3, 3]).install();
        starts_without_gpu(&asking("void"));
        assert_eq!(node.nvml_starts(), 0);
        assert_has(&run("gpukit", &["refresh"]).ok(), &["GPUs: 8"]);
        node.change(|node| node.nvml = Nvml::Hung);
        for devices in ["all", "0:1", "nvidia.com/gpu=2"] {
            assert!(!asking(devices).probe(&[]).gpu_minors().is_empty());
        }
        asking("9").run(&[PROBE]).fails(&["unknown device"]);
        assert_eq!(node.nvml_starts(), 1);
    });
}

#[test]
fn the_next_container_is_right_after_any_change_of_the_node() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_mig(0, &[3, 3]).install();
        let changes: [fn(&mut Simulation); 7] = [
            |_| (),
            |node| node.change(|node| node.upgrade("580.65.06")),
            |node| node.change(|node| node.uvm_major = 505),
            |node| node.change(|node| node.gpus[0].set_mig(&[1, 1, 2])),
            |node| node.change(|node| node.gpus[1].set_mig(&[7])),
            |node| node.change(|node| node.driver.layout = Layout::Multiarch),
            |node| {
                node.change(|node| node.gpus.swap(1, 2));
                node.reboot();
            },
        ];
        for (step, change) in changes.into_iter().enumerate() {
            change(&mut node);
            let uvm = format!("{}:0", node.uvm_major);
            for _ in 0..2 {
                let report = asking("0:1,1").probe(&["libcuda.so.1", &uvm]);
                assert_eq!(report.gpu_minors(), minors(&node, [0, 1]), "step {step}");
                assert_eq!(
                    capability_minors(&report),
                    node.gpus[0].cap_minors(&node.gpus[0].mig_devices()[1])
                );
                assert_eq!(
                    report.library("libcuda.so.1").identity,
                    format!("libcuda.so.{}", node.module_version)
                );
                assert_eq!(report.devices[&uvm], Access::Allowed);
            }
            assert_eq!(node.nvml_starts(), step + 1);
        }
    });
}

#[test]
fn each_trace_of_a_change_is_enough_by_itself() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_mig(0, &[7]).install();
        let bundle = asking("1");
        let traces = [
            "true",
            "echo another >/proc/sys/kernel/random/boot_id",
            "sed s/510/505/ /proc/devices >/run/devices; cat /run/devices >/proc/devices",
            "cd /sys/module; cp -a nvidia reloaded; rm -r nvidia; mv reloaded nvidia",
            "touch /proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci0",
            "rm /usr/lib64/libnvidia-encode.so*",
            // The outermost absent directory is watched for all that might come beneath it.
            "mkdir -p /opt/nvidia/current/usr",
            "mkdir /opt/nvidia/current/usr/lib64",
        ];
        for (step, trace) in traces.into_iter().enumerate() {
            sh(trace).ok();
            assert_eq!(bundle.probe(&[]).gpu_minors(), minors(&node, [1]));
            assert_eq!(node.nvml_starts(), step + 1, "{trace}");
        }
    });
}

#[test]
fn a_node_whose_major_is_out_of_date_is_replaced() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        asking("0").probe(&[]);
        sh("rm /dev/nvidia-uvm; mknod /dev/nvidia-uvm c 499 0").ok();
        let uvm = format!("{}:0", node.uvm_major);
        let report = asking("0").probe(&[&uvm, "499:0"]);
        assert_eq!(
            (report.devices[&uvm], report.devices["499:0"]),
            (Access::Allowed, Access::Denied)
        );
        assert_eq!(
            sh("stat -c %t /dev/nvidia-uvm").ok(),
            format!("{:x}", node.uvm_major)
        );
    });
}

#[test]
fn containers_that_start_at_once_share_one_discovery_and_its_failure() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default()
            .with(|node| node.nvml = Nvml::Hung)
            .install();
        let bundles: Vec<_> = (0..8).map(|index| asking(&index.to_string())).collect();
        let run_all = || {
            std::thread::scope(|scope| {
                let runs: Vec<_> = bundles
                    .iter()
                    .map(|bundle| scope.spawn(|| bundle.run(&[PROBE])))
                    .collect();
                runs.into_iter()
                    .map(|run| run.join().unwrap())
                    .collect::<Vec<_>>()
            })
        };
        write(CONFIG, "gpukit.discovery-timeout-seconds = 3");
        for outcome in run_all() {
            outcome.fails(&["NVML hangs"]);
        }
        assert_eq!(node.nvml_starts(), 1);

        write(CONFIG, "# The defaults.");
        node.change(|node| node.nvml = Nvml::Slow(Duration::from_secs(1)));
        for (index, outcome) in run_all().iter().enumerate() {
            assert_eq!(outcome.report().gpu_minors(), minors(&node, [index]));
        }
        assert_eq!(node.nvml_starts(), 2);
    });
}

#[test]
fn the_cache_stays_warm_when_gpus_are_first_opened_and_for_a_rootless_engine() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_driver_container().install();
        let ready = "/run/nvidia/validations/driver-ready";
        write(ready, "NVIDIA_DRIVER_ROOT=/run/nvidia/driver\n");
        write(
            CONFIG,
            "gpukit.discovery-timeout-seconds = 10\nnvidia-container-runtime.runtimes = ['true']",
        );
        let gpu = "/proc/driver/nvidia/capabilities/gpu0";
        sh(&format!(
            "chmod 600 {ready}; rm -r {gpu}; umask 077; gpukit refresh; mkdir -p {gpu}/mig"
        ))
        .ok();
        node.change(|node| node.nvml = Nvml::Hung);

        let bundle = asking("0");
        bundle.save(&[PROBE]);
        write("/opt/bundle/config.json", read(bundle.config_path()));
        sh("chown -R 1000:1000 /opt/bundle
            setpriv --reuid=1000 --regid=1000 --clear-groups unshare --map-root-user \
                nvidia-container-runtime create --bundle /opt/bundle id")
        .ok();
        assert_has(&read("/opt/bundle/config.json"), &["/dev/nvidia2"]);
    });
}

#[test]
fn the_released_shim_renews_its_inventory_through_this_gpukit() {
    sandboxed(Sandbox::plain().needs(Part::Released), || {
        let mut node = Node::default().with_gpus(2).install();
        let shim = Part::Released.directory().join("gpukit-runtime");
        sh(&format!(
            "mkdir -p /opt/mixed; cd /opt/mixed; cp '{}' $(command -v gpukit) .
            ln -s gpukit-runtime nvidia-container-runtime",
            shim.display()
        ))
        .ok();
        let bundle = || asking("1").runtime("/opt/mixed/nvidia-container-runtime");
        for _ in 0..2 {
            assert_eq!(bundle().probe(&[]).gpu_minors(), minors(&node, [1]));
        }
        assert_eq!(node.nvml_starts(), 1);

        write(CONFIG, "gpukit.discovery-timeout-seconds = 2");
        sh("rm /run/gpukit/inventory-*").ok();
        node.change(|node| node.nvml = Nvml::Hung);
        bundle().run(&[PROBE]).fails(&["NVML hangs"]);
    });
}

#[test]
fn all_has_a_gpu_that_has_left_mig_mode() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).with_mig(0, &[]).install();
        asking("all").probe(&[]);
        node.change(|node| node.gpus[0].mig = None);
        assert_eq!(asking("all").probe(&[]).gpu_minors(), minors(&node, [0, 1]));
    });
}
