//! Huge, looping and special files wherever an image is read, under the kernel's limits on memory
//! and time. docs/hook.md has gpukit's own.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use gpukit_e2e::*;

use crate::common::CONFIG;
use crate::hook::{PROFILE, VERSION, two_gpus};

const LIMITED: &str = "/usr/bin/limited";
/// What GNU time says of each run: its CPU time and memory, after a line on any failure.
const RUNS: &str = "/srv/runs";
const CUDA: &str = "libcuda.so.1";
const COMPAT: &str = "/usr/local/cuda/compat";

fn limited_node() -> Simulation {
    let script = format!(
        "#!/bin/sh\nexec /usr/bin/time -ao {RUNS} -f '%U+%S s, %M kB' /usr/bin/timeout -sKILL 300 \
         /usr/bin/prlimit --data={} --cpu=30 \"$@\" 2>>{RUNS}.said\n",
        256 << 20
    );
    write_program(LIMITED, script);
    // runc is a Go program, which could not start under that limit.
    write(CONFIG, "[nvidia-container-runtime]\nruntimes = ['true']\n");
    let node = two_gpus().install();
    run("gpukit", &["refresh"]).ok();
    node
}

#[derive(Debug, Clone, Copy)]
enum Route {
    Shim,
    Prestart,
}

#[derive(Debug, PartialEq)]
enum Answer {
    /// The container loads the host's driver.
    Served,
    /// gpukit has said what is wrong, with a remedy.
    Told,
    /// gpukit had no objection, but runc or the loader has.
    LeftToOthers,
}

/// Starts a GPU container on `root`, and asserts that no part of gpukit ran into a limit.
#[track_caller]
fn start(what: &str, root: &Path, route: Route) -> Answer {
    let said = format!("{RUNS}.said");
    [RUNS, &said].iter().for_each(|file| write(file, ""));
    let mut bundle = Bundle::new(&Image::distroless()).runtime("runc").gpus("0");
    bundle.config["root"]["path"] = json!(root);
    let outcome = match route {
        Route::Prestart => {
            let hook = [
                LIMITED,
                "/usr/bin/nvidia-container-runtime-hook",
                "prestart",
            ];
            bundle.hook("prestart", &hook).run(&[PROBE, CUDA])
        }
        Route::Shim => {
            bundle.save(&[PROBE, CUDA]);
            let directory = bundle.directory().to_str().unwrap();
            let shim = ["nvidia-container-runtime", "create", "-b", directory, "id"];
            let edited = run(LIMITED, &shim);
            if edited.succeeded() {
                bundle.config = bundle.saved_config();
                let hook = &mut bundle.config["hooks"]["createContainer"][0];
                hook["path"] = json!(LIMITED);
                hook["args"][0] = json!("/usr/bin/nvidia-cdi-hook");
                let args = hook["args"].as_array_mut().unwrap();
                args.insert(0, json!(LIMITED));
                bundle.run(&[PROBE, CUDA])
            } else {
                edited
            }
        }
    };
    let (runs, said) = (read(RUNS), read(said));
    println!("{what}, {route:?}: {runs:?} {said}");
    let mut failures = runs.lines().filter(|line| line.starts_with("Command"));
    assert!(failures.all(|line| line.ends_with("status 1") && said.contains("To fix: ")));
    if outcome.succeeded() && outcome.report().loads(CUDA) {
        let identity = format!("libcuda.so.{VERSION}");
        assert_eq!(outcome.report().library(CUDA).identity, identity);
        Answer::Served
    } else if said.contains("To fix: ") {
        Answer::Told
    } else {
        Answer::LeftToOthers
    }
}

fn fresh_root(image: &Image) -> PathBuf {
    Bundle::new(image).rootfs()
}

/// Shell commands that put something odd at `$f`.
const ODDITIES: [&str; 7] = [
    "mkfifo $f",
    "mknod $f c 1 5",
    "cp -a /srv/socket $f",
    "truncate -s 1T $f",
    "mkdir -p $f/full",
    "ln -s /$f $f",
    "ln -s /dev/zero $f",
];

