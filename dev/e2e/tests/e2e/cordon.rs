//! `gpukit cordon` and `gpukit uncordon`.

use gpukit_e2e::*;

use crate::common::*;
use crate::holders_fixture::*;
use crate::plugin::start;
use crate::plugin_kubelet::{GPU, Kubelet};

const STORE: &str = "/var/lib/gpukit/health/cordons.json";
const REFUSAL: [&str; 3] = ["is cordoned", "(ticket 4711)", "gpukit uncordon"];
const OTHERS: [usize; 7] = [0, 1, 2, 4, 5, 6, 7];

#[test]
fn a_cordoned_gpu_goes_to_no_new_container_on_any_route() {
    sandboxed(Sandbox::plain().podman(), || {
        let mut node = Node::default()
            .with(|node| node.modify_device_files = false)
            .install();
        sh(GENERATE).ok();
        let podman = Engine::Podman.start();
        let image = podman.load(&Image::debian(), &[]);
        let running = asking("3");
        let running = running.start();
        assert_has(
            &sh("gpukit cordon 3 --reason 'ticket 4711'").ok(),
            &[&node.gpus[3].uuid],
        );
        assert_eq!(indices(&node, &running.probe(&[])), [3]);
        let report = ps();
        let gpu = device(&report, "3");
        assert_eq!(
            (&gpu["state"], &gpu["cordon"]["reason"]),
            (&json!("cordoned"), &json!("ticket 4711"))
        );
        assert_eq!(holders(&report, "kind"), ["3=container"]);

        let routes: [fn(&str) -> Bundle; 4] = [
            asking,
            |devices| hooked(asking(devices)),
            |devices| asking(devices).runtime("nvidia-container-runtime.cdi"),
            |devices| with_sys_admin(asking(devices)),
        ];
        for route in routes {
            let report = route("all").probe(&[]);
            assert_eq!(indices(&node, &report), OTHERS);
            assert_has(&report.stderr, &["leaving out", "ticket 4711"]);
            route("2,3").run(&[PROBE]).fails(&REFUSAL);
        }
        for more in [&[][..], &["--cap-add", "SYS_ADMIN"]] {
            let with = |device| {
                podman.run(
                    &[&["--runtime", "runc", "--device", device], more].concat(),
                    &image,
                    &[PROBE],
                )
            };
            assert_eq!(indices(&node, &with("nvidia.com/gpu=all").report()), OTHERS);
            with("nvidia.com/gpu=3").fails(&REFUSAL);
        }
        // The engine gives it every node, which does not mean that it has named the cordoned GPU.
        podman
            .run(
                &["--privileged", "--device", "nvidia.com/gpu=2"],
                &image,
                &["true"],
            )
            .ok();
        run("nvidia-container-cli", &["list", "--device=3"]).fails(&REFUSAL);
        sh("gpukit cordon 7").ok();
        assert_has(
            &sh("gpukit doctor --smoke").stdout,
            &["GPUs 3, 7 are cordoned", "for GPU 6 may open"],
        );

        sh("gpukit uncordon 3 7").ok();
        assert_eq!(asking("all").probe(&[]).gpu_minors().len(), 8);
        assert_has(&sh("gpukit uncordon 3").ok(), &["no cordon"]);

        // On a node with one GPU, having named it looks like having been given every node.
        drop(running);
        node.change(|node| node.gpus.truncate(1));
        sh(&format!(
            "{GENERATE}; gpukit cordon 0 --reason 'ticket 4711'"
        ))
        .ok();
        let flags = [
            "--runtime",
            "runc",
            "--cap-add",
            "SYS_ADMIN",
            "--device",
            "nvidia.com/gpu=0",
        ];
        podman.run(&flags, &image, &["true"]).fails(&REFUSAL);
        // A privileged container does not make the drained node look busy.
        sh(&format!("podman run -d --privileged {image} sleep 3600")).ok();
        assert_eq!(holders(&ps(), "name"), [""; 0]);
    });
}

#[test]
fn a_cordon_follows_its_gpu_through_a_reboot_and_damage_withholds_every_gpu() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_mig(7, &[3, 3]).install();
        sh("gpukit cordon 3,7:0 --reason 'ticket 4711'; gpukit cordon 3").ok();
        sh("gpukit cordon 1 9").fails(&["\"9\"", "To fix"]);
        sh("gpukit cordon 1 --reason \"$(printf 'a\\nb')\"").fails(&["one line"]);
        sh("setpriv --reuid 4321 --regid 4321 --clear-groups gpukit uncordon 3")
            .fails(&["as root"]);
        assert_eq!(
            serde_json::from_str::<Value>(&read(STORE)).unwrap()["format"],
            1
        );

        // The card has moved to another slot, and has another index and minor.
        node.change(|node| {
            let uuids = [3, 0].map(|index| node.gpus[index].uuid.clone());
            [node.gpus[0].uuid, node.gpus[3].uuid] = uuids;
        });
        node.reboot();
        sh(GENERATE).ok();
        for kind in ["", "nvidia.com/gpu="] {
            let ask = |device: &str| asking(&format!("{kind}{device}"));
            for refused in ["0", "7:0"] {
                ask(refused).run(&[PROBE]).fails(&REFUSAL);
            }
            for served in ["1", "3", "7:1"] {
                ask(served).probe(&[]);
            }
        }
        sh("gpukit cordon 7; gpukit uncordon 7:1").fails(&["the whole GPU"]);
        sh("gpukit uncordon 7").ok();
        asking("7:0").probe(&[]);
        let gone = node.gpus[0].uuid.clone();
        node.change(|node| drop(node.gpus.remove(0)));
        assert_has(
            &sh(&format!("gpukit uncordon {gone}")).ok(),
            &["no longer cordoned"],
        );

        for text in ["", r#"{"format": 2}"#] {
            write(STORE, text);
            asking("1").run(&[PROBE]).fails(&[STORE, "To fix"]);
            sh("gpukit cordon 1").fails(&[STORE]);
            assert_eq!(read(STORE), text);
        }
        starts_without_gpu(&asking("void"));
    });
}

#[test]
fn the_device_plugin_withdraws_a_cordoned_gpu_even_if_it_sees_only_the_kubelets_directory() {
    sandboxed(Sandbox::plain(), || {
        Node::default().with_gpus(4).install();
        let kubelet = Kubelet::start();
        let plugin = start("");
        kubelet.sees(&[(GPU, 4, 4)]);
        sh("gpukit cordon 1 2 --reason 'ticket 4711'").ok();
        kubelet.sees(&[(GPU, 2, 4)]);
        plugin.says("ticket 4711");
        sh("gpukit uncordon 2").ok();
        kubelet.sees(&[(GPU, 3, 4)]);
        write(STORE, "");
        kubelet.sees(&[(GPU, 0, 4)]);
        std::fs::remove_file(STORE).unwrap();
        kubelet.sees(&[(GPU, 3, 4)]);
        sh("gpukit uncordon all").ok();
        kubelet.sees(&[(GPU, 4, 4)]);
    });
}
