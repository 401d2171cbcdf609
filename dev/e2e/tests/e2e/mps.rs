//! The MPS daemons of the device plugin's shares.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use gpukit_e2e::*;

use crate::common::{CONFIG, assert_has};
use crate::holders_fixture::{host_process, of_pod};
use crate::plugin::{container, start};
use crate::plugin_kubelet::{Daemon, GPU, Kubelet, PLUGIN_CONFIG, configure, readiness_is};

const SHARES: &str = "sharing: {mps: {resources: [{name: gpu, replicas: 4}]}}";
pub(crate) const CLIENT: [&str; 2] = ["nvidia-cuda-mps-control", "--client"];

fn agent() -> Daemon {
    Daemon::start(&format!(
        "gpukit agent --health-probe-interval 200ms --device-plugin-config {PLUGIN_CONFIG}"
    ))
}

fn share(kubelet: &Kubelet, gpu: &Gpu, replicas: &[u32]) -> Result<Bundle, String> {
    let ids = Vec::from_iter(
        replicas
            .iter()
            .map(|number| format!("{}::{number}", gpu.uuid)),
    );
    let bundle =
        container(&kubelet.allocate(GPU, &ids)?).env("NVIDIA_DRIVER_CAPABILITIES", "compute");
    Ok(of_pod(bundle, "default", "old"))
}

/// Returns it once it has been served, with the limits that it got. It ends with its standard input.
fn client(bundle: &Bundle) -> (Child, String) {
    bundle.save(&CLIENT);
    let mut command = bundle.command();
    command
        .args(["run", "--bundle"])
        .arg(bundle.directory())
        .arg(bundle.id());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut limits = String::new();
    BufReader::new(child.stdout.as_mut().unwrap())
        .read_line(&mut limits)
        .unwrap();
    (child, limits)
}

fn servers() -> usize {
    sh("pgrep -f '^/proc/self/exe --server' || :")
        .stdout
        .lines()
        .count()
}

fn daemon_pid(gpu: &Gpu) -> Value {
    sh(&format!(
        "cat /run/nvidia/mps/daemons/{}/record.json",
        gpu.uuid
    ))
    .json()["process"]["pid"]
        .clone()
}

#[test]
fn clients_of_any_user_get_their_limits_and_outlive_the_agent() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let (kubelet, gpu) = (Kubelet::start(), &node.gpus[1]);
        configure(SHARES);
        let first = agent();
        kubelet.sees(&[(GPU, 8, 8)]);
        assert!(node.is_exclusive(0) && node.is_exclusive(1));
        assert_has(
            &share(&kubelet, gpu, &[0, 1]).err().unwrap(),
            &["2 shares", "ask for 1"],
        );

        let bundles = [0, 1].map(|it| share(&kubelet, gpu, &[it]).unwrap().user(1000 + it, 1000));
        let [(mut one, limits), (mut other, same)] = bundles.each_ref().map(client);
        assert_has(
            &limits,
            &[&format!("server: {} 25% {{0: 20480}}", gpu.uuid)],
        );
        assert_eq!(limits, same);
        assert_eq!(
            sh("gpukit mps --json").json()["daemons"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["clients"].as_array().unwrap().len())
                .sum::<usize>(),
            2
        );
        // Root in a container cannot lift the others' limits, or end their server.
        let said = share(&kubelet, gpu, &[2]).unwrap().sh("printf 'set_default_active_thread_percentage 100\\nquit\\n' | nvidia-cuda-mps-control").ok();
        assert_has(&said, &["Insufficient privileges", "Not enough privilege"]);

        let pid = daemon_pid(gpu);
        // Dropping it kills it.
        drop(first);
        let second = agent();
        readiness_is(true, "MPS is serving");
        second.stop();
        assert!(!node.is_exclusive(0) && node.is_exclusive(1));
        let _third = agent();
        readiness_is(true, "MPS is serving");
        kubelet.sees(&[(GPU, 8, 8)]);
        assert_eq!(daemon_pid(gpu), pid);

        // The whole GPU is not offered while clients have it.
        configure("version: v1");
        kubelet.sees(&[(GPU, 1, 2)]);
        for client in [&mut one, &mut other] {
            assert!(client.try_wait().unwrap().is_none());
            drop(client.stdin.take());
            assert!(client.wait().unwrap().success());
        }
        kubelet.sees(&[(GPU, 2, 2)]);
        assert!(!node.is_exclusive(0) && !node.is_exclusive(1));
        assert_has(&sh("gpukit mps").ok(), &["no MPS daemon"]);
    });
}

