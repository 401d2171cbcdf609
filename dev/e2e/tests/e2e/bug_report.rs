//! `gpukit bug-report`, and the log of refusals that it holds.

use gpukit_e2e::*;

use crate::common::*;
use crate::install_fixture::DAEMON_JSON;

const RECENT: &str = "/var/log/gpukit/recent.log";
const SECRET: &str = "hunter2";

#[test]
fn the_report_has_what_a_maintainer_needs_and_no_secret() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let proxy = format!("http://me:{SECRET}@proxy:3128");
        write(DAEMON_JSON, json!({"proxies": {"http-proxy": proxy}, "runtimes": {"other": {"path": "runc", "runtimeArgs": [SECRET]}}}).to_string());
        write(
            "/etc/containerd/config.toml",
            format!(
                "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry.configs.r.auth]\npassword = '{SECRET}'\n"
            ),
        );
        write(
            CONFIG,
            format!("[nvidia-container-cli]\nenvironment = ['TOKEN={SECRET}']\n"),
        );
        sh("gpukit install --no-restart").ok();
        let hook = json!({"hookName": "prestart", "path": "/bin/true", "args": ["true", SECRET]});
        write(
            "/etc/cdi/own.json",
            json!({"cdiVersion": "0.6.0", "kind": "nvidia.com/gpu", "devices": [{"name": "own", "annotations": {"token": SECRET}, "containerEdits": {"env": [format!("KEY={SECRET}")], "hooks": [hook]}}]}).to_string(),
        );
        write(
            "/etc/cdi/nic.json",
            json!({"cdiVersion": "0.5.0", "kind": "example.com/nic", "devices": [{"name": SECRET, "containerEdits": {"env": ["A=b"]}}]}).to_string(),
        );
        asking("7")
            .env("PASSWORD", SECRET)
            .sh("true")
            .fails(&["unknown device"]);
        node.raise_xid(1, 79, None);
        node.log_kernel(&format!("audit: login with {SECRET}"));

        let unpacked = || {
            sh(&format!(
                "cd /srv; HTTPS_PROXY={proxy} gpukit bug-report --output report.tar.gz"
            ))
            .ok();
            assert_eq!(
                sh("cd /srv; tar -xf report.tar.gz; stat -c %a report.tar.gz").ok(),
                "600"
            );
            assert_eq!(
                sh(&format!("grep -r {SECRET} /srv/gpukit-report || true")).ok(),
                ""
            );
        };
        unpacked();
        for (file, words) in [
            ("doctor.txt", "docker run --gpus"),
            ("inventory.json", &node.gpus[0].uuid),
            ("health.json", "XID 79"),
            ("config.json", "nvidia-container-runtime.mode"),
            (
                "engines.json",
                "/usr/local/nvidia/toolkit/nvidia-container-runtime",
            ),
            ("specs/etc/cdi/own.json", "KEY=(hidden)"),
            ("specs/var/run/cdi/nvidia.yaml", "libcuda.so"),
            ("recent.log", "unknown device"),
            ("kernel.log", "Xid"),
        ] {
            assert_has(&read(format!("/srv/gpukit-report/{file}")), &[words]);
        }

        sh("gpukit bug-report --output /dev/stdout >/srv/piped; test -L /dev/stdout; tar -tf /srv/piped").ok();

        // A parser's error must not quote the line that it stumbled over.
        write(DAEMON_JSON, format!("{{\"auth\": {SECRET}}}"));
        write(
            "/etc/containerd/config.toml",
            format!("password = {SECRET}\n"),
        );
        write(
            "/etc/cdi/own.json",
            format!(
                "{{\"kind\": \"nvidia.com/gpu\", \"containerEdits\": {{\"env\": \"KEY={SECRET}\"}}}}"
            ),
        );
        write(
            CONFIG,
            format!("[nvidia-container-cli]\nenvironment = 'TOKEN={SECRET}'\n"),
        );
        unpacked();
    });
}

#[test]
fn every_route_logs_its_refusals_within_a_bound() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).install();
        asking("0").sh("true").ok();
        assert!(!std::path::Path::new(RECENT).exists());
        for (bundle, device) in [(asking("5"), "5"), (hooked(asking("6")), "6")] {
            bundle.sh("true").fails(&["unknown device"]);
            let last: Value = serde_json::from_str(read(RECENT).lines().last().unwrap()).unwrap();
            assert_eq!(
                (&last["format"], &last["level"], &last["bundle"]),
                (&json!(1), &json!("error"), &json!(bundle.directory()))
            );
            assert_has(last["message"].as_str().unwrap(), &[device]);
        }
        sh("nvidia-container-cli configure --device=7 --pid=1 /srv").fails(&["unknown device"]);
        assert_eq!(read(RECENT).lines().count(), 3);
        assert_eq!(sh(&format!("stat -c %a {RECENT}")).ok(), "600");

        let refused = asking("5");
        for _ in 0..3 {
            sh(&format!("yes | head -c 262144 >>{RECENT}")).ok();
            refused.sh("true").fails(&["unknown device"]);
            assert_eq!(read(RECENT).lines().count(), 1);
        }
        assert_eq!(
            sh("ls /var/log/gpukit | xargs").ok(),
            "recent.log recent.log.1"
        );

        sh("mount -t tmpfs -o ro tmpfs /var/log").ok();
        refused.sh("true").fails(&["unknown device"]);
        asking("0").sh("true").ok();
    });
}
