//! Guards what a start costs, by what can be counted. `cargo xtask bench` measures the time.

use gpukit_e2e::*;

use crate::common::*;
use crate::hook::run_hook;

/// The system calls of the shim and its children, up to the hand-over.
fn calls(bundle: &Bundle) -> Vec<String> {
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
fn the_hook_reads_one_link_for_a_known_library_with_or_without_threads() {
    const LIBRARIES: usize = 500;
    sandboxed(Sandbox::plain().needs(Part::Tools).two_cores(), || {
        let add = |image: Image, number| {
            image.library("/usr/lib", Library::new(format!("libfill{number}.so.1.0")))
        };
        let image = (0..LIBRARIES).fold(Image::debian(), add).run_ldconfig();
        // Only the link tells that the cache no longer knows the file. The name gives no guess.
        sh(&format!(
            "cd {}; mv libfill7.so.1.0 libfill7-1.1.so",
            image.path("/usr/lib").display()
        ))
        .ok();
        let traced = |flags: &[&str]| {
            let root = scratch("copy").join("root");
            sh(&format!(
                "cp -a {} {}",
                image.root().display(),
                root.display()
            ))
            .ok();
            let strace = [
                &["env", "-uLD_LIBRARY_PATH", "strace", "-fqq", "-o/run/trace"],
                flags,
            ]
            .concat();
            let wrong_link = "--link=libfill8.so.1.0::/usr/lib/libfill9.so.1";
            run_hook(
                &strace,
                &root,
                &["prepare-rootfs", "--folder=/usr/lib64", wrong_link],
            )
            .ok();
            for (link, file) in [
                ("libfill7.so.1", "libfill7-1.1.so"),
                ("libfill9.so.1", "libfill9.so.1.0"),
            ] {
                let repaired = std::fs::read_link(root.join("usr/lib").join(link)).unwrap();
                assert_eq!(repaired.to_str(), Some(file));
            }

            let trace = read("/run/trace");
            // A debug build checks each descriptor before closing it.
            let is_call = |line: &&str| !line.contains(" resumed>") && !line.contains("F_GETFD");
            let calls = trace.lines().filter(is_call);
            let (links, others): (Vec<_>, Vec<_>) =
                calls.partition(|call| call.contains("readlinkat(") && call.contains("libfill"));
            assert!((LIBRARIES..LIBRARIES + 5).contains(&links.len()), "{trace}");
            assert!(others.len() < 500, "{} calls\n{trace}", others.len());
            std::fs::read(root.join("etc/ld.so.cache")).unwrap()
        };
        // The delay lets the threads finish before the first link is changed.
        let with_threads = traced(&["-einject=symlinkat:delay_enter=500000:when=1"]);
        assert_has(&read("/run/trace"), &["CLONE_THREAD"]);
        assert!(with_threads == traced(&["-einject=clone,clone3:error=EAGAIN"]));
    });
}

#[test]
fn reading_ahead_in_a_directory_that_is_not_searched_uses_up_no_limit() {
    sandboxed(Sandbox::plain().needs(Part::Tools).two_cores(), || {
        let add = |image: Image, number| {
            image.library("/opt/big", Library::new(format!("libfill{number}.so.1.0")))
        };
        let conf = "/etc/ld.so.conf.d/big.conf";
        let image = (0..300).fold(Image::debian(), add).file(conf, "/opt/big\n");
        let image = image.run_ldconfig().without(conf);
        let image = image.library("/usr/lib", Library::new("libnew.so.1.0"));
        // Together they are over the limit on the hook's work.
        for number in 0..8000 {
            let link = image.path(&format!("/opt/big/liblong{number}.so"));
            std::os::unix::fs::symlink("x/".repeat(2040), link).unwrap();
        }
        let late = "strace -fqq -o/dev/null -etrace=symlinkat \
            -einject=symlinkat:delay_enter=3000000:when=1";
        let late: Vec<_> = late.split_whitespace().collect();
        let args = ["prepare-rootfs", "--folder=/usr/lib", "--link=a::/b"];
        let outcome = run_hook(&late, image.root(), &args);
        assert_eq!((outcome.code, &*outcome.stderr), (Some(0), ""));
        let cache = image.path("/etc/ld.so.cache");
        run("grep", &["libnew.so.1", cache.to_str().unwrap()]).ok();
    });
}
