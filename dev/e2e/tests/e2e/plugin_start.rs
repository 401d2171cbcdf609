//! What the device plugin serves at its start, on a node or with a config that is not as it should be.

use std::fs;
use std::time::Duration;

use gpukit_e2e::*;

use crate::common::{CONFIG, minors};
use crate::plugin::{QUARTERS, SPEC, container, start};
use crate::plugin_kubelet::{Daemon, GPU, Kubelet, PLUGIN_CONFIG, configure, readiness_is};

const LAST_GOOD: &str = "/var/lib/kubelet/device-plugins/gpukit/last-good-config.json";
const BY_CDI: &str = "flags: {plugin: {deviceListStrategy: cdi-cri}}";

#[test]
fn a_slow_driver_is_waited_for() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).install();
        node.change(|node| node.nvml = Nvml::Slow(Duration::from_secs(3)));
        let (kubelet, _plugin) = (Kubelet::start(), start(""));
        kubelet.sees(&[(GPU, 2, 2)]);
    });
}

#[test]
fn a_gpu_in_mig_mode_is_not_offered_whole() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).with_mig(0, &[3]).install();
        let (kubelet, plugin) = (Kubelet::start(), start(BY_CDI));
        kubelet.sees(&[(GPU, 1, 1)]);
        assert!(read(SPEC).contains(&kubelet.devices(GPU)[0].id));
        plugin.says("GPU 0 is not offered");
        node.change(|node| node.gpus[1].set_mig(&[3]));
        plugin.says("no GPU to offer");
        kubelet.sees(&[(GPU, 0, 1)]);
    });
}

#[test]
fn the_last_good_config_outlives_a_restart_and_a_reboot() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).install();
        let (mut kubelet, plugin) = (Kubelet::start(), start(QUARTERS));
        kubelet.sees(&[(GPU, 8, 8)]);
        plugin.stop();
        kubelet.sees(&[]);
        let plugin = start(&QUARTERS.replace("replicas: 4", "replicas: 4, devices: [six]"));
        plugin.says("keeping the last good config");
        kubelet.sees(&[(GPU, 8, 8)]);

        plugin.stop();
        node.reboot();
        kubelet.restart();
        configure(&QUARTERS.replace('4', "30000"));
        let agent = Daemon::start(&format!(
            "gpukit agent --device-plugin-config {PLUGIN_CONFIG}"
        ));
        readiness_is(
            true,
            "keeping the last good config: nvidia.com/gpu would have 60000",
        );
        kubelet.sees(&[(GPU, 8, 8)]);

        let newer = r#"{"format": 2, "data": []}"#;
        write(LAST_GOOD, newer);
        configure("");
        kubelet.sees(&[(GPU, 2, 2)]);
        agent.says("is from a newer release");
        assert_eq!(read(LAST_GOOD), newer);
        write(LAST_GOOD, "{");
        eventually("a sound copy", || read(LAST_GOOD).contains(PLUGIN_CONFIG));
    });
}

#[test]
fn a_hook_that_may_be_nvidias_is_given_only_nvidias_subcommands() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        write(CONFIG, "[nvidia-container-runtime]\nmode = \"cdi\"\n");
        // Like NVIDIA's program, this skips a subcommand that it does not know.
        sh("mkdir -p /opt/real; cp -a /usr/bin/nvidia-ctk /usr/bin/gpukit* /opt/real").ok();
        fs::remove_file("/usr/bin/nvidia-ctk").unwrap();
        write_program(
            "/usr/bin/nvidia-ctk",
            "#!/bin/sh
case $2 in create-symlinks | enable-cuda-compat | update-ldcache | disable-device-* | update-app*)
    exec /opt/real/nvidia-ctk \"$@\"
esac
",
        );
        let kubelet = Kubelet::start();
        configure(BY_CDI);
        // The first cannot see the host, and the second can.
        for variable in [
            "KUBERNETES_SERVICE_HOST=",
            "NVIDIA_CTK_PATH=/usr/bin/nvidia-ctk",
        ] {
            let line = format!("{variable} CONFIG_FILE={PLUGIN_CONFIG} nvidia-device-plugin");
            let plugin = Daemon::start(&line);
            kubelet.sees(&[(GPU, 2, 2)]);
            assert!(read(SPEC).contains("\"/usr/bin/nvidia-ctk\""));
            let grant = kubelet.allocate(GPU, &[node.gpus[1].uuid.clone()]).unwrap();
            let report = container(&grant).probe(&["libcuda.so.1", "libcuda.so"]);
            assert_eq!(report.gpu_minors(), minors(&node, [1]));
            assert!(
                report.loads("libcuda.so.1") && report.loads("libcuda.so"),
                "{report:#?}"
            );
            plugin.stop();
            kubelet.sees(&[]);
            fs::remove_file(SPEC).unwrap();
        }
    });
}

#[test]
fn an_engine_on_an_unusual_socket_is_asked_whether_it_acts_on_cdi_devices() {
    sandboxed(Sandbox::plain().suite(Part::Bookworm), || {
        let _node = Node::default().with_gpus(2).install();
        write("/srv/engine.toml", "version = 2\n");
        let _engine = Daemon::start(
            "containerd --config /srv/engine.toml --address /run/site/containerd.sock",
        );
        eventually("the engine", || {
            sh("ctr --address /run/site/containerd.sock version").succeeded()
        });
        let (_kubelet, plugin) = (Kubelet::start(), start(BY_CDI));
        plugin.says("upgrade to containerd 1.7.2");
    });
}

#[test]
fn one_failed_read_of_the_hook_does_not_keep_the_plugin_from_serving() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).install();
        sh("cp /usr/bin/gpukit-runtime /srv/hook").ok();
        let kubelet = Kubelet::start();
        let mut failure = Some(Errno::EIO);
        with_failed_reads(
            |read| failure.take_if(|_| !read.is_open && read.path.ends_with("srv/hook")),
            || {
                let plugin = start(
                    "flags: {plugin: {deviceListStrategy: cdi-cri, nvidiaCTKPath: /srv/hook}}",
                );
                kubelet.sees(&[(GPU, 2, 2)]);
                plugin.stop();
            },
        );
        assert_eq!(failure, None);
    });
}

#[test]
fn the_agent_warns_only_where_the_default_runtime_lets_any_pod_take_gpus() {
    sandboxed(Sandbox::plain().suite(Part::Forky), || {
        let _node = Node::default().with_gpus(2).install();
        Engine::Containerd
            .start_after("nvidia-ctk runtime configure --runtime=containerd --set-as-default");
        configure("");
        let _kubelet = Kubelet::start();
        let _agent = Daemon::start(&format!(
            "gpukit agent --device-plugin-config {PLUGIN_CONFIG}"
        ));
        readiness_is(true, "2 of 2");
        assert!(
            !sh("gpukit raw -u /readyz")
                .ok()
                .contains("NVIDIA_VISIBLE_DEVICES")
        );
        let key = "accept-nvidia-visible-devices-envvar-when-unprivileged";
        for value in [true, false] {
            write(CONFIG, format!("{key} = {value}\n"));
            readiness_is(true, &format!("remove {key} = {value} from {CONFIG}"));
        }
        write(CONFIG, "disable-require = false\n");
        fs::remove_file("/usr/bin/nvidia-container-runtime").unwrap();
        write_program("/usr/bin/nvidia-container-runtime", "#!/bin/sh\n");
        readiness_is(true, "replace that runtime with gpukit's");
    });
}
