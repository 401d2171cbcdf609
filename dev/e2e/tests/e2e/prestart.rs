//! `nvidia-container-runtime-hook prestart`, called by runc and crun with no shim before them.

use std::process::Command;

use gpukit_e2e::*;

use crate::common::{CONFIG, capability_minors};

const HOOK: &str = "/usr/bin/nvidia-container-runtime-hook";
const CUDA: &str = "libcuda.so.1";
const NVML: &str = "libnvidia-ml.so.1";
const GLX: &str = "libGLX_nvidia.so.0";

fn hooked(image: &Image, runtime: &str) -> Bundle {
    let bundle = Bundle::new(image).runtime(runtime);
    bundle.hook("prestart", &[HOOK, "prestart"])
}

fn with_runc() -> Bundle {
    hooked(&Image::debian(), "runc")
}

#[test]
fn the_hook_gives_exactly_the_chosen_gpus_under_each_runtime_and_cgroup_version() {
    for (sandbox, runtime) in [
        (Sandbox::plain().runc(Part::Bookworm), "runc"),
        (Sandbox::plain().cgroup_v2().runc(Part::Conda), "runc"),
        (Sandbox::plain().cgroup_v2().needs(Part::Crun), "crun"),
    ] {
        sandboxed(sandbox, || {
            let node = Node::default().with_mig(2, &[3, 2]).install();
            let image = Image::debian();
            let bundle = || hooked(&image, runtime).gpus("0,5");
            let own_device = bundle().device("/dev/other", 10, 240);
            for bundle in [
                own_device,
                bundle().user_namespace(),
                bundle().user(1000, 1000).read_only(),
            ] {
                let report = bundle.probe(&[CUDA]);
                assert_eq!(report.gpu_minors(), [2, 7]);
                assert!(report.opens("/dev/nvidiactl") && report.opens("/dev/nvidia-uvm"));
                assert_eq!(report.library(CUDA).identity, "libcuda.so.570.124.06");
            }

            let bundle = bundle().device("/dev/other", 10, 240);
            let report = bundle.probe(&["10:240", "10:241", "510:2"]);
            assert_eq!(report.devices["10:240"], Access::Allowed);
            for other in ["195:3", "10:241", "510:2"] {
                assert_eq!(report.devices[other], Access::Denied, "{other}");
            }
            bundle
                .sh("mknod /dev/disk b 195 2; cat /dev/disk")
                .fails(&["not permitted"]);

            let report = hooked(&image, runtime).gpus("2:1").probe(&[]);
            assert_eq!(report.gpu_minors(), [0]);
            assert_eq!(capability_minors(&report).len(), 2);

            let listing = hooked(&image, runtime).gpus("1").node_proc();
            let listing =
                listing.sh("cd /proc/driver/nvidia; ls gpus/*/information; grep Modify params");
            let bus_id = &node.gpus[1].bus_id;
            assert_eq!(
                listing.ok(),
                format!("gpus/{bus_id}/information\nModifyDeviceFiles: 0")
            );
            assert_eq!(sh("ls /proc/driver/nvidia/gpus | wc -l").ok(), "8");
            assert_eq!(node.nvml_starts(), 1);
        });
    }
}

#[test]
fn the_hooks_gpus_outlive_a_reload_of_systemd_under_crun() {
    // Newer crun has systemd attach a pinned program, and older crun gives it a list.
    for crun in [Part::Crun, Part::NewCrun] {
        sandboxed(Sandbox::plain().cgroup_v2().systemd().needs(crun), || {
            let _node = Node::default().install();
            sh("mountpoint -q /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf").ok();
            let program = crun.directory().join("usr/bin/crun");
            let bundle = hooked(&Image::debian(), program.to_str().unwrap());
            let mut bundle = bundle.runtime_flags(&["--systemd-cgroup"]).gpus("0");
            bundle.config["linux"]["cgroupsPath"] = json!("system.slice:crun:test");
            let container = bundle.start();
            let is_pinned = std::path::Path::new("/sys/fs/bpf/crun").exists();
            assert_eq!(is_pinned, matches!(crun, Part::NewCrun));
            for change in ["true", "systemctl daemon-reload", "systemctl daemon-reload"] {
                sh(change).ok();
                let report = container.probe(&[]);
                assert_eq!(report.gpu_minors(), [2]);
                assert_eq!(report.devices["195:3"], Access::Denied);
            }
        });
    }
}

