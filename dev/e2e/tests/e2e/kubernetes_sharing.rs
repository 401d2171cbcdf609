//! MIG, MPS, memory limits and the boot test by the chart, on a real scheduler and kubelet.

use gpukit_e2e::*;

use crate::common::{assert_has, capability_minors};
use crate::dra::by_index;
use crate::kubernetes::IN_AGENT;
use crate::memory_limits::NEW_DRIVER;
use crate::mig::h100s;
use crate::mps::CLIENT;

fn state_is(cluster: &Cluster, state: &str) {
    cluster.until(&format!(
        "kubectl get node testbed --show-labels | grep mig.config.state={state}"
    ));
}

fn choose(cluster: &Cluster, layout: &str) {
    cluster
        .sh(&format!(
            "kubectl label node testbed --overwrite nvidia.com/mig.config={layout}"
        ))
        .ok();
}

/// The pod becomes an MPS client of this user, with a /dev/shm of its own as PyTorch's users give it.
fn as_client(mut pod: Value, user: u32) -> Value {
    pod["spec"]["terminationGracePeriodSeconds"] = json!(1);
    pod["spec"]["volumes"] = json!([{"name": "shm", "emptyDir": {"medium": "Memory"}}]);
    let container = &mut pod["spec"]["containers"][0];
    container["command"] = json!(CLIENT);
    container["stdin"] = json!(true);
    container["securityContext"] = json!({"runAsUser": user});
    container["volumeMounts"] = json!([{"name": "shm", "mountPath": "/dev/shm"}]);
    pod
}

fn limits_of(cluster: &Cluster, pod: &str) -> String {
    cluster.until(&format!("kubectl logs {pod} | grep server:"))
}

fn pid_of(cluster: &Cluster, pod: &str) -> u32 {
    let id = format!(
        "kubectl get pod {pod} -o jsonpath='{{.status.containerStatuses[0].containerID}}' | grep -o '[0-9a-f]\\{{64\\}}'"
    );
    let task = format!(
        "ctr task ls | awk '$1 == \"{}\" {{ print $2 }}'",
        cluster.until(&id)
    );
    sh(&task).ok().parse().unwrap()
}

fn follows_the_label(cluster: &Cluster) {
    // The Operator's exporter has the driver open, and ends when it is paused.
    let exporter = std::fs::File::open("/.testbed/sim/clients").unwrap();
    exporter.lock_shared().unwrap();
    let deploy = "nvidia.com/gpu.deploy.dcgm-exporter";
    let has = |value| format!("kubectl get node testbed --show-labels | grep {deploy}={value}");
    cluster
        .sh(&format!("kubectl label node testbed {deploy}=true"))
        .ok();
    choose(cluster, "one-large");
    cluster.until(&has("paused-for-mig-change"));
    drop(exporter);
    cluster.until(&has("true"));
    state_is(cluster, "success");
    cluster.offers(&[("mig-3g.40gb", 1), ("mig-2g.20gb", 2), ("gpu", 0)]);
    let [kept, _] = cluster.run([
        cluster.pod("kept", &[("mig-3g.40gb", 1)]),
        cluster.pod("doomed", &[("mig-2g.20gb", 1)]),
    ]);

    choose(cluster, "one-larg");
    state_is(cluster, "failed");
    cluster.until(
        "kubectl get events --field-selector reason=NvidiaMIGConfigFailed | grep 'write one-large'",
    );
    cluster
        .sh(&format!("{IN_AGENT} gpukit raw -u /readyz"))
        .ok();
    choose(cluster, "many-small");
    cluster.until(
        "kubectl get events --field-selector reason=NvidiaMIGConfigPending | grep default/doomed",
    );
    state_is(cluster, "pending");
    cluster.offers(&[("mig-3g.40gb", 1), ("mig-2g.20gb", 0)]);
    cluster
        .sh(&format!("{IN_AGENT} gpukit mig apply all-disabled"))
        .fails(&["by the label"]);
    cluster.delete("doomed");
    state_is(cluster, "success");
    let [small] = cluster.run([cluster.pod("small", &[("mig-1g.10gb", 1)])]);
    assert_eq!(capability_minors(&small).len(), 2);
    assert_eq!(
        capability_minors(&cluster.probe("kept")),
        capability_minors(&kept)
    );
}

