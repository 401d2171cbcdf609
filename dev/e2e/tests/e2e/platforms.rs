//! What WSL2 and Jetson have in common: every route, and the tools around them.

use gpukit_e2e::*;

use crate::common::*;
use crate::doctor_common::{doctor, from_a_container, no_alarm, without_engines};
use crate::health_common::{Agent, FAST, health};
use crate::holders_fixture::{GENERATE, device, id_of, ps};
use crate::plugin::{QUARTERS, container, start};
use crate::plugin_kubelet::{GPU, Kubelet, configure};
use crate::routes_fixture::{Engines, NODE_SPEC, settle, with_every_engine};

pub(crate) const CUDA: &str = "libcuda.so.1";
const PLATFORMS: [Platform; 4] = [
    Platform::Wsl2,
    Platform::JetPack5,
    Platform::JetPack6,
    Platform::JetPack7,
];

/// The nodes that a program needs for the GPU.
fn nodes_of(platform: Platform) -> &'static [&'static str] {
    match platform {
        Platform::Wsl2 => &["/dev/dxg"],
        Platform::JetPack7 => &[
            "/dev/nvmap",
            "/dev/nvidia0",
            "/dev/nvidia1",
            "/dev/nvidiactl",
        ],
        _ => &["/dev/nvmap", "/dev/nvhost-gpu", "/dev/nvgpu/igpu0/ctrl"],
    }
}

#[track_caller]
pub(crate) fn assert_served(report: &Report, node: &Node, route: &str) {
    for path in nodes_of(node.platform) {
        assert!(report.opens(path), "{route}: {path} in {report:#?}");
    }
    let cuda = report.library(CUDA);
    match node.platform {
        Platform::Wsl2 => assert_eq!(
            cuda.identity,
            format!("libcuda.so.1.1 {}", node.driver.version),
            "{route}"
        ),
        _ => assert!(
            cuda.path.ends_with("/libcuda.so.1.1") && cuda.identity.is_empty(),
            "{route}: {cuda:?}"
        ),
    }
    assert!(
        !report.stderr.contains("gpukit"),
        "{route}: {}",
        report.stderr
    );
}

