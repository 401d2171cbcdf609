//! The labels, through `gpu-feature-discovery`, which needs no cluster for a file.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use gpukit_e2e::*;

use crate::common::assert_has;
use crate::health_common::Background;

const PROGRAM: &str = "/usr/bin/gpu-feature-discovery";
const ONCE: &str = "gpu-feature-discovery --oneshot --no-timestamp --use-node-feature-api=false -o '' \
                    --machine-type-file /etc/machine";

type Labels = BTreeMap<String, String>;

fn parse(text: &str) -> Labels {
    let pairs = text
        .split_whitespace()
        .map(|line| line.split_once('=').unwrap());
    (pairs.map(|(name, value)| (name.trim_start_matches("nvidia.com/").into(), value.into())))
        .collect()
}

fn labels(config: &str) -> Labels {
    write("/etc/plugin.yaml", config);
    parse(&sh(&format!("{ONCE} --config-file /etc/plugin.yaml")).ok())
}

/// `name=-` means that there is no such label.
#[track_caller]
fn check(config: &str, expected: &str) {
    let (found, expected) = (labels(config), parse(expected));
    let value = |name| found.get(name).cloned().unwrap_or("-".into());
    let found = Labels::from_iter(expected.keys().map(|name| (name.clone(), value(name))));
    assert_eq!(found, expected);
}

fn install(node: Node) -> Simulation {
    symlink("gpukit", PROGRAM);
    write("/etc/machine", "Standard PC (Q35 + ICH9, 2009)\n");
    node.with_version("580.65.06").install()
}

#[test]
fn labels_describe_the_driver_the_gpus_and_their_sharing() {
    sandboxed(Sandbox::plain(), || {
        let mut node = install(Node::default());
        let whole = "cuda.driver-version.full=580.65.06 cuda.driver-version.major=580
            cuda.driver-version.minor=65 cuda.driver-version.revision=06 cuda.driver.major=580
            cuda.driver.minor=65 cuda.driver.rev=06 cuda.runtime-version.full=13.0
            cuda.runtime-version.major=13 cuda.runtime-version.minor=0 cuda.runtime.major=13
            cuda.runtime.minor=0 gpu.compute.major=8 gpu.compute.minor=0 gpu.count=8 gpu.family=ampere
            gpu.machine=Standard-PC-Q35-ICH9-2009 gpu.memory=81920 gpu.mode=compute
            gpu.product=NVIDIA-A100-80GB-PCIe gpu.replicas=1 gpu.sharing-strategy=none
            mig.capable=true mps.capable=false vgpu.present=false";
        assert_eq!(labels(""), parse(whole));
        let shared = |more: &str, item: &str| {
            format!(
                "sharing: {{timeSlicing: {{{more} resources: [{{name: nvidia.com/gpu, replicas: 4, {item}}}]}}}}"
            )
        };
        let sliced = "gpu.count=8 gpu.replicas=4 gpu.sharing-strategy=time-slicing gpu.product=NVIDIA-A100-80GB-PCIe";
        check(&shared("", ""), &format!("{sliced}-SHARED"));
        check(&shared("renameByDefault: true,", ""), sliced);
        check(&shared("", "rename: nvidia.com/part"), sliced);

        node.change(|node| {
            node.upgrade("550.78");
            node.gpus = (0..2).map(Gpu::geforce).collect();
            for gpu in &mut node.gpus {
                (gpu.sensors.fabric, gpu.sensors.clique) = (Fabric::Joined, (0xabc << 112 | 1, 7));
            }
            node.gpus[0].vgpu_host = Some(("550.54.10", "r550_00"));
        });
        check(
            "",
            "cuda.driver-version.revision= gpu.family=ada-lovelace mig.capable=false
            gpu.clique=0abc0000-0000-0000-0000-000000000001.7 vgpu.present=true
            vgpu.host-driver-version=550.54.10 vgpu.host-driver-branch=r550_00",
        );
        node.change(|node| node.gpus[1].sensors.clique.1 = 8);
        check("", "gpu.clique=-");
    });
}

