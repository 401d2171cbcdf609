//! The product's image and the chart's files, without a cluster.

use gpukit_e2e::*;

#[test]
fn every_engine_loads_the_image_and_it_can_load_nvidias_nvml() {
    let sandbox = Sandbox::plain().suite(Part::Bookworm).podman();
    sandboxed(sandbox.needs(Part::Driver), || {
        let archive = product_image(build_product(), PRODUCT_IMAGE).unwrap();
        // Neither the files' dates nor their place may show in the archive.
        let again = product_image("/usr/bin".as_ref(), PRODUCT_IMAGE).unwrap();
        assert!(archive == again, "two images of the same programs differ");
        write("/srv/image.tar", archive);

        for (engine, load) in [
            (Engine::Podman, ["load", "-i"]),
            (Engine::Docker, ["load", "-i"]),
            (Engine::Containerd, ["images", "import"]),
        ] {
            engine
                .start()
                .call(&[load[0], load[1], "/srv/image.tar"])
                .ok();
            let version = engine
                .run(&[], PRODUCT_IMAGE, &["gpukit", "--version"])
                .ok();
            assert!(version.starts_with("gpukit "), "{engine:?}: {version}");
        }

        let driver = Part::Driver.directory();
        let nvml = sh(&format!(
            "find {} -type f -name 'libnvidia-ml.so.*'",
            driver.display()
        ))
        .ok();
        write_program("/srv/probe", gpukit_sim::PROBE);
        let mounts = ["-v", "/srv/probe:/probe", "-v", &format!("{nvml}:/nvml.so")];
        Engine::Docker
            .probe(&mounts, PRODUCT_IMAGE, &["/nvml.so"])
            .library("/nvml.so");
        // By full path, since busybox's shell would find its applets without any link.
        let script =
            "for name in cat chroot grep lsmod sleep nvidia-toolkit nvidia-device-plugin; do
            test -x /bin/$name; done; : >feature-flags.env";
        Engine::Docker
            .run(&[], PRODUCT_IMAGE, &["/bin/sh", "-ec", script])
            .ok();
    });
}

