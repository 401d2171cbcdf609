//! The archive on the simulated node, where all but the CUDA kernels can run.

use std::path::Path;

use gpukit_dist::{hardware, licences};
use gpukit_e2e::*;

#[test]
fn the_archive_tries_each_route_and_leaves_only_an_anonymous_record() {
    sandboxed(Sandbox::plain().needs(Part::Conda), || {
        let node = Node::default().with_gpus(2).with_mig(0, &[3, 2]).install();
        let runner = env!("CARGO_BIN_EXE_gpukit-hardware");
        sh(&format!(
            "mkdir -p /srv/built; cd /srv/built; strip -o runner '{runner}'
            for name in gpukit gpukit-runtime; do strip -o $name /usr/bin/$name; done
            rm /usr/bin/gpukit* /usr/bin/nvidia-c* /usr/local/bin/runc"
        ))
        .ok();
        let sources = hardware::Sources {
            programs: Path::new("/srv/built"),
            runner: Path::new("/srv/built/runner"),
            runc: &Part::Conda.directory(),
            licences: licences::LEFT_OUT,
        };
        hardware::archive(&sources, Path::new("/srv")).unwrap();
        // The machine's own set-up must neither count nor change.
        write("/etc/nvidia-container-runtime/config.toml", "[damaged");
        write_program(
            "/usr/bin/nvidia-smi",
            "#!/bin/sh\necho '  Serial Number : 1654321'\n",
        );
        let files =
            || sh("find /etc /run /var/lib /var/log /usr/local/sbin -printf '%p %T@\\n'").ok();
        let before = files();

        let table =
            sh("cd /srv; tar -xf gpukit-hardware.tar.gz; gpukit-hardware/bin/gpukit-hardware").ok();
        assert_eq!(
            table.matches("| Could not run: libcuda loads").count(),
            5,
            "{table}"
        );
        for row in [
            "| Discovery | 2 × NVIDIA A100",
            "smoke` | No warning or failure |",
            "| Ready, with 4 of 4 devices healthy",
            " ms with a GPU by the shim",
        ] {
            assert!(table.contains(row), "{row} is not in {table}");
        }
        assert!(files() == before);
        let record = sh("cat /srv/gpukit-record/*").ok();
        for kept in [
            "ModifyDeviceFiles",
            "libcuda.so.570",
            "/dev/nvidiactl 195:255",
            "Serial Number",
            "GPU-00000000-0000-",
        ] {
            assert!(record.contains(kept), "{kept}");
        }
        for gone in ["1654321", &node.gpus[0].uuid, &node.gpus[1].uuid] {
            assert!(!record.contains(gone), "{gone}");
        }
    });
}
