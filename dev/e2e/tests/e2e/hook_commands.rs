//! The subcommands of NVIDIA's `nvidia-cdi-hook`, which other programs' CDI specs call.

use std::fs;
use std::process::Command;

use gpukit_e2e::*;

use crate::hook::{PROFILE, VERSION, assert_loads, run_hook, two_gpus};
use crate::hook_driver::{assert_cuda_is, compat_first, with_compat};

const HOOK: &str = "/usr/bin/nvidia-cdi-hook";

/// The mounts, nodes and separate hooks that NVIDIA's specs give a container.
fn as_nvidia_specs_do(node: &Node, image: &Image, program: &[&str]) -> Bundle {
    let mut bundle = (Bundle::new(image).runtime("runc").node_proc())
        .device("/dev/nvidia2", 195, 2)
        .device("/dev/nvidia5", 195, 5)
        .device("/dev/nvidia70", 195, 70)
        .device("/dev/nvidiactl", 195, 255);
    for name in ["libcuda", "libnvidia-ptxjitcompiler"] {
        let file = node.driver.library(&format!("{name}.so.{VERSION}"));
        bundle = bundle.bind(&file, file.to_str().unwrap(), &["ro"]);
    }
    for line in [
        "create-symlinks --link libcuda.so.1::/usr/lib64/libcuda.so --link ../a::/dev/dri/by-path/b",
        &format!("enable-cuda-compat --host-driver-version={VERSION}"),
        "update-ldcache --ldconfig-path /absent --folder /usr/lib64",
        "update-ldcache --folder /opt/vendor",
        "disable-device-node-modification",
        "update-application-profile",
        "chmod --mode 750 --path /dev/dri --path /absent",
    ] {
        let line = [program, &line.split(' ').collect::<Vec<_>>()].concat();
        bundle = bundle.hook("createContainer", &line);
    }
    bundle
}

#[test]
fn nvidias_hooks_work_one_after_another() {
    sandboxed(Sandbox::plain(), || {
        let node = two_gpus().install();
        let host = &format!("libcuda.so.{VERSION}");
        let compat = |version| with_compat(Image::debian(), version, None);
        let baked = Library::new("libcuda.so.999.1").soname("libcuda.so.1");
        for (image, winner) in [
            (compat("575.57.08"), "compat"),
            (compat("570.200.01"), host),
            (compat_first(compat("560.35.03")), host),
            (compat("560.35.03").library("/usr/lib64", baked), host),
        ] {
            assert_cuda_is(&as_nvidia_specs_do(&node, &image, &[HOOK]), winner);
        }

        let image = compat("575.57.08").library("/opt/vendor", Library::new("libvendor.so.1.0"));
        let bundle = as_nvidia_specs_do(&node, &image, &[HOOK]);
        let read_only = as_nvidia_specs_do(&node, &image, &[HOOK]);
        let read_only = read_only.bind(image.path("/etc"), "/etc", &["ro"]);
        let expected = [
            ("libcuda.so.1", "compat"),
            ("libvendor.so.1", "libvendor.so.1.0"),
        ];
        assert_loads(&read_only, false, &expected);
        assert_loads(&bundle, true, &expected);

        let bundle = as_nvidia_specs_do(&node, &image, &["/usr/bin/nvidia-ctk", "hook"]);
        let script = format!(
            "readlink /dev/dri/by-path/b; stat -c %a /dev/dri; \
             grep ModifyDeviceFiles /proc/driver/nvidia/params; cat {PROFILE}"
        );
        let profile = r#"{"profiles":[{"name":"_container_","settings":["EGLVisibleDGPUDevices",0x24]}],"rules":[{"pattern":[],"profile":"_container_"}]}"#;
        let expected = format!("../a\n750\nModifyDeviceFiles: 0\n{profile}");
        assert_eq!(bundle.sh(&script).ok(), expected);
    });
}

#[test]
fn the_command_line_answers_as_nvidias_does() {
    sandboxed(Sandbox::plain(), || {
        for args in [&["new-hook", "--new-flag"][..], &["--new", "new-hook"], &[]] {
            let outcome = run(HOOK, args);
            assert_eq!(outcome.ok(), "");
            assert!(outcome.stderr.contains("nothing was done"), "{outcome:?}");
        }
        let quiet = Outcome::of(
            Command::new(HOOK)
                .arg("new")
                .env("NVIDIA_CDI_QUIET", "true"),
        );
        assert_eq!((quiet.code, &*quiet.stderr), (Some(0), ""));
        assert_eq!(run(HOOK, &["noop"]).ok(), "");
        assert_eq!(run(HOOK, &["enable-cuda-compat"]).ok(), "");
        assert!(run(HOOK, &["chmod", "--help"]).ok().contains("--mode"));
        assert!(run(HOOK, &["--version"]).ok().contains("version 1.20.0"));
        run(HOOK, &["noop", "--new"]).fails(&["--new", "To fix"]);
        run(HOOK, &["create-symlinks"]).fails(&["container's state", "--container-spec"]);
        run_hook(&[], "/".as_ref(), &["update-ldcache"]).fails(&["is the host's"]);

        let bundle = Bundle::new(&Image::distroless());
        let state = bundle.directory().join("state.json");
        write(&state, json!({"bundle": bundle.directory()}).to_string());
        let state = state.to_str().unwrap();
        let args = [
            "create-symlinks",
            "-link=a::/b,c::/probe",
            "--container-spec",
            state,
        ];
        run(HOOK, &args).fails(&["config.json", "To fix"]);
        bundle.save(&[]);
        run(HOOK, &args).ok();
        for (link, target) in [("b", "a"), ("probe", "c")] {
            let found = fs::read_link(bundle.rootfs().join(link)).unwrap();
            assert_eq!(found.to_str(), Some(target));
        }
    });
}
