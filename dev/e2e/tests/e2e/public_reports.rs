//! Conditions from public bug reports on NVIDIA's tools.

use gpukit_e2e::*;

use crate::common::*;
use crate::doctor_common::{doctor, without_engines};
use crate::install_fixture::{DAEMON_JSON, call, unpack_releases};

const CUDA: &str = "libcuda.so.1";

/// NVIDIA/nvidia-docker#1345.
#[test]
fn dockerds_flags_name_its_config_and_are_never_repeated_there() {
    sandboxed(Sandbox::plain().suite(Part::Forky).systemd(), || {
        let _node = Node::default().with_gpus(2).install();
        unpack_releases();
        let image = Engine::Docker.start().load(&Image::debian(), &[]);
        let start_with = |flags: &str| {
            let unit = format!("[Service]\nExecStart=\nExecStart=dockerd {flags}\n");
            write("/etc/systemd/system/docker.service.d/flags.conf", unit);
            sh("systemctl daemon-reload; systemctl reset-failed docker; systemctl restart docker")
                .ok();
            eventually("Docker answers", || sh("docker ps").succeeded());
        };
        sh(&format!("mv {DAEMON_JSON} /etc/docker/mine.json")).ok();
        start_with("--config-file /etc/docker/mine.json --default-runtime=runc");
        call("new", "gpukit install --set-as-default").fails(&["started with --default-runtime"]);
        call("new", "gpukit install --reset").ok();

        start_with("--config-file=/etc/docker/mine.json --default-runtime nvidia");
        call("new", "gpukit install --set-as-default").ok();
        start_with("--config-file=/etc/docker/mine.json --default-runtime nvidia");
        let report = Engine::Docker.probe(&["-e", "NVIDIA_VISIBLE_DEVICES=1"], &image, &[]);
        assert_eq!(report.gpu_minors().len(), 1);
        sh(&format!(
            "test ! -e {DAEMON_JSON}; gpukit status; gpukit doctor"
        ))
        .ok();
    });
}

/// NVIDIA/nvidia-container-toolkit#672 has such a driver.
#[test]
fn a_volume_over_the_drivers_host_path_neither_hides_it_nor_gets_files() {
    sandboxed(Sandbox::plain().suite(Part::Forky), || {
        let _node = Node::default()
            .with_gpus(1)
            .with_layout(Layout::Gke)
            .install();
        let setup =
            "nvidia-ctk runtime configure; gpukit cdi generate --output=/etc/cdi/nvidia.yaml";
        let image = Engine::Docker
            .start_after(setup)
            .load(&Image::debian(), &[]);
        for route in [
            "--gpus 1",
            "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=0",
            "--device nvidia.com/gpu=0",
        ] {
            let volume = scratch("volume");
            let flags = format!("{route} -v {}:/home", volume.display());
            let report = Engine::Docker.probe(&Vec::from_iter(flags.split(' ')), &image, &[CUDA]);
            assert!(
                report.loads(CUDA) && volume.read_dir().unwrap().count() == 0,
                "{route}"
            );
        }
    });
}

/// NVIDIA/nvidia-container-toolkit#57.
#[test]
fn swarm_gives_a_task_the_gpu_that_it_names_by_a_short_uuid() {
    without_engines(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let short = &node.gpus[1].uuid[..12];
        write(
            DAEMON_JSON,
            json!({"node-generic-resources": [format!("NVIDIA-GPU={short}")]}).to_string(),
        );
        let said = doctor().stdout;
        let remedy = said
            .split('`')
            .find(|part| part.contains("swarm-resource="))
            .unwrap();
        sh(remedy.trim_start_matches("sudo ")).ok();
        doctor().ok();
        let task = asking("all").env("DOCKER_RESOURCE_NVIDIA-GPU", short);
        assert_eq!(task.probe(&[]).gpu_minors(), minors(&node, [1]));
        asking(&short[..11]).sh("true").fails(&["unknown device"]);
    });
}

/// NVIDIA/libnvidia-container#292 and NVIDIA/nvidia-container-toolkit#509.
#[test]
fn a_linker_finds_nvml_and_a_wrapper_finds_its_program() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(1).install();
        sh("rm -f /usr/lib64/libnvidia-ml.so; mv /usr/bin/nvidia-smi /usr/bin/.nvidia-smi").ok();
        write_program(
            "/usr/bin/nvidia-smi",
            "#!/bin/sh\nexec /usr/bin/.nvidia-smi\n",
        );
        for bundle in [asking("0"), hooked(asking("0"))] {
            let library = format!("/usr/lib/{TRIPLET}/libnvidia-ml.so");
            assert!(bundle.probe(&[&library]).loads(&library));
            assert_has(&bundle.sh("nvidia-smi").ok(), &["(simulated)"]);
        }
    });
}