#[test]
fn the_chart_passes_lint_and_refuses_wrong_values() {
    let sandbox = Sandbox::plain().needs(Part::Kubernetes).without_product();
    sandboxed(sandbox, || {
        let everything = json!({
            "image": {"repository": "localhost/site/gpukit", "tag": "7"},
            "imagePullSecrets": [{"name": "site"}],
            "nri": {"enabled": true, "namespaces": ["a", "b"], "socket": "/run/site/nri.sock"},
            "health": {"quietPeriod": "1m30s", "probeInterval": "5s", "ignoredXids": [48, 79]},
            "metrics": {"enabled": true, "address": "[::]"},
            "driverRoot": "/run/nvidia/driver",
            "criSocket": "/run/site/cri.sock",
            "hookFolder": "/home/kubernetes/bin/gpukit/",
            "affinity": null,
            "nodeSelector": {"pool": "gpu"},
            "maxUnavailable": 2,
            "podAnnotations": {"a": "1"},
            "podLabels": {"app.kubernetes.io/name": "other", "b": "true"},
        });
        for values in [&json!({}), &everything] {
            helm(&["lint", "--strict", "--kube-version=1.34.0"], values).ok();
        }
        let pod_for = |values| {
            let text = helm(
                &["template", "site", "--show-only=templates/daemonset.yaml"],
                values,
            )
            .ok();
            serde_saphyr::from_str::<Value>(&text).unwrap()["spec"]["template"].take()
        };
        let pod = pod_for(&everything);
        let agent = &pod["spec"]["containers"][0];
        assert_eq!(
            agent["args"],
            json!([
                "--device-plugin-config=/config/device-plugin.yaml",
                "--install-hook=/home/kubernetes/bin/gpukit/nvidia-cdi-hook",
                "--hand-over",
                "--node-name=$(NODE_NAME)",
                "--release=default/site",
                "--node-condition",
                "--node-events",
                "--node-labels",
                "--cri-socket=/run/site/cri.sock",
                "--nri",
                "--nri-allowed-namespaces=a,b",
                "--nri-socket=/run/site/nri.sock",
                "--health-quiet-period=1m30s",
                "--health-probe-interval=5s",
                "--metrics-address=[::]:9400",
            ])
        );
        assert_eq!(agent["image"], "localhost/site/gpukit:7");
        assert_eq!(agent["env"][2]["value"], "48,79");
        assert_eq!(pod["spec"]["affinity"], Value::Null);
        assert_eq!(pod["spec"]["nodeSelector"], everything["nodeSelector"]);
        // The DaemonSet would no longer select its pods.
        assert_eq!(
            pod["metadata"]["labels"]["app.kubernetes.io/name"],
            "gpukit"
        );
        let defaults = json!({});
        assert_eq!(
            pod_for(&defaults)["spec"]["containers"][0]["image"],
            PRODUCT_IMAGE
        );

        let objects = |arguments: &[&str], values: Value| {
            let text = helm(&[&["template", "site"], arguments].concat(), &values).ok();
            let all: Vec<Value> = serde_saphyr::from_multiple(&text).unwrap();
            move |kind: &str| {
                all.iter()
                    .find(|it| it["kind"] == kind)
                    .cloned()
                    .unwrap_or_default()
            }
        };
        let on = json!({"enabled": true, "labels": {"release": "site"}});
        let digest = format!("sha256:{}", "a".repeat(64));
        let of_kind = objects(
            &[],
            json!({
                "metrics": {"enabled": true, "podMonitor": on, "rules": on, "dashboard": on},
                "image": {"digest": digest}, "fullnameOverride": "gpus", "kubeletDir": "/data/kubelet",
                "env": [{"name": "GPUKIT_LOG", "value": "debug"}], "updateStrategy": {"type": "OnDelete"},
            }),
        );
        let daemon_set = of_kind("DaemonSet");
        let agent = &daemon_set["spec"]["template"]["spec"]["containers"][0];
        assert_eq!(daemon_set["metadata"]["name"], "gpus");
        assert_eq!(
            daemon_set["spec"]["updateStrategy"],
            json!({"type": "OnDelete"})
        );
        assert_eq!(agent["image"], format!("localhost/gpukit@{digest}"));
        assert_eq!(
            [2, 3].map(|it| agent["env"][it]["value"].clone()),
            ["/data/kubelet", "debug"]
        );
        let selector = &daemon_set["spec"]["selector"];
        assert_eq!(
            of_kind("Service")["spec"]["selector"],
            selector["matchLabels"]
        );
        assert_eq!(of_kind("PodMonitor")["spec"]["selector"], *selector);
        assert_eq!(
            of_kind("PrometheusRule")["spec"]["groups"][0]["rules"][0]["alert"],
            "GpuUnhealthy"
        );
        assert_eq!(
            of_kind("PrometheusRule")["metadata"]["labels"]["release"],
            "site"
        );
        // No agent may write to Nodes unconfined, unless that was asked for.
        for (version, api, has_role, has_policy) in [
            ("1.30.0", json!({}), true, true),
            ("1.30.0", json!(null), true, true),
            ("1.30.0", json!({"enabled": false}), false, false),
            ("1.29.9", json!({}), false, false),
            ("1.29.9", json!({"admissionPolicy": false}), true, false),
        ] {
            let of_kind = objects(&["--kube-version", version], json!({"api": api}));
            let has =
                ["ClusterRole", "ValidatingAdmissionPolicy"].map(|kind| !of_kind(kind).is_null());
            assert_eq!(has, [has_role, has_policy], "{version} {api}");
        }

        let shares = |items: &[(Value, u32)]| {
            let item = |(devices, replicas): &(Value, u32)| json!({"name": "gpu", "devices": devices, "replicas": replicas});
            let resources: Value = items.iter().map(item).collect();
            json!({"config": {"sharing": {"timeSlicing": {"renameByDefault": true, "resources": resources}}}})
        };
        let disjoint = [(json!(2), 4), (json!([2, "3", "4:1", "GPU-5"]), 12_499)];
        helm(&["template"], &shares(&disjoint)).ok();
        let share = |share| json!({"config": {"sharing": {"timeSlicing": {"renameByDefault": true, "resources": [share]}}}});
        for (values, word) in [
            (json!({"tolerances": []}), "tolerances"),
            (
                json!({"dra": {"dynamicMig": true}}),
                "does not support dynamic MIG",
            ),
            (
                json!({"dra": {"vfio": {"enabled": true}}}),
                "does not support VFIO",
            ),
            (
                json!({"dra": {"computeDomains": true}}),
                "does not support ComputeDomains",
            ),
            (json!({"dra": {"devices": ["0:1"]}}), "devices"),
            (
                json!({"dra": {"enabled": true}, "api": {"enabled": false}}),
                "DRA needs",
            ),
            (json!({"config": {"migStrategy": "mixed"}}), "migStrategy"),
            (
                json!({"config": {"flags": {"migStrategy": "both"}}}),
                "mixed",
            ),
            (
                json!({"config": {"flags": {"plugin": {"deviceListStrategy": ["cdi"]}}}}),
                "cdi-cri",
            ),
            (
                json!({"config": {"sharing": {"mps": {"resources": [{"name": "gpu", "replicas": 49}]}}}}),
                "48",
            ),
            (
                json!({"mig": {"enabled": true}}),
                "migStrategy to mixed or single",
            ),
            (
                json!({"mig": {"configs": {"mine": [{"devices": "all"}]}}}),
                "mig-enabled",
            ),
            (
                json!({"mig": {"configs": {"mine": [{"devices": "all", "mig-enabled": false, "mig-devices": {"1g.10gb": 1}}]}}}),
                "mig-devices",
            ),
            (
                json!({"config": {"sharing": {"timeSlicing": {"limitMemory": true, "resources": [{"name": "mig-1g.10gb", "replicas": 2}]}}}}),
                "remove limitMemory",
            ),
            (share(json!({"name": "gpu", "replicas": 1})), "replicas"),
            (shares(&[(json!("all"), 100_000)]), "replicas"),
            (
                shares(&[(json!([0, 1]), 30_000)]),
                "at least 60000 replicas",
            ),
            (shares(&[(json!(["six"]), 2)]), "devices"),
            (shares(&[(json!([-1]), 2)]), "devices"),
            (shares(&[(json!([1]), 2), (json!("all"), 2)]), "two items"),
            (shares(&[(json!(2), 2), (json!(["1"]), 2)]), "two items"),
            (
                share(json!({"name": "g".repeat(50), "replicas": 2})),
                "63 characters",
            ),
            (json!({"health": {"quietPeriod": "25h"}}), "100ms to 24h"),
            (json!({"health": {"probeInterval": "5ms"}}), "100ms to 24h"),
            (json!({"nri": {"enabled": true}}), "namespaces"),
            (json!({"health": {"quietPeriod": "5"}}), "quietPeriod"),
            (json!({"hookFolder": "/usr/bin"}), "hookFolder"),
            (json!({"maxUnavailable": 0}), "maxUnavailable"),
            (json!({"api": {"fatalCondition": "Ready"}}), "in use"),
            (
                json!({"api": {"enabled": false}, "configs": {"a": {}}}),
                "api.enabled",
            ),
            (json!({"configs": {"a/b": {}}}), "a/b"),
            (
                json!({"configs": {"a": shares(&[(json!([0, 1]), 30_000)])["config"]}}),
                "configs.a.sharing",
            ),
        ] {
            helm(&["template"], &values).fails(&[word]);
        }
    });
}
