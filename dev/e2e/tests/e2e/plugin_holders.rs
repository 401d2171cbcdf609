//! A GPU that a pod holds is not given out again when its sharing or MIG layout changes.

use std::fs;

use gpukit_e2e::*;

use crate::kubernetes::{agent_says, holds};
use crate::plugin::{QUARTERS, start};
use crate::plugin_kubelet::{CHECKPOINT, GPU, Kubelet, configure};

const POD_RESOURCES: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";

#[test]
fn holders_are_found_wherever_the_kubelets_root_directory_is() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let (kubelet, plugin) = (Kubelet::start_in("/srv/site kubelet"), start(""));
        kubelet.sees(&[(GPU, 2, 2)]);
        kubelet.runs_pod_with(Some((GPU, &node.gpus[1].uuid)));
        configure(QUARTERS);
        kubelet.sees(&[(GPU, 4, 8)]);
        plugin.says("device 1 is withheld until pod default/old ends");
        assert_eq!(kubelet.most_healthy(GPU), 4);
    });
}

#[test]
fn the_checkpoint_shows_init_containers_and_stands_in_for_the_api() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let kubelet = Kubelet::start();
        kubelet.runs_init_container_with(Some((GPU, &node.gpus[1].uuid)));
        let plugin = start(QUARTERS);
        kubelet.sees(&[(GPU, 4, 8)]);
        assert_eq!(kubelet.most_healthy(GPU), 4);
        kubelet.runs_init_container_with(None);
        kubelet.sees(&[(GPU, 8, 8)]);

        fs::remove_file(POD_RESOURCES).unwrap();
        kubelet.runs_init_container_with(Some((GPU, &format!("{}::2", node.gpus[0].uuid))));
        configure("");
        kubelet.sees(&[(GPU, 1, 2)]);
        plugin.says("Without the kubelet's pod-resources API");
    });
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(1).install();
        let kubelet = Kubelet::start();
        fs::remove_file(POD_RESOURCES).unwrap();
        kubelet.runs_init_container_with(Some((GPU, &node.gpus[0].uuid)));
        start(QUARTERS).says("not serving: the kubelet's checkpoint lists a pod on every GPU");
    });
}

#[test]
fn a_change_waits_while_the_holders_cannot_be_known() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let kubelet = Kubelet::start();
        fs::remove_file(POD_RESOURCES).unwrap();
        let plugin = start("");
        kubelet.sees(&[(GPU, 2, 2)]);
        write(CHECKPOINT, "{");
        plugin.says("it is not known which GPUs pods hold");
        configure(QUARTERS);
        plugin.says("keeping the last good config: the change waits");
        kubelet.sees(&[(GPU, 2, 2)]);
        assert_eq!(kubelet.most_healthy(GPU), 2);

        plugin.stop();
        let plugin = start(QUARTERS);
        plugin.says("not serving: it is not known which GPUs pods hold");
        assert_eq!(kubelet.most_healthy(GPU), 2);
        kubelet.runs_init_container_with(Some((GPU, &node.gpus[1].uuid)));
        kubelet.sees(&[(GPU, 4, 8)]);
    });
}

#[test]
fn a_mig_layout_that_changed_while_the_plugin_was_away_is_no_way_around_a_holder() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).with_mig(1, &[3, 1]).install();
        let mixed = "flags: {migStrategy: mixed}";
        let (kubelet, plugin) = (Kubelet::start(), start(mixed));
        let name = |profile| format!("nvidia.com/mig-{profile}");
        let (small, medium, large) = (name("1g.10gb"), name("2g.20gb"), name("3g.40gb"));
        kubelet.sees(&[(GPU, 1, 1), (&small, 1, 1), (&large, 1, 1)]);
        kubelet.runs_pod_with(Some((&large, &node.gpus[1].mig_devices()[0].uuid)));
        plugin.stop();
        node.change(|node| node.gpus[1].set_mig(&[2, 1, 1]));
        let plugin = start(mixed);
        kubelet.sees(&[(GPU, 1, 1), (&small, 2, 2), (&medium, 0, 1)]);

        // Without the record, the pod's device may have been anywhere.
        plugin.stop();
        fs::remove_dir_all("/var/lib/kubelet/device-plugins/gpukit").unwrap();
        let _plugin = start(mixed);
        kubelet.sees(&[(GPU, 1, 1), (&small, 0, 2), (&medium, 0, 1)]);
        kubelet.runs_pod_with(Some((GPU, &node.gpus[0].uuid)));
        node.change(|node| node.gpus[0].set_mig(&[3]));
        kubelet.sees(&[(&small, 2, 2), (&medium, 1, 1), (&large, 0, 1)]);
    });
}

#[test]
fn a_real_kubelet_in_another_directory_tells_when_an_init_containers_gpu_is_free() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let _node = Node::default().with_gpus(2).install();
        write("/etc/kubernetes/kubelet-root", "/var/lib/kubelet/site");
        let cluster = Cluster::start("");
        cluster.sh(&format!("! test -e {POD_RESOURCES}")).ok();
        deploy(json!({}));
        cluster.offers(&[("gpu", 2)]);
        let mut preparing = cluster.pod("preparing", &[]);
        let mut init = cluster.pod("", &[("gpu", 1)])["spec"]["containers"].take();
        init[0]["name"] = json!("init");
        preparing["spec"]["initContainers"] = init;
        cluster.apply(&[preparing]);
        let [whole] = cluster.run([cluster.pod("whole", &[("gpu", 1)])]);
        holds(&whole, 1);
        holds(&cluster.probe("preparing -c init"), 1);

        let share = json!({"name": "gpu", "replicas": 4});
        deploy(json!({"config": {"sharing": {"timeSlicing": {"resources": [share]}}}}));
        agent_says(&cluster, "has 0 of 8 allocatable");
        cluster.delete("preparing");
        agent_says(&cluster, "has 4 of 8 allocatable");
        cluster.delete("whole");
        agent_says(&cluster, "has 8 of 8 allocatable");
    });
}
