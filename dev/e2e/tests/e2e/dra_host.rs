//! The DRA driver of an agent on the host, with the alpha feature gates on, and with its state damaged.

use gpukit_e2e::*;
use gpukit_kube::proto::dra::{
    Claim, NodePrepareResourcesRequest, NodePrepareResourcesResponse,
    NodeUnprepareResourcesResponse,
};

use crate::common::{assert_has, minors};
use crate::dra::{by_index, log_smi, names};
use crate::kubernetes::{holds, holds_nothing};
use crate::plugin_kubelet::call;

const SERVICE: &str = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin";
const RECORDS: &str = "/var/lib/kubelet/device-plugins/gpukit/claims";

fn start_agent() -> i32 {
    let start = "setsid gpukit agent --health-probe-interval=1s >>$TESTBED_LOGS/agent.log 2>&1 </dev/null & echo $!";
    sh(start).ok().parse().unwrap()
}

fn stop_agent() {
    sh("pid=$(pgrep -of '^gpukit agent'); kill -KILL $pid; while [ -e /proc/$pid ]; do sleep 0.01; done").ok();
}

/// Both calls have this request.
fn request(claims: &[(&str, &str)]) -> NodePrepareResourcesRequest {
    let claim = |(name, uid): &(&str, &str)| Claim {
        namespace: "default".to_owned(),
        name: (*name).to_owned(),
        uid: (*uid).to_owned(),
    };
    NodePrepareResourcesRequest {
        claims: claims.iter().map(claim).collect(),
    }
}

/// Each claim's CDI name, or its error.
fn prepare(socket: &str, claims: &[(&str, &str)]) -> Result<Vec<String>, String> {
    let method = format!("{SERVICE}/NodePrepareResources");
    let answer: NodePrepareResourcesResponse = call(socket, &method, request(claims))?;
    let answers = claims.iter().map(|(_, uid)| &answer.claims[*uid]);
    let text = answers.map(|it| {
        it.devices
            .first()
            .map_or(it.error.clone(), |it| it.cdi_device_ids.concat())
    });
    Ok(text.collect())
}

fn unprepare(socket: &str, name: &str, uid: &str) -> Result<String, String> {
    let method = format!("{SERVICE}/NodeUnprepareResources");
    let answer: NodeUnprepareResourcesResponse = call(socket, &method, request(&[(name, uid)]))?;
    Ok(answer.claims[uid].error.clone())
}

/// Waits until the agent can answer for a claim.
fn ready_socket() -> String {
    let socket = dra_socket();
    eventually("the agent has reached the API server", || {
        prepare(&socket, &[("none", "0")]).is_ok_and(|said| said[0].contains("deleted"))
    });
    unprepare(&socket, "none", "0").unwrap();
    socket
}

fn files_of(uid: &str) -> usize {
    sh(&format!(
        "(ls -A {RECORDS}; ls /var/run/cdi) | grep {uid} || :"
    ))
    .ok()
    .lines()
    .count()
}