#[test]
fn shares_are_unhealthy_while_their_daemon_is_down() {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        let mut node = Node::default().with_gpus(2).install();
        let pid = host_process();
        node.change(|node| node.gpus[0].processes = vec![GpuProcess::new(pid, 100, 50)]);
        let (kubelet, gpu) = (Kubelet::start(), node.gpus[1].clone());
        let with_cdi = format!("{SHARES}\nflags: {{plugin: {{deviceListStrategy: cdi-cri}}}}");
        kubelet.runs_pod_with(Some((GPU, &gpu.uuid)));
        let plugin = start(&with_cdi);
        plugin.says("does not start while it is held by default/old");
        assert!(!node.is_exclusive(1));
        kubelet.runs_pod_with(None);
        // Work from before would lose its GPU to the compute mode.
        kubelet.sees(&[(GPU, 4, 8)]);
        plugin.says(&format!("{pid}"));
        assert!(!node.is_exclusive(0));
        node.change(|node| node.gpus[0].processes.clear());
        kubelet.sees(&[(GPU, 8, 8)]);

        let waiting = share(&kubelet, &gpu, &[0]).unwrap();
        let waiting = waiting.start();
        let program = "/usr/bin/nvidia-cuda-mps-control";
        sh(&format!(
            "chmod -x {program}; kill -KILL {}",
            daemon_pid(&gpu)
        ))
        .ok();
        eventually("its shares are unhealthy", || {
            kubelet
                .devices(GPU)
                .iter()
                .all(|it| !it.id.starts_with(&gpu.uuid) || it.health == "Unhealthy")
        });
        assert_has(&share(&kubelet, &gpu, &[1]).err().unwrap(), &["MPS daemon"]);
        assert!(node.is_exclusive(1));
        // Nor does the engine find what it needs to restart a container.
        let spec = || sh("cat /var/run/cdi/*-mps.json").stdout;
        eventually("its CDI device is gone", || !spec().contains(&gpu.uuid));
        sh(&format!("chmod +x {program}")).ok();
        kubelet.sees(&[(GPU, 8, 8)]);
        assert_has(&waiting.exec(&CLIENT).ok(), &["25% {0: 20480}"]);
        drop(waiting);

        // The modes are restored after a crash too, by the next keeper or by hand.
        drop(plugin);
        sh(&format!("kill -KILL {}", daemon_pid(&gpu))).ok();
        assert!(node.is_exclusive(0) && node.is_exclusive(1));
        // An upgrade of the driver's files alone must not keep the servers on the old module.
        let version = node.driver.version.clone();
        node.change(|node| node.driver.version = "580.65.06".into());
        assert_eq!(servers(), 3);
        sh("gpukit mps stop").fails(&["yet to be restored"]);
        eventually("no server is left", || servers() == 0);
        node.change(|node| node.driver.version = version);
        sh("gpukit mps stop").ok();
        assert!(!node.is_exclusive(0) && !node.is_exclusive(1));
        let plugin = start(SHARES);
        kubelet.sees(&[(GPU, 8, 8)]);
        sh("gpukit mps stop").fails(&["keeps the MPS daemons"]);
        drop(plugin);
        let _plugin = start("version: v1");
        kubelet.sees(&[(GPU, 2, 2)]);
        assert!(!node.is_exclusive(0) && !node.is_exclusive(1));
    });
}

