//! Upgrades from the real programs of the last release, and the way back to them.

use std::path::Path;
use std::process::Stdio;

use gpukit_e2e::*;

use crate::common::{asking, assert_has, minors, starts_without_gpu, with_sys_admin};
use crate::health_common::{Background, LEDGER, faults};
use crate::install_fixture::*;

const NODE_CONFIG: &str = crate::common::CONFIG;
const ADMINISTRATORS_CONFIG: &str = "# Audited.\r\n\
    accept-nvidia-visible-devices-as-volume-mounts = false\r\n\r\n\
    [nvidia-container-runtime]\r\n  log-level = 'error'  # quiet\r\n";
const SETTINGS: &str = "nvidia-container-runtime.visible-devices-envvar-when-unprivileged=false \
    nvidia-container-runtime.log-level=warn";
const OPERATORS_INSTALLER: &str = "RUNTIME=containerd NVIDIA_DRIVER_ROOT=/ \
    ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED=false \
    nvidia-toolkit -n --restart-mode=none";
const CONTAINERD: &str = "# Ours.\nversion = 3\n\
    [plugins.'io.containerd.cri.v1.runtime'.containerd]\ndefault_runtime_name = 'runc'   # why\n";
/// XID 54 outlasts a reboot.
const FAULTS: [&str; 1] = ["5 unhealthy inspect-hardware"];

/// The release is in `/srv/old`, and this tree in `/srv/new`.
fn with_both_releases(sandbox: Sandbox, test: impl FnOnce(&mut Simulation)) {
    sandboxed(sandbox.needs(Part::Released), || {
        let node = Node::default().with(|node| node.modify_device_files = false);
        let mut node = node.install();
        unpack_releases();
        let released = Part::Released.directory();
        sh(&format!("cp '{}'/gpukit* /srv/old", released.display())).ok();
        test(&mut node);
    });
}

fn gpukit(release: &str, line: &str) -> Outcome {
    call(release, &format!("gpukit {line}"))
}

fn health(release: &str) -> Value {
    let outcome = gpukit(release, "health --json");
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"))
}

fn start_agent(release: &str) -> Background {
    let mut agent = command(release, "gpukit agent --health-probe-interval 200ms");
    let agent = Background(agent.stderr(Stdio::null()).spawn().unwrap());
    eventually("the agent has asked the driver", || {
        let outcome = gpukit(release, "raw -u /health");
        outcome.succeeded() && !outcome.stdout.contains("not answered yet")
    });
    agent
}

/// Afterwards only the stored health state knows of the fault.
fn record_fault(release: &str, node: &Simulation) {
    let agent = start_agent(release);
    node.raise_xid(5, 54, None);
    eventually("the fault is stored", || {
        std::fs::read_to_string(LEDGER).is_ok_and(|ledger| ledger.contains("inspect-hardware"))
    });
    drop(agent);
    write("/dev/kmsg", "");
    assert_eq!(faults(&health(release)), FAULTS);
}

/// Only a privileged container gets a GPU by its variable, and none gets one by a mount.
#[track_caller]
fn assert_strict(node: &Node) {
    let runtime = format!("{TOOLKIT}/nvidia-container-runtime");
    starts_without_gpu(&asking("all").runtime(&runtime));
    let by_mount = asking("/var/run/nvidia-container-devices").runtime(&runtime);
    let by_mount = by_mount.bind("/dev/null", "/var/run/nvidia-container-devices/2", &["ro"]);
    starts_without_gpu(&by_mount);
    let report = with_sys_admin(asking("1").runtime(&runtime)).probe(&["libcuda.so.1"]);
    assert_eq!(report.gpu_minors(), minors(node, [1]));
    assert!(report.loads("libcuda.so.1"));
}

fn engine_configs() -> String {
    sh("find /etc/docker /etc/containerd -type f | sort | xargs sha256sum").ok()
}

/// A node that the release has set up, with a job on a GPU. Returns the engines' configs from
/// before the install.
fn set_up_with_release(node: &Simulation) -> String {
    Engine::Containerd.start();
    Engine::Docker.start_after(&format!(r"sed -i 's/$/\r/' {DAEMON_JSON}"));
    write(NODE_CONFIG, ADMINISTRATORS_CONFIG);
    let before = engine_configs();
    gpukit("old", "install --set-as-default").ok();
    assert_eq!(
        sh("grep -rl nvidia /etc/docker /etc/containerd | cut -d/ -f3 | sort -u").ok(),
        "containerd\ndocker"
    );
    gpukit("old", &format!("set {SETTINGS}")).ok();
    record_fault("old", node);
    assert_strict(node);
    sh(
        "docker run -d --name job --network none --stop-timeout 0 --cap-add SYS_ADMIN \
        -e NVIDIA_VISIBLE_DEVICES=0 localhost/busybox:test sleep 600",
    )
    .ok();
    before
}

