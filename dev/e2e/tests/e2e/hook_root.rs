//! How the hook finds the container's root.

use std::process::Command;

use gpukit_e2e::*;

use crate::hook::run_hook;

const MAKE_LINK: [&str; 3] = [
    "/usr/bin/nvidia-cdi-hook",
    "create-symlinks",
    "--link=target::/link",
];

#[test]
fn a_user_namespace_that_may_not_read_the_config_is_served() {
    sandboxed(Sandbox::plain(), || {
        let bundle = Bundle::new(&Image::debian()).runtime("runc");
        let bundle = bundle.user_namespace().hook("createContainer", &MAKE_LINK);
        bundle.save(&["readlink", "/link"]);
        run("chmod", &["600", bundle.config_path().to_str().unwrap()]).ok();
        assert_eq!(bundle.run_saved().ok(), "target");
    });
}

#[test]
fn under_runc_the_state_is_needed_only_without_a_pid_namespace() {
    sandboxed(Sandbox::plain(), || {
        let bundle = |redirection: &str| {
            let script = format!("exec {} {redirection}", MAKE_LINK.join(" "));
            let bundle = Bundle::new(&Image::debian()).runtime("runc");
            bundle.hook("createContainer", &["/bin/sh", "-c", &script])
        };
        let link = |bundle: Bundle| bundle.run(&["readlink", "/link"]);
        assert_eq!(link(bundle("</dev/null")).ok(), "target");

        let in_our_namespace = |mut bundle: Bundle| {
            let namespaces = bundle.config["linux"]["namespaces"].as_array_mut().unwrap();
            namespaces.retain(|namespace| namespace["type"] != "pid");
            link(bundle)
        };
        assert_eq!(in_our_namespace(bundle("")).ok(), "target");
        in_our_namespace(bundle("</dev/null")).fails(&["container's state"]);
    });
}

#[test]
fn a_working_directory_that_only_looks_like_a_containers_root_is_left_alone() {
    sandboxed(Sandbox::plain(), || {
        let other = scratch("other");
        let directory = other.display();
        sh(&format!(
            "cd {directory}; mkdir proc; mount -t proc proc proc"
        ))
        .ok();
        let there = ["env", "-C", other.to_str().unwrap()];
        let own_pids = ["unshare", "--pid", "--fork"];
        // The last is a privileged container with the host's root as a volume.
        for namespaces in [
            &[],
            &own_pids[..],
            &[&own_pids[..], &["--mount-proc"]].concat(),
        ] {
            let root = scratch("root");
            let args = &MAKE_LINK[1..];
            run_hook(&[&there, namespaces].concat(), &root, args).ok();
            assert!(root.join("link").is_symlink(), "{namespaces:?}");
            if !namespaces.is_empty() {
                let wrapper = [&there, namespaces].concat();
                run_hook(&wrapper, &root.join("absent"), args).fails(&["absent", "To fix"]);
            }
            assert!(!other.join("link").is_symlink(), "{namespaces:?}");
        }
    });
}

#[test]
fn a_tree_that_an_earlier_hook_mounted_over_the_root_is_the_one_prepared() {
    sandboxed(Sandbox::plain(), || {
        let (image, top) = (Image::debian(), scratch("top"));
        let bundle = Bundle::new(&image).runtime("runc");
        let (top, root) = (top.display(), bundle.rootfs());
        sh(&format!("cp -a {}/. {top}", image.root().display())).ok();
        let cover = format!(
            "PATH=/usr/bin:/bin; mkdir -p {top}/proc {top}/dev; mount --rbind proc {top}/proc
            mount --rbind dev {top}/dev; mount --rbind {top} {}",
            root.display()
        );
        let bundle = bundle.hook("createContainer", &["/bin/sh", "-ec", &cover]);
        let bundle = bundle.hook("createContainer", &MAKE_LINK);
        assert_eq!(bundle.run(&["readlink", "/link"]).ok(), "target");
    });
}

#[test]
fn a_state_that_fills_the_pipe_does_no_harm_in_a_shared_pid_namespace() {
    sandboxed(Sandbox::plain().cgroup_v2().needs(Part::Crun), || {
        for (runtime, root) in [("runc", "rootfs"), ("crun", "rootfs"), ("crun", ".")] {
            let new = || Bundle::new(&Image::debian()).runtime(runtime);
            let pod = new();
            let pod = pod.start();
            let mut bundle = new().annotation("large", &"x".repeat(200_000));
            let namespaces = bundle.config["linux"]["namespaces"].as_array_mut().unwrap();
            let pids = namespaces.iter_mut().find(|one| one["type"] == "pid");
            pids.unwrap()["path"] = json!(format!("/proc/{}/ns/pid", pod.state()["pid"]));
            if root == "." {
                sh(&format!(
                    "cd {}; mv rootfs/* .",
                    bundle.directory().display()
                ))
                .ok();
            }
            bundle.config["root"]["path"] = json!(root);
            let bundle = bundle.hook("createContainer", &MAKE_LINK);
            assert_eq!(bundle.run(&["readlink", "/link"]).ok(), "target");
        }
    });
}

#[test]
fn gvisors_state_without_a_real_pid_is_read() {
    sandboxed(Sandbox::plain(), || {
        let bundle = Bundle::new(&Image::distroless());
        bundle.save(&[]);
        let state = json!({"pid": -1, "bundle": bundle.directory()}).to_string();
        Outcome::with_input(Command::new(MAKE_LINK[0]).args(&MAKE_LINK[1..]), &state).ok();
        assert!(bundle.rootfs().join("link").is_symlink());
    });
}