#[test]
fn the_settings_share_by_mps_and_several_shares_add_up() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let (kubelet, agent) = (Kubelet::start(), Daemon::start("gpukit agent"));
        let key = "kubelet-device-plugins.nvidia";
        sh(&format!(
            "gpukit set {key}.device-sharing-strategy=mps {key}.mps.replicas=49"
        ))
        .fails(&["48"]);
        sh(&format!(
            "gpukit set {key}.device-sharing-strategy=mps {key}.mps.replicas=3"
        ))
        .ok();
        kubelet.sees(&[("nvidia.com/gpu.shared", 6, 6)]);
        assert_has(&sh("gpukit mps").ok(), &["33%", "27306 MiB", "ready"]);
        agent.stop();
        write(CONFIG, "disable-require = false\n");

        let _plugin = start(&SHARES.replace(
            "{resources",
            "{failRequestsGreaterThanOne: false, resources",
        ));
        kubelet.sees(&[(GPU, 8, 8)]);
        let three = share(&kubelet, &node.gpus[0], &[0, 1, 2]).unwrap();
        assert_has(&three.run(&CLIENT).ok(), &["100% {}; client: 75 0=61440M"]);
        let apart = [0, 1].map(|index| format!("{}::3", node.gpus[index].uuid));
        assert_has(&kubelet.allocate(GPU, &apart).unwrap_err(), &["of one GPU"]);
    });
}

/// Without a GPU its server cannot start, but the daemon takes its commands.
#[test]
fn nvidias_own_daemon_takes_the_limits_and_its_failures_are_told() {
    sandboxed(Sandbox::plain().needs(Part::Mps), || {
        let node = Node::default().with_gpus(1).install();
        let real = Part::Mps.directory();
        sh(&format!(
            "cd {}; cp usr/bin/nvidia-cuda-mps-control usr/sbin/nvidia-cuda-mps-server /usr/bin/",
            real.display()
        ))
        .ok();
        let kubelet = Kubelet::start();
        configure(SHARES);
        let agent = agent();
        readiness_is(false, "set multiUser to false");
        kubelet.sees(&[(GPU, 0, 4)]);

        configure(&SHARES.replace("{resources", "{multiUser: false, resources"));
        readiness_is(false, "its MPS server ends at its start");
        kubelet.sees(&[(GPU, 0, 4)]);
        let ask = |commands: &str| {
            sh(&format!(
                "printf '{commands}' | CUDA_MPS_PIPE_DIRECTORY=/run/nvidia/mps/pipes/{} nvidia-cuda-mps-control",
                node.gpus[0].uuid
            ))
            .stdout
        };
        assert_has(
            &ask("set_default_active_thread_percentage 100\\n"),
            &["Insufficient privileges"],
        );
        let limits =
            ask("get_default_active_thread_percentage\\nget_default_device_pinned_mem_limit 0\\n");
        assert_eq!(limits, "25.0\n20G\n");
        let pid = daemon_pid(&node.gpus[0]);
        agent.stop();
        assert!(
            !node.is_exclusive(0)
                && !sh(&format!("grep -v zombie /proc/{pid}/status | grep State")).succeeded()
        );
    });
}

#[test]
fn the_operators_daemon_serves_the_plugin_beside_it() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(1).install();
        symlink("gpukit", "/usr/bin/mps-control-daemon");
        sh(
            "mkdir -p /mps /run/nvidia/mps; mount --bind /run/nvidia/mps /run/nvidia/mps
            mount --make-shared /run/nvidia/mps; mount --bind /run/nvidia/mps /mps
            mps-control-daemon mount-shm; mps-control-daemon mount-shm",
        )
        .ok();
        let kubelet = Kubelet::start();
        let _plugin = start(&format!("{SHARES}\nflags: {{mpsRoot: /run/nvidia/mps}}"));
        kubelet.sees(&[(GPU, 0, 4)]);
        let daemon = || Daemon::start(&format!("CONFIG_FILE={PLUGIN_CONFIG} mps-control-daemon"));
        let first = daemon();
        kubelet.sees(&[(GPU, 4, 4)]);
        let bundle = share(&kubelet, &node.gpus[0], &[0]).unwrap();
        let running = bundle.start();
        assert_has(&running.exec(&CLIENT).ok(), &["25% {0: 20480}"]);

        kubelet.runs_pod_with(Some((GPU, &format!("{}::0", node.gpus[0].uuid))));
        first.stop();
        kubelet.sees(&[(GPU, 0, 4)]);
        assert!(!node.is_exclusive(0));
        let _second = daemon();
        kubelet.sees(&[(GPU, 4, 4)]);
        assert_has(&running.exec(&CLIENT).ok(), &["25% {0: 20480}"]);
    });
}