#[test]
fn a_special_file_anywhere_gets_an_answer_within_the_limits() {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        let _node = limited_node();
        let _socket = UnixListener::bind("/srv/socket").unwrap();
        let image = Image::debian();
        let files = format!(
            "/etc/ld.so.conf.d/a.conf /etc/ld.so.conf.d/00-compat-gpukit.conf \
             /etc/ld.so.conf.d/00-nvcr-gpukit.conf /etc/ld.so.conf.d/00-0-gpukit.conf \
             /etc/debian_version /usr/lib/libodd.so.1 /usr/lib/libnvidia-odd.so.1 \
             /usr/lib/glibc-hwcaps/x86-64-v2/libodd.so.1 {COMPAT}/libcuda.so.999.1 {PROFILE}"
        );
        let directories = format!(
            "/etc/ld.so.conf.d /etc/nvidia /usr/local/lib /usr/lib/glibc-hwcaps \
             /usr/lib/gpukit-driver {COMPAT}"
        );
        let musl = format!("/lib/ld-musl-{ARCH}.so.1 /etc/ld-musl-{ARCH}.path");
        let mounted = format!("/usr/lib64/libcuda.so.{VERSION} /usr/lib64/{CUDA} /bin/nvidia-smi");
        // Where runc has to mount or to read, it may be runc that objects.
        let any = &[Answer::Served, Answer::Told, Answer::LeftToOthers];
        for (places, expected) in [
            (&*files, &[Answer::Served][..]),
            (&directories, &[Answer::Served]),
            ("/etc/ld.so.conf", &[Answer::Served]),
            ("/etc/ld.so.cache", &[Answer::Served, Answer::Told]),
            (&musl, &[Answer::Served]),
            (&mounted, any),
            ("/etc /usr/share", any),
        ] {
            for oddity in ODDITIES {
                for route in [Route::Shim, Route::Prestart] {
                    let root = fresh_root(&image);
                    sh(&format!(
                        "cd {}; for f in {places}; do f=${{f#/}}; rm -rf $f; \
                         mkdir -p $(dirname $f); {oddity}; done",
                        root.display()
                    ))
                    .ok();
                    let answer = start(&format!("{oddity} at {places:.40}"), &root, route);
                    assert!(expected.contains(&answer), "{answer:?}");
                    fs::remove_dir_all(root).unwrap();
                }
            }
        }
    });
}

/// Many names for one file, which cost an image next to nothing.
fn multiply(directory: &Path, count: usize, content: &[u8], name: impl Fn(usize) -> String) {
    let first = directory.join(name(0));
    write(&first, content);
    (1..count).for_each(|number| fs::hard_link(&first, directory.join(name(number))).unwrap());
}

fn configure(root: &Path, text: &str) {
    write(root.join("etc/ld.so.conf.d/a.conf"), text);
}

fn many_configs(root: &Path, text: &str) {
    let directory = root.join("etc/ld.so.conf.d");
    multiply(&directory, 2000, text.as_bytes(), |n| format!("z{n}.conf"));
}

fn libraries(directory: &Path, count: usize, bytes: &[u8]) {
    multiply(directory, count, bytes, |n| format!("lib{n}.so.1"));
}

fn nameless_library() -> Vec<u8> {
    Library::new("lib.so").without_soname().bytes()
}

/// `/maze0` leads to `/usr/lib64`, by as many and as long links as the kernel allows.
fn maze(root: &Path) {
    for number in 0..30 {
        let next = format!("{}maze{}", "tmp/../".repeat(580), number + 1);
        symlink(next, root.join(format!("maze{number}")));
    }
    symlink("usr/lib64", root.join("maze30"));
}

/// A cache of the largest size.
fn cache(root: &Path, header: &[u8], rows: u32, row: impl Fn(u32) -> Vec<u32>, tail: &[u8]) {
    let mut bytes = header.to_vec();
    bytes.extend((0..rows).flat_map(row).flat_map(u32::to_ne_bytes));
    bytes.extend(tail);
    bytes.resize(16 << 20, 0);
    write(root.join("etc/ld.so.cache"), bytes);
}

fn old_cache(root: &Path, rows: u32, strings: &[u8]) {
    let header = [&b"ld.so-1.7.0\0"[..], &rows.to_ne_bytes()].concat();
    cache(root, &header, rows, |_| vec![0x303, 0, 0], strings);
}

/// Each row has a `glibc-hwcaps` directory of its own, with a long name.
fn cache_of_subdirectories(root: &Path) {
    const ROWS: u32 = 150_000;
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));
    let (extension, path) = (48 + 24 * ROWS, b"/bin/sh\0");
    let strings = extension + 24 + 4 * ROWS;
    let header = words(&[ROWS, 0, 0, extension, 0, 0, 0]);
    let mut tail = words(&[0xeaa4_2174, 1, 1, 0, extension + 24, 4 * ROWS]);
    tail.extend(words(&Vec::from_iter(
        (0..ROWS).map(|row| strings + 8 + row),
    )));
    tail.extend(path);
    for part in 0..40 {
        tail.extend(format!("{part:x>4000}\0").bytes());
    }
    let header = [&b"glibc-ld.so.cache1.1"[..], &header].concat();
    let row = |row| vec![0x303, strings, strings, 0, row, 1 << 30];
    cache(root, &header, ROWS, row, &tail);
}

/// A library whose table of segments is as large as it can be, with the dynamic one last.
fn library_of_large_tables() -> Vec<u8> {
    const SEGMENTS: u16 = 4600;
    let mut bytes = nameless_library()[..64].to_vec();
    bytes[32..40].copy_from_slice(&64_u64.to_le_bytes());
    bytes[56..58].copy_from_slice(&SEGMENTS.to_le_bytes());
    bytes.resize(64 + 56 * usize::from(SEGMENTS - 1), 0xff);
    let dynamic = [2_u64, 64, 0, 0, 250_000, 0, 0];
    bytes.extend(dynamic.into_iter().flat_map(u64::to_le_bytes));
    bytes
}