fn taints_and_reports_a_faulty_gpu(cluster: &Cluster, node: &Simulation) {
    // The kubelet of 1.34 stores what it is told, but fails to put it into the pod's status.
    let health = |word| {
        cluster.until(&format!(
            r#"grep '"Health":"{word}"' /var/lib/kubelet/dra_health_state"#
        ))
    };
    let taints = |expected| {
        let list = "kubectl get resourceslices -o jsonpath='{range .items[*].spec.devices[*].taints[*]}{.key}={.value}:{.effect};{end}'";
        cluster.until(&format!(
            "now=$({list}); echo \"$now\"; [ \"$now\" = '{expected}' ]"
        ))
    };
    health("Healthy");
    node.raise_xid(0, 48, None);
    sh("gpukit cordon 1").ok();
    taints("gpu.nvidia.com/xid=48:NoSchedule;gpu.nvidia.com/cordoned=:NoSchedule;");
    health("Unhealthy");
    cluster.lists(&names(node, 0..4));

    // One answer has each claim's own result. A node may otherwise read only its pods' claims.
    cluster
        .sh(
            "kubectl create clusterrole claims --verb=get --resource=resourceclaims
        kubectl create clusterrolebinding claims --clusterrole=claims --group=system:nodes",
        )
        .ok();
    let claims = [("held", 0), ("cordoned", 1), ("good", 2), ("taken", 2)];
    let uids = claims
        .map(|(name, index)| cluster.allocate(&claim(name, json!({})), &names(node, [index])[0]));
    let gone = cluster.allocate(&claim("gone", json!({})), "gpu-0-mig-1g10gb-19-0");
    let socket = dra_socket();
    let asked = [
        ("held", &*uids[0]),
        ("cordoned", &uids[1]),
        ("good", &uids[2]),
        ("gone", &gone),
        ("good", "../x"),
    ];
    let said = prepare(&socket, &asked).unwrap();
    let words = [
        "is unhealthy: XID 48",
        "is cordoned",
        "k8s.gpu.nvidia.com/claim=",
        "dynamic MIG",
        "not a UID",
    ];
    for (said, words) in said.iter().zip(words) {
        assert_has(said, &[words]);
    }
    assert_has(
        &prepare(&socket, &[("taken", &uids[3])]).unwrap()[0],
        &["default/good still holds"],
    );

    // A record that cannot be read for now may be good, and so still holds its device.
    let record = format!("{RECORDS}/{}.json", uids[2]);
    sh(&format!("mv {record} /srv/record; mkdir {record}")).ok();
    let said = prepare(&socket, &[("taken", &uids[3])]).unwrap();
    assert_has(&said[0], &[&record]);
    sh(&format!("rmdir {record}; mv /srv/record {record}")).ok();

    // The scheduler has allocated a claim anew, and the kubelet has not unprepared it.
    let clear = json!({"status": {"allocation": null}});
    cluster
        .sh(&format!(
            "kubectl patch resourceclaim good --subresource=status --type=merge -p '{clear}'"
        ))
        .ok();
    let anew = &names(node, [3])[0];
    cluster.allocate(&claim("good", json!({})), anew);
    assert!(prepare(&socket, &[("good", &uids[2])]).unwrap()[0].ends_with(anew));

    // The driver stays for as long as the kubelet may ask, which it does for a refused claim too.
    for uid in uids.iter().chain([&gone]) {
        assert_ne!(files_of(uid), 0);
        assert_eq!(
            (unprepare(&socket, "any", uid), files_of(uid)),
            (Ok(String::new()), 0)
        );
    }

    // A pod keeps its faulty GPU, but does not get it again after a reboot.
    let kept = &cluster
        .sh("kubectl get resourceclaim kept -o jsonpath={.metadata.uid}")
        .ok();
    assert_has(
        &prepare(&socket, &[("kept", kept)]).unwrap()[0],
        &["/claim="],
    );
    sh(&format!(
        "sed -i s/$(cat /proc/sys/kernel/random/boot_id)/earlier/ {RECORDS}/{kept}.json"
    ))
    .ok();
    assert_has(
        &prepare(&socket, &[("kept", kept)]).unwrap()[0],
        &["is unhealthy"],
    );
    cluster
        .sh("kubectl delete resourceclaims held cordoned good taken gone")
        .ok();

    sh("gpukit uncordon 1; gpukit health clear 0").ok();
    taints("");
    health("Healthy");
    assert_has(
        &prepare(&socket, &[("kept", kept)]).unwrap()[0],
        &["/claim="],
    );
}

/// The pod `kept` has GPU 0.
fn offers_no_gpu_twice(cluster: &Cluster, node: &mut Simulation) {
    sh("setsid nvidia-device-plugin >/dev/null 2>&1 </dev/null &").ok();
    cluster.lists(&[]);
    cluster.offers(&[("gpu", 3)]);
    sh("rm /var/run/cdi/*claim*").ok();
    cluster.until("ls /var/run/cdi/*claim*");
    sh("pkill -f ^nvidia-device-plugin").ok();
    cluster.lists(&names(node, 0..4));

    // A reload of the driver gives the held GPU a name that the scheduler takes for free.
    let reload = |node: &mut Node, version| {
        node.upgrade(version);
        (node.gpus[0].minor, node.gpus[1].minor) = (node.gpus[1].minor, node.gpus[0].minor);
    };
    node.change(|node| reload(node, "580.65.06"));
    cluster.lists(&names(node, 1..4));
    node.change(|node| reload(node, "590.44.01"));
    cluster.lists(&names(node, 0..4));
}

