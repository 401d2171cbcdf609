//! Doctor fails exactly when a real GPU container does, and the commands in its remedies work.

use gpukit_e2e::*;

use crate::common::{CONFIG, assert_has};
use crate::doctor_common::no_alarm;
use crate::install_fixture::{DAEMON_JSON, TOOLKIT, call};
use crate::routes_fixture::*;

enum Repair {
    /// The first command that doctor gives for a failure.
    Remedy,
    Script(&'static str),
}

struct Bench {
    node: Simulation,
    engines: Engines,
}

fn doctor(flags: &str) -> Outcome {
    call("new", &format!("gpukit doctor {flags}"))
}

impl Bench {
    fn start() -> Self {
        let node = Node::default().with_gpus(2).install();
        let engines = Engines::start();
        call("new", "gpukit install").ok();
        // The watcher would repair some faults before they could be seen.
        sh("systemctl stop nvidia-cdi-refresh.path").ok();
        settle();
        Self { node, engines }
    }

    #[track_caller]
    fn breaks(&self, script: &str, repair: Repair) {
        sh(script).ok();
        let report: Value = serde_json::from_str(&doctor("--json").stdout).unwrap();
        let broken = self.engines.broken_routes(&self.node);
        assert!(!broken.is_empty(), "every route works after: {script}");
        let mut checks = report["checks"].as_array().unwrap().iter();
        let failure = checks
            .find(|check| check["status"] == "fail")
            .map(|check| &check["findings"][0]);
        let failure =
            failure.unwrap_or_else(|| panic!("doctor passes after {script}: {broken:#?}"));
        println!("{script}\n  {failure}");
        let command = match repair {
            Repair::Script(script) => script,
            Repair::Remedy => failure["remedy"]
                .as_str()
                .unwrap()
                .split('`')
                .nth(1)
                .unwrap(),
        };
        sh(command).ok();
        sh("systemctl stop nvidia-cdi-refresh.path").ok();
        eventually("doctor passes", || doctor("").succeeded());
        self.engines.assert_every_route_works(&self.node);
    }

