//! The linker cache that the hook writes, against glibc's own ldconfig and loader.

use std::fs;
use std::path::Path;

use gpukit_e2e::*;

use crate::common::assert_has;
use crate::hook::run_hook;

const SEEDS: u64 = 40;
const STEMS: [&str; 9] = ["a", "a1", "a2", "a10", "a-b", "a_b", "B", "z9z", "é"];

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = (self.0.wrapping_mul(6_364_136_223_846_793_005)).wrapping_add(1);
        usize::try_from(self.0 >> 33).unwrap() % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Adds and removes libraries as a Dockerfile might, and notes the names that could now load.
fn stir(mut image: Image, random: &mut Random, steps: usize, names: &mut Vec<String>) -> Image {
    let multiarch = format!("/usr/lib/{TRIPLET}");
    let mut directories = vec![
        "/opt/a",
        "/opt/b",
        "/usr/local/lib",
        "/usr/lib",
        "/usr/lib64",
        &multiarch,
    ];
    if cfg!(target_arch = "x86_64") {
        directories.extend([
            "/opt/32",
            "/opt/a/glibc-hwcaps/x86-64-v2",
            "/usr/lib/glibc-hwcaps/x86-64-v3",
        ]);
    }
    for _ in 0..steps {
        let directory = random.pick(&directories);
        let stem = format!("lib{}.so", random.pick(&STEMS));
        let soname = format!("{stem}.{}", random.pick(&[1, 2, 10]));
        let file = format!("{soname}.{}", random.pick(&[0, 9, 10]));
        let at = |name: &str| format!("{directory}/{name}");
        let library = |name: &str| {
            let library = Library::new(name).identity(at(name)).needs("libc.so.6");
            if directory == "/opt/32" {
                library.i386()
            } else {
                library
            }
        };
        let is_free = |name: &str| image.path(&at(name)).symlink_metadata().is_err();
        let write = |library: Library| drop(library.write_into(image.path(directory)));
        match random.below(12) {
            0..=2 if is_free(&file) => write(library(&file)),
            3..=5 if is_free(&file) => image = image.library(directory, library(&file)),
            6 if is_free(&file) && is_free(&stem) && is_free(&soname) => {
                image = image
                    .library(directory, library(&file))
                    .link(&at(&stem), &soname);
            }
            7 if is_free(&soname) => write(library(&soname)),
            8 if is_free(&stem) => write(library(&stem).without_soname()),
            9 if is_free(&stem) => image = image.file(&at(&stem), "INPUT(-lc)\n"),
            10 if is_free(&soname) => {
                let elsewhere = format!("/elsewhere{directory}");
                library(&file).write_into(image.path(&elsewhere));
                image = image.link(&at(&soname), &format!("{elsewhere}/{file}"));
            }
            11 => {
                let files = fs::read_dir(image.path(directory))
                    .into_iter()
                    .flatten()
                    .flatten();
                let mut files: Vec<_> = files.map(|entry| entry.path()).collect();
                files.retain(|path| path.to_string_lossy().ends_with(".9"));
                files.iter().for_each(|path| fs::remove_file(path).unwrap());
            }
            _ => {}
        }
        names.extend([stem, soname]);
    }
    image
}

/// Removes each cached link that does not point to the only file named for it. The hook trusts such
/// a link where ldconfig fixes it, which has a test of its own.
fn remove_stale_cached_links(root: &Path) {
    let cache = fs::read(root.join("etc/ld.so.cache")).unwrap_or_default();
    let cache = String::from_utf8_lossy(&cache);
    let names = run("find", &[root.to_str().unwrap(), "-name", "lib*.so*"]).ok();
    for link in names.lines().filter(|name| Path::new(name).is_symlink()) {
        let mut fitting = (names.lines()).filter(|name| name.starts_with(&format!("{link}.")));
        if let (Some(file), None) = (fitting.next(), fitting.next())
            && cache.contains(&format!("/{}\0", link.rsplit('/').next().unwrap()))
            && !Path::new(file).is_symlink()
            && fs::canonicalize(link).ok() != fs::canonicalize(file).ok()
        {
            fs::remove_file(link).unwrap();
            // That may leave only one name for `libfoo.so`.
            return remove_stale_cached_links(root);
        }
    }
}

