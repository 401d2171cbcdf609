//! The hook on the many kinds of image and root, through the shim and a real runtime. The other
//! `hook_*` files share its helpers.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpukit_e2e::*;

pub(crate) const VERSION: &str = "570.124.06";
pub(crate) const COMPAT: &str = "/usr/local/cuda-12.9/compat";
pub(crate) const PROFILE: &str = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf";
/// One name of each kind: a SONAME, a name for linking, and a file that is its own SONAME.
const DRIVER_NAMES: [(&str, &str); 4] = [
    ("libcuda.so.1", "libcuda.so.570.124.06"),
    ("libcuda.so", "libcuda.so.570.124.06"),
    ("libnvidia-tls.so.570.124.06", "libnvidia-tls.so.570.124.06"),
    ("libnvidia-egl-gbm.so.1", "libnvidia-egl-gbm.so.1.1.2"),
];

pub(crate) fn two_gpus() -> Node {
    Node::default().with_gpus(2).with_version(VERSION)
}

pub(crate) fn with_gpu(image: &Image) -> Bundle {
    Bundle::new(image).gpus("0")
}

/// Runs the hook on a root that is no container's, behind a program such as strace if given.
pub(crate) fn run_hook(wrapper: &[&str], root: &Path, args: &[&str]) -> Outcome {
    let line = [wrapper, &["nvidia-cdi-hook"], args].concat();
    let state = json!({"root": root}).to_string();
    Outcome::with_input(Command::new(line[0]).args(&line[1..]), &state)
}

/// Asserts which copy of each library the container loads, now or after running ldconfig.
#[track_caller]
pub(crate) fn assert_loads(bundle: &Bundle, ldconfig: bool, expected: &[(&str, &str)]) -> Report {
    let names: Vec<&str> = expected.iter().map(|(name, _)| *name).collect();
    let report = if ldconfig {
        let script = format!("/sbin/ldconfig; {PROBE} {}", names.join(" "));
        bundle.sh(&script).report()
    } else {
        bundle.probe(&names)
    };
    for (name, identity) in expected {
        let loaded = &report.library(name).identity;
        assert_eq!(loaded, identity, "{name}, ldconfig run: {ldconfig}");
    }
    report
}

#[track_caller]
pub(crate) fn assert_loads_driver(bundle: &Bundle) -> Report {
    assert_loads(bundle, false, &DRIVER_NAMES)
}

/// Everything beneath a directory: mode, and content or link target.
pub(crate) fn snapshot(directory: &Path) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let metadata = path.symlink_metadata().unwrap();
        let content = match fs::read_link(&path) {
            Ok(target) => target.into_os_string().into_encoded_bytes(),
            Err(_) if metadata.is_file() => fs::read(&path).unwrap(),
            Err(_) => Vec::new(),
        };
        if metadata.is_dir() {
            all.extend(snapshot(&path));
        }
        all.insert(path, (metadata.mode(), content));
    }
    all
}

#[track_caller]
pub(crate) fn assert_unchanged(directory: &Path, before: &BTreeMap<PathBuf, (u32, Vec<u8>)>) {
    let after = snapshot(directory);
    let mut changed: Vec<_> = before.keys().chain(after.keys()).collect();
    changed.retain(|path| before.get(*path) != after.get(*path));
    assert!(changed.is_empty(), "changed: {changed:?}");
}

fn own_library() -> Library {
    Library::new("libown.so.3.1")
}

const OWN: [(&str, &str); 1] = [("libown.so.3", "libown.so.3.1")];

#[test]
fn every_kind_of_image_finds_the_driver_and_keeps_its_own_libraries() {
    for layout in [Layout::Lib64, Layout::Multiarch] {
        sandboxed(Sandbox::plain().needs(Part::Musl), || {
            let _node = two_gpus().with_layout(layout).install();
            let added = |image: Image| image.library("/usr/lib", own_library());
            let with_path_file = Image::musl()
                .library("/opt/lib", own_library())
                .file(&format!("/etc/ld-musl-{ARCH}.path"), "/lib:/opt/lib");
            let images = [
                Image::debian().library("/usr/local/lib", own_library()),
                Image::rhel().library("/usr/lib64", own_library()),
                added(Image::distroless()),
                added(Image::distroless().without("/etc")),
                Image::musl().library("/usr/local/lib", own_library()),
                with_path_file,
            ];
            for program in ["/sbin/ldconfig", "/sbin/ldconfig.real"] {
                write_program(program, "#!/bin/sh\nexit 1\n");
            }
            for image in images {
                let bundle = with_gpu(&image);
                assert_eq!(assert_loads_driver(&bundle).stderr, "");
                assert_loads(&bundle, false, &OWN);
            }
        });
    }
}

