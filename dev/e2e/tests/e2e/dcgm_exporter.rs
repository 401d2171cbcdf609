//! The name `dcgm-exporter`.

use std::fs::File;
use std::process::Command;

use gpukit_e2e::*;

use crate::common::assert_has;
use crate::health_common::Background;
use crate::metrics_fixture::*;
use crate::plugin_kubelet::Kubelet;

const COUNTERS: &str = "/srv/counters.csv";
const LOG: &str = "/run/exporter.log";

fn install() -> Simulation {
    symlink("gpukit", "/usr/bin/dcgm-exporter");
    Node::default()
        .with(|node| node.gpus = vec![Gpu::h100(0), Gpu::h100(1)])
        .install()
}

fn start(line: &str) -> Background {
    let mut command = Command::new("env");
    Background(
        command
            .args(line.split(' '))
            .stderr(File::create(LOG).unwrap())
            .spawn()
            .unwrap(),
    )
}

#[test]
fn it_takes_the_operators_variables_nvidias_flags_and_a_counters_file() {
    sandboxed(Sandbox::plain(), || {
        let node = install();
        let kubelet = Kubelet::start();
        kubelet.runs_pod_with(Some((
            "nvidia.com/gpu.shared",
            &format!("{}::3", node.gpus[1].uuid),
        )));
        // As in the GPU Operator's pod, which sees nothing of the host but the kubelet's socket.
        let exporter = start(
            "KUBERNETES_SERVICE_HOST=127.0.0.1 NODE_NAME=n1 DCGM_EXPORTER_LISTEN=:9400 DCGM_EXPORTER_KUBERNETES=true \
             DCGM_EXPORTER_COLLECTORS=/etc/dcgm-exporter/dcp-metrics-included.csv \
             DCGM_REMOTE_HOSTENGINE_INFO=localhost:5555 dcgm-exporter",
        );
        let metrics = metrics_with(AGENT, "DCGM_FI_DEV_SM_CLOCK");
        let in_pod = [
            "gpu=\"1\"",
            "Hostname=\"n1\"",
            r#"container="main",namespace="default",pod="old""#,
        ];
        assert_eq!(values(&metrics, "DCGM_FI_DEV_SM_CLOCK", &in_pod), ["210"]);
        assert_eq!(
            values(
                &metrics,
                "gpukit_container_gpu_allocation_ratio",
                &["pod=\"old\""]
            ),
            ["1"]
        );
        assert!(values(&metrics, "gpukit_container_gpu_memory_used_bytes", &[]).is_empty());
        assert_eq!(http(AGENT, "GET /health").unwrap().0, 200);
        kubelet.runs_pod_with(Some((
            "nvidia.com/gpu",
            &format!("nvidia{}/vgpu0", node.gpus[0].minor),
        )));
        assert_eq!(
            values(
                &metrics_with(AGENT, ""),
                "DCGM_FI_DEV_SM_CLOCK",
                &["gpu=\"0\"", "pod="]
            ),
            ["210"]
        );
        kubelet.runs_pod_with(None);
        assert!(!metrics_with(AGENT, "").contains("pod="));
        drop(exporter);

        write(
            COUNTERS,
            "\u{feff}# Ours\r\nDCGM_FI_DEV_GPU_TEMP , counter, Heat, \\ and more\r\n\r\n\
             DCGM_FI_DEV_FAN_SPEED, gauge, Fans\r\nDCGM_FI_DEV_FB_TOTAL, label, Size\r\nDCGM_FI_PROF_SM_ACTIVE, gauge, SMs",
        );
        let exporter = start(&format!(
            "gpukit dcgm-exporter -f {COUNTERS} -a 127.0.0.1:9401 -c 200 -n -rbmn -d f"
        ));
        let metrics = metrics_with("127.0.0.1:9401", "DCGM_FI_PROF_SM_ACTIVE");
        assert_has(
            &metrics,
            &[
                "# HELP DCGM_FI_DEV_GPU_TEMP Heat, \\\\ and more\n# TYPE DCGM_FI_DEV_GPU_TEMP counter",
                r#"modelName="NVIDIA-H100-80GB-HBM3",DCGM_FI_DEV_FB_TOTAL="81920"} 34"#,
            ],
        );
        assert_eq!(metrics.matches("# TYPE DCGM_").count(), 2);
        assert_has(
            &read(LOG),
            &["counters.csv: line 4: leaving out DCGM_FI_DEV_FAN_SPEED"],
        );
        drop(exporter);

        write(COUNTERS, "# Ours\nDCGM_FI_DEV_GPU_TEMP, gauge\n");
        for (line, words) in [
            (
                &*format!("dcgm-exporter -f {COUNTERS}"),
                "counters.csv: line 2",
            ),
            ("dcgm-exporter -f /srv/absent.csv", "absent.csv"),
            ("dcgm-exporter -c 0", "collect-interval"),
            ("dcgm-exporter -d g:0", "--devices"),
            (
                "KUBERNETES_VIRTUAL_GPUS=true dcgm-exporter",
                "gpukit_container_gpu_",
            ),
        ] {
            sh(line).fails(&[words]);
        }
    });
}

