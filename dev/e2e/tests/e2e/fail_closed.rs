//! What cannot be read widens no access, and a request is served or refused.

use std::os::unix::fs::MetadataExt;

use gpukit_e2e::*;

use crate::common::*;
use crate::faulty_gpus::record_fatal_fault;
use crate::pod_allocation::{allocated, in_pod, write_checkpoint};

const STRICT: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged = false";
const NARROW: &str = "/var/run/cdi/nvidia.yaml";

fn generate(path: &str, flags: &str) {
    sh(&format!("nvidia-ctk cdi generate --output {path} {flags}")).ok();
}

#[test]
fn a_damaged_spec_is_not_taken_for_an_absent_one() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        for has_full_spec in [false, true] {
            if has_full_spec {
                generate("/etc/cdi/nvidia.yaml", "");
            }
            for damage in [
                ": >$0",
                "head -c 4096 /dev/zero >$0",
                "ln -sf /gone $0",
                "rm $0; mkdir $0",
                "sed -i '/^kind:/,$d' $0",
                "printf 'cdiVersion: 0.5.0\\nkind: nvidia.com/g' >$0",
                "echo '  - [' >>$0",
                "sed -i '/name: all/,$d' $0",
            ] {
                sh(&format!("rm -rf {NARROW}")).ok();
                generate(NARROW, "--device-id=0");
                let all = asking("nvidia.com/gpu=all");
                assert_eq!(all.probe(&[]).gpu_minors(), minors(&node, [0]));
                run("sh", &["-ec", damage, NARROW]).ok();
                all.run(&[PROBE]).fails(&[NARROW, "To fix"]);
            }
        }
        // A file that is plainly another vendor's stands in nobody's way.
        write(
            NARROW,
            "cdiVersion: 0.5.0\nkind: \"example.com/nic\"\ndevices: [",
        );
        assert_eq!(
            asking("nvidia.com/gpu=all").probe(&[]).gpu_minors().len(),
            8
        );
    });
}

#[test]
fn the_cdi_mode_serves_nothing_without_a_spec() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        let by_name = asking("0").runtime("nvidia-container-runtime.cdi");
        by_name
            .run(&[PROBE])
            .fails(&["no spec", "nvidia-ctk cdi generate"]);
        let mode = "nvidia-container-runtime.mode = 'cdi'";
        for devices in ["all", "nvidia.com/gpu=0"] {
            write(CONFIG, mode);
            asking(devices)
                .run(&[PROBE])
                .fails(&["no spec", "nvidia-ctk cdi generate"]);
            write(
                CONFIG,
                format!("{mode}\ngpukit.on-gpu-failure = 'start-without-gpu'"),
            );
            assert_has(&starts_without_gpu(&asking(devices)), &["no spec"]);
        }
    });
}

#[test]
fn dockers_gpus_flag_is_refused_where_the_config_ignores_it() {
    sandboxed(Sandbox::plain().suite(Part::Trixie), || {
        let _node = Node::default().install();
        write(CONFIG, STRICT);
        let docker = Engine::Docker.start_after("nvidia-ctk runtime configure");
        let image = docker.load(&Image::debian(), &["NVIDIA_VISIBLE_DEVICES=all"]);
        for runtime in ["runc", "nvidia"] {
            let flags = ["--runtime", runtime, "--gpus", "1"];
            docker
                .run(&flags, &image, &[PROBE])
                .fails(&["envvar-when-unprivileged", "To fix"]);
            let report = docker.probe(&flags[..2], &image, &[]);
            assert!(report.gpu_minors().is_empty() && report.stderr.is_empty());
        }
        let named = docker.probe(
            &["--runtime=nvidia", "-eNVIDIA_VISIBLE_DEVICES=0"],
            &image,
            &[],
        );
        assert!(named.gpu_minors().is_empty());
        assert_has(&named.stderr, &["envvar-when-unprivileged"]);
        let privileged = docker.probe(&["--gpus", "1", "--cap-add", "SYS_ADMIN"], &image, &[]);
        assert_eq!(privileged.gpu_minors().len(), 1);

        // podman and CRI-O add a hook from hooks.d to containers that asked for nothing.
        starts_without_gpu(&hooked(asking("all")).annotation("io.container.manager", "libpod"));
    });
}

#[test]
fn a_spec_that_is_already_on_disk_obeys_the_cuda_compat_key() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        generate(NARROW, "");
        let newer = Library::new("libcuda.so.999.1.2").soname("libcuda.so.1");
        let image = Image::debian()
            .library("/usr/local/cuda/compat", newer)
            .link("/usr/local/cuda/compat/libcuda.so.1", "libcuda.so.999.1.2");
        let libcuda = || {
            let report = Bundle::new(&image)
                .gpus("nvidia.com/gpu=0")
                .probe(&["libcuda.so.1"]);
            report.library("libcuda.so.1").identity.clone()
        };
        assert_eq!(libcuda(), "libcuda.so.999.1.2");
        write(CONFIG, "gpukit.cuda-compat = false");
        assert_eq!(libcuda(), "libcuda.so.570.124.06");
    });
}

