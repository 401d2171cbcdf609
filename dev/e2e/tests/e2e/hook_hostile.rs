//! An image is hostile. docs/hook.md lists the rules and the advisories behind them.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use gpukit_e2e::*;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::hook::{
    COMPAT, PROFILE, VERSION, assert_loads_driver, assert_unchanged, run_hook, snapshot, two_gpus,
    with_gpu,
};
use crate::hook_driver::with_compat;

const EVERYTHING: [&str; 6] = [
    "prepare-rootfs",
    "--host-driver-version=570.124.06",
    "--link=libcuda.so.570.124.06::/opt/driver/libcuda.so.1",
    "--folder=/opt/driver",
    "--cuda-compat-container-root=/usr/local/cuda/compat",
    "--update-application-profile",
];

/// An image in which the hook has cause for every kind of write.
fn busy_image() -> Image {
    let driver = Library::new(format!("libcuda.so.{VERSION}")).soname("libcuda.so.1");
    let image = with_compat(Image::debian(), "575.57.08", None)
        .library("/opt/driver", driver)
        .library("/usr/local/lib", Library::new("libcuda.so.1"))
        .file("/etc/ld.so.conf", "/usr/local/lib\n")
        .file(&format!("/lib/ld-musl-{ARCH}.so.1"), "");
    Library::new("libunlinked.so.1.0").write_into(image.path("/usr/local/lib"));
    let node = image.path("/dev/nvidia0");
    run("mknod", &[node.to_str().unwrap(), "c", "195", "0"]).ok();
    image
}

/// A directory of the host's, with things that the hook would change if it were led there.
fn bait() -> PathBuf {
    let directory = scratch("bait");
    for name in ["file", "ld.so.cache", "ld.so.conf", "00-compat-gpukit.conf"] {
        write(directory.join(name), "the host's\n");
    }
    write(directory.join("libcuda.so.550.1"), "");
    Library::new("libbait.so.1.0").write_into(&directory);
    directory
}

/// Each place that the hook writes to, and where in the bait an image could point it.
fn traps() -> Vec<(String, &'static str)> {
    let directories = [
        "/etc",
        "/etc/ld.so.conf.d",
        "/etc/nvidia",
        "/opt/driver",
        "/usr/lib64/vdpau",
        "/usr/local/lib",
        "/usr/lib/gpukit-driver",
    ];
    let files = [
        "/etc/ld.so.cache",
        "/etc/ld.so.conf",
        "/etc/ld.so.conf.d/00-nvcr-gpukit.conf",
        &format!("/etc/ld-musl-{ARCH}.path"),
        PROFILE,
    ];
    let trap = |target| move |path: &str| (path.to_owned(), target);
    let traps = [
        directories.map(trap("")),
        directories.map(trap("absent/directory")),
    ]
    .concat();
    [
        traps,
        [files.map(trap("file")), files.map(trap("absent"))].concat(),
    ]
    .concat()
}

fn plant(root: &Path, path: &str, target: &Path) {
    let link = root.join(&path[1..]);
    let _ = fs::remove_dir_all(&link);
    symlink(target, link);
}

#[test]
fn no_link_leads_a_write_out_of_the_root() {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        let (image, bait) = (busy_image(), bait());
        let before = snapshot(&bait);
        let climbing = Path::new(&"../".repeat(12)).join(bait.strip_prefix("/").unwrap());
        // As under an old kernel, or a seccomp profile that knows neither call.
        let old_kernel = [
            "strace",
            "-o/dev/null",
            "-einject=openat2,statx:error=ENOSYS",
        ];
        for (path, target) in traps() {
            for (wrapper, way) in [(&[][..], &bait), (&[], &climbing), (&old_kernel, &bait)] {
                let root = Bundle::new(&image).rootfs();
                plant(&root, &path, &way.join(target));
                run_hook(wrapper, &root, &EVERYTHING).ok();
                run_hook(wrapper, &root, &["chmod", "--mode=777", "--path", &path]).ok();
                assert_unchanged(&bait, &before);
                assert!(root.join("opt").exists());
                fs::remove_dir_all(root).unwrap();
            }
        }

        let soname = climbing.join("libescape.so.1");
        let library = Library::new("libescape.so.1.0").soname(soname.to_str().unwrap());
        library.write_into(image.path("/usr/local/lib"));
        let library = Library::new("libnvidia-escape.so.1.0").soname(soname.to_str().unwrap());
        library.write_into(image.path(COMPAT));
        assert_eq!(run_hook(&old_kernel, image.root(), &EVERYTHING).stderr, "");
        assert!(image.path("/usr/local/lib/libunlinked.so.1").exists());
        assert_unchanged(&bait, &before);
    });
}