/// The entries as glibc prints them, without the line that names their writer.
fn listed(root: &Path) -> Vec<String> {
    let cache = root.join("etc/ld.so.cache");
    let text = run("/sbin/ldconfig", &["-p", "-C", cache.to_str().unwrap()]).ok();
    let entries = text.lines().filter(|line| line.contains(" => "));
    // Only ldconfig before 2.36 notes a library's oldest kernel, which no loader here lacks.
    let without_kernel = |line: &str| match line.split_once(", OS ABI") {
        Some((start, rest)) => format!("{start}{}", &rest[rest.find(')').unwrap()..]),
        None => line.to_owned(),
    };
    entries.map(without_kernel).collect()
}

fn loaded(root: &Path, names: &[String]) -> Vec<(String, Option<Loaded>)> {
    let mut args = vec![root.to_str().unwrap(), PROBE];
    args.extend(names.iter().map(String::as_str));
    let libraries = run("chroot", &args).report().libraries.into_iter();
    libraries.map(|(name, found)| (name, found.ok())).collect()
}

#[test]
fn the_cache_and_the_links_are_those_of_ldconfig() {
    sandboxed(Sandbox::plain(), || {
        for seed in 0..SEEDS {
            let (random, mut names) = (&mut Random(seed), Vec::new());
            let image = (Image::debian().with_ldconfig())
                .file("/etc/ld.so.conf.d/a.conf", "/opt/a\n/opt/32\n")
                .link("/opt/alias", "b");
            let image = stir(image, random, 60, &mut names);
            let root = image.root().to_str().unwrap().to_owned();
            match random.pick(&["new", "new", "compat", "old", "none"]) {
                "none" => fs::remove_file(image.path("/etc/ld.so.cache")).unwrap(),
                format => drop(run("chroot", &[&root, "/sbin/ldconfig", "-c", format]).ok()),
            }
            let late = random.pick(&["0.conf", "z.conf"]);
            let image = image.file(&format!("/etc/ld.so.conf.d/{late}"), "/opt/alias\n/opt/b\n");
            let image = stir(image, random, 30, &mut names);
            remove_stale_cached_links(image.root());

            let ours = Bundle::new(&image).rootfs();
            assert_eq!(run_hook(&[], &ours, &["update-ldcache"]).stderr, "");
            let theirs = image.run_ldconfig();
            let (left, right) = (listed(&ours), listed(theirs.root()));
            let differs = left.iter().zip(&right).find(|(a, b)| a != b);
            assert_eq!((differs, left.len()), (None, right.len()), "seed {seed}");
            assert!(left.len() > 20, "seed {seed} made too few libraries");
            assert_eq!(
                loaded(&ours, &names),
                loaded(theirs.root(), &names),
                "seed {seed}"
            );
            fs::remove_dir_all(ours)
                .and(fs::remove_dir_all(root))
                .unwrap();
        }
    });
}

