//! What is particular to Jetson: the CSV files, and forward compatibility.

use gpukit_e2e::*;

use crate::common::*;
use crate::doctor_common::{doctor, no_alarm, without_engines};
use crate::health_common::{Agent, FAST};
use crate::holders_fixture::GENERATE;
use crate::platforms::{CUDA, assert_served, bare_routes};
use crate::routes_fixture::NODE_SPEC;

fn drivers_csv() -> String {
    format!("{CSV_DIRECTORY}/drivers.csv")
}

#[test]
fn each_type_of_row_reaches_the_container_on_every_route_and_in_the_mode_csv() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::on(Platform::JetPack6).install();
        let own = format!("/usr/lib/{TRIPLET}/nvidia");
        let script = format!(
            "{PROBE} {CUDA} libnvrm_gpu.so libEGL_nvidia.so.0 libnvidia-ptxjitcompiler.so.1
            exec >&2; cd /usr/lib/{TRIPLET}
            for link in libcuda.so nvidia/libcuda.so /etc/vulkan/icd.d/nvidia_icd.json; do readlink $link; done
            cat /etc/vulkan/icd.d/nvidia_icd.json; /usr/sbin/nvidia-smi; head -c5 /etc/nv_tegra_release
            ls /dev/dri/by-path; touch nvidia/libnvos.so 2>/dev/null || ls /usr/local/cuda-host 2>/dev/null || echo end"
        );
        let expected = format!(
            "nvidia/libcuda.so\nlibcuda.so.1\n{own}/nvidia_icd.json\n{{}}\nnvidia-smi 540.4.0 (simulated)\n\
             # R36pci-0000:00:00.0-card\npci-0000:00:00.0-render\nend"
        );
        for config in ["", "nvidia-container-runtime.mode = 'csv'"] {
            write(CONFIG, config);
            for (route, bundle) in bare_routes(&Image::debian(), "0") {
                let report = bundle
                    .env("NVIDIA_DRIVER_CAPABILITIES", "utility")
                    .sh(&script)
                    .report();
                assert_served(&report, &node, route);
                assert!(
                    report.libraries.values().all(Result::is_ok),
                    "{route}: {report:#?}"
                );
                assert!(report.opens("/dev/dri/renderD128") && report.opens("/dev/nvidia0"));
                assert_eq!(report.stderr.trim(), expected, "{route}");
            }
        }
        let uuid = &node.gpus[0].uuid;
        for name in ["tegra", uuid, &uuid["GPU-".len()..]] {
            assert_served(&asking(name).probe(&[CUDA]), &node, name);
        }
        asking("1").run(&[PROBE]).fails(&["unknown device"]);
        let every_file = || asking("all").env("NVIDIA_REQUIRE_JETPACK", "csv-mounts=all");
        for bundle in [every_file(), hooked(every_file())] {
            bundle.sh("test -f /usr/local/cuda-host/version.json").ok();
        }
        asking("all").sh("test ! -e /usr/local/cuda-host").ok();
    });
}

