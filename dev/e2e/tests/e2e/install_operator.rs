//! The installer as the GPU Operator's toolkit container: its mounts, variables and entry script.

use std::path::Path;

use crate::common::DRIVER_READY;
use gpukit_e2e::*;

use crate::install_fixture::*;

const SPEC: &str = "/var/run/cdi/management.nvidia.com-gpu.yaml";

/// A container with the host's PIDs, which sees the host's root only read-only.
fn toolkit_pod() -> Bundle {
    let mut image = Image::debian().link("/usr/bin/nvidia-toolkit", "gpukit");
    for name in ["gpukit", "gpukit-runtime"] {
        image = image.program(
            &format!("/usr/bin/{name}"),
            std::fs::read(format!("/srv/new/{name}")).unwrap(),
        );
    }
    let mut pod = Bundle::new(&image).runtime("runc").node_proc();
    for (on_host, in_pod, access) in [
        ("/usr/local/nvidia", "/usr/local/nvidia", "rw"),
        ("/run/nvidia/toolkit", "/run/nvidia/toolkit", "rw"),
        ("/run/nvidia/validations", "/run/nvidia/validations", "rw"),
        ("/run/cdi", "/var/run/cdi", "rw"),
        ("/run/nvidia/driver", "/driver-root", "rw"),
        ("/etc/containerd", "/runtime/config-dir", "rw"),
        ("/etc/containerd/conf.d", "/runtime/config-dir.d", "rw"),
        ("/run/containerd", "/runtime/sock-dir", "rw"),
        ("/", "/host", "ro"),
    ] {
        std::fs::create_dir_all(on_host).unwrap();
        pod = pod.bind(on_host, in_pod, &["rbind", "rslave", access]);
    }
    for variable in [
        "ROOT=/usr/local/nvidia",
        "TOOLKIT_PID_FILE=/run/nvidia/toolkit/toolkit.pid",
        "NRI_NAMESPACE=gpu-operator",
        "NVIDIA_VISIBLE_DEVICES=void",
        "NVIDIA_CONTAINER_RUNTIME_MODES_CDI_DEFAULT_KIND=management.nvidia.com/gpu",
        "CDI_ENABLED=true",
        "NVIDIA_RUNTIME_SET_AS_DEFAULT=false",
        "NVIDIA_CONTAINER_RUNTIME_MODE=cdi",
        "CRIO_CONFIG_MODE=config",
        "RUNTIME=containerd",
        "CONTAINERD_RUNTIME_CLASS=nvidia",
        "RUNTIME_CONFIG=/runtime/config-dir/config.toml",
        "CONTAINERD_CONFIG=/runtime/config-dir/config.toml",
        "RUNTIME_DROP_IN_CONFIG=/runtime/config-dir.d/99-nvidia.toml",
        "RUNTIME_DROP_IN_CONFIG_HOST_PATH=/etc/containerd/conf.d/99-nvidia.toml",
        "RUNTIME_SOCKET=/runtime/sock-dir/containerd.sock",
        "CONTAINERD_SOCKET=/runtime/sock-dir/containerd.sock",
    ] {
        let (name, value) = variable.split_once('=').unwrap();
        pod = pod.env(name, value);
    }
    for set in ["bounding", "effective", "permitted"] {
        let list = pod.config["process"]["capabilities"][set]
            .as_array_mut()
            .unwrap();
        list.extend([json!("CAP_SYS_CHROOT"), json!("CAP_SYS_PTRACE")]);
    }
    pod.config["linux"]["resources"]["devices"][0]["allow"] = json!(true);
    pod
}

fn serves_the_operator(suite: Part, node: Node, driver_ready: &str) {
    sandboxed(Sandbox::plain().suite(suite).systemd(), || {
        let mut node = node.install();
        unpack_releases();
        Engine::Containerd.start();
        let (site, pod) = (read(CONTAINERD_CONFIG), toolkit_pod());
        write(DRIVER_READY, driver_ready.replace(' ', "\n"));
        let script = format!("set -a; . {DRIVER_READY}; exec nvidia-toolkit");
        let engine_pid = || sh("systemctl show -p MainPID containerd").ok();

        let start = || {
            pod.save(&["/bin/sh", "-c", &script]);
            let mut command = pod.command();
            command
                .args(["run", "--bundle"])
                .arg(pod.directory())
                .arg(pod.id());
            Daemon::start(command)
        };
        let first = engine_pid();
        start().stop();
        let second = engine_pid();
        assert_ne!(first, second);
        let dump = run("containerd", &["config", "dump"]).ok();
        assert!(
            dump.contains(&format!("{TOOLKIT}/nvidia-container-runtime.cdi")),
            "{dump}"
        );
        let spec = read(SPEC);
        assert!(
            !spec.contains("/host/") && !spec.contains("/driver-root"),
            "{spec}"
        );
        assert!(
            spec.contains(&format!("{TOOLKIT}/nvidia-cdi-hook")),
            "{spec}"
        );
        assert!(start().stop().contains("nothing was changed"));
        assert_eq!(engine_pid(), second);

        // The validator's pod.
        let runtime = format!("{TOOLKIT}/nvidia-container-runtime");
        let validator = Bundle::new(&Image::debian()).runtime(&runtime).gpus("all");
        let report = validator.probe(&["libnvidia-ml.so.1"]);
        assert!(report.gpu_minors().len() == 8 && report.loads("libnvidia-ml.so.1"));
        if driver_ready.contains("IS_HOST_DRIVER=false") {
            // The driver's own pod has to start while there is no driver.
            node.change(|node| node.modules.clear());
            run_through(validator, &runtime);
        }

        // The host knows the pod's files by other names.
        assert!(
            call("new", "gpukit status")
                .ok()
                .contains("containerd (/etc/containerd/config.toml)")
        );
        call("new", "gpukit uninstall").ok();
        assert_eq!(read(CONTAINERD_CONFIG), site);
        assert!([SPEC, TOOLKIT].iter().all(|path| !Path::new(path).exists()));
        assert_ne!(engine_pid(), second);
    });
}

#[test]
fn it_is_the_operators_toolkit_container_with_a_host_driver() {
    let ready = "IS_HOST_DRIVER=true NVIDIA_DRIVER_ROOT=/ DRIVER_ROOT_CTR_PATH=/host NVIDIA_DEV_ROOT=/ DEV_ROOT_CTR_PATH=/host";
    serves_the_operator(Part::Trixie, Node::default(), ready);
}

#[test]
fn it_is_the_operators_toolkit_container_with_a_driver_container() {
    let ready = "IS_HOST_DRIVER=false NVIDIA_DRIVER_ROOT=/run/nvidia/driver DRIVER_ROOT_CTR_PATH=/driver-root \
                 NVIDIA_DEV_ROOT=/run/nvidia/driver DEV_ROOT_CTR_PATH=/driver-root";
    serves_the_operator(Part::Forky, Node::default().with_driver_container(), ready);
}
