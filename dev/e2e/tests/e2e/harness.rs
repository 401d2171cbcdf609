//! The harness itself, with no product: what the probe reports can be trusted.

use gpukit_e2e::*;

fn bare() -> Sandbox {
    Sandbox::plain().without_product()
}

#[test]
fn nothing_outlives_a_sandbox() {
    let paths = [
        "/gpukit-e2e-mark",
        "/etc/gpukit-e2e-mark",
        "/home/gpukit-e2e-mark",
        "/run/gpukit-e2e-mark",
    ];
    sandboxed(Sandbox::plain(), || {
        paths.iter().for_each(|path| write(path, "x"));
        assert_eq!(sh("readlink /usr/bin/nvidia-ctk").ok(), "gpukit");
    });
    for path in paths {
        assert!(!std::path::Path::new(path).exists(), "{path}");
    }
}

#[test]
fn a_failed_read_reaches_the_product_and_no_other_program() {
    sandboxed(Sandbox::plain(), || {
        let config = crate::common::CONFIG;
        write(config, "disable-require = true\n");
        let mut errors = Vec::new();
        let (runs, last) = at_each_read(
            |read| read.path.as_os_str() == config,
            || {},
            || sh(&format!("cat {config}; nvidia-ctk config")),
            |_, outcome| {
                assert_eq!(outcome.stdout, "disable-require = true\n");
                errors.push(outcome.fails(&[config]));
            },
        );
        last.ok();
        assert!(runs > 3);
        for (error, number) in errors.iter().zip([5, 13, 24, 5]) {
            assert!(error.contains(&format!("(os error {number})")), "{error}");
        }
    });
}

#[test]
fn the_probe_tells_allowed_devices_from_denied_ones() {
    let cases = [
        (bare(), "runc"),
        (bare().cgroup_v2().runc(Part::Bookworm), "runc"),
        (bare().runc(Part::Conda), "runc"),
        (bare().cgroup_v2().needs(Part::Crun), "crun"),
    ];
    for (sandbox, runtime) in cases {
        sandboxed(sandbox, || {
            let _node = Node::default().install();
            let bundle = || {
                Bundle::new(&Image::debian())
                    .runtime(runtime)
                    .device("/dev/nvidia3", 195, 3)
            };

            let report = bundle().env("A", "b=c").probe(&["510:0"]);
            assert_eq!(report.gpu_minors(), [3]);
            assert_eq!(report.devices["195:3"], Access::Allowed);
            assert_eq!(report.devices["195:2"], Access::Denied);
            assert_eq!(report.devices["510:0"], Access::Denied);
            assert_eq!(report.env["A"], "b=c");

            let without_rule = bundle()
                .bind("/dev/nvidia1", "/dev/nvidia1", &[])
                .probe(&[]);
            assert_eq!(without_rule.nodes["/dev/nvidia1"], Access::Denied);

            assert_eq!(bundle().user_namespace().probe(&[]).gpu_minors(), [3]);
            assert_eq!(
                bundle()
                    .user(1000, 1000)
                    .read_only()
                    .start()
                    .probe(&[])
                    .gpu_minors(),
                [3]
            );
            let params = bundle()
                .node_proc()
                .sh("grep Modify /proc/driver/nvidia/params")
                .ok();
            assert_eq!(params, "ModifyDeviceFiles: 1");
        });
    }
}

#[test]
fn each_image_searches_for_libraries_as_its_system_does() {
    sandboxed(bare().needs(Part::Musl), || {
        let multiarch = format!("/usr/lib/{TRIPLET}");
        let images = [
            (Image::debian(), multiarch.as_str()),
            (Image::distroless(), &multiarch),
            (Image::rhel(), "/usr/lib64"),
            (Image::musl(), "/usr/local/lib"),
        ];
        for (mut image, searched) in images {
            for directory in [&multiarch, "/usr/lib64", "/usr/local/lib"] {
                image = image.library(directory, Library::new("libone.so.1.2").identity(directory));
            }
            image = image.library("/opt", Library::new("libtwo.so.2"));
            image = image.library(searched, Library::new("libthree.so.3").needs("libtwo.so.2"));
            let report = Bundle::new(&image).runtime("runc").probe(&[
                "libone.so.1",
                "libtwo.so.2",
                "libthree.so.3",
            ]);
            let expected = Loaded {
                path: format!("{searched}/libone.so.1.2"),
                identity: searched.into(),
            };
            assert_eq!(report.library("libone.so.1"), &expected);
            assert!(!report.loads("libtwo.so.2") && !report.loads("libthree.so.3"));
        }
    });
}

#[test]
fn ldconfig_accepts_generated_libraries() {
    sandboxed(bare(), || {
        for image in [Image::debian(), Image::rhel()] {
            let image = image
                .with_ldconfig()
                .file("/etc/ld.so.conf.d/opt.conf", "/opt/64\n/opt/32\n");
            let library = Library::new("libone.so.1.2").note(".note.test", "test", 1, b"{}");
            library.write_into(image.path("/opt/64"));
            library.i386().write_into(image.path("/opt/32"));
            let bundle = Bundle::new(&image).runtime("runc");
            assert!(!bundle.probe(&["libone.so.1"]).loads("libone.so.1"));
            let listed = bundle.sh("ldconfig; ldconfig -p").ok();
            assert!(listed.contains("=> /opt/64/libone.so.1"), "{listed}");
            assert_eq!(
                listed.contains("=> /opt/32/libone.so.1"),
                cfg!(target_arch = "x86_64"),
                "{listed}"
            );
            assert_eq!(
                bundle.probe(&["libone.so.1"]).library("libone.so.1").path,
                "/opt/64/libone.so.1.2"
            );
        }
    });
}

#[test]
fn each_engine_restarts_and_runs_the_probe() {
    let cases = [
        (bare().suite(Part::Forky).systemd(), Engine::Docker),
        (bare().suite(Part::Bookworm), Engine::Containerd),
        (bare().podman(), Engine::Podman),
    ];
    for (sandbox, engine) in cases {
        sandboxed(sandbox, || {
            let _node = Node::default().install();
            let image = engine.start().load(&Image::debian(), &["BAKED=in"]);
            let report = engine
                .start()
                .probe(&["--device", "/dev/nvidia5"], &image, &[]);
            assert_eq!(report.gpu_minors(), [5]);
            assert_eq!(report.devices["195:4"], Access::Denied);
            assert_eq!(report.env["BAKED"], "in");
        });
    }
}