#[test]
fn an_edited_list_counts_at_once_and_its_mistakes_are_named() {
    without_engines(Sandbox::plain(), || {
        let node = Node::on(Platform::JetPack6).install();
        asking("all").probe(&[]);
        Library::new("libcamera-a.so").write_into("/usr/lib/extra");
        let clean = read(drivers_csv());
        let text =
            format!("\u{feff}{clean}\"lib\";\"/usr/lib/extra/libcamera-*\";\nlbi, /x\ndir, /\n");
        let bytes = Vec::from_iter(
            text.replace('\n', "\r\n")
                .encode_utf16()
                .flat_map(u16::to_le_bytes),
        );
        write(drivers_csv(), bytes);
        let report = asking("all").probe(&[CUDA, "libcamera-a.so"]);
        assert!(report.loads(CUDA) && report.loads("libcamera-a.so"));
        let line = format!("drivers.csv: line {} is skipped", clean.lines().count() + 2);
        assert_has(&doctor().stdout, &[&line, "\"lbi\" is not a type"]);
        assert_has(&run("gpukit", &["info"]).stderr, &[&line]);

        sh("gpukit bug-report --output /srv/report.tar.gz").ok();
        assert_has(
            &sh("tar -xzOf /srv/report.tar.gz").ok(),
            &["# R36", "lbi, /x"],
        );

        write(drivers_csv(), &clean);
        sh(GENERATE).ok();
        write(
            drivers_csv(),
            clean.clone() + "dir, /dev/dri\ndir, /usr/lib/extra\n",
        );
        assert!(asking("all").probe(&[]).opens("/dev/dri/card0"));
        assert_has(
            &doctor().stdout,
            &["/dev/dri is left out", "is stale: it lacks /usr/lib/extra"],
        );
        write(drivers_csv(), clean);
        let devices_csv = format!("{CSV_DIRECTORY}/devices.csv");
        let devices = read(&devices_csv);
        write(&devices_csv, "dev, /dev/nvmap\n");
        asking("all")
            .run(&[PROBE])
            .fails(&["the GPU's own device nodes"]);
        write(devices_csv, devices);

        sh(&format!("mv {CSV_DIRECTORY} /etc/lists")).ok();
        asking("all")
            .run(&[PROBE])
            .fails(&[CSV_DIRECTORY, "nvidia-l4t-init"]);
        starts_without_gpu(&asking(""));
        write(
            CONFIG,
            "nvidia-container-runtime.modes.csv.mount-spec-path = '/etc/lists'",
        );
        assert_served(&asking("all").probe(&[CUDA]), &node, "another directory");
        // A list that cannot be read is not an empty one.
        sh("mkdir /etc/lists/l4t.csv").ok();
        asking("all").run(&[PROBE]).fails(&["/etc/lists/l4t.csv"]);
    });
}

#[test]
fn the_csv_flags_make_a_spec_that_no_refresh_widens() {
    sandboxed(Sandbox::plain(), || {
        Node::on(Platform::JetPack6).install();
        let generate =
            |flags: &str| sh(&format!("nvidia-ctk cdi generate --mode=csv {flags}")).ok();
        let whole = generate("");
        assert_has(
            &whole,
            &[
                "/dev/v4l2-nvdec",
                "::/etc/vulkan/icd.d/nvidia_icd.json",
                "root=/usr/local/cuda/compat_orin",
            ],
        );
        let other =
            generate("--csv.ignore-pattern='**/*.json' --csv.compat-container-root=/opt/compat");
        assert!(
            !other.contains("icd.d/nvidia_icd.json") && other.contains("nvidia/nvidia_icd.json")
        );
        assert_has(&other, &["container-root=/opt/compat"]);

        write(
            "/srv/few.csv",
            "dev, nvmap\ndev, nvgpu/igpu0/ctrl\nlib, libcuda.so.1.1\n",
        );
        let search = format!("--library-search-path=/usr/lib/{TRIPLET}/nvidia");
        sh(GENERATE).ok();
        generate(&format!(
            "--csv.file=/srv/few.csv {search} --output=/etc/cdi/nvidia.yaml"
        ));
        sh(&format!(
            "NVIDIA_CTK_CDI_OUTPUT_FILE_PATH={NODE_SPEC} nvidia-ctk cdi generate"
        ))
        .ok();
        let report = asking("nvidia.com/gpu=all").probe(&[CUDA]);
        assert_eq!(
            Vec::from_iter(report.nodes.keys()),
            ["/dev/nvgpu/igpu0/ctrl", "/dev/nvmap"]
        );
        assert!(report.loads(CUDA));
    });
}

