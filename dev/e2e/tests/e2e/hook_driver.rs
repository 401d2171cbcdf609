//! Which copy of a driver library wins: the host's, a baked-in one, or cuda-compat's.

use gpukit_e2e::*;

use crate::hook::{COMPAT, VERSION, assert_loads, assert_unchanged, snapshot, two_gpus, with_gpu};

const HOST_CUDA: &str = "libcuda.so.570.124.06";

fn cuda(version: &str) -> Library {
    Library::new(format!("libcuda.so.{version}")).soname("libcuda.so.1")
}

/// As NVIDIA's images have it. `drivers` are the branches that the library's note supports.
pub(crate) fn with_compat(image: Image, version: &str, drivers: Option<&[u32]>) -> Image {
    let note = json!({"format": 1, "CUDA version": "12.9", "driver": drivers, "device": [1]});
    let (section, note) = (".note.cuda.fwd_compatibility", note.to_string());
    let library = match drivers {
        Some(_) => cuda(version).note(section, "NVIDIA Corporation", 0, note.as_bytes()),
        None => cuda(version),
    };
    (image.library(COMPAT, library.identity("compat")))
        .link(&format!("{COMPAT}/libcuda.so"), "libcuda.so.1")
        .link("/etc/alternatives/cuda", "/usr/local/cuda-12.9")
        .link("/usr/local/cuda", "/etc/alternatives/cuda")
        .with_ldconfig()
}

pub(crate) fn compat_first(image: Image) -> Image {
    (image.file(
        "/etc/ld.so.conf.d/00-cuda-compat.conf",
        format!("{COMPAT}\n"),
    ))
    .run_ldconfig()
}

#[track_caller]
pub(crate) fn assert_cuda_is(bundle: &Bundle, identity: &str) {
    let ml = (
        "libnvidia-ptxjitcompiler.so.1",
        "libnvidia-ptxjitcompiler.so.570.124.06",
    );
    for ldconfig in [false, true] {
        assert_loads(bundle, ldconfig, &[("libcuda.so.1", identity), ml]);
        assert_loads(bundle, ldconfig, &[("libcuda.so", identity)]);
    }
}

#[test]
fn the_host_driver_beats_files_baked_into_the_image() {
    for layout in [Layout::Lib64, Layout::Multiarch] {
        sandboxed(Sandbox::plain().needs(Part::Musl), || {
            let _node = two_gpus().with_layout(layout).install();
            let same = &layout.library_directory(VERSION);
            let plain_file = || Library::new("libcuda.so.1");
            let hwcaps = "/usr/local/lib/glibc-hwcaps/x86-64-v2";
            for (directory, baked) in [
                (&same[..], plain_file()),
                (same, cuda("470.1.2")),
                (same, cuda("999.1.2")),
                (same, cuda(VERSION).identity("baked")),
                ("/usr/local/lib", plain_file()),
                ("/usr/local/lib", cuda("999.1.2")),
                ("/usr/local/lib", cuda(VERSION).identity("baked")),
            ] {
                println!("{directory}/{}", baked.file_name());
                let image = Image::debian().library(directory, baked).with_ldconfig();
                assert_cuda_is(&with_gpu(&image.run_ldconfig()), HOST_CUDA);
            }

            let ml = Library::new("libnvidia-ml.so.1").identity("baked");
            let bundle = with_gpu(&Image::debian().library(same, ml).run_ldconfig());
            let link = bundle.run(&["readlink", &format!("{same}/libnvidia-ml.so.1")]);
            assert_eq!(link.ok(), format!("libnvidia-ml.so.{VERSION}"));

            let tuned = Image::debian()
                .library(hwcaps, cuda("999.1.2"))
                .run_ldconfig();
            for image in [tuned, Image::musl().library("/lib", cuda("999.1.2"))] {
                assert_loads(&with_gpu(&image), false, &[("libcuda.so.1", HOST_CUDA)]);
            }
        });
    }
}

