//! A failed read is an error, and never an incomplete spec or inventory.

use std::collections::HashSet;
use std::sync::Mutex;

use gpukit_e2e::*;

use crate::common::*;

/// Accepts the same calls in each run: the first of its kind on each path. A walk opens `usr` and
/// `lib64` hundreds of times, and each listed name stands for others like it.
#[derive(Default)]
struct FirstOnEachPath(Mutex<HashSet<(String, bool)>>);

impl FirstOnEachPath {
    fn accepts(&self, read: &FileRead) -> bool {
        let path = read.path.to_string_lossy();
        let is_another_library = path.contains(".so.") && !path.contains("libcuda");
        !is_another_library && self.0.lock().unwrap().insert((path.into(), read.is_open))
    }

    fn reset(&self) {
        self.0.lock().unwrap().clear();
    }
}

#[test]
fn generation_fails_or_gives_the_whole_spec_whichever_read_fails() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).with_mig(1, &[7]).install();
        // Only the loader's config and cache tell where the codecs are.
        sh(
            "mkdir -p /opt/codecs /etc/ld.so.conf.d; mv /usr/lib64/libnvcuvid* /opt/codecs
            echo /opt/codecs >/etc/ld.so.conf.d/codecs.conf; ldconfig
            mount -t tmpfs tmpfs /tmp; mkdir /tmp/nvidia-mps",
        )
        .ok();
        let generate = || run("nvidia-ctk", &["cdi", "generate"]);
        let whole = generate().ok();
        assert_has(&whole, &["/opt/codecs/libnvcuvid", "/dev/dri/card"]);
        let first = FirstOnEachPath::default();
        let (runs, _) = at_each_read(
            |read| first.accepts(read),
            || first.reset(),
            generate,
            |failure, outcome| match outcome.succeeded() {
                true => assert!(outcome.ok() == whole, "another spec after {failure}"),
                false => _ = outcome.fails(&["To fix:"]),
            },
        );
        assert!(runs > 200, "{runs}");
    });
}

#[test]
fn a_failed_read_on_wsl2_or_jetson_is_an_error_or_changes_no_node_or_mount() {
    for platform in [Platform::Wsl2, Platform::JetPack6] {
        sandboxed(Sandbox::plain(), || {
            let _node = Node::on(platform).install();
            let generate = || run("nvidia-ctk", &["cdi", "generate", "--format=json"]);
            let given = |spec: Value| {
                let all = spec["devices"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .find(|it| it["name"] == "all");
                [
                    all.unwrap().clone(),
                    spec["containerEdits"]["mounts"].clone(),
                ]
            };
            let (whole, first) = (given(generate().json()), FirstOnEachPath::default());
            let (runs, _) = at_each_read(
                |read| first.accepts(read),
                || first.reset(),
                generate,
                |failure, outcome| match outcome.succeeded() {
                    true => assert!(
                        given(outcome.json()) == whole,
                        "another spec after {failure}"
                    ),
                    false => _ = outcome.fails(&["To fix:"]),
                },
            );
            assert!(runs > 50, "{runs}");
        });
    }
}

#[test]
fn generation_with_few_descriptors_fails_or_gives_the_whole_spec() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        for mode in ["nvml", "management"] {
            let generate = |limit| {
                sh(&format!(
                    "ulimit -n {limit}; gpukit cdi generate --mode={mode}"
                ))
            };
            let whole = generate(1024).ok();
            for limit in 4..16 {
                let outcome = generate(limit);
                match outcome.succeeded() {
                    true => assert!(
                        outcome.ok() == whole,
                        "another spec with {limit} descriptors"
                    ),
                    false => _ = outcome.fails(&["Too many open files"]),
                }
            }
        }
    });
}

#[test]
fn a_failed_call_to_nvml_leaves_no_incomplete_inventory() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).with_mig(1, &[7]).install();
        let whole = info();
        // The stand-in for NVML opens its state at each call.
        let (runs, _) = at_each_read(
            |read| !read.is_open && read.path.ends_with("sim/nvml"),
            || {},
            || run("gpukit", &["info", "--json"]),
            |failure, outcome| {
                assert!(!outcome.succeeded() || outcome.json() == whole, "{failure}");
            },
        );
        assert!(runs > 20, "{runs}");
    });
}

#[test]
fn two_failed_reads_do_not_keep_an_inventory_that_is_out_of_date() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(1).install();
        let list = || {
            let fail = |read: &FileRead| read.path.ends_with("boot_id").then_some(Errno::EIO);
            with_failed_reads(fail, || sh("nvidia-container-cli info")).ok();
            node.nvml_starts()
        };
        assert_eq!([list(), list()], [1, 2]);
    });
}

#[test]
fn a_user_is_served_without_the_directories_that_only_root_may_read() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(1).install();
        write(DRIVER_READY, "NVIDIA_DRIVER_ROOT=/\n");
        sh(
            "mkdir -p /opt/private/lib /etc/ld.so.conf.d; chmod 700 /opt/private /run/nvidia
            echo /opt/private/lib >/etc/ld.so.conf.d/private.conf",
        )
        .ok();
        let whole = sh("gpukit cdi generate").ok();
        let as_user = "setpriv --reuid=1000 --regid=1000 --clear-groups";
        assert_eq!(sh(&format!("{as_user} gpukit cdi generate")).ok(), whole);
        // As a rootless engine runs us.
        let nested = sh(&format!("{as_user} unshare -r gpukit cdi generate"));
        assert_has(&nested.ok(), &["libcuda.so.570.124.06", "/dev/nvidia2"]);
    });
}

#[test]
fn another_programs_library_directory_that_is_closed_to_root_is_passed_over() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(1).install();
        let whole = sh("gpukit cdi generate").ok();
        write("/squashed/libother.so.1", "");
        write("/etc/ld.so.conf.d/share.conf", "/squashed\n");
        let fail = |read: &FileRead| read.path.ends_with("squashed").then_some(Errno::EACCES);
        let outcome = with_failed_reads(fail, || sh("gpukit cdi generate"));
        assert_has(&outcome.stderr, &["warning: ", "/squashed"]);
        assert_eq!(outcome.ok(), whole);
    });
}