#[test]
fn requirements_are_enforced_and_a_newer_compat_library_wins() {
    for (platform, directory, arch) in [
        (Platform::JetPack5, None, "7.2"),
        (
            Platform::JetPack6,
            Some("/usr/local/cuda/compat_orin"),
            "8.7",
        ),
        (Platform::JetPack7, Some("/usr/local/cuda/compat"), "11.0"),
    ] {
        sandboxed(Sandbox::plain(), || {
            Node::on(platform).install();
            let needing = |what: &str| asking("all").env("NVIDIA_REQUIRE_CUDA", what).run(&[PROBE]);
            needing(&format!("cuda>=11.4,arch={arch}")).ok();
            needing("cuda>=13.2").fails(&["unsatisfied condition: cuda>=13.2"]);
            needing("arch=9.0").fails(&[&format!("arch {arch}")]);

            // The first is as CUDA 13.2 has it, with a comma too many.
            for (version, is_newer) in [(r#""13.2","#, true), (r#""11.4""#, false)] {
                let note = format!(r#"{{"format":1,"CUDA version":{version}}}"#);
                let compat = |image: Image, directory: &str| {
                    let library = Library::new("libcuda.so.1.1").identity(directory);
                    let section = ".note.cuda.fwd_compatibility";
                    image.library(
                        directory,
                        library.note(section, "NVIDIA Corporation", 1, note.as_bytes()),
                    )
                };
                let both = ["/usr/local/cuda/compat", "/usr/local/cuda/compat_orin"];
                for (route, bundle) in
                    bare_routes(&both.into_iter().fold(Image::debian(), compat), "all")
                {
                    let expected = directory.filter(|_| is_newer).unwrap_or_default();
                    assert_eq!(
                        bundle.probe(&[CUDA]).library(CUDA).identity,
                        expected,
                        "{route}"
                    );
                }
            }
        });
    }
}

#[test]
fn a_fatal_xid_keeps_thors_gpu_from_containers() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::on(Platform::JetPack7).install();
        let (routes, agent) = (bare_routes(&Image::debian(), "all"), Agent::start(FAST));
        agent.reaches(&[]);
        node.raise_xid(0, 79, None);
        agent.awaits_event("79");
        for (_, bundle) in routes {
            bundle.run(&[PROBE]).fails(&["fatal fault"]);
        }
    });
}

#[test]
fn the_display_controllers_troubles_are_not_the_gpus() {
    for platform in [Platform::JetPack6, Platform::JetPack7] {
        without_engines(Sandbox::plain(), || {
            let node = Node::on(platform).install();
            node.log_kernel("NVRM: GPU 0000:00:00.0: RmInitAdapter failed! (0x22:0x56:762)");
            let (routes, agent) = (bare_routes(&Image::debian(), "0"), Agent::start(FAST));
            assert_eq!(agent.reaches(&[])["devices"].as_array().unwrap().len(), 1);
            no_alarm(&doctor());
            for (route, bundle) in routes {
                assert_served(&bundle.probe(&[CUDA]), &node, route);
            }
        });
    }
}

#[test]
fn a_failure_of_cuda_is_reported_and_not_kept() {
    without_engines(Sandbox::plain(), || {
        let mut node = Node::on(Platform::JetPack6).install();
        let on_another = || {
            asking("all")
                .env("NVIDIA_REQUIRE_ARCH", "brand=nvidia,arch=9.0")
                .run(&[PROBE])
        };
        node.change(|node| node.gpus[0].cuda.fault = CudaFault::NoStart);
        sh("gpukit refresh").ok();
        let report = doctor();
        assert!(
            !report.succeeded() && report.stdout.contains("cuInit fails with error 802"),
            "{report:?}"
        );
        on_another().ok();
        let agent = Agent::start(FAST);
        let agent_reports_it = || agent.report().to_string().contains("cuInit fails");
        eventually("the agent reports it", agent_reports_it);

        node.change(|node| node.gpus[0].cuda.fault = CudaFault::None);
        eventually("the agent asks CUDA again", || !agent_reports_it());
        drop(agent);
        node.change(|node| node.gpus[0].cuda.fault = CudaFault::NoStart);
        sh("gpukit refresh").ok();
        node.change(|node| node.gpus[0].cuda.fault = CudaFault::None);
        on_another().fails(&["this node has driver 540.4.0, cuda 12.6, arch 8.7"]);
        assert_has(&sh("CUDA_VISIBLE_DEVICES= gpukit info").ok(), &["Orin"]);
    });
}

#[test]
fn a_board_with_an_ordinary_driver_is_an_ordinary_node() {
    sandboxed(Sandbox::plain(), || {
        write("/etc/nv_tegra_release", "# R36 (release)\n");
        let node = Node::default().with(|node| node.modules.clear()).install();
        assert_eq!(asking("1").probe(&[]).gpu_minors(), minors(&node, [1]));
        assert_eq!(info()["driver"]["platform"], "linux");
    });
}
