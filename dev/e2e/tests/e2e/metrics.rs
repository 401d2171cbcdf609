//! dcgm-exporter's series, the containers' series and the dashboard, as the agent serves them.

use std::collections::{BTreeMap, BTreeSet};

use gpukit_e2e::*;

use crate::common::*;
use crate::health_common::*;
use crate::holders_fixture::*;
use crate::metrics_fixture::*;

/// Every value differs from every other, so that no field can pass for another.
fn planted() -> Sensors {
    Sensors {
        celsius: 71,
        milliwatts: 250_500,
        millijoules: 123_456_789_012,
        utilization_percent: 97,
        memory_used_mib: 1000,
        memory_reserved_mib: 448,
        memory_activity_percent: 43,
        memory_celsius: 66,
        sm_clock_mhz: 1980,
        memory_clock_mhz: 2619,
        encoder_percent: 11,
        decoder_percent: 12,
        pcie_replays: 5,
        remapped_rows: [3, 2],
        nvlink_kib_per_second: 4_000_250,
        gpm: vec![
            (1, 90.0),
            (2, 80.0),
            (5, 50.0),
            (10, 25.0),
            (20, 3.0),
            (21, 0.5),
        ],
        ..Sensors::default()
    }
}

#[test]
fn the_agent_serves_dcgm_exporters_default_metrics_with_their_units_and_labels() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(4);
        node.gpus[0] = Gpu {
            sensors: planted(),
            ..Gpu::h100(0)
        };
        node.gpus[2].sensors.supported = false;
        node.gpus[3] = Gpu {
            sensors: planted(),
            ..Gpu::h100(3)
        };
        let mut node = node.with_nvlink_pairs().with_mig(3, &[3, 3]).install();
        let _agent = Agent::start_at(
            SOCKET,
            &format!("{FAST} --metrics-address {AGENT}"),
            &[("NODE_NAME", "n1")],
        );
        let metrics = metrics_with(AGENT, "DCGM_FI_PROF_DRAM_ACTIVE");
        let labels = format!(
            r#"{{gpu="0",UUID="{}",pci_bus_id="00000000:1A:00.0",device="nvidia0",modelName="NVIDIA H100 80GB HBM3",Hostname="n1",hostname="n1",DCGM_FI_DRIVER_VERSION="{}""#,
            node.gpus[0].uuid, node.driver.version
        );
        let expected = [
            ("DEV_SM_CLOCK", "1980"),
            ("DEV_MEM_CLOCK", "2619"),
            ("DEV_MEMORY_TEMP", "66"),
            ("DEV_GPU_TEMP", "71"),
            ("DEV_POWER_USAGE", "250.5"),
            ("DEV_TOTAL_ENERGY_CONSUMPTION", "123456789012"),
            ("DEV_PCIE_REPLAY_COUNTER", "5"),
            ("DEV_GPU_UTIL", "97"),
            ("DEV_MEM_COPY_UTIL", "43"),
            ("DEV_ENC_UTIL", "11"),
            ("DEV_DEC_UTIL", "12"),
            ("DEV_XID_ERRORS", "0"),
            ("DEV_FB_FREE", "80472"),
            ("DEV_FB_USED", "1000"),
            ("DEV_FB_RESERVED", "448"),
            ("DEV_VGPU_LICENSE_STATUS", "0"),
            ("DEV_UNCORRECTABLE_REMAPPED_ROWS", "2"),
            ("DEV_CORRECTABLE_REMAPPED_ROWS", "3"),
            ("DEV_ROW_REMAP_FAILURE", "0"),
            ("PROF_GR_ENGINE_ACTIVE", "0.9"),
            ("PROF_PIPE_TENSOR_ACTIVE", "0.5"),
            ("PROF_DRAM_ACTIVE", "0.25"),
            ("PROF_PCIE_TX_BYTES", "3145728"),
            ("PROF_PCIE_RX_BYTES", "524288"),
        ];
        for (name, value) in expected {
            assert_eq!(
                values(&metrics, &format!("DCGM_FI_{name}"), &[&labels]),
                [value],
                "{name}\n{metrics}"
            );
        }
        assert_eq!(metrics.matches("# TYPE DCGM_").count(), 25);
        assert_has(
            &metrics,
            &[
                "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION counter",
                "DCGM_FI_DEV_FB_USED gauge",
            ],
        );
        // A rate needs two readings, whose times a busy machine can blur.
        eventually("the NVLink traffic is about 8000", || {
            let metrics = metrics_with(AGENT, "NVLINK_BANDWIDTH");
            let rate = values(&metrics, "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", &[&labels]);
            rate.concat()
                .parse()
                .is_ok_and(|rate: u32| rate.abs_diff(8000) < 100)
        });

        // What is not available has no series: GPM on an A100, a GPU's sensors, utilisation under MIG.
        let of = |name: &str, gpu: u32| {
            values(
                &metrics,
                &format!("DCGM_FI_{name}"),
                &[&format!("gpu=\"{gpu}\"")],
            )
        };
        assert!(
            of("PROF_DRAM_ACTIVE", 1).is_empty()
                && of("DEV_GPU_TEMP", 2).is_empty()
                && of("DEV_GPU_UTIL", 3).is_empty()
        );
        assert_eq!(
            (of("DEV_GPU_TEMP", 3), of("DEV_FB_USED", 3)),
            (vec!["71"; 2], vec!["0"; 2])
        );
        let instance = [
            &*node.gpus[3].uuid,
            r#"GPU_I_PROFILE="3g.40gb",GPU_I_ID="2""#,
        ];
        assert_eq!(
            values(&metrics, "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", &instance),
            ["0.52"]
        );

        // An XID shows with its reason, and goes when the GPU has recovered.
        node.raise_xid(1, 70, None);
        let faulty = metrics_with(AGENT, r#"reason="xid-70",action="wait"} 1"#);
        assert_eq!(
            values(&faulty, "DCGM_FI_DEV_XID_ERRORS", &[]),
            ["0", "70", "0", "0", "0"]
        );
        assert_has(&faulty, &[r#"err_code="70",err_msg=""#]);
        eventually("it has cleared", || {
            let metrics = metrics_with(AGENT, "");
            !metrics.contains("xid-70") && !metrics.contains("err_code=\"70\"")
        });

        // Old values must not pass for current ones.
        node.change(|node| node.gpus[0].lost = true);
        eventually("its values are gone", || {
            let metrics = metrics_with(AGENT, r#"reason="no-answer""#);
            ["DEV_GPU_TEMP", "DEV_FB_USED", "DEV_SM_CLOCK"]
                .map(|name| values(&metrics, &format!("DCGM_FI_{name}"), &[&labels]).len())
                == [0; 3]
        });
    });
}

#[test]
fn the_address_is_a_setting_and_a_service_that_fails_shows() {
    sandboxed(Sandbox::plain(), || {
        Node::default().with_gpus(1).install();
        let agent = Agent::start("");
        sh("gpukit set metrics.address=9400").fails(&["127.0.0.1:9400"]);
        sh(&format!("gpukit set metrics.address={AGENT}")).ok();
        let metrics = metrics_with(AGENT, r#"service="metrics-endpoint"} 1"#);
        assert!(!metrics.contains("device-plugin"));

        let taken = std::net::TcpListener::bind("127.0.0.1:9401").unwrap();
        sh("gpukit set metrics.address=127.0.0.1:9401").ok();
        eventually("it fails", || {
            agent
                .get("/metrics")
                .contains(r#"service="metrics-endpoint"} 0"#)
        });
        sh("gpukit raw -u /readyz").fails(&["cannot listen on 127.0.0.1:9401", "metrics.address"]);
        assert_eq!(http(AGENT, "GET /metrics"), None);
        drop(taken);
        metrics_with("127.0.0.1:9401", "gpukit_driver_up 1");
        sh("gpukit unset metrics.address").ok();
        eventually("it is closed", || {
            http("127.0.0.1:9401", "GET /healthz").is_none()
        });
    });
}

#[test]
fn a_call_that_only_the_metrics_need_waits_for_a_scrape_and_never_costs_health() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2);
        node.gpus[1].process_list = ProcessList::Hangs;
        let mut node = node.install();
        write(CONFIG, "gpukit.discovery-timeout-seconds = 1");
        let agent = Agent::start(&format!("{FAST} --metrics-address {AGENT}"));
        agent.reaches(&[]);
        let before = node.nvml_starts();
        std::thread::sleep(std::time::Duration::from_millis(1500));
        assert_eq!(node.nvml_starts(), before);

        eventually("the other calls are still made", || {
            let metrics = metrics_with(AGENT, r#"gpukit_holders_warnings{node="testbed"} 2"#);
            metrics.contains("DCGM_FI_DEV_SM_CLOCK{")
        });
        node.raise_xid(0, 48, None);
        agent.reaches(&["0 unhealthy reset-gpu"]);
        node.change(|node| node.gpus[1].process_list = ProcessList::Given);
        metrics_with(AGENT, "DCGM_FI_DEV_FB_USED{");
    });
}