#[test]
fn no_link_leads_a_write_into_a_volume_or_a_driver_file() {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        let node = two_gpus().install();
        let (image, bait) = (busy_image(), bait());
        let before = snapshot(&bait);
        let old_kernel = [
            "/usr/bin/strace",
            "-o/dev/null",
            "-einject=statx:error=ENOSYS",
        ];
        for (path, target) in traps() {
            let hook = ["/usr/bin/nvidia-cdi-hook"];
            let chmod = ["chmod", "--mode=777", "--path", &path];
            let bundle = (Bundle::new(&image).runtime("runc"))
                .device("/dev/nvidia0", 195, 0)
                .bind(&bait, "/volume", &["rw"])
                .hook("createContainer", &[&hook[..], &EVERYTHING].concat())
                .hook(
                    "createContainer",
                    &[&old_kernel[..], &hook, &EVERYTHING].concat(),
                )
                .hook("createContainer", &[&hook[..], &chmod].concat());
            plant(&bundle.rootfs(), &path, &Path::new("/volume").join(target));
            let outcome = bundle.run(&["true"]);
            // runc itself reads /etc/passwd, and may object to what /etc has become.
            assert!(outcome.succeeded() || path == "/etc", "{outcome:?}");
            assert_unchanged(&bait, &before);
        }

        let bundle = with_gpu(&Image::debian());
        let cuda = node.driver.library(&format!("libcuda.so.{VERSION}"));
        plant(&bundle.rootfs(), "/etc/ld.so.cache", &cuda);
        plant(&bundle.rootfs(), PROFILE, &cuda);
        assert_loads_driver(&bundle);
    });
}

#[test]
fn no_hard_link_carries_a_write_to_the_host() {
    sandboxed(Sandbox::plain(), || {
        let (image, bait) = (busy_image(), bait());
        let before = snapshot(&bait);
        for (path, _) in traps().iter().filter(|(_, target)| *target == "file") {
            write(image.path(path), "");
            fs::remove_file(image.path(path)).unwrap();
            fs::hard_link(bait.join("file"), image.path(path)).unwrap();
            run_hook(&[], image.root(), &["chmod", "--mode=777", "--path", path]).ok();
        }
        run_hook(&[], image.root(), &EVERYTHING).ok();
        assert!(read(image.path(PROFILE)).contains("EGLVisibleDGPUDevices"));
        assert_unchanged(&bait, &before);
    });
}

#[test]
fn no_mount_reaches_the_host_through_a_shared_volume() {
    sandboxed(Sandbox::plain(), || {
        let _node = two_gpus().install();
        let image = Image::debian();
        let etc = image.path("/etc");
        sh(&format!(
            "mount --bind {0} {0}; mount --make-shared {0}",
            etc.display()
        ))
        .ok();
        let before = (read("/proc/self/mountinfo"), snapshot(&etc));
        let mut bundle = with_gpu(&image).bind(&etc, "/etc", &["rw", "rshared"]);
        bundle.config["linux"]["rootfsPropagation"] = json!("rshared");
        bundle.run(&["true"]).ok();
        assert_unchanged(&etc, &before.1);
        assert_eq!(read("/proc/self/mountinfo"), before.0);
    });
}

