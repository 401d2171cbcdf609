//! Guards what a start costs, by what can be counted. `cargo xtask bench` measures the time.

use gpukit_e2e::*;

use crate::common::*;
use crate::hook::run_hook;

/// The system calls of the shim and its children, up to the hand-over.
pub(crate) fn calls(bundle: &Bundle) -> Vec<String> {
    bundle.save(&[PROBE]);
    let directory = bundle.directory().display();
    sh(&format!(
        "env -i /usr/bin/strace -fqq -o /run/trace /usr/bin/nvidia-container-runtime create -b {directory} id"
    ))
    .ok();
    let trace = read("/run/trace");
    let own = trace
        .lines()
        .take_while(|line| !line.contains("execve(\"/bin/true\""));
    own.map(str::to_owned).collect()
}

fn count(calls: &[String], words: &[&str]) -> usize {
    calls
        .iter()
        .filter(|call| words.iter().any(|word| call.contains(word)))
        .count()
}

#[test]
fn a_warm_start_runs_no_other_program_syncs_nothing_and_makes_few_system_calls() {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        let node = Node::default().install();
        write(CONFIG, "nvidia-container-runtime.runtimes = ['/bin/true']");
        calls(&asking("all"));
        // About a fifth above what they take.
        for (devices, budget) in [("void", 100), ("0,1", 600), ("all", 620)] {
            let calls = calls(&asking(devices));
            assert!(
                calls.len() <= budget,
                "{devices}: {} calls\n{}",
                calls.len(),
                calls.join("\n")
            );
            assert_eq!(count(&calls, &[" execve("]), 1, "{devices}");
            assert_eq!(count(&calls, &[" clone", "fork(", "sync("]), 0, "{devices}");
            let looks_at_the_driver =
                count(&calls, &["/run/gpukit", "/proc/driver", "/sys/module"]) > 0;
            assert_eq!(looks_at_the_driver, devices != "void");
        }
        assert_eq!(node.nvml_starts(), 1);
    });
}

#[test]
fn a_gpu_container_costs_runc_one_hook() {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        Node::default().install();
        asking("all").probe(&[]);
        let programs = |devices| {
            let flags = [
                "-fqq",
                "-o/run/trace",
                "-etrace=execve",
                "-esignal=none",
                "/usr/bin/nvidia-container-runtime",
            ];
            asking(devices)
                .runtime("strace")
                .runtime_flags(&flags)
                .probe(&[]);
            read("/run/trace").matches(" execve(").count()
        };
        assert_eq!(programs("all"), programs("void") + 1);
    });
}

#[test]
fn the_hook_starts_no_thread_and_reads_no_link_of_a_known_library() {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        let add = |image: Image, number| {
            image.library("/usr/lib", Library::new(format!("libfill{number}.so.1.0")))
        };
        let image = (0..500).fold(Image::debian(), add).run_ldconfig();
        // No file is named for the link now, so the link must be read.
        let lib = |name| image.path("/usr/lib").join(name);
        std::fs::rename(lib("libfill7.so.1.0"), lib("libfill7-1.1.so")).unwrap();
        let strace = ["env", "-uLD_LIBRARY_PATH", "strace", "-fqq", "-o/run/trace"];
        let wrong_link = "--link=libfill8.so.1.0::/usr/lib/libfill9.so.1";
        let args = ["prepare-rootfs", "--folder=/usr/lib64", wrong_link];
        run_hook(&strace, image.root(), &args).ok();
        for (link, file) in [
            ("libfill7.so.1", "libfill7-1.1.so"),
            ("libfill9.so.1", "libfill9.so.1.0"),
        ] {
            assert_eq!(std::fs::read_link(lib(link)).unwrap().to_str(), Some(file));
        }

        let trace = read("/run/trace");
        // A debug build checks each descriptor before closing it.
        let calls = trace.lines().filter(|line| !line.contains("F_GETFD"));
        let (links, others): (Vec<_>, Vec<_>) =
            calls.partition(|call| call.contains("readlinkat(") && call.contains("libfill"));
        assert!(links.len() < 5 && !trace.contains("clone"), "{trace}");
        assert!(others.len() < 500, "{} calls\n{trace}", others.len());
    });
}