fn job() -> String {
    sh("docker inspect -f '{{.State.Pid}}' job; docker exec job sh -c 'ls /dev/nvidia[0-9]'").ok()
}

fn with_engines(test: impl FnOnce(&mut Simulation)) {
    with_both_releases(Sandbox::plain().suite(Part::Forky).systemd(), test);
}

#[test]
fn all_that_the_release_stored_opens_whole_and_an_uninstall_restores_the_engines() {
    with_engines(|node| {
        let before = set_up_with_release(node);
        let (settings, running) = (gpukit("old", "get").json(), job());
        let fault = health("old")["devices"][5].clone();

        assert_has(&gpukit("new", "install").ok(), &["--set-as-default"]);
        assert_eq!(release_in(TOOLKIT), Some("new"));
        gpukit("new", "status").ok();
        assert_eq!((gpukit("new", "get").json(), job()), (settings, running));
        assert_strict(node);
        let report = health("new");
        assert_eq!(faults(&report), FAULTS);
        for (field, value) in fault.as_object().unwrap() {
            assert_eq!(report["devices"][5][field], *value, "{field}");
        }

        // The records stand in for a config that is lost.
        let config = read(NODE_CONFIG);
        write(NODE_CONFIG, "");
        starts_without_gpu(&asking("all").runtime(&format!("{TOOLKIT}/nvidia-container-runtime")));
        write(NODE_CONFIG, config);

        sh("docker rm -f job").ok();
        gpukit("new", "unset settings").ok();
        assert_eq!(read(NODE_CONFIG), ADMINISTRATORS_CONFIG);
        gpukit("new", "uninstall").ok();
        assert_eq!(engine_configs(), before);
        assert!(!Path::new(TOOLKIT).exists());
    });
}

#[test]
fn the_release_works_again_after_a_rollback_and_after_a_downgrade() {
    for way_back in [("new", "rollback"), ("old", "install")] {
        with_engines(|node| {
            let before = set_up_with_release(node);
            let running = job();
            gpukit("new", "install").ok();
            // Each store is written by this tree before the release reads it again.
            gpukit("new", "set nvidia-container-runtime.cuda-compat=false").ok();
            let agent = start_agent("new");
            node.raise_xid(6, 79, None);
            // The release does not know this kind of fault.
            node.change(|node| node.gpus[7].sensors.memory_celsius = 120);
            eventually("the further faults are stored", || {
                read(LEDGER).contains("XID 79") && read(LEDGER).contains("memory-heat")
            });
            drop(agent);
            node.change(|node| node.gpus[7].sensors = Sensors::default());
            write("/dev/kmsg", "");
            assert_strict(node);
            let settings = gpukit("new", "get").json();

            gpukit(way_back.0, way_back.1).ok();
            assert_eq!(release_in(TOOLKIT), Some("old"));
            assert_strict(node);
            assert_eq!((gpukit("old", "get").json(), job()), (settings, running));
            assert_eq!(faults(&health("old")), [FAULTS[0], "6 unhealthy reboot"]);
            Engine::Docker
                .run(&[], "localhost/busybox:test", &["true"])
                .ok();

            sh("docker rm -f job").ok();
            gpukit("old", "unset settings").ok();
            assert_eq!(read(NODE_CONFIG), ADMINISTRATORS_CONFIG);
            gpukit("old", "uninstall").ok();
            assert_eq!(engine_configs(), before);
        });
    }
}

#[test]
fn the_operators_toolkit_keeps_its_overrides_and_faults_through_an_upgrade_and_a_reboot() {
    with_both_releases(Sandbox::plain(), |node| {
        write(CONTAINERD_CONFIG, CONTAINERD);
        call("old", OPERATORS_INSTALLER).ok();
        gpukit("old", "set nvidia-container-runtime.log-level=warn").ok();
        record_fault("old", node);

        call("new", OPERATORS_INSTALLER).ok();
        node.reboot();
        assert_eq!(release_in(TOOLKIT), Some("new"));
        let config = toml(format!("{TOOLKIT}/{CONFIG}"));
        assert_eq!(config["nvidia-container-runtime"]["log-level"], "warn");
        assert_strict(node);
        assert_eq!(faults(&health("new")), FAULTS);

        gpukit("new", "uninstall --no-restart").ok();
        assert_eq!(read(CONTAINERD_CONFIG), CONTAINERD);
    });
}