#[test]
fn each_query_of_the_dashboard_returns_the_planted_values() {
    sandboxed(Sandbox::plain().needs(Part::Prometheus), || {
        let mut node = Node::default().with_gpus(4);
        node.gpus[0] = Gpu {
            sensors: planted(),
            ..Gpu::h100(0)
        };
        let mut node = node.install();
        // Three pods share GPU 0, one has GPU 1 and leaves it idle, and a monitor sees all.
        let pods = [
            ("0", "ml", "train"),
            ("0", "ml", "tune"),
            ("0", "web", "chat"),
            ("1", "lab", "note\"book"),
        ];
        let bundles = pods.map(|(gpu, namespace, pod)| of_pod(asking(gpu), namespace, pod));
        let [train, tune, chat, _notebook] = bundles.each_ref().map(Bundle::start);
        let (monitor, job) = (asking("all"), asking("2"));
        let (_monitor, _job) = (monitor.start(), job.start());
        drop(chat);
        node.change(|node| {
            node.gpus[0].processes = vec![
                GpuProcess {
                    work: Work::Both,
                    ..GpuProcess::new(pid_of(&train), 4096, 60)
                },
                GpuProcess::new(pid_of(&tune), 1024, 2),
                GpuProcess::new(host_process(), 100, 30),
            ];
            node.gpus[2].processes = vec![GpuProcess::new(pid_of(&_job), 1, 50)];
        });
        sh("gpukit cordon 2").ok();
        let agent = Agent::start(&format!("{FAST} --metrics-address {AGENT}"));
        node.raise_xid(3, 48, None);
        agent.reaches(&["3 unhealthy reset-gpu"]);
        metrics_with(AGENT, "TENSOR_ACTIVE");
        let _prometheus = start_prometheus(&[]);

        let (job, [first, second, _, idle]) = (id_of(&job), bundles.each_ref().map(id_of));
        let mut expected = BTreeMap::from([
            ("GPUs", "4".to_owned()),
            ("Allocated devices", "3".into()),
            ("Unhealthy devices", "1".into()),
            ("Cordoned devices", "1".into()),
            ("Services down", "0".into()),
            ("Utilisation by node", "testbed 24.25".into()),
            ("Power by node", "testbed 435".into()),
            ("Faults", "reset-gpu 3 testbed xid-48 unhealthy 1".into()),
            ("Utilisation", "0 97, 1 0, 2 0, 3 0".into()),
            ("Memory in use", "0 6220, 1 0, 2 1, 3 0".into()),
            ("Tensor cores active", "0 0.5".into()),
            ("Temperature", "0 71, 1 34, 2 34, 3 34".into()),
            ("Power", "0 250.5, 1 61.5, 2 61.5, 3 61.5".into()),
            (
                "Memory by container",
                format!(
                    "{first} main ml train 4294967296, {second} main ml tune 1073741824, {idle} main lab note\"book 0, {job} {job} 1048576"
                ),
            ),
            (
                "Utilisation by container",
                format!(
                    "{first} main ml train 0.6, {second} main ml tune 0.02, {idle} main lab note\"book 0, {job} {job} 0.5"
                ),
            ),
            ("Idle GPUs by namespace", "lab 1, ml 0.5".into()),
            (
                "Idle containers",
                "main lab testbed note\"book root 1, main ml testbed tune root 0.5".into(),
            ),
        ]);
        let dashboard: Value = read(repository().join("packaging/helm/gpukit/files/gpukit.json"))
            .parse()
            .unwrap();
        for panel in dashboard["panels"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|panel| panel["type"] != "row")
        {
            let (title, [target]) = (
                panel["title"].as_str().unwrap(),
                &panel["targets"].as_array().unwrap()[..],
            ) else {
                panic!("{panel}");
            };
            let expression = target["expr"]
                .as_str()
                .unwrap()
                .replace("$node", "testbed")
                .replace("$idle", "1h");
            let rows = |table: String| BTreeSet::from_iter(table.split(", ").map(str::to_owned));
            assert_eq!(
                Some(rows(table(&expression))),
                expected.remove(title).map(rows),
                "{title}"
            );
        }
        assert_eq!(expected, BTreeMap::new());
        assert_eq!(
            dashboard["templating"]["list"][1]["query"],
            "label_values(gpukit_node_gpus, node)"
        );
        assert_eq!(table("count by (node) (gpukit_node_gpus)"), "testbed 1");

        // NVIDIA's dashboard selects these six by instance and gpu.
        for (name, value) in [
            ("DEV_GPU_TEMP", "71"),
            ("DEV_POWER_USAGE", "250.5"),
            ("DEV_SM_CLOCK", "1980"),
            ("DEV_GPU_UTIL", "97"),
            ("DEV_FB_USED", "6220"),
            ("PROF_PIPE_TENSOR_ACTIVE", "0.5"),
        ] {
            assert_eq!(
                query(&format!("DCGM_FI_{name}{{instance=~'{AGENT}', gpu=~'0'}}")),
                [value],
                "{name}"
            );
        }
        // Every byte is in one series, and a shared GPU names no pod as its own.
        let parts = "sum(gpukit_container_gpu_memory_used_bytes) + sum(gpukit_device_other_memory_used_bytes)";
        assert_eq!(
            query(&format!("({parts}) / 2^20")),
            query("sum(DCGM_FI_DEV_FB_USED)")
        );
        let by_pod = "count by (gpu, namespace, pod, container) (DCGM_FI_DEV_FB_USED)";
        assert_eq!(table(by_pod), "0 1, 2 1, 3 1, main 1 lab note\"book 1");

        drop(tune);
        assert!(!metrics_with(AGENT, "").contains("tune"));
        eventually("the GPU is one pod's", || {
            table(by_pod).contains("main 0 ml train 1")
        });
    });
}