#[test]
fn the_drivers_directory_changes_no_other_winner() {
    sandboxed(Sandbox::plain(), || {
        let _node = two_gpus().install();
        let copy = |identity| Library::new("libown.so.3.1").identity(identity);
        // Searched before the driver's directory, and in a directory that was not searched at all.
        for (image, first) in [(Image::rhel(), "/opt/lib"), (Image::debian(), "/usr/lib")] {
            let image = image
                .library(first, copy("first"))
                .library("/usr/lib64", copy("beside the driver"))
                .library("/opt/lib", cuda("999.1.2"))
                .file("/etc/ld.so.conf", "/opt/lib\n")
                .with_ldconfig();
            let bundle = with_gpu(&image.run_ldconfig());
            let expected = [("libown.so.3", "first"), ("libcuda.so.1", HOST_CUDA)];
            assert_loads(&bundle, false, &expected);
            assert_loads(&bundle, true, &expected);
        }
    });
}

#[test]
fn cuda_compat_wins_only_if_newer_and_supported() {
    sandboxed(Sandbox::plain(), || {
        let mut node = two_gpus().install();
        for (version, drivers, winner) in [
            ("575.57.08", Some(&[535, 570][..]), "compat"),
            ("575.57.08", Some(&[535, 550]), HOST_CUDA),
            ("560.35.03", Some(&[535, 570]), HOST_CUDA),
            ("575.57.08", None, "compat"),
            ("570.200.01", None, HOST_CUDA),
        ] {
            println!("{version} for {drivers:?}");
            let image = with_compat(Image::debian(), version, drivers);
            assert_cuda_is(&with_gpu(&image), winner);
            assert_cuda_is(&with_gpu(&compat_first(image)), winner);
        }

        node.change(|node| node.gpus = (0..2).map(Gpu::geforce).collect());
        node.reboot();
        let image = with_compat(Image::debian(), "575.57.08", Some(&[570]));
        assert_cuda_is(&with_gpu(&compat_first(image)), HOST_CUDA);
    });
}

#[test]
fn a_restart_changes_nothing_and_an_upgrade_leaves_no_litter() {
    sandboxed(Sandbox::plain().needs(Part::Musl), || {
        let mut node = two_gpus().install();
        let debian = with_gpu(&with_compat(Image::debian(), "575.57.08", Some(&[570])));
        let musl = with_gpu(&Image::musl());
        for (bundle, winner) in [(&debian, "compat"), (&musl, HOST_CUDA)] {
            assert_loads(bundle, false, &[("libcuda.so.1", winner)]);
            let before = snapshot(&bundle.rootfs());
            assert_loads(bundle, false, &[("libcuda.so.1", winner)]);
            assert_unchanged(&bundle.rootfs(), &before);
        }

        // To a newer driver, and back to one whose files sort lower than the leftovers.
        for version in ["580.65.06", "550.54.15"] {
            let old = node.driver.version.clone();
            node.change(|node| node.upgrade(version));
            let host = format!("libcuda.so.{version}");
            for bundle in [&debian, &musl] {
                assert_loads(bundle, false, &[("libcuda.so.1", &host)]);
                let files = snapshot(&bundle.rootfs());
                let litter = files.iter().filter(|(path, (_, content))| {
                    let name = path.file_name().unwrap().to_string_lossy();
                    let is_loaders = path.parent().unwrap().ends_with("lib64")
                        || path.to_string_lossy().contains("gpukit")
                        || name.starts_with("ld");
                    let text = name.clone() + String::from_utf8_lossy(content);
                    (is_loaders && text.contains(&old)) || name.contains("compat-gpukit")
                });
                assert_eq!(litter.map(|(path, _)| path).next(), None);
            }
            let report = assert_loads(&debian, true, &[("libcuda.so.1", &host)]);
            assert_eq!(report.stderr, "", "ldconfig has nothing to complain of");
        }
    });
}