#[test]
fn the_chart_shares_gpus_in_every_way_and_an_upgrade_ends_no_client() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let node = h100s(4).with_version(NEW_DRIVER).with_cuda().install();
        let cluster = Cluster::start("");
        // Where the machine has both versions of cgroups, the kubelet needs v1. This file in the
        // sandbox's own tmpfs makes gpukit take the node for one with only v2.
        sh("cd /sys/fs/cgroup; [ -e cgroup.controllers ] || { mount -o remount,rw .; touch cgroup.controllers; }").ok();
        let layout =
            |devices| json!([{"devices": [0], "mig-enabled": true, "mig-devices": devices}]);
        let share = |index: u32, name| json!([{"name": "gpu", "devices": [index], "replicas": 4, "rename": name}]);
        let mut values = json!({
            "health": {"probeInterval": "1s", "testAtBoot": true, "expectedGpus": 4},
            "dra": {"enabled": true, "devices": [3]},
            "mig": {"enabled": true, "configs": {
                "one-large": layout(json!({"3g.40gb": 1, "2g.20gb": 2})),
                "many-small": layout(json!({"3g.40gb": 1, "1g.10gb": 4})),
            }},
            "config": {"flags": {"migStrategy": "mixed"}, "sharing": {
                "mps": {"resources": share(1, "gpu-mps")},
                "timeSlicing": {"limitMemory": true, "resources": share(2, "gpu-slice")},
            }},
        });
        deploy(values.clone());
        cluster.offers(&[("gpu", 1), ("gpu-mps", 4), ("gpu-slice", 4)]);
        cluster
            .sh("kubectl logs -n kube-system daemonset/gpukit | grep -c 'has passed the test' | grep -x 4")
            .ok();
        let mps = json!({"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "10Gi"}});
        cluster.apply(&[
            as_client(cluster.pod("first", &[("gpu-mps", 1)]), 1001),
            as_client(cluster.pod("second", &[("gpu-mps", 1)]), 1002),
            sharing(by_index("mps", 3), mps),
            as_client(cluster.claimant("claimant", &["mps"]), 1003),
            cluster.pod("slice", &[("gpu-slice", 1)]),
        ]);
        let quarter = node.gpus[1].memory_mib / 4;
        for pod in ["first", "second"] {
            assert_has(
                &limits_of(&cluster, pod),
                &[&format!("{} 25% {{0: {quarter}}}", node.gpus[1].uuid)],
            );
        }
        assert_has(
            &limits_of(&cluster, "claimant"),
            &[&format!("{} 50% {{0: 10240}}", node.gpus[3].uuid)],
        );
        assert_eq!(
            node.memory_limits(2, pid_of(&cluster, "slice")),
            Some([0, quarter])
        );
        assert_eq!(
            [0, 1, 2, 3].map(|index| node.is_exclusive(index)),
            [false, true, false, true]
        );

        follows_the_label(&cluster);

        let clients = || ["first", "second", "claimant"].map(|pod| pid_of(&cluster, pod));
        let before = (clients(), node.changes());
        cluster.rolled_out();
        values["podLabels"] = json!({"next": "true"});
        deploy(values.clone());
        cluster.rolled_out();
        cluster.apply(&[as_client(cluster.pod("late", &[("gpu-mps", 1)]), 1004)]);
        limits_of(&cluster, "late");
        assert_eq!((clients(), node.changes()), before);

        // Another program may follow the label now.
        values["mig"]["enabled"] = json!(false);
        values["config"]["sharing"]["timeSlicing"]["resources"][0]["replicas"] = json!(8);
        deploy(values);
        cluster.rolled_out();
        cluster.until(&format!(
            "{IN_AGENT} gpukit mig | grep 'No layout is declared'"
        ));

        // More slices are smaller ones, which would not fit beside the pod's.
        cluster.offers(&[("gpu-slice", 0)]);
        cluster.delete("first second late claimant slice");
        cluster.offers(&[("gpu-slice", 8)]);
        eventually("the claim's GPU has its mode again", || {
            !node.is_exclusive(3)
        });
        cluster.sh("helm uninstall -n kube-system gpukit").ok();
        eventually("the shares' GPU has its mode again", || {
            !node.is_exclusive(1)
        });
        cluster.until("! kubectl get node testbed --show-labels | grep mig.config.state");
    });
}