fn survives_a_kill_at_each_call(cluster: &Cluster, node: &Simulation) {
    let (smi_log, device) = (log_smi(), &names(node, [3])[0]);
    let interval = json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Short"}});
    let uid = &cluster.allocate(&sharing(claim("killed", json!({})), interval), device);
    let prepared = Ok(vec![format!("k8s.gpu.nvidia.com/claim={uid}-{device}")]);
    let time_slice = || read(smi_log).trim_end().chars().last();
    write(smi_log, "0");
    stop_agent();
    let mut agent = start_agent();
    for number in 1.. {
        let socket = ready_socket();
        let point = kill_daemon_at(agent, number, || {
            let _ = prepare(&socket, &[("killed", uid)])
                .and_then(|_| unprepare(&socket, "killed", uid));
        });
        agent = start_agent();
        let socket = ready_socket();
        let Some(point) = point else {
            assert!(number > 8, "{number}");
            break;
        };
        // The kubelet goes on with either call, as the pod may have been deleted meanwhile.
        if number % 2 == 0 {
            assert_eq!(prepare(&socket, &[("killed", uid)]), prepared, "{point}");
            assert_eq!(time_slice(), Some('1'), "{point}");
            let spec = read(format!("/var/run/cdi/k8s.gpu.nvidia.com-claim_{uid}.yaml"));
            assert_has(&spec, &[&node.gpus[3].node()]);
        }
        assert_eq!(
            unprepare(&socket, "killed", uid),
            Ok(String::new()),
            "{point}"
        );
        assert_eq!((files_of(uid), time_slice()), (0, Some('0')), "{point}");
    }
    cluster.sh("kubectl delete resourceclaim killed").ok();
}

#[test]
fn an_agent_on_the_host_serves_claims_through_faults_kills_and_damage() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let mut node = Node::default().with_gpus(4).install();
        write(
            "/etc/kubernetes/feature-gates",
            "DRADeviceTaints=true,ResourceHealthStatus=true",
        );
        install_product("/usr/bin");
        let cluster =
            Cluster::start("nvidia-ctk runtime configure --runtime=containerd --set-as-default");
        let classes = ["template", "--show-only=templates/deviceclasses.yaml"];
        write(
            "/srv/classes.yaml",
            helm(&classes, &json!({"dra": {"enabled": true}})).ok(),
        );
        cluster.sh("kubectl create -f /srv/classes.yaml").ok();
        // While its settings have DRA off, it leaves the claims of the chart's agent alone.
        sh(&format!("mkdir -p {RECORDS}")).ok();
        start_agent();
        cluster.until("gpukit raw -u /readyz | grep 'DRA driver is switched off'");
        sh("gpukit set kubelet-dra-drivers.nvidia.enabled=true").ok();
        cluster.lists(&names(&node, 0..4));

        // Under gpukit's runtime too, the image's NVIDIA_VISIBLE_DEVICES=all adds no GPU.
        cluster.apply(&[by_index("kept", 0)]);
        let starts = node.nvml_starts();
        let [kept, plain] = cluster.run([
            cluster.claimant("kept", &["kept"]),
            cluster.pod("plain", &[]),
        ]);
        assert_eq!(holds(&kept, 1), minors(&node, [0]));
        holds_nothing(&plain);
        assert_eq!(node.nvml_starts(), starts);

        taints_and_reports_a_faulty_gpu(&cluster, &node);
        survives_a_kill_at_each_call(&cluster, &node);

        offers_no_gpu_twice(&cluster, &mut node);
        cluster.until("kubectl get resourceslices -o yaml | grep 'version: 590.44.1' && grep 590.44.01 /var/run/cdi/*claim*");
        assert_eq!(
            cluster.slice_devices()[0]["attributes"]["addressingMode"],
            json!({"string": "HMM"})
        );

        // Its own claim is served to its end, even with DRA off and its record damaged.
        sh("gpukit set kubelet-dra-drivers.nvidia.enabled=false").ok();
        cluster.lists(&[]);
        stop_agent();
        sh(&format!(
            "for file in {RECORDS}/*.json; do echo '{{\"ver' >$file; done"
        ))
        .ok();
        cluster.reboot("");
        start_agent();
        cluster.until("kubectl get pod kept -o jsonpath='{.status.containerStatuses[0].restartCount}' | grep '[1-9]'");
        assert_eq!(holds(&cluster.probe("kept"), 1), minors(&node, [0]));
        assert_has(&sh(&format!("cat {RECORDS}/*")).ok(), &[&node.gpus[0].uuid]);
        cluster.delete("kept");
        assert_eq!(
            sh(&format!("ls {RECORDS}; ls /var/run/cdi | grep claim || :")).ok(),
            ""
        );
    });
}