#[test]
fn entries_that_only_the_images_cache_has_stay_and_keep_winning() {
    sandboxed(Sandbox::plain(), || {
        let _node = two_gpus().install();
        let image = Image::debian()
            .library("/opt/lib", own_library())
            .library("/opt/lib", Library::new("libgone.so.1"))
            .library("/usr/lib", own_library().identity("the system's"))
            .library("/usr/lib", Library::new("libgone.so.1").identity("left"))
            .file("/etc/ld.so.conf.d/once.conf", "/opt/lib\n")
            .run_ldconfig()
            .without("/etc/ld.so.conf.d/once.conf")
            .without("/opt/lib/libgone.so.1");
        let bundle = with_gpu(&image);
        assert_loads_driver(&bundle);
        assert_loads(&bundle, false, &[OWN[0], ("libgone.so.1", "left")]);
    });
}

#[test]
fn containers_that_start_at_once_on_one_root_all_find_the_driver() {
    sandboxed(Sandbox::plain(), || {
        let _node = two_gpus().install();
        let baked = Library::new("libcuda.so.1");
        let image = Image::debian().library("/usr/local/lib", baked);
        let bundles = [(); 8].map(|()| {
            let mut bundle = with_gpu(&Image::distroless());
            bundle.config["root"]["path"] = json!(image.root());
            bundle
        });
        std::thread::scope(|scope| {
            for bundle in &bundles {
                scope.spawn(|| assert_eq!(assert_loads_driver(bundle).stderr, ""));
            }
        });
    });
}

#[test]
fn a_damaged_or_special_cache_or_configuration_is_survived() {
    sandboxed(Sandbox::plain(), || {
        let _node = two_gpus().install();
        let image = Image::debian().library("/usr/lib", own_library());
        for file in ["etc/ld.so.cache", "etc/ld.so.conf"] {
            for damage in [
                "truncate -s 30 $f",
                "truncate -s 1T $f",
                "head -c 5000 /bin/sh >$f",
                "rm $f; mkfifo $f",
                "rm $f; mknod $f c 1 5",
                "rm $f; mkdir $f",
                "ln -sf /$f $f",
                "ln -sf /dev/zero $f",
            ] {
                println!("{file}: {damage}");
                let bundle = with_gpu(&image);
                let root = bundle.rootfs();
                sh(&format!("cd {}; f={file}; {damage}", root.display())).ok();
                assert_loads(&bundle, false, &[OWN[0], DRIVER_NAMES[0]]);
            }
        }
    });
}

fn read_only_roots(runtime: &str) {
    let _node = two_gpus().install();
    let through = |image: &Image| {
        let config = format!("[nvidia-container-runtime]\nruntimes = [{runtime:?}]\n");
        write("/etc/nvidia-container-runtime/config.toml", config);
        with_gpu(image)
    };
    let image = Image::debian().library("/usr/local/lib", own_library());

    let bundle = through(&image).read_only();
    assert_loads_driver(&bundle);
    bundle.sh("! touch /etc/new").ok();
    assert!(Path::new("/run").join(runtime).is_dir(), "{runtime} ran it");

    let empty = scratch("empty");
    let bundle = through(&image).bind(&empty, "/etc/nvidia", &["ro"]);
    let log = bundle.directory().join("log.json");
    let bundle = bundle.runtime_flags(&["--log", log.to_str().unwrap(), "--log-format", "json"]);
    assert_eq!(assert_loads_driver(&bundle).stderr, "");
    let log = read(log);
    let warning: Value = log
        .lines()
        .find(|l| l.contains("gpukit"))
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(warning["level"], "warning");
    assert!(warning["msg"].as_str().unwrap().contains("/etc/nvidia"));

    // With a cache to mount over, with none, and with musl's path file missing.
    for image in [image, Image::distroless(), Image::musl()] {
        let hosts = scratch("hosts").join("hosts");
        write(&hosts, "mounted");
        let image = (image.file("/etc/hosts", "").file("/etc/ssl/cert", "kept"))
            .link("/etc/relative", "../etc/ssl/cert");
        let etc = image.path("/etc");
        let before = snapshot(&etc);
        let bundle = (through(&image).bind(&etc, "/etc", &["ro"])).bind(&hosts, "/etc/hosts", &[]);
        assert_loads_driver(&bundle);
        assert_unchanged(&etc, &before);
        if image.path("/bin/sh").is_symlink() {
            let script = "cat /etc/hosts /etc/relative; ! touch /etc/new; ! touch /etc/ld.so.cache";
            assert_eq!(bundle.sh(script).ok(), "mountedkept");
        }
    }
}