/// Fails each read of the shim and the hooks in turn. A container that starts must have exactly the
/// GPUs `granted`, unless it says that it has none. Returns how many runs were refused.
fn survives_each_failed_read(
    bundle: &Bundle,
    granted: &[u32],
    wanted: impl Fn(&FileRead) -> bool + Copy,
) -> usize {
    let mut refused = 0;
    let check = |_: &str, outcome: Outcome| {
        if !outcome.succeeded() {
            outcome.fails(&["To fix"]);
            return refused += 1;
        }
        let minors = outcome.report().gpu_minors();
        let says_why = minors.is_empty() && outcome.stderr.contains("without a GPU");
        assert!(
            minors == granted || says_why,
            "{minors:?}: {}",
            outcome.stderr
        );
    };
    let (runs, last) = at_each_read(wanted, || {}, || bundle.run(&[PROBE]), check);
    assert!(runs >= 10, "{runs}");
    assert_eq!(last.report().gpu_minors(), granted);
    refused
}

/// Two GPUs, and so few calls. Returns the minor of the sound one.
fn node_with_a_faulty_gpu() -> (Simulation, [u32; 1]) {
    let mut node = Node::default();
    node.gpus.truncate(2);
    let node = node.install();
    record_fatal_fault(&node, 1);
    asking("0").probe(&[]);
    let sound = node.gpus[0].minor;
    (node, [sound])
}

/// The hook's many reads in the image decide nothing about devices, and have a test of their own.
fn is_of_the_host(read: &FileRead) -> bool {
    read.path.is_absolute()
        && !read
            .path
            .components()
            .any(|name| name.as_os_str() == "rootfs")
}

#[test]
fn no_failed_read_stops_an_ordinary_container_or_gives_it_a_gpu() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        write_program(
            "/usr/bin/sandbox",
            "#!/bin/sh\necho >/run/sandboxed\nexec runc \"$@\"\n",
        );
        let runtimes = "nvidia-container-runtime.runtimes = ['sandbox']";
        write(CONFIG, format!("{STRICT}\n{runtimes}"));
        asking("void").probe(&[]);
        let ordinary = asking("all");
        let reset = || drop(std::fs::remove_file("/run/sandboxed"));
        let (runs, _) = at_each_read(
            |_| true,
            reset,
            || ordinary.run(&[PROBE]),
            |_, outcome| {
                assert!(outcome.report().nodes.is_empty());
                assert!(std::fs::metadata("/run/sandboxed").is_ok_and(|file| file.size() > 0));
            },
        );
        assert!(runs >= 10, "{runs}");

        write(CONFIG, runtimes);
        write_checkpoint("nvidia.com/gpu", &[allocated("one", "0")]);
        asking("void").probe(&[]);
        let sidecar = in_pod(asking("all"), "one", "sidecar");
        assert_eq!(survives_each_failed_read(&sidecar, &[], |_| true), 0);
    });
}

#[test]
fn no_failed_read_of_the_shim_or_its_hook_grants_more() {
    sandboxed(Sandbox::plain(), || {
        let (_node, sound) = node_with_a_faulty_gpu();
        assert!(survives_each_failed_read(&asking("all"), &sound, is_of_the_host) > 0);
    });
}

#[test]
fn a_container_whose_driver_could_not_be_read_does_not_start_without_it() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        let is_of_the_driver = |read: &FileRead| {
            let name = read.path.file_name().unwrap_or_default();
            name == "lib64" || name == "libcuda.so.570.124.06"
        };
        asking("0").probe(&[]);
        let start = || asking("0").run(&[PROBE, "libcuda.so.1"]);
        let (runs, _) = at_each_read(
            is_of_the_driver,
            || {},
            start,
            |point, outcome| {
                // In a user namespace an image may really have files that are closed to the hook.
                if !outcome.succeeded() {
                    outcome.fails(&["To fix"]);
                } else if !point.starts_with("EACCES") {
                    outcome.report().library("libcuda.so.1");
                }
            },
        );
        assert!(runs >= 10, "{runs}");
    });
}

#[test]
fn no_failed_read_of_dockers_hook_grants_more() {
    sandboxed(Sandbox::plain(), || {
        let (_node, sound) = node_with_a_faulty_gpu();
        assert!(survives_each_failed_read(&hooked(asking("all")), &sound, is_of_the_host) > 0);
    });
}

#[test]
fn no_failed_read_of_a_spec_or_an_allocation_grants_more() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        generate("/etc/cdi/nvidia.yaml", "");
        generate(NARROW, "--device-id=0");
        write_checkpoint("nvidia.com/gpu", &[allocated("one", "nvidia.com/gpu=all")]);
        let pod = in_pod(asking("0,1,2"), "one", "main");
        pod.probe(&[]);
        assert!(survives_each_failed_read(&pod, &minors(&node, [0]), is_of_the_host) > 0);
    });
}

#[test]
fn no_failed_read_of_a_specs_hooks_gives_out_a_faulty_gpu() {
    sandboxed(Sandbox::plain(), || {
        let (_node, sound) = node_with_a_faulty_gpu();
        generate(NARROW, "");
        // The shim applies a spec as an engine does, if it may give out the faulty GPU.
        let as_an_engine = |device| {
            let mut bundle = with_sys_admin(asking(device));
            bundle.probe(&[]);
            let capabilities = asking("").config["process"]["capabilities"].clone();
            bundle.config = bundle.saved_config();
            bundle.config["process"]["capabilities"] = capabilities;
            bundle.runtime("runc")
        };
        let all = as_an_engine("nvidia.com/gpu=all");
        assert!(survives_each_failed_read(&all, &sound, is_of_the_host) > 0);
        let named = as_an_engine("nvidia.com/gpu=1");
        let refused = |_: &str, outcome: Outcome| drop(outcome.fails(&["To fix"]));
        let (runs, last) = at_each_read(|_| true, || {}, || named.run(&[PROBE]), refused);
        assert!(runs >= 10, "{runs}");
        last.fails(&["XID 48"]);
    });
}