#[test]
fn a_web_config_puts_tls_and_a_password_before_the_metrics() {
    // The hash is of `secret`.
    const USERS: &str =
        "basic_auth_users: {ann: $2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW}\n";
    sandboxed(
        Sandbox::plain()
            .needs(Part::Prometheus)
            .needs(Part::Kubernetes),
        || {
            install();
            let certify = |name: &str| {
                sh(&format!(
                "cd /srv; openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                 -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
            ))
            .ok()
            };
            certify("server");
            certify("client");
            let tls = "tls_server_config: {cert_file: server.pem, key_file: server.key, \
                   client_auth_type: RequireAndVerifyClientCert, client_ca_file: client.pem}\n";
            for (text, words) in [
                ("", "neither TLS nor a user"),
                ("basic_auth_user: {}", "basic_auth_user"),
                ("basic_auth_users: {ann: secret}", "not a bcrypt hash"),
                (&tls.replace("server.key", "client.key"), "web.yaml"),
            ] {
                write("/srv/web.yaml", text);
                sh("dcgm-exporter --web-config-file /srv/web.yaml").fails(&[words]);
            }
            write("/srv/web.yaml", format!("{tls}{USERS}"));
            let _exporter = start("DCGM_EXPORTER_WEB_CONFIG_FILE=/srv/web.yaml dcgm-exporter");
            let job = |name: &str, user: &str, password: &str, certificate: &str| {
                json!({
                    "job_name": name, "scheme": "https", "static_configs": [{"targets": [AGENT]}],
                    "basic_auth": {"username": user, "password": password},
                    "tls_config": {
                        "ca_file": "/srv/server.pem",
                        "cert_file": format!("/srv/{certificate}.pem"), "key_file": format!("/srv/{certificate}.key"),
                    },
                })
            };
            let jobs = json!([
                job("right", "ann", "secret", "client"),
                job("password", "ann", "guess", "client"),
                job("name", "bob", "secret", "client"),
                job("certificate", "ann", "secret", "server"),
            ]);
            let _prometheus = start_scraping(jobs, &[]);
            eventually("each job has tried", || query("up").len() == 4);
            assert_eq!(
                table("max by (job) (max_over_time(up[1m]))"),
                "certificate 0, name 0, password 0, right 1"
            );
            assert_eq!(http(AGENT, "GET /metrics"), None);

            // The file is read again, and its loss does not open the port.
            write("/srv/web.yaml", USERS);
            assert_eq!(http(AGENT, "GET /metrics").unwrap().0, 401);
            write("/srv/web.yaml", "");
            assert_eq!(http(AGENT, "GET /metrics"), None);
        },
    );
}
