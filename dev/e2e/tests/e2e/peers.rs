//! The programs that users put on top of an engine, or use in its place.

use gpukit_e2e::*;

use crate::common::*;
use crate::install_fixture::{call, unpack_releases};

#[test]
fn every_service_of_the_manuals_compose_file_gets_its_gpus() {
    let sandbox = Sandbox::plain().suite(Part::Forky).systemd();
    sandboxed(sandbox.needs(Part::Compose), || {
        let node = Node::default().with_gpus(4).install();
        unpack_releases();
        let image = Engine::Docker.start().load(&Image::debian(), &[]);
        call("new", "gpukit install").ok();
        let file = first_yaml_in("docker-podman.md");
        write(
            "/srv/app/compose.yaml",
            file.replace(
                "image: ubuntu",
                &format!("image: {image}\n    network_mode: none"),
            ),
        );
        let compose = Part::Compose.directory().join("usr/bin/docker-compose");
        let services = [
            ("all", vec![0, 1, 2, 3]),
            ("two", vec![0, 1]),
            ("named", vec![1, 3]),
            ("runtime", vec![2]),
            ("cdi", vec![3]),
        ];
        for (service, gpus) in services {
            let arguments = [
                "-f",
                "/srv/app/compose.yaml",
                "run",
                "--rm",
                "-T",
                service,
                PROBE,
                "libcuda.so.1",
            ];
            let report = run(&compose, &arguments).report();
            assert_eq!(report.gpu_minors(), minors(&node, gpus), "{service}");
            assert!(report.loads("libcuda.so.1"), "{service}");
        }
    });
}

#[test]
fn apptainer_gets_its_gpus_from_the_installed_cli() {
    sandboxed(Sandbox::plain().needs(Part::Apptainer), || {
        let node = Node::default()
            .with_gpus(4)
            .with_layout(Layout::Debian)
            .install();
        unpack_releases();
        call("new", "gpukit install").ok();
        symlink(
            Part::Apptainer.directory().join("bin/apptainer"),
            "/usr/local/bin/apptainer",
        );
        write("/etc/localtime", "");
        let image = Image::debian().directory("/root");
        // A test machine may lack that capability, and Apptainer would ask for all.
        for flags in [
            "--writable-tmpfs --drop-caps CAP_SYS_RESOURCE",
            "--userns --writable",
        ] {
            let report = sh(&format!(
                "NVIDIA_VISIBLE_DEVICES=1,3 apptainer exec --contain --nv --nvccli {flags} {} {PROBE} libcuda.so.1",
                image.root().display()
            ))
            .report();
            let nodes = minors(&node, 0..4)
                .into_iter()
                .filter(|minor| report.opens(&format!("/dev/nvidia{minor}")));
            assert_eq!(Vec::from_iter(nodes), minors(&node, [1, 3]), "{flags}");
            assert_eq!(
                report.library("libcuda.so.1").identity,
                "libcuda.so.570.124.06"
            );
        }
        let said = call("new", "gpukit doctor --smoke").ok();
        assert_has(
            &said,
            &["apptainer --nvccli: gpukit's program", "asked as apptainer"],
        );
    });
}