type Giant = (&'static str, fn(&Path), Answer);

const CONFIGURATIONS: &[Giant] = &[
    (
        "includes that loop",
        |root| many_configs(root, "include /etc/ld.so.conf *.conf ../*/*\n"),
        Answer::Served,
    ),
    (
        "many files of many lines",
        |root| many_configs(root, &"a\n".repeat(130_000)),
        Answer::Served,
    ),
    (
        "a long pattern that matches many directories",
        |root| {
            multiply(&root.join("many"), 2000, b"", |n| n.to_string());
            configure(root, &format!("include /many/*{}", "/a".repeat(130_000)));
        },
        Answer::Served,
    ),
    (
        "a slow pattern on long names",
        |root| {
            multiply(&root.join("many"), 2000, b"", |n| format!("{n:[>255}"));
            let pattern = format!("include /many/*{}x\n", "[".repeat(127));
            configure(root, &pattern.repeat(30));
        },
        Answer::Served,
    ),
    (
        "a cache of a million rows",
        |root| old_cache(root, 1_390_000, b"/bin/sh\0"),
        Answer::Served,
    ),
    (
        "a cache of long paths",
        |root| old_cache(root, 190_000, format!("/bin{:/>80}\0", "sh").as_bytes()),
        Answer::Served,
    ),
    (
        "a cache of subdirectories",
        cache_of_subdirectories,
        Answer::Served,
    ),
];

const DIRECTORIES: &[Giant] = &[
    (
        "a huge directory",
        |root| multiply(&root.join("usr/local/lib"), 200_001, b"", |n| n.to_string()),
        Answer::Served,
    ),
    (
        "a huge directory under many names",
        |root| {
            multiply(&root.join("huge"), 200_001, b"", |n| n.to_string());
            let names = Vec::from_iter((0..1000).map(|number| format!("link{number}")));
            names
                .iter()
                .for_each(|name| symlink("huge", root.join(name)));
            let places = [COMPAT, "/usr/lib/glibc-hwcaps"];
            (places.iter()).for_each(|place| symlink("/huge", root.join(&place[1..])));
            configure(root, &format!("include /link*/*\n{}", names.join("\n")));
        },
        Answer::Told,
    ),
    (
        "many links through a maze",
        |root| {
            maze(root);
            let link = |n| symlink("/maze0/absent", root.join(format!("usr/lib/lib{n}.so")));
            (0..5000).for_each(link);
        },
        Answer::Told,
    ),
    (
        "many links with long targets",
        |root| {
            let directory = root.join("usr/local/lib");
            symlink("x".repeat(4000), directory.join("first"));
            let link = |n| {
                fs::hard_link(
                    directory.join("first"),
                    directory.join(format!("lib{n}.so")),
                )
            };
            (0..80_000).try_for_each(link).unwrap();
        },
        Answer::Told,
    ),
    (
        "many libraries in a directory with a long name",
        |root| {
            libraries(&root.join("many"), 40_000, &nameless_library());
            configure(root, &format!("{}/many", "/tmp/..".repeat(570)));
        },
        Answer::Told,
    ),
    (
        "many libraries with large tables",
        |root| libraries(&root.join("usr/lib"), 40_000, &library_of_large_tables()),
        Answer::Served,
    ),
    (
        "a compat directory of many libraries",
        |root| {
            let directory = root.join(&COMPAT[1..]);
            write(directory.join("libcuda.so.999.1"), "");
            let bytes = Library::new("libnvidia-00000.so.1").bytes();
            let name = bytes.windows(5).position(|name| name == b"00000").unwrap();
            for number in 0..3000 {
                let (mut bytes, number) = (bytes.clone(), format!("{number:05}"));
                bytes[name..][..5].copy_from_slice(number.as_bytes());
                write(directory.join(format!("libnvidia-{number}.so.1.0")), bytes);
            }
        },
        Answer::Served,
    ),
    (
        "links that lead ever deeper, where the driver goes",
        |root| {
            for number in 0..30 {
                let next = format!("/deep{}/{}", number + 1, "a/".repeat(2000));
                symlink(next, root.join(format!("deep{number}")));
            }
            symlink("/deep0", root.join("usr/share"));
        },
        Answer::Told,
    ),
];

fn meet(giants: &[Giant]) {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        let _node = limited_node();
        let image = Image::debian();
        let mut wrong = Vec::new();
        for (what, make, expected) in giants {
            let root = fresh_root(&image);
            make(&root);
            // Both routes end in the same code, and the first start may fix the image.
            let answer = std::panic::catch_unwind(|| start(what, &root, Route::Shim)).ok();
            wrong.extend((answer.as_ref() != Some(expected)).then_some((what, answer)));
            fs::remove_dir_all(root).unwrap();
        }
        assert_eq!(wrong, []);
    });
}

#[test]
fn a_huge_or_looping_configuration_or_cache_gets_an_answer_within_the_limits() {
    meet(CONFIGURATIONS);
}

#[test]
fn huge_directories_and_mazes_of_links_get_an_answer_within_the_limits() {
    meet(DIRECTORIES);
}
