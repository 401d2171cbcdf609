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
fn stir(image: Image, random: &mut Random, steps: usize, names: &mut Vec<String>) -> Image {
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
    stir_in(&directories, image, random, steps, names)
}

fn stir_in(
    directories: &[&str],
    mut image: Image,
    random: &mut Random,
    steps: usize,
    names: &mut Vec<String>,
) -> Image {
    for _ in 0..steps {
        let directory = random.pick(directories);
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

/// An image with enough libraries in /usr/lib for a thread to read ahead. They sort first.
fn crowded() -> Image {
    let library = |number| Library::new(format!("lib0pad{number}.so.1.0"));
    let add = |image: Image, number| image.library("/usr/lib", library(number));
    (0..150).fold(Image::debian().with_ldconfig(), add)
}

/// Runs the hook while links are slow to read, so that it guesses at them. Tells whether it had to
/// search again.
fn run_guessing(root: &Path, args: &[&str]) -> bool {
    let slow = "strace -fqq --seccomp-bpf -o/run/trace -etrace=readlinkat \
        -einject=readlinkat:delay_enter=2000";
    let slow: Vec<_> = slow.split_whitespace().collect();
    assert_eq!(run_hook(&slow, root, args).stderr, "");
    let searches = read("/run/trace").matches("\"lib0pad0.so.1\"").count();
    assert!((1..=2).contains(&searches), "{searches} searches");
    searches == 2
}

fn links(root: &Path) -> String {
    let directory = root.join("usr/lib");
    let line = format!(
        "cd {}; find . -type l -xtype f -printf '%p %l\\n' | sort",
        directory.display()
    );
    sh(&line).ok()
}

#[test]
fn guessing_at_links_changes_no_result() {
    sandboxed(Sandbox::plain().needs(Part::Tools).two_cores(), || {
        let mut searched_again = Vec::new();
        for seed in 0..SEEDS / 2 {
            let (random, mut names) = (&mut Random(seed), Vec::new());
            let image = stir_in(&["/usr/lib"], crowded(), random, 20, &mut names).run_ldconfig();
            let image = stir_in(&["/usr/lib"], image, random, 20, &mut names);

            let ours = Bundle::new(&image).rootfs();
            searched_again.push(run_guessing(&ours, &["update-ldcache"]));
            let theirs = image.run_ldconfig();
            assert_eq!(listed(&ours), listed(theirs.root()), "seed {seed}");
            assert_eq!(links(&ours), links(theirs.root()), "seed {seed}");
        }
        let has_both = searched_again.contains(&true) && searched_again.contains(&false);
        assert!(has_both, "{searched_again:?}");
    });
}

#[test]
fn a_wrong_guess_puts_no_directory_before_the_images_own() {
    sandboxed(Sandbox::plain().needs(Part::Tools).two_cores(), || {
        let image = crowded().library("/usr/lib", Library::new("libx.so.1.0"));
        let image = image.run_ldconfig().without("/usr/lib/libx.so.1.0");
        // Where libx.so.1 seems to lead, there is another library, which the driver's directory has too.
        let other = |identity: &str| Library::new("libother.so.2").identity(identity);
        other("the image's").write_into(image.path("/usr/lib"));
        other("the rival").write_into(image.path("/opt/driver"));
        let lib = |name| image.path("/usr/lib").join(name);
        fs::rename(lib("libother.so.2"), lib("libx.so.1.1")).unwrap();

        let args = [
            "prepare-rootfs",
            "--folder=/opt/driver",
            "--host-driver-version=570.1",
        ];
        assert!(run_guessing(image.root(), &args));
        let found = loaded(image.root(), &["libother.so.2".to_owned()]);
        assert_eq!(found[0].1.as_ref().unwrap().identity, "the image's");
    });
}

/// Its link libx.so.1 dangles, so the guess at it is wrong.
fn misleading(image: Image) -> Image {
    let image = image.library("/usr/lib", Library::new("libx.so.1.0"));
    let image = image.run_ldconfig();
    let lib = |name| image.path("/usr/lib").join(name);
    fs::rename(lib("libx.so.1.0"), lib("libx.so.1.1")).unwrap();
    image
}

#[test]
#[cfg(target_arch = "x86_64")]
fn no_link_is_changed_by_a_search_that_is_made_again() {
    sandboxed(Sandbox::plain().needs(Part::Tools).two_cores(), || {
        // Searched before /usr/lib, and after it.
        for conf in ["/opt/a\n", "/usr/lib\n/opt/a\n"] {
            let image = (crowded().file("/etc/ld.so.conf.d/a.conf", conf))
                .library("/opt/a", Library::new("libq.so.1.0"));
            let image = misleading(image);
            // The cache describes the file that libq.so.1 leads to, until that link is changed.
            let newer = Library::new("libq.so.1.1").i386();
            newer.write_into(image.path("/opt/a"));

            run_guessing(image.root(), &["update-ldcache"]);
            let entries = listed(image.root()).join("\n");
            assert_has(&entries, &["libq.so.1 (libc6) => /opt/a/libq.so.1"]);
        }
    });
}

#[test]
fn a_search_that_is_made_again_has_the_whole_limit_on_work() {
    sandboxed(Sandbox::plain().needs(Part::Tools).two_cores(), || {
        let image = misleading(crowded()).file("/etc/ld.so.conf.d/a.conf", "/usr/lib\n/opt/a\n");
        fs::create_dir_all(image.path("/opt/a")).unwrap();
        // Each is listed and opened, which takes over half of the limit.
        for number in 0..60_000 {
            fs::write(image.path(&format!("/opt/a/lib{number}.so")), "").unwrap();
        }
        assert!(run_guessing(image.root(), &["update-ldcache"]));
        assert_has(&links(image.root()), &["./libx.so.1 libx.so.1.1"]);
    });
}

#[test]
fn no_thread_is_moved_on_a_node_with_isolated_cores() {
    sandboxed(Sandbox::plain().needs(Part::Tools).two_cores(), || {
        let list = "/sys/devices/system/cpu/isolated";
        sh(&format!(
            "touch /run/isolated; mount --bind /run/isolated {list}"
        ))
        .ok();
        let image = crowded().run_ldconfig();
        for (isolated, is_moved) in [("\n", true), ("1\n", false)] {
            write("/run/isolated", isolated);
            let strace = ["strace", "-fqq", "-o/run/trace"];
            run_hook(&strace, image.root(), &["update-ldcache"]).ok();
            let trace = read("/run/trace");
            assert_has(&trace, &["CLONE_THREAD"]);
            assert_eq!(trace.contains("sched_setaffinity("), is_moved, "{trace}");
        }
    });
}

#[test]
fn a_cached_library_costs_one_system_call_and_is_not_opened() {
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
        assert!(usual < 500 + 600, "{usual} calls");
        assert!(large - usual < 4500 + 100, "{usual} calls, then {large}");
    });
}