#[test]
fn the_hook_filters_by_capability_and_enforces_requirements() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        let asking = |name, value| with_runc().gpus("0").env(name, value);
        for (capabilities, expected) in [
            ("", [true, true, false]),
            ("utility", [false, true, false]),
            ("graphics", [false, false, true]),
            ("all", [true, true, true]),
        ] {
            let report =
                asking("NVIDIA_DRIVER_CAPABILITIES", capabilities).probe(&[CUDA, NVML, GLX]);
            let loaded = [CUDA, NVML, GLX].map(|name| report.loads(name));
            assert_eq!(loaded, expected, "{capabilities}");
            assert_eq!(report.opens("/dev/nvidia-uvm"), expected[0]);
        }
        for (name, value, words) in [
            (
                "NVIDIA_DRIVER_CAPABILITIES",
                "none",
                "unsupported driver capability",
            ),
            (
                "NVIDIA_REQUIRE_CUDA",
                "cuda>=99",
                "requirement error: unsatisfied condition",
            ),
            ("NVIDIA_MIG_CONFIG_DEVICES", "all", "CAP_SYS_ADMIN"),
            ("NVIDIA_VISIBLE_DEVICES", "nvidia.com/gpu=0", "CDI devices"),
            ("NVIDIA_VISIBLE_DEVICES", "8", "unknown device"),
        ] {
            asking(name, value).sh("true").fails(&[words, "To fix"]);
        }
        let unchecked =
            asking("NVIDIA_REQUIRE_CUDA", "cuda>=99").env("NVIDIA_DISABLE_REQUIRE", "1");
        assert_eq!(unchecked.probe(&[]).gpu_minors(), [2]);

        sh("mknod /dev/nvidia-fs0 c 240 0").ok();
        let report = asking("NVIDIA_GDS", "enabled").probe(&[]);
        assert!(!report.nodes.contains_key("/dev/nvidia-fs0"));
    });
}

#[test]
fn an_ordinary_container_passes_the_hook_whatever_the_state_of_the_node() {
    sandboxed(Sandbox::plain(), || {
        let (ordinary, gpu) = (with_runc(), with_runc().gpus("0"));
        ordinary.sh("true").ok();
        gpu.sh("true").fails(&["To fix"]);

        let _node = Node::default().install();
        let mode = "[nvidia-container-runtime]\nmode = \"cdi\"\n";
        write(CONFIG, mode);
        ordinary.sh("true").ok();
        gpu.sh("true").fails(&["Hook directly", "--runtime=nvidia"]);
        write(
            CONFIG,
            format!("{mode}[nvidia-container-runtime-hook]\nskip-mode-detection = true"),
        );
        assert_eq!(gpu.probe(&[]).gpu_minors(), [2]);

        write(CONFIG, "[nvidia-container-cli]\nno-cgroups = true");
        assert_eq!(gpu.probe(&[]).nodes["/dev/nvidia2"], Access::Denied);

        write(CONFIG, "damaged [");
        ordinary.sh("true").ok();
        gpu.sh("true").fails(&[CONFIG, "line 1"]);
        // Only the hook has seen this config, so the policy comes from the record that it kept.
        write(CONFIG, "[gpukit]\non-gpu-failure = \"start-without-gpu\"");
        ordinary.sh("true").ok();
        write(CONFIG, "damaged [");
        assert!(gpu.probe(&[]).nodes.is_empty());

        let named = |bundle: Bundle| {
            let command = [
                "/usr/bin/nvidia-container-toolkit",
                "-config",
                "/absent",
                "prestart",
            ];
            bundle.runtime("runc").hook("prestart", &command).sh("true")
        };
        named(Bundle::new(&Image::debian())).ok();
        named(Bundle::new(&Image::debian()).gpus("0")).fails(&["/absent"]);
    });
}

