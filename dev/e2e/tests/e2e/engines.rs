//! GPU containers on real engines, by every route that each has.

use gpukit_e2e::*;

use crate::holders_fixture::User;

const CUDA: &str = "libcuda.so.1";
const ALL_CAPABILITIES: &str = "NVIDIA_DRIVER_CAPABILITIES=all";
const GENERATE: &str = "nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml";
/// Each route asks for the GPUs 1 and 4, which have these minors.
const MINORS: [u32; 2] = [3, 6];
const HOOK: &str = "--gpus \"device=1,4\"";
const SHIM: &str = "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=1,4";
const CDI: &str = "--device nvidia.com/gpu=1 --device nvidia.com/gpu=4";

/// Prints each mounted driver file with its size, and each link and cache entry of the driver.
const DRIVER_FILES: &str =
    "cut -d' ' -f5 /proc/self/mountinfo | grep -v '^/\\(dev\\|proc\\|sys\\)' |
    grep -i 'nv\\|cuda' | sort | xargs stat -c '%n %s'; find /usr -type l -name 'lib*' | sort
    ls -d /dev/nvidia* /dev/dri/*";

fn words(flags: &str) -> Vec<&str> {
    flags.split_whitespace().collect()
}

#[track_caller]
fn assert_served(report: &Report, route: &str) {
    assert_eq!(report.gpu_minors(), MINORS, "{route}");
    assert!(
        report.opens("/dev/nvidiactl") && report.opens("/dev/nvidia-uvm"),
        "{route}"
    );
    assert_eq!(
        report.library(CUDA).identity,
        "libcuda.so.570.124.06",
        "{route}"
    );
}

/// Starts Docker with the runtime `nvidia`, and returns the name of an image.
fn start_docker() -> String {
    let setup = format!("nvidia-ctk runtime configure --runtime=docker; {GENERATE}");
    (Engine::Docker.start_after(&setup)).load(&Image::debian(), &[])
}

#[test]
fn docker_gives_the_same_gpus_and_files_by_every_route() {
    for (sandbox, routes) in [
        (
            Sandbox::plain()
                .suite(Part::Bookworm)
                .runc(Part::Bookworm)
                .cgroup_v2(),
            &[HOOK, SHIM][..],
        ),
        (
            Sandbox::plain().suite(Part::Forky).runc(Part::Conda),
            &[HOOK, SHIM, CDI],
        ),
    ] {
        sandboxed(sandbox, || {
            let _node = Node::default().install();
            let (docker, image) = (Engine::Docker, start_docker());
            let script = format!("{PROBE} {CUDA}; ({DRIVER_FILES}) >&2");
            // With the shim as its runtime, Docker still adds the hook for --gpus.
            let both = format!("{HOOK} --runtime nvidia");
            let mut listings = Vec::new();
            for route in routes.iter().chain([&&*both]) {
                let flags = format!("{route} -e {ALL_CAPABILITIES}");
                let report = docker
                    .run(&words(&flags), &image, &["sh", "-c", &script])
                    .report();
                assert_served(&report, route);
                assert!(
                    report.stderr.contains("/etc/vulkan/icd.d/nvidia_icd.json"),
                    "{route}"
                );
                listings.push(report.stderr);
                assert_eq!(listings.last(), listings.first(), "{route}");
            }

            let report = docker.probe(&["--gpus", "2,capabilities=utility"], &image, &[CUDA]);
            assert_eq!(report.gpu_minors(), [2, 3]);
            assert!(!report.loads(CUDA));
            let unmet = words("--gpus all -e NVIDIA_REQUIRE_CUDA=cuda>=99");
            (docker.run(&unmet, &image, &["true"])).fails(&["unsatisfied condition: cuda>=99"]);
            let by_name = words("--gpus device=nvidia.com/gpu=0");
            (docker.run(&by_name, &image, &["true"])).fails(&["CDI devices", "To fix"]);
        });
    }
}

#[test]
fn docker_containers_keep_their_gpus_when_systemd_reloads() {
    let old = || Sandbox::plain().suite(Part::Bookworm).runc(Part::Bookworm);
    let new = |runc| Sandbox::plain().suite(Part::Forky).runc(runc);
    for (sandbox, routes) in [
        (old(), &[HOOK, SHIM][..]),
        (old().cgroup_v2(), &[SHIM, HOOK]),
        (new(Part::Bookworm), &[CDI, HOOK]),
        (new(Part::Conda).cgroup_v2(), &[HOOK, SHIM, CDI]),
    ] {
        sandboxed(sandbox.systemd(), || {
            let _node = Node::default().install();
            let (docker, image) = (Engine::Docker, start_docker());
            let start = |flags: &str| {
                let flags = flags.replace('"', "\\\"");
                sh(&format!(
                    "docker run -d --network none {flags} {image} sleep 600"
                ))
                .ok()
            };
            let probe = |id: &str| docker.call(&["exec", id, PROBE, CUDA, "10:240"]).report();
            // Old runc does not tell systemd of this device. Our telling it of GPUs must not cost it.
            sh("mknod /dev/other c 10 240").ok();
            let ids: Vec<_> = (routes.iter())
                .map(|route| start(&format!("{route} --device /dev/other")))
                .collect();
            assert_eq!(
                probe(&ids[routes.iter().position(|r| *r == HOOK).unwrap()]).devices["10:240"],
                Access::Allowed
            );
            // As with --privileged, systemd has no list for this one, and must not be given one.
            let unrestricted = start("--device-cgroup-rule 'a *:* rwm' --gpus 1");

            for change in [
                "systemctl daemon-reload",
                "docker update --pids-limit -1 $(docker ps -q)",
            ] {
                sh(change).ok();
                for (route, id) in routes.iter().zip(&ids) {
                    assert_served(&probe(id), &format!("{route} after {change}"));
                }
            }
            assert_eq!(probe(&unrestricted).devices["10:240"], Access::Allowed);
        });
    }
}

#[test]
fn podman_serves_cdi_devices_with_runc_and_crun_also_rootless() {
    sandboxed(
        Sandbox::plain()
            .podman()
            .needs(Part::NewCrun)
            .needs(Part::Tools)
            .cgroup_v2(),
        || {
            let _node = Node::default().install();
            sh(GENERATE).ok();
            let podman = Engine::Podman.start();
            let image = podman.load(&Image::debian(), &[]);
            for runtime in ["runc", "crun"] {
                let flags = format!("--runtime {runtime} {CDI}");
                assert_served(&podman.probe(&words(&flags), &image, &[CUDA]), &flags);
            }
            write(
                "/srv/hooks.d/nvidia.json",
                r#"{"version": "1.0.0", "when": {"always": true}, "stages": ["prestart"], "hook":
                {"path": "/usr/bin/nvidia-container-runtime-hook", "args": ["hook", "prestart"]}}"#,
            );
            let hook = "--hooks-dir /srv/hooks.d -e NVIDIA_VISIBLE_DEVICES=1,4";
            assert_served(&podman.probe(&words(hook), &image, &[CUDA]), hook);

            // The same config serves the user and root: there is no no-cgroups in it.
            sh(&format!("podman save -q -o /srv/image.tar {image}")).ok();
            let user = User::add("rootless", 1);
            let as_user = |arguments: &str| user.sh(&format!("podman {arguments}"));
            as_user("load -i /srv/image.tar").ok();
            // With nomap, crun 1.21 gives up before it runs a createContainer hook.
            let new_crun = Part::NewCrun.directory().join("usr/bin/crun");
            for flags in [
                format!("--runtime crun {CDI}"),
                format!("--runtime runc {CDI}"),
                format!("--runtime {} --userns nomap {CDI}", new_crun.display()),
                format!("--runtime crun --userns keep-id {hook}"),
                format!("--runtime runc --userns nomap {CDI}"),
                format!("--runtime crun --userns keep-id {CDI}"),
                format!("--runtime runc {hook}"),
                format!("--runtime crun --userns nomap {hook}"),
                format!("--runtime runc --userns keep-id {hook}"),
            ] {
                let outcome = as_user(&format!("run --rm {flags} {image} {PROBE} {CUDA}"));
                assert_served(&outcome.report(), &flags);
                // A rootless engine cannot have a limit enforced, so none may be skipped in silence.
                let limited =
                    format!("run --rm {flags} -e NVIDIA_GPU_MEMORY_LIMIT=64 {image} true");
                assert!(!as_user(&limited).succeeded(), "{flags}");
            }
        },
    );
}

#[test]
fn each_containerd_starts_a_gpu_container_through_the_shim() {
    for suite in [Part::Bookworm, Part::Trixie, Part::Forky] {
        sandboxed(Sandbox::plain().suite(suite), || {
            let _node = Node::default().install();
            let setup = "nvidia-ctk runtime configure --runtime=containerd";
            let containerd = Engine::Containerd.start_after(setup);
            let image = containerd.load(&Image::debian(), &[]);
            let shim = "--runc-binary /usr/bin/nvidia-container-runtime";
            let flags = format!("{shim} --env NVIDIA_VISIBLE_DEVICES=1,4");
            assert_served(&containerd.probe(&words(&flags), &image, &[CUDA]), &flags);
            assert!(containerd.probe(&words(shim), &image, &[]).nodes.is_empty());
            // ctr's own flag calls nvidia-container-cli, or in later releases uses CDI.
            sh(GENERATE).ok();
            let flags = "--gpus 1 --gpus 4";
            assert_served(&containerd.probe(&words(flags), &image, &[CUDA]), flags);
        });
    }
}