#[test]
fn swapping_a_directory_for_a_link_meanwhile_leads_nothing_out() {
    sandboxed(Sandbox::plain(), || {
        let (image, bait) = (busy_image(), bait());
        let before = snapshot(&bait);
        let (etc, link) = (image.path("/etc"), image.path("/link"));
        symlink(&bait, &link);
        let done = AtomicBool::new(false);
        let outcomes: Vec<Outcome> = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    renameat_with(CWD, &etc, CWD, &link, RenameFlags::EXCHANGE).unwrap();
                }
            });
            let runs = (0..100).map(|round| {
                // A new library each time, so that there is always a cache to write.
                Library::new(format!("lib{round}.so")).write_into(image.path("/usr/lib"));
                run_hook(&[], image.root(), &EVERYTHING)
            });
            let outcomes = runs.collect();
            done.store(true, Ordering::Relaxed);
            outcomes
        });
        assert!(outcomes.iter().all(Outcome::succeeded));
        assert_unchanged(&bait, &before);
    });
}

#[test]
fn the_hook_runs_nothing_opens_no_device_and_names_no_path_in_the_image() {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        let image = busy_image().without("/etc/ld.so.cache");
        for path in [
            "/etc/ld.so.cache",
            "/usr/lib/libdevice.so.1",
            "/etc/ld.so.conf.d/d.conf",
        ] {
            run(
                "mknod",
                &[image.path(path).to_str().unwrap(), "c", "1", "5"],
            )
            .ok();
        }
        let image = image.link("/usr/lib/libzero.so.1", "../lib/libdevice.so.1");
        let trace = scratch("trace").join("calls");
        let strace = [
            "strace",
            "-fyy",
            "-s300",
            "-etrace=%file,%process,%network",
            "-o",
        ];
        let strace = [&strace[..], &[trace.to_str().unwrap()]].concat();
        let args = [&EVERYTHING[..], &["--ldconfig-path=/sbin/ldconfig"]].concat();
        run_hook(&strace, image.root(), &args).ok();

        let (trace, root) = (read(trace), image.root().to_str().unwrap());
        let count = |text: &str| trace.matches(text).count();
        assert_eq!(count("execve"), 1);
        assert_eq!(count("clone") + count("fork") + count("socket"), 0);
        // A static glibc reads the link as it starts, and opens nothing by it.
        assert_eq!(count("/proc/self/exe"), count("readlink(\"/proc/self/exe"));
        assert_eq!(count(&format!("\"{root}")), 1, "only the root is named");
        assert!(count("renameat") > 5 && count("<char 1:5>") > 0);
        let is_relative = |line: &&str| {
            line.contains(&format!("<{root}")) && !line.contains(&format!("\"{root}"))
        };
        for line in trace.lines().filter(is_relative) {
            let name = line.rsplit('"').nth(1).unwrap_or_default();
            assert!(!name.contains('/') || line.contains("readlinkat"), "{line}");
            if line.contains("openat(") {
                let is_safe = ["O_NOFOLLOW", "O_EXCL", "\".\""];
                assert!(is_safe.iter().any(|sign| line.contains(sign)), "{line}");
                assert!(!line.contains("<char") || line.contains("O_PATH"), "{line}");
            }
        }
    });
}

#[test]
fn an_image_chooses_no_mount_and_no_variable_of_the_hook() {
    sandboxed(Sandbox::plain(), || {
        let _node = two_gpus().install();
        let bait = bait();
        let before = snapshot(&bait);
        let mounts = "cut -d' ' -f4-6 /proc/self/mountinfo | tail -n +2";
        let plain = with_gpu(&Image::debian()).sh(mounts).ok();
        assert!(!plain.contains("ldconfig") && !plain.contains("gpukit-runtime"));
        let programs: Vec<_> = plain.lines().filter(|l| l.contains("/bin/")).collect();
        assert!(!programs.is_empty() && programs.iter().all(|line| line.contains(" ro,")));

        let image = with_compat(Image::debian(), "575.57.08", Some(&[570]))
            .link(&format!("{COMPAT}/libnvidia-x.so.575.57.08"), "/")
            .link(
                &format!("{COMPAT}/libnvidia-y.so.575.57.08"),
                bait.to_str().unwrap(),
            );
        let bundle = (with_gpu(&image).env("LD_DEBUG", "libs"))
            .env("LD_DEBUG_OUTPUT", bait.join("leak").to_str().unwrap());
        assert_eq!(bundle.sh(mounts).ok(), plain);
        assert_unchanged(&bait, &before);
        let hook = &bundle.saved_config()["hooks"]["createContainer"][0];
        assert!(hook["env"].as_array().is_some_and(|env| !env.is_empty()));
    });
}