#[test]
fn read_only_roots_and_directories_still_find_the_driver() {
    let sandbox = Sandbox::plain().needs(Part::Musl);
    sandboxed(sandbox.clone(), || read_only_roots("runc"));
    sandboxed(sandbox.clone().runc(Part::Conda), || {
        read_only_roots("runc")
    });
    sandboxed(sandbox.podman().cgroup_v2(), || read_only_roots("crun"));
}

#[test]
fn the_cache_stands_in_for_links_in_a_read_only_library_directory() {
    sandboxed(Sandbox::plain().needs(Part::Musl), || {
        let node = two_gpus().install();
        let volume = scratch("libraries");
        let file = format!("libcuda.so.{VERSION}");
        fs::copy(node.driver.library(&file), volume.join(&file)).unwrap();
        Library::new("libcuda.so.1").write_into(&volume);
        let hook = [
            "/usr/bin/nvidia-cdi-hook",
            "prepare-rootfs",
            &format!("--host-driver-version={VERSION}"),
            &format!("--link={file}::/opt/driver/libcuda.so.1"),
            "--link=libcuda.so.1::/opt/driver/libcuda.so",
            "--folder=/opt/driver",
        ];
        for (image, ldconfig) in [
            (Image::debian().with_ldconfig(), true),
            (Image::musl(), false),
        ] {
            let bundle = (Bundle::new(&image).runtime("runc"))
                .bind(&volume, "/opt/driver", &["ro"])
                .hook("createContainer", &hook);
            assert_loads(&bundle, false, &DRIVER_NAMES[..2]);
            assert_loads(&bundle, ldconfig, &DRIVER_NAMES[..2]);
        }
    });
}

#[test]
fn a_root_on_a_read_only_mount_still_finds_the_driver() {
    sandboxed(Sandbox::plain().needs(Part::Musl), || {
        let _node = two_gpus().install();
        for image in [Image::debian(), Image::distroless(), Image::musl()] {
            let bundle = with_gpu(&image).read_only();
            let root = bundle.rootfs();
            sh(&format!("mount -o bind,ro {0} {0}", root.display())).ok();
            assert_loads_driver(&bundle);
        }
    });
}

#[test]
fn unprivileged_users_find_the_driver_whatever_the_umask() {
    sandboxed(Sandbox::plain(), || {
        let node = two_gpus().install();
        let profile = format!("\"EGLVisibleDGPUDevices\",{:#x}]", 1 << node.gpus[0].minor);
        let image = Image::debian().without("/etc/ld.so.conf.d");

        let mapped = with_gpu(&image).user_namespace().user(1000, 1000);
        assert_loads_driver(&mapped);
        assert!(mapped.run(&["cat", PROFILE]).ok().contains(&profile));

        // The image stays the host root's, so the container's root can write none of it.
        let foreign = with_gpu(&image).user_namespace();
        assert_loads_driver(&foreign);
        let etc = foreign.rootfs().join("etc");
        fs::copy(image.path("/etc/ld.so.cache"), etc.join("ld.so.cache")).unwrap();
        run("chown", &["-R", "0:0", etc.to_str().unwrap()]).ok();
        assert_loads_driver(&foreign);

        let root = Image::distroless().without("/etc");
        let strict = ["sh", "-c", "umask 077; exec \"$@\"", "sh"];
        let args = ["prepare-rootfs", "--link=x::/a/b/c", "--folder=/a/b"];
        run_hook(&strict, root.root(), &args).ok();
        let modes = "stat -c %a a a/b etc etc/ld.so.cache etc/ld.so.conf etc/ld.so.conf.d/*";
        let modes = sh(&format!("cd {}; {modes}", root.root().display())).ok();
        assert_eq!(modes, "755\n755\n755\n644\n644\n644");
    });
}

#[test]
fn the_container_sees_that_it_may_make_no_device_nodes() {
    sandboxed(Sandbox::plain(), || {
        let _node = two_gpus().install();
        let params = "/proc/driver/nvidia/params";
        let hosts = read(params);
        let frozen = hosts.replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0");
        assert_ne!(frozen, hosts);

        let plain = with_gpu(&Image::debian()).node_proc().user(1000, 1000);
        let mut on_hosts_dev = with_gpu(&Image::debian()).node_proc();
        on_hosts_dev.config["mounts"][1] =
            json!({"destination": "/dev", "type": "bind", "source": "/dev", "options": ["rbind"]});
        for bundle in [plain, on_hosts_dev] {
            assert_eq!(bundle.run(&["cat", params]).ok(), frozen.trim_end());
            assert_eq!(bundle.sh("! ls -d /.gpukit*").ok(), "");
        }
        assert_eq!(read(params), hosts);
        assert!(!Path::new("/dev/.gpukit").exists());
    });
}
