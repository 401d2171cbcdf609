//! Every generated spec, and `nvidia-container-cli`, obey config.toml.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::*;
use crate::container_cli::unprivileged;
use crate::health_common::{Agent, FAST};
use crate::plugin_kubelet::{Daemon, GPU, Kubelet};

const COMPAT: &str = "--cuda-compat-container-root";
const PROFILE: &str = "--update-application-profile";
const KEYS: &str = "[gpukit]\ncuda-compat = false\n\
    [features]\nno-additional-gids-for-device-nodes = true\n\
    [nvidia-container-runtime.modes.jit-cdi]\nnvcdi-disable-hooks = [\"update-application-profile\"]\n";

#[test]
fn the_specs_of_the_command_the_agent_and_the_plugin_obey_the_config() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(1).install();
        sh("chgrp 44 /dev/dri/*; chmod 660 /dev/dri/*").ok();
        let obeys = |spec: &str| {
            let keeps_mode = spec.replace('"', "").contains("fileMode: 432");
            keeps_mode && !spec.contains(COMPAT) && !spec.contains(PROFILE)
        };
        let usual = sh("gpukit cdi generate").ok();
        assert_has(&usual, &[COMPAT, PROFILE]);
        assert!(!usual.contains("fileMode: 432"));

        let _agent = Agent::start(FAST);
        let (kubelet, _plugin) = (
            Kubelet::start(),
            Daemon::start("DEVICE_LIST_STRATEGY=cdi-cri nvidia-device-plugin"),
        );
        kubelet.sees(&[(GPU, 1, 1)]);
        write(CONFIG, KEYS);
        assert!(obeys(&sh("gpukit cdi generate").ok()));
        for name in ["nvidia.yaml", "k8s.device-plugin.nvidia.com-gpu.json"] {
            let path = Path::new("/var/run/cdi").join(name);
            eventually(name, || path.exists() && obeys(&read(&path)));
        }
    });
}

#[test]
fn cdi_list_reads_the_configured_directories() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(1).install();
        write(
            CONFIG,
            "[nvidia-container-runtime.modes.cdi]\nspec-dirs = [\"/opt/cdi\"]\n",
        );
        sh("gpukit cdi generate --output=/opt/cdi/nvidia.yaml").ok();
        assert_has(&sh("gpukit cdi list").ok(), &["nvidia.com/gpu=all"]);
    });
}

#[test]
fn a_flag_of_the_container_cli_allows_nothing_that_the_config_forbids() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(1).install();
        sh("mkdir /dev/nvidia-caps-imex-channels; mknod /dev/nvidia-caps-imex-channels/channel0 c 402 0").ok();
        let list = || sh("nvidia-container-cli --load-kmods list --imex-channel=0");
        assert_has(&list().ok(), &["channel0"]);
        write(
            CONFIG,
            "[features]\nignore-imex-channel-requests = true\n[nvidia-container-cli]\nload-kmods = false\n",
        );
        assert!(!list().ok().contains("channel0"));
        node.change(|node| node.modules.clear());
        list().fails(&["not loaded"]);
        assert_eq!(node.modprobe_calls(), [""; 0]);
    });
}

#[test]
fn the_container_cli_obeys_the_keys_on_requirements_cgroups_and_capabilities() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(1).install();
        write(
            CONFIG,
            "disable-require = true\nsupported-driver-capabilities = \"utility\"\n\
             [nvidia-container-cli]\nno-cgroups = true\n",
        );
        let flags = "configure --device=0 --compute --utility '--require=cuda>=99'";
        let report =
            unprivileged(flags, &format!("{PROBE} libcuda.so.1 libnvidia-ml.so.1")).report();
        assert!(report.loads("libnvidia-ml.so.1") && !report.loads("libcuda.so.1"));
        assert_has(&report.stderr, &["leaving out compute"]);
    });
}

#[test]
fn the_installers_spec_obeys_the_config_that_it_installs() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(1).install();
        sh("chgrp 44 /dev/nvidia2; chmod 660 /dev/nvidia2").ok();
        sh(
            "NVIDIA_DRIVER_ROOT=/ CDI_ENABLED=true RUNTIME=containerd RUNTIME_RESTART_MODE=none \
            nvidia-toolkit --no-daemon --opt-in-features=no-additional-gids-for-device-nodes",
        )
        .ok();
        assert_has(
            &read("/var/run/cdi/management.nvidia.com-gpu.yaml"),
            &["fileMode: 432"],
        );
    });
}