#[test]
fn a_cached_link_is_trusted_unless_it_could_point_to_several_files() {
    sandboxed(Sandbox::plain(), || {
        let library = |name: &str| Library::new(name).identity(name);
        let add = |image: Image, name| image.library("/usr/lib", library(name));
        let cached = ["libone.so.1.0", "libtwo.so.1.0", "libgone.so.1.0"];
        let image = cached.into_iter().fold(Image::debian(), add).run_ldconfig();
        let image = (image.without("/usr/lib/libone.so.1.0"))
            .without("/usr/lib/libgone.so.1.0")
            .link("/usr/lib/libuncached.so.1", "nowhere");
        for name in [
            "libone.so.1.1",
            "libtwo.so.1.1",
            "libuncached.so.1.0",
            "libnew.so.1.0",
        ] {
            library(name).write_into(image.path("/usr/lib"));
        }

        assert_eq!(run_hook(&[], image.root(), &["update-ldcache"]).stderr, "");
        for (name, expected) in [
            // It dangles, just as it would in a container without a GPU.
            ("libone.so.1", None),
            ("libtwo.so.1", Some("libtwo.so.1.1")),
            ("libuncached.so.1", Some("libuncached.so.1.0")),
            ("libnew.so.1", Some("libnew.so.1.0")),
        ] {
            let (_, found) = loaded(image.root(), &[name.to_owned()]).remove(0);
            assert_eq!(found.map(|found| found.identity).as_deref(), expected);
        }
        let entries = listed(image.root()).join("\n");
        assert!(entries.contains("libone.so.1") && !entries.contains("libgone"));
    });
}

#[test]
fn a_cached_link_is_not_trusted_against_the_drivers_library() {
    sandboxed(Sandbox::plain(), || {
        // One is known as the driver's by its name, and one by its version.
        for (soname, drivers) in [
            ("libnvidia-egl-gbm.so.1", "libnvidia-egl-gbm.so.1.1.2"),
            ("libother.so.570", "libother.so.570.1"),
        ] {
            let images = Library::new(soname).identity("the image's");
            let image = Image::debian().library("/opt/old", images);
            let link = format!("/usr/lib/{soname}");
            let image = image
                .link(&link, &format!("/opt/old/{soname}"))
                .run_ldconfig();
            assert_has(
                &listed(image.root()).join("\n"),
                &[&format!("/lib/{soname}")],
            );
            let hosts = scratch("host");
            Library::new(soname)
                .identity("the host's")
                .write_into(&hosts);
            let point = image.path("/usr/lib").join(drivers);
            let (source, point) = (hosts.join(soname), point.display());
            sh(&format!(
                "touch {point}; mount --bind {} {point}",
                source.display()
            ))
            .ok();

            let args = [
                "prepare-rootfs",
                "--folder=/usr/lib",
                "--host-driver-version=570.1",
            ];
            assert_eq!(run_hook(&[], image.root(), &args).stderr, "");
            let (_, found) = loaded(image.root(), &[soname.to_owned()]).remove(0);
            assert_eq!(found.unwrap().identity, "the host's", "{soname}");
        }
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_newer_file_does_not_inherit_the_cache_entry_of_its_link() {
    sandboxed(Sandbox::plain(), || {
        let image = Image::debian().library("/usr/lib", Library::new("libq.so.1.0"));
        let image = image.run_ldconfig();
        let newer = Library::new("libq.so.1.1").i386();
        newer.write_into(image.path("/usr/lib"));
        run_hook(&[], image.root(), &["update-ldcache"]).ok();
        assert_has(&listed(image.root()).join("\n"), &["libq.so.1 (libc6) => "]);
    });
}

#[test]
fn a_cached_library_costs_no_system_call_and_is_not_opened() {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        let calls = |count: usize| {
            let library = |number| Library::new(format!("libmany{number}.so.1.2"));
            let add = |image: Image, number| image.library("/usr/lib", library(number));
            let image = (0..count).fold(Image::debian(), add).run_ldconfig();
            let image = image.library("/usr/lib", Library::new("libnew.so.1.2"));
            let trace = scratch("trace").join("calls");
            let strace = ["strace", "-o", trace.to_str().unwrap()];
            run_hook(&strace, image.root(), &["update-ldcache"]).ok();

            let trace = read(trace);
            let opens = |name| {
                trace
                    .lines()
                    .any(|l| l.starts_with("open") && l.contains(name))
            };
            assert!(opens("libnew") && !opens("libmany") && !trace.contains("sync"));
            assert!(listed(image.root()).len() > count);
            trace.lines().count()
        };
        let (usual, large) = (calls(500), calls(5000));
        assert!(usual < 600, "{usual} calls");
        assert!(large - usual < 100, "{usual} calls, then {large}");
    });
}