#[test]
fn labels_follow_the_mig_strategy() {
    sandboxed(Sandbox::plain(), || {
        let mut node = install(
            Node::default()
                .with_gpus(2)
                .with_mig(0, &[3, 3])
                .with_mig(1, &[3]),
        );
        let (single, mixed) = (
            "flags: {migStrategy: single}",
            "flags: {migStrategy: mixed}",
        );
        check(
            "",
            "gpu.count=2 gpu.replicas=0 gpu.product=NVIDIA-A100-80GB-PCIe mig.strategy=-",
        );
        check(
            single,
            "gpu.product=NVIDIA-A100-80GB-PCIe-MIG-3g.40gb gpu.count=3 gpu.replicas=1 gpu.family=ampere
            gpu.multiprocessors=42 gpu.slices.gi=3 gpu.slices.ci=3 gpu.engines.copy=3 gpu.engines.ofa=0
            mig.strategy=single",
        );
        let invalid = "gpu.product=NVIDIA-A100-80GB-PCIe-MIG-INVALID gpu.count=0 gpu.memory=0 gpu.sharing-strategy=";
        for second in [Some(&[3, 2][..]), Some(&[]), None] {
            node.change(|node| match second {
                Some(slices) => node.gpus[1].set_mig(slices),
                None => node.gpus[1].mig = None,
            });
            check(single, invalid);
        }
        check(
            mixed,
            "gpu.count=2 gpu.replicas=1 mig.strategy=mixed mig-3g.40gb.count=2 mig-3g.40gb.replicas=1
            mig-3g.40gb.product=NVIDIA-A100-80GB-PCIe-MIG-3g.40gb mig-2g.20gb.count=-",
        );
    });
}

#[test]
fn the_file_follows_the_node_keeps_its_model_and_goes_with_the_program() {
    sandboxed(Sandbox::plain(), || {
        let mut node = install(Node::default().with_gpus(4).with(|node| {
            (node.gpus[0], node.gpus[1]) = (Gpu::h100(0), Gpu::h100(1));
        }));
        let file = "/etc/features.d/gfd";
        let config = |more: &str| {
            let flags = format!(
                "flags: {{useNodeFeatureAPI: false, gfd: {{outputFile: {file}, sleepInterval: 1m}}}}"
            );
            write("/etc/plugin.yaml", format!("{flags}\n{more}"));
        };
        config("");
        let daemon = Background(
            Command::new(PROGRAM)
                .env("CONFIG_FILE", "/etc/plugin.yaml")
                .spawn()
                .unwrap(),
        );
        let has = |line: &str| {
            eventually(line, || {
                Path::new(file).exists() && read(file).contains(&format!("nvidia.com/{line}\n"))
            });
        };
        has("gpu.product=NVIDIA-A100-80GB-PCIe");
        assert_has(
            &read(file),
            &["gpu.count=2\n", "nvidia.com/gfd.timestamp=1"],
        );
        config("sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}");
        has("gpu.replicas=2");

        // Now the other model has more GPUs that answer, and the product still stays.
        node.change(|node| node.gpus[3].lost = true);
        sh("gpukit refresh").ok();
        check("", "gpu.count=1 gpu.product=NVIDIA-A100-80GB-PCIe");
        sh(&format!("kill {}", daemon.0.id())).ok();
        eventually("the file is removed", || !Path::new(file).exists());

        write("/etc/plugin.yaml", "flags: {gfd: {sleepInterval: soon}}");
        sh(&format!("{ONCE} --config-file /etc/plugin.yaml"))
            .fails(&["flags.gfd.sleepInterval", "30s"]);
        sh("gpu-feature-discovery").fails(&["NODE_NAME"]);
        node.change(|node| node.driver.files = Files::Absent);
        sh(ONCE).fails(&["--fail-on-init-error=false"]);
        assert_eq!(sh(&format!("FAIL_ON_INIT_ERROR=false {ONCE}")).ok(), "");
    });
}