#[test]
fn the_hook_takes_the_command_line_of_nvidias() {
    sandboxed(Sandbox::plain(), || {
        for (arguments, code) in [
            (&["poststart"][..], 0),
            (&["--debug=true", "-config=/absent", "poststop"], 0),
            (&[], 2),
            (&["start"], 2),
            (&["-unknown", "prestart"], 2),
            (&["-config"], 2),
            (&["prestart"], 1),
        ] {
            assert_eq!(run(HOOK, arguments).code, Some(code), "{arguments:?}");
        }
        let version = run(HOOK, &["-version"]).ok();
        assert!(version.starts_with("NVIDIA Container Runtime Hook version "));

        let bundle = with_runc();
        bundle.save(&["true"]);
        let state = json!({"pid": 1, "bundle": bundle.directory()}).to_string();
        Outcome::with_input(Command::new(HOOK).arg("prestart"), &state).ok();
    });
}

#[test]
fn the_hooks_mounts_are_read_only_and_never_reach_the_host() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        let mounts_of_host = || read("/proc/self/mountinfo");
        let smi = with_runc()
            .gpus("0")
            .sh("grep ' /usr/bin/nvidia-smi ' /proc/self/mountinfo")
            .ok();
        assert!(smi.contains(" ro,nosuid,nodev"), "{smi}");
        assert!(
            !smi.contains("shared:") && !smi.contains("master:"),
            "{smi}"
        );

        // The image's links lead into a volume, in which one of the files exists already.
        for propagation in ["rprivate", "rshared"] {
            let volume = scratch("volume");
            write(volume.join("libcuda.so.570.124.06"), "the user's");
            let image = Image::debian().link(
                "/usr/lib64/libcuda.so.570.124.06",
                "/data/libcuda.so.570.124.06",
            );
            let image = image.link("/usr/lib/firmware", "/data");
            let mut bundle =
                hooked(&image, "runc")
                    .gpus("0")
                    .bind(&volume, "/data", &[propagation]);
            bundle.config["linux"]["rootfsPropagation"] = json!(propagation);
            let before = mounts_of_host();
            let container = bundle.start();
            let report = container.probe(&[CUDA]);
            assert_eq!(report.library(CUDA).identity, "libcuda.so.570.124.06");
            assert_eq!(mounts_of_host(), before);
            assert_eq!(std::fs::read_dir(&volume).unwrap().count(), 1);
            assert_eq!(read(volume.join("libcuda.so.570.124.06")), "the user's");
        }

        let image = (Image::debian().link("/usr/bin/nvidia-smi", "/dev/null"))
            .link("/usr/bin/nvidia-debugdump", "/proc/version")
            .link("/usr/bin/nvidia-persistenced", "../../../../../../escaped");
        let script =
            "test -c /dev/null; grep -q Linux /proc/version; test -s /usr/bin/nvidia-persistenced";
        hooked(&image, "runc").gpus("0").sh(script).ok();
        assert!(!std::path::Path::new("/escaped").exists());

        // A tmpfs of the container's own is no volume.
        sh("mkdir -p /run/nvidia-persistenced").ok();
        let _socket = std::os::unix::net::UnixListener::bind("/run/nvidia-persistenced/socket");
        let mut bundle = with_runc().gpus("0");
        let tmpfs = json!({"destination": "/run", "type": "tmpfs", "source": "tmpfs"});
        bundle.config["mounts"].as_array_mut().unwrap().push(tmpfs);
        bundle.sh("test -S /run/nvidia-persistenced/socket").ok();
    });
}

#[test]
fn the_hook_serves_a_runtime_that_an_unprivileged_user_runs() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        let mut bundle = with_runc().gpus("3");
        let linux = &mut bundle.config["linux"];
        linux["namespaces"]
            .as_array_mut()
            .unwrap()
            .push(json!({"type": "user"}));
        linux["resources"] = json!({});
        for key in ["uidMappings", "gidMappings"] {
            linux[key] = json!([{"containerID": 0, "hostID": 1000, "size": 1}]);
        }
        bundle.save(&[PROBE, CUDA]);
        let directory = bundle.directory().display();
        let report = sh(&format!(
            "cp /usr/local/bin/runc {directory}; chown -Rh 1000:1000 {directory}; cd {directory}
             setpriv --reuid 1000 --regid 1000 --clear-groups ./runc --root state run rootless"
        ))
        .report();
        assert_eq!(report.gpu_minors(), [1]);
        assert!(report.loads(CUDA));
    });
}
