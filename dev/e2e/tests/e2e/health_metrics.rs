//! The metrics and the alert rules, against a real Prometheus on the sandbox's own loopback.

use std::net::TcpStream;

use gpukit_e2e::*;

use crate::health_common::*;
use crate::metrics_fixture::*;

#[test]
fn clients_that_never_leave_do_not_use_up_the_agents_descriptors() {
    sandboxed(Sandbox::plain(), || {
        Node::default().with_gpus(1).install();
        let agent = Agent::start(&format!("--metrics-address {AGENT}"));
        let _idle = [(); 300].map(|()| TcpStream::connect(AGENT).unwrap());
        assert_eq!(http(AGENT, "GET /healthz"), Some((200, "ok\n".into())));
        let directory = format!("/proc/{}/fd", agent.process.0.id());
        eventually("most are closed", || {
            std::fs::read_dir(&directory).unwrap().count() < 200
        });
    });
}

#[test]
fn prometheus_scrapes_the_agent_and_the_alerts_fire() {
    sandboxed(Sandbox::plain().needs(Part::Prometheus), || {
        let directory = repository().join("packaging/prometheus");
        let rules = directory.join("gpukit.rules.yaml");
        Outcome::of(promtool().args(["check", "rules"]).arg(&rules)).ok();
        Outcome::of(
            promtool()
                .args(["test", "rules"])
                .arg(directory.join("gpukit.rules.test.yaml")),
        )
        .ok();

        let mut node = Node::default().with_mig(6, &[3, 3]).install();
        node.change(|node| {
            node.gpus[0].name = "NVIDIA \"A\\100\"".into();
            node.gpus[7].sensors.supported = false;
            node.gpus[2].sensors = Sensors {
                celsius: 71,
                milliwatts: 250_500,
                utilization_percent: 97,
                memory_used_mib: 1024,
                corrected_ecc_errors: 3,
                ..Sensors::default()
            };
        });
        let silent = Agent::start("");
        assert_eq!(
            sh("cat /proc/net/tcp /proc/net/tcp6 | grep -vc local_address || true").ok(),
            "0"
        );
        drop(silent);

        let agent = Agent::start(&format!("{FAST} --metrics-address {AGENT}"));
        for (request, status) in [
            ("GET /healthz", 200),
            ("GET /metrics", 200),
            ("GET /health", 404),
            ("GET /readyz", 404),
            ("GET /settings", 404),
            ("GET /", 404),
            ("POST /health/clear?device=all", 404),
            ("POST /health/release", 404),
        ] {
            assert_eq!(http(AGENT, request).unwrap().0, status, "{request}");
        }
        let second = ["agent", "-s", "/run/b.sock", "--metrics-address", AGENT];
        run("gpukit", &second).fails(&["cannot listen on", AGENT, "free port"]);

        let _prometheus = start_prometheus(&[&rules]);
        let gpu = format!("uuid='{}'", node.gpus[2].uuid);
        for (name, value) in [
            ("temperature_celsius", "71"),
            ("power_watts", "250.5"),
            ("utilization_ratio", "0.97"),
            ("memory_used_bytes", "1073741824"),
            ("memory_size_bytes", "85899345920"),
            ("ecc_corrected_errors_total", "3"),
            ("ecc_uncorrected_errors_total", "0"),
        ] {
            assert_eq!(
                query(&format!("gpukit_gpu_{name}{{{gpu}}}")),
                [value],
                "{name}"
            );
        }
        assert_eq!(query("count(gpukit_gpu_temperature_celsius)"), ["7"]);
        assert_eq!(query("sum(gpukit_device_health{state='healthy'})"), ["10"]);
        assert_eq!(query(r#"gpukit_device_info{name=`NVIDIA "A\100"`}"#), ["1"]);
        assert_eq!(query("ALERTS"), [""; 0]);

        node.raise_xid(2, 48, None);
        node.raise_xid(2, 48, None);
        let alert = format!("ALERTS{{alertname='GpuUnhealthy',alertstate='firing',{gpu}}}");
        eventually("the alert fires", || query(&alert) == ["1"]);
        eventually("both are counted once", || {
            query(&format!("gpukit_xid_errors_total{{xid='48',{gpu}}}")) == ["2"]
        });
        // DCGM's names break Prometheus's conventions.
        let metrics = agent.get("/metrics");
        let ours = metrics.lines().filter(|line| !line.contains("DCGM_"));
        let ours = String::from_iter(ours.map(|line| format!("{line}\n")));
        Outcome::with_input(promtool().args(["check", "metrics"]), &ours).ok();
    });
}
