//! Requests and images as users really have them.

use gpukit_dist::Arch;
use gpukit_e2e::*;

use crate::common::*;

const CUDA: &str = "libcuda.so.1";

fn by_each_route(bundle: impl Fn() -> Bundle) -> [Bundle; 4] {
    sh("gpukit cdi generate --output=/var/run/cdi/nvidia.yaml").ok();
    let through = |mode: &str| bundle().runtime(&format!("nvidia-container-runtime.{mode}"));
    [
        bundle(),
        hooked(bundle()),
        through("legacy"),
        through("cdi"),
    ]
}

#[test]
fn the_driver_is_found_by_the_paths_of_the_images_own_layout() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default()
            .with_gpus(1)
            .with(|node| node.driver.compat32 = true)
            .install();
        let multiarch = format!("/usr/lib/{TRIPLET}");
        let images = [
            (Image::debian(), &*multiarch, "/usr/lib/i386-linux-gnu"),
            (Image::rhel(), "/usr/lib64", "/usr/lib"),
        ];
        for layout in [
            Layout::Debian,
            Layout::Lib64,
            Layout::Multiarch,
            Layout::UsrLib,
        ] {
            node.change(|node| node.driver.layout = layout);
            for (image, native, other) in &images {
                let bundle = || {
                    Bundle::new(image)
                        .gpus("0")
                        .env("NVIDIA_DRIVER_CAPABILITIES", "all")
                };
                for (route, bundle) in by_each_route(bundle).iter().enumerate() {
                    let by_path = format!("{native}/{CUDA}");
                    let script = format!(
                        "{} --inhibit-cache {PROBE} {CUDA} {by_path}; od -An -j4 -N1 -tu1 {other}/{CUDA} >&2 || :",
                        Arch::HOST.loader()
                    );
                    let report = bundle.sh(&script).report();
                    for name in [CUDA, &by_path] {
                        assert_eq!(
                            report.library(name).identity,
                            "libcuda.so.570.124.06",
                            "{layout:?} {route}"
                        );
                    }
                    // Only the legacy routes give the 32-bit libraries, whose ELF class is 1.
                    let is_taken = layout == Layout::UsrLib && *other == "/usr/lib";
                    let is_32_bit = report.stderr.trim() == "1";
                    assert!(
                        is_32_bit || is_taken || ![1, 2].contains(&route),
                        "{layout:?} {native} {route}: {}",
                        report.stderr
                    );
                }
            }
        }
    });
}

#[test]
fn a_restarted_container_keeps_no_link_to_an_earlier_driver() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default()
            .with_gpus(1)
            .with_layout(Layout::Debian)
            .install();
        let (bundle, by_path) = (asking("0"), format!("/usr/lib/{TRIPLET}/{CUDA}"));
        // As when a container is committed, and its image is run on another kind of host.
        for layout in [
            Layout::Multiarch,
            Layout::Lib64,
            Layout::Multiarch,
            Layout::Debian,
        ] {
            bundle.probe(&[]);
            node.change(|node| node.driver.layout = layout);
            let report = bundle.probe(&[CUDA, &by_path]);
            assert_eq!(report.library(CUDA), report.library(&by_path), "{layout:?}");
        }
        let bundle = asking("0");
        bundle.probe(&[]);
        node.change(|node| node.upgrade("580.65.06"));
        assert_eq!(
            bundle.probe(&[&by_path]).library(&by_path).identity,
            "libcuda.so.580.65.06"
        );
        assert_eq!(
            bundle
                .sh(&format!("find /usr/lib/{TRIPLET} -type l -name '*.570.*'"))
                .ok(),
            ""
        );
    });
}

#[test]
fn an_optional_node_that_cannot_be_made_is_left_out() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(1).install();
        sh("rm /dev/nvidia-uvm-tools /dev/nvidia-modeset; mount -o remount,bind,ro /dev").ok();
        for bundle in by_each_route(|| asking("0").user_namespace()) {
            let report = bundle.probe(&[CUDA]);
            assert!(
                report.gpu_minors().len() == 1
                    && report.opens("/dev/nvidia-uvm")
                    && report.loads(CUDA)
            );
        }
    });
}

#[test]
fn a_container_that_may_make_mig_instances_may_open_those_of_its_gpus_only() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default()
            .with_gpus(2)
            .with_mig(0, &[])
            .with_mig(1, &[])
            .install();
        let [own, others] = [0, 1].map(|index| {
            let mut later = node.gpus[index].clone();
            later.set_mig(&[3, 2]);
            let minors = later.cap_minors(later.mig_devices().iter().last().unwrap());
            format!("{}:{}", node.caps_major, minors[1])
        });
        let asks =
            |value: &str| with_sys_admin(asking("0")).env("NVIDIA_MIG_CONFIG_DEVICES", value);
        for bundle in [
            asks("all").runtime("nvidia-container-runtime.legacy"),
            hooked(asks("ALL")),
        ] {
            let report = bundle.probe(&[&own, &others]);
            assert_eq!(
                [report.devices[&own], report.devices[&others]],
                [Access::Allowed, Access::Denied]
            );
        }
        assert_eq!(
            hooked(asks("")).probe(&[&own]).devices[&own],
            Access::Denied
        );
    });
}

#[test]
fn keywords_are_read_in_any_case() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).install();
        for (word, gpus, has_driver) in [("ALL", 2, true), ("None", 0, true), ("VOID", 0, false)] {
            for bundle in [asking(word), hooked(asking(word))] {
                let report = bundle.probe(&["libnvidia-ml.so.1"]);
                assert_eq!(
                    (report.gpu_minors().len(), report.loads("libnvidia-ml.so.1")),
                    (gpus, has_driver)
                );
            }
        }
    });
}

#[test]
fn an_enormous_request_gets_a_short_error_that_names_the_limit() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).install();
        let list = |count, name: fn(u32) -> String| Vec::from_iter((0..count).map(name)).join(",");
        for (devices, words) in [
            (
                list(1000, |n| format!("vendor{n}.com/gpu=0")),
                "1000 kinds of CDI device, and the limit is 32",
            ),
            (
                list(5000, |n| n.to_string()),
                "5000 devices, and the limit is 1024",
            ),
            ("x".repeat(50_000), "the limit is 512"),
            (list(1000, |n| format!("nvidia.com/gpu={n}")), "To fix"),
            (
                list(1000, |n| format!("vendor.com/gpu={n}")) + ",0",
                "mixes plain GPU ids",
            ),
        ] {
            let error = asking(&devices).sh("true").fails(&[words]);
            assert!(error.len() < 1000, "{error}");
        }
    });
}