    #[track_caller]
    fn is_harmless(&self, script: &str) {
        sh(script).ok();
        doctor("").ok();
        self.engines.assert_every_route_works(&self.node);
    }
}

#[test]
fn doctor_fails_exactly_when_a_change_of_the_set_up_costs_a_container_its_gpu() {
    sandboxed(with_every_engine(), || {
        let bench = Bench::start();
        let said = no_alarm(&doctor("--smoke"));
        for route in [
            "docker run --gpus",
            "docker run --runtime=nvidia",
            "docker run --device",
            "podman run --device",
            "ctr run --gpus",
            "containerd's GPU runtime",
        ] {
            assert_has(
                &said,
                &[
                    &format!("{route}: gpukit's"),
                    &format!("asked by {route} for GPU"),
                ],
            );
        }
        let containers = "docker ps -aq; podman ps -aq; ctr -n default containers ls -q; find /run -name 'gpukit-smoke*' -maxdepth 1";
        assert_eq!(sh(containers).ok(), "");

        let set = |key: &str| format!("nvidia-ctk config --in-place --set {key}");
        for script in [
            &*set("nvidia-container-cli.no-cgroups=true"),
            &set("nvidia-container-runtime.mode=cdi"),
            "rm /usr/local/bin/nvidia-container-runtime-hook",
            "rm /usr/local/bin/nvidia-container-cli",
            &format!("rm {NODE_SPEC}"),
            &format!("truncate -s 3000 {NODE_SPEC}"),
            &format!(
                r#"echo '{{"bridge": "none", "iptables": false, "runtimes": {{}}}}' >{DAEMON_JSON}; systemctl restart docker; until docker ps; do sleep 0.1; done"#
            ),
            &format!(
                r#"sed -i 's|"{TOOLKIT}/nvidia-container-runtime"|"/usr/local/bin/runc"|' {DAEMON_JSON}
                systemctl restart docker; until docker ps; do sleep 0.1; done"#
            ),
            &format!("rm {TOOLKIT}/nvidia-cdi-hook"),
        ] {
            bench.breaks(script, Repair::Remedy);
        }
        let from_the_download = Repair::Script("/srv/new/gpukit install");
        bench.breaks(&format!("rm {TOOLKIT}/gpukit-runtime"), from_the_download);
        let restore = "cp /srv/config.toml /etc/nvidia-container-runtime/";
        sh(&format!("cp {CONFIG} /srv")).ok();
        for text in [
            "[nvidia-container-cli",
            "nvidia-container-runtime.runtimes = [\"/opt/runc\"]",
            "nvidia-container-cli.root = \"/opt\"",
        ] {
            bench.breaks(&format!("echo '{text}' >{CONFIG}"), Repair::Script(restore));
        }
        bench.is_harmless("systemctl disable nvidia-cdi-refresh.service");
        assert_has(&doctor("").ok(), &["no unit is enabled"]);
        bench.is_harmless(&format!("echo 'misspelt = 1' >>{CONFIG}"));
        bench.is_harmless(
            r#"mkdir -p /etc/cdi; echo '{"kind": "example.com/nic"' >/etc/cdi/nic.json"#,
        );
        bench.is_harmless("rm /usr/local/bin/nvidia-ctk /usr/local/bin/nvidia-container-runtime");
    });
}

#[test]
fn doctor_fails_exactly_when_a_change_of_the_driver_costs_a_container_its_gpu() {
    sandboxed(with_every_engine(), || {
        let mut bench = Bench::start();
        bench.node.change(|node| node.upgrade("580.65.06"));
        bench.breaks("true", Repair::Remedy);
        // Minors move only when the module is loaded again.
        bench.node.change(|node| node.modules.clear());
        bench.node.change(|node| {
            node.modules = Node::default().modules;
            (node.gpus[0].minor, node.gpus[1].minor) = (node.gpus[1].minor, node.gpus[0].minor)
        });
        bench.breaks("true", Repair::Remedy);
        // Root's engines make a missing node from the spec's numbers. Doctor fails for the sake of
        // rootless ones, which must bind it.
        sh("rm /dev/nvidia-uvm").ok();
        assert_has(
            &doctor("").stdout,
            &["fail  cdi-specs", "/dev/nvidia-uvm is gone"],
        );
        bench.is_harmless("gpukit refresh");
        bench.breaks(
            "cp /usr/lib64/libcuda.so.580.65.06 /srv; : >/usr/lib64/libcuda.so.580.65.06",
            Repair::Script("mv /srv/libcuda.so.* /usr/lib64"),
        );
        bench.node.change(|node| _ = node.gpus.pop());
        sh(&format!("gpukit cdi generate --output={NODE_SPEC}")).ok();
        bench.node.change(|node| {
            node.gpus = Node::default().with_gpus(2).gpus;
            node.gpus[0].minor = 3;
            node.gpus[1].minor = 2;
        });
        bench.breaks("true", Repair::Remedy);
        bench.breaks(
            "mv /usr/lib64/libcuda.so.580.65.06 /srv",
            Repair::Script("mv /srv/libcuda.so.* /usr/lib64"),
        );
        bench.breaks(
            &format!("cp {NODE_SPEC} /run/cdi/backup.yaml"),
            Repair::Script("rm /run/cdi/backup.yaml"),
        );
        bench.is_harmless("touch /run/cdi/fpga.yaml");
        bench.node.change(|node| node.gpus[1].persistence = false);
        bench.is_harmless("true");

        bench
            .node
            .change(|node| node.driver.version = "590.1".into());
        assert_eq!(doctor("").code, Some(1));
        assert_eq!(bench.engines.broken_routes(&bench.node).len(), 5);
    });
}