/// Kills the release's command before each rename in turn, and returns how many there were.
fn kill_at_each_rename(line: &str, reset: impl Fn(), check: impl Fn()) -> usize {
    let is_killed_at = |&point: &usize| {
        reset();
        let mut renames = 0;
        let outcome = traced(&mut command("old", line), |call| {
            renames += usize::from(call.name == "rename");
            (call.name == "rename" && renames == point).then_some(Signal::SIGKILL)
        });
        println!("killed before rename {point}");
        check();
        outcome.code.is_none()
    };
    (1..).take_while(is_killed_at).count()
}

#[test]
fn a_change_that_the_release_left_half_made_is_finished_or_undone() {
    with_both_releases(Sandbox::plain(), |_| {
        let reset = || {
            sh("rm -rf /usr/local/nvidia /etc/containerd /var/lib/gpukit").ok();
            write(CONTAINERD_CONFIG, CONTAINERD);
            write(NODE_CONFIG, ADMINISTRATORS_CONFIG);
        };
        let installs = kill_at_each_rename(OPERATORS_INSTALLER, reset, || {
            call("new", OPERATORS_INSTALLER).ok();
            assert_has(&sh("grep -r . /etc/containerd").ok(), &[TOOLKIT]);
            starts_without_gpu(
                &asking("all").runtime(&format!("{TOOLKIT}/nvidia-container-runtime")),
            );
            gpukit("new", "uninstall --no-restart").ok();
            assert_eq!(sh("find /etc/containerd -type f").ok(), CONTAINERD_CONFIG);
            assert_eq!(read(CONTAINERD_CONFIG), CONTAINERD);
        });
        let changes = kill_at_each_rename(&format!("gpukit set {SETTINGS}"), reset, || {
            let is_stored = gpukit("new", "get").json() != json!({});
            assert_eq!(read(NODE_CONFIG) != ADMINISTRATORS_CONFIG, is_stored);
            gpukit("new", "unset settings").ok();
            assert_eq!(read(NODE_CONFIG), ADMINISTRATORS_CONFIG);
        });
        assert!(installs > 5 && changes > 3, "{installs}, {changes}");
    });
}

#[test]
fn no_command_overwrites_or_sets_aside_a_file_of_a_newer_release() {
    with_both_releases(Sandbox::plain(), |node| {
        write(CONTAINERD_CONFIG, CONTAINERD);
        write(NODE_CONFIG, ADMINISTRATORS_CONFIG);
        call("new", OPERATORS_INSTALLER).ok();
        gpukit("new", &format!("set {SETTINGS}")).ok();
        record_fault("new", node);
        assert_strict(node);

        let stored =
            sh("grep -rl '\"format\"' --include='*.json' /var/lib/gpukit /usr/local/nvidia").ok();
        let names = [
            "settings",
            "displaced",
            "ledger",
            "records/",
            "journal",
            "overrides",
            "manifest",
        ];
        assert_has(&stored, &names);
        let runtime = format!("{TOOLKIT}/nvidia-container-runtime");
        let states = ["/var/lib/gpukit", "/usr/local/nvidia", "/etc/containerd"].map(Snapshot::of);
        // A generation's record is made from its manifest, whose format stands for both.
        for path in stored
            .lines()
            .filter(|path| !path.ends_with("/.record.json"))
        {
            println!("{path} is from a newer release");
            states.iter().for_each(Snapshot::restore);
            let mut file: Value = serde_json::from_str(&read(path)).unwrap();
            file["format"] = match file["format"].is_string() {
                true => json!("2"),
                false => json!(2),
            };
            file["added"] = json!("by a newer release");
            write(path, file.to_string());
            for line in [
                OPERATORS_INSTALLER,
                "gpukit install --no-restart",
                "gpukit install --no-restart --reset",
                "gpukit set nvidia-container-runtime.log-level=debug",
                "gpukit unset nvidia-container-runtime.log-level",
                "gpukit health clear",
                "gpukit rollback",
            ] {
                let outcome = call("new", line);
                assert!(matches!(outcome.code, Some(0 | 1)), "{line}: {outcome:?}");
                assert_eq!(
                    std::fs::read_to_string(path).ok(),
                    Some(file.to_string()),
                    "{line}"
                );
            }
            drop(start_agent("new"));
            run_through(Bundle::new(&Image::debian()), &runtime);
            assert_eq!(read(path), file.to_string());
        }
    });
}