/// By the shim, by the hook of `--gpus`, and from the node's spec, which it writes.
pub(crate) fn bare_routes(image: &Image, devices: &str) -> [(&'static str, Bundle); 3] {
    sh(GENERATE).ok();
    let bundle = |devices: &str| Bundle::new(image).gpus(devices);
    [
        ("shim", bundle(devices)),
        ("hook", hooked(bundle(devices))),
        ("spec", bundle(&format!("nvidia.com/gpu={devices}"))),
    ]
}

#[test]
fn an_install_opens_every_route_of_every_engine_to_any_user() {
    for platform in PLATFORMS {
        sandboxed(with_every_engine(), || {
            let mut node = Node::on(platform).install();
            let engines = Engines::start();
            sh("/srv/new/gpukit install --restart").ok();
            let check = |node: &Node, routes: &[(Engine, &str)]| {
                for &(engine, flags) in routes {
                    let words = Vec::from_iter(flags.split(' '));
                    assert_served(
                        &engine.probe(&words, engines.image(engine), &[CUDA]),
                        node,
                        flags,
                    );
                }
            };
            let routes = [
                (Engine::Podman, "--user 1234 --device nvidia.com/gpu=all"),
                (Engine::Docker, "--user 1234 --device nvidia.com/gpu=0"),
                (Engine::Docker, "--user 1234 --gpus all"),
                (
                    Engine::Docker,
                    "--user 1234 --runtime nvidia -e NVIDIA_VISIBLE_DEVICES=all",
                ),
                (Engine::Containerd, "--gpus 0"),
            ];
            check(&node, &routes);
            let report = no_alarm(&run("gpukit", &["doctor", "--smoke"]));
            assert_has(&report, &["by docker run --gpus for GPU 0 may open"]);

            if platform == Platform::Wsl2 {
                // Nothing of ours runs between the update and these containers.
                sh("systemctl stop gpukit-agent nvidia-cdi-refresh.path").ok();
                node.change(|node| node.upgrade("572.16"));
                check(&node, &routes);
            }
            // The service writes the spec at each boot.
            sh(&format!(
                "rm {NODE_SPEC}; systemctl start nvidia-cdi-refresh"
            ))
            .ok();
            settle();
            check(&node, &routes[..1]);
        });
    }
}

#[test]
fn none_gives_no_gpu_and_a_cordon_holds_on_every_route() {
    for platform in PLATFORMS {
        sandboxed(Sandbox::plain(), || {
            let node = Node::on(platform).install();
            // An image that brought a driver of its own must not get that one.
            let own = Library::new("libcuda.so.535.54.03");
            let image = Image::debian()
                .library(&format!("/usr/lib/{TRIPLET}"), own)
                .run_ldconfig();
            for (route, bundle) in bare_routes(&image, "all") {
                let bundle = bundle.user(1234, 1234);
                assert_served(&bundle.probe(&[CUDA]), &node, route);
                // So may a user that the container changes to, who has none of the first one's groups.
                let modes = bundle
                    .sh(&format!("stat -c %a {}", nodes_of(platform).join(" ")))
                    .ok();
                assert!(modes.lines().all(|mode| mode == "666"), "{route}: {modes}");
            }
            let number = if platform == Platform::Wsl2 {
                "511:125"
            } else {
                "500:0"
            };
            for bundle in [asking("none"), hooked(asking("none"))] {
                let report = bundle.probe(&[CUDA, number]);
                assert!(report.nodes.is_empty() && report.loads(CUDA), "{report:#?}");
                assert_eq!(report.devices[number], Access::Denied);
            }
            let modprobe = node.modprobe_calls();
            assert!(modprobe.is_empty(), "{modprobe:?}");

            sh("gpukit cordon 0 --reason=repair").ok();
            for (_, bundle) in bare_routes(&image, "all") {
                bundle.run(&[PROBE]).fails(&["cordoned", "repair"]);
            }
            let podman = |name| {
                sh("gpukit cdi generate --format=json --output=/srv/spec.json").ok();
                applied(
                    &serde_json::from_str(&read("/srv/spec.json")).unwrap(),
                    name,
                )
            };
            podman("all").run(&[PROBE]).fails(&["cordoned"]);
            podman("0").run(&[PROBE]).fails(&["cordoned"]);
            sh("gpukit uncordon 0").ok();
            podman("all").run(&[PROBE]).ok();
        });
    }
}

/// With the nodes and hooks of a spec's device, as an engine applies them without the shim.
fn applied(spec: &Value, name: &str) -> Bundle {
    let device = (spec["devices"].as_array().unwrap().iter())
        .find(|it| it["name"] == name)
        .unwrap();
    let mut bundle = Bundle::new(&Image::debian()).runtime("runc");
    for edits in [&spec["containerEdits"], &device["containerEdits"]] {
        let list = |key: &str| edits[key].as_array().into_iter().flatten();
        for node in list("deviceNodes") {
            let number = |key: &str| node[key].as_u64().unwrap_or(0).try_into().unwrap();
            bundle = bundle.device(
                node["path"].as_str().unwrap(),
                number("major"),
                number("minor"),
            );
        }
        for hook in list("hooks") {
            let stage = &mut bundle.config["hooks"][hook["hookName"].as_str().unwrap()];
            let earlier = stage.as_array().into_iter().flatten();
            *stage = earlier.chain([hook]).cloned().collect();
        }
    }
    bundle
}

#[test]
fn the_tools_say_what_they_cannot_show_and_raise_no_alarm() {
    for platform in PLATFORMS {
        without_engines(Sandbox::plain(), || {
            // A laptop's GPU has fewer lanes than it could use, and is busy.
            let node = Node::on(platform).with(|node| {
                let sensors = &mut node.gpus[0].sensors;
                (sensors.pcie_width, sensors.utilization_percent) = (4, 99);
            });
            let node = node.install();
            let (word, uuid, name) = match platform {
                Platform::Wsl2 => ("wsl2", &*node.gpus[0].uuid, &*node.gpus[0].name),
                Platform::JetPack5 => ("tegra", "tegra", "Xavier"),
                Platform::JetPack6 => ("tegra", "tegra", "Orin"),
                _ => ("tegra", &*node.gpus[0].uuid, "NVIDIA Thor"),
            };
            let info = info();
            let (driver, gpus) = (&info["driver"], info["gpus"].as_array().unwrap());
            assert_eq!(
                [&driver["platform"], &driver["version"]],
                [word, &node.driver.version]
            );
            assert_eq!(gpus.len(), 1);
            assert_eq!([&gpus[0]["uuid"], &gpus[0]["name"]], [uuid, name]);
            assert_eq!(gpus[0]["minor"], Value::Null);

            let bundle = asking("all");
            let _running = bundle.start();
            let sees_all = platform == Platform::JetPack7;
            assert_eq!(health()["unwatched"].is_null(), sees_all);
            let agent = Agent::start(&format!("{FAST} --test-at-boot"));
            let report = agent.reaches(&[]);
            assert_eq!(report["devices"].as_array().unwrap().len(), 1, "{report:#}");
            assert_has(&agent.get("/metrics"), &[uuid]);
            no_alarm(&doctor());

            let listed = ps();
            let place = if sees_all {
                &listed["idle_with_all"]
            } else {
                &device(&listed, "0")["holders"]
            };
            assert_has(&place.to_string(), &[&id_of(&bundle)]);
            assert_eq!(listed["note"].is_null(), sees_all, "{listed:#}");
            assert_eq!(listed["warnings"], json!([]));
            assert_eq!(
                agent.get("/metrics").contains("DCGM_FI_DEV_XID_ERRORS{"),
                sees_all
            );

            asking("free")
                .run(&[PROBE])
                .fails(&["`free`", "is not available on"]);
            sh("gpukit mig").fails(&["is not available on"]);
            sh("gpukit test").fails(&["is not available on"]);
            sh("gpukit health reset 0").fails(&["is not available on"]);
            let limited = asking("all").env("NVIDIA_GPU_MEMORY_LIMIT", "64");
            limited.run(&[PROBE]).fails(&["is not available on"]);
            write(CONFIG, "gpukit.exclusive-gpus = true");
            assert_has(
                &doctor().stdout,
                &["refuses every GPU container", "exclusive-gpus=false"],
            );
        });
    }
}

#[test]
fn a_pod_finds_the_driver_beneath_the_hosts_root() {
    for platform in PLATFORMS {
        without_engines(Sandbox::plain(), || {
            Node::on(platform).install();
            let report = from_a_container()(&[]).stdout;
            assert_has(
                &report,
                &[
                    "ok    libraries",
                    "/host/usr/lib",
                    "1 of 1 GPU healthy",
                    " 0 fail",
                ],
            );
        });
    }
}

#[test]
fn the_device_plugin_offers_one_device_under_nvidias_id() {
    for platform in PLATFORMS {
        sandboxed(Sandbox::plain(), || {
            let (node, id) = match platform {
                Platform::Wsl2 => (Node::on(platform).with_models(2, Gpu::geforce), "all"),
                _ => (Node::on(platform), "tegra"),
            };
            let node = node.install();
            let (kubelet, _plugin) = (
                Kubelet::start(),
                start("flags: {deviceDiscoveryStrategy: tegra}"),
            );
            kubelet.sees(&[(GPU, 1, 1)]);
            let grant = kubelet.allocate(GPU, &[id.to_owned()]).unwrap();
            assert_eq!(grant.envs["NVIDIA_VISIBLE_DEVICES"], id);
            assert_served(&container(&grant).probe(&[CUDA]), &node, "envvar");

            configure(&format!(
                "flags: {{plugin: {{deviceListStrategy: cdi-cri}}}}\n{QUARTERS}"
            ));
            kubelet.sees(&[(GPU, 4, 4)]);
            let grant = kubelet.allocate(GPU, &[format!("{id}::3")]).unwrap();
            assert_eq!(grant.cdi_devices.len(), 1);
            assert_served(&container(&grant).probe(&[CUDA]), &node, "cdi-cri");

            sh(&format!("gpukit cordon {}", node.gpus.len() - 1)).ok();
            kubelet.sees(&[(GPU, 0, 4)]);
        });
    }
}

#[test]
fn a_warm_start_loads_no_library_of_the_driver_and_runs_no_other_program() {
    for platform in PLATFORMS {
        sandboxed(Sandbox::plain().needs(Part::Tools), || {
            Node::on(platform).install();
            write(CONFIG, "nvidia-container-runtime.runtimes = ['/bin/true']");
            crate::start_cost::calls(&asking("all"));
            let calls = crate::start_cost::calls(&asking("all")).join("\n");
            assert_eq!(calls.matches(" execve(").count(), 1);
            for library in ["libdxcore", "libnvidia-ml", "libcuda"] {
                let opens = |call: &str| call.contains(" open") && call.contains(library);
                assert!(!calls.lines().any(opens), "{calls}");
            }
        });
    }
}
