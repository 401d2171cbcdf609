//! What the kernel, JetPack, the kubelet and the GPU Operator write.

use gpukit_cdi::{Header, service_settings};
use gpukit_discover::driver_ready::DriverReady;
use gpukit_discover::tegra::csv;
use gpukit_grant::kubelet::Checkpoint;
use gpukit_health::kernel_log::{self, Message};
use gpukit_linux::mount_table;
use gpukit_model::inventory::normal_bus_id;
use gpukit_node::kernel::{self, Majors, MigMinors};

use crate::{Target, accepted, parts, texts, with_bom_and_crlf};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "driver_ready",
        check: driver_ready,
        seeds: || {
            texts(&[
                "IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT=/run/nvidia/driver\nNVIDIA_DEV_ROOT=/\n",
                "export NVIDIA_DRIVER_ROOT = '/a b' # one\nNVIDIA_DRIVER_ROOT=\"/c\"\nNVIDIA_DRIVER_ROOT=/d\t# x",
            ])
        },
    },
    Target {
        name: "jetson_csv",
        check: jetson_csv,
        seeds: || {
            texts(&[
                "dev, nvmap\ndir, /dev/dri/by-path\n# a note\n\"lib\";\"/usr/lib/a*.so\";\nsym\t/b\nlbi, /c\n",
            ])
        },
    },
    Target {
        name: "kubelet_checkpoint",
        check: kubelet_checkpoint,
        seeds: || {
            texts(&[
                r#"{"Data":{"PodDeviceEntries":[{"PodUID":"u","ContainerName":"c","ResourceName":"nvidia.com/gpu","DeviceIDs":{"0":["GPU-1"]},"AllocResp":"CgYKAWESAWI="}],"RegisteredDevices":{"nvidia.com/gpu":["GPU-1"]}},"Checksum":1}"#,
            ])
        },
    },
    Target {
        name: "spec_ownership",
        check: spec_ownership,
        seeds: || {
            texts(&[
                "# Two GPUs\nA=b\\\n c\nNVIDIA_CTK_CDI_GENERATE_DEVICE_IDS=0,1\n",
                "# gpukit-origin: {\"format\":1,\"owner\":\"gpukit\",\"recipe\":{}}\n# gpukit-sha256: 0\n",
            ])
        },
    },
    Target {
        name: "kernel_log",
        check: kernel_line,
        seeds: || {
            texts(&[
                "4,7,1000,-;NVRM: Xid (PCI:0000:3b:00 GPU-I:03): 79, pid=1, name=a\n",
                "4,8,1001,c;NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
                "4,9,1002,-;NVRM: The NVIDIA GPU 3b:00.0\\x0aNVRM: has fallen off the bus",
                "3,10,1003,-;nvidia-nvswitch2: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 3",
                "6,11,1004,-;NVRM: loading NVIDIA UNIX x86_64 Kernel Module  570.124.06",
            ])
        },
    },
    Target {
        name: "proc_files",
        check: proc_file,
        seeds: || {
            texts(&[
                "36 25 0:31 /a\\040b /sys/fs/cgroup rw shared:9 - cgroup cgroup rw,devices",
                "Character devices:\n195 nvidia\n510 nvidia-uvm\n\nBlock devices:\n  7 loop\n",
                "config 1\nmonitor 2\ngpu0/gi1/ci0/access 13\n",
                "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.124.06  Release\n",
            ])
        },
    },
];

/// No text passes for a generated spec by chance, and a later setting is never overlooked.
fn spec_ownership(input: &[u8]) -> bool {
    let [text] = parts(input);
    assert!(!matches!(Header::parse(&text), Header::Intact(_)));
    let Ok(mut names) = service_settings::variables(&text) else {
        return false;
    };
    names.push("NVIDIA_CTK_LATER".to_owned());
    let later = service_settings::variables(&format!("{text}\n\nNVIDIA_CTK_LATER=1"));
    assert_eq!(later, Ok(names));
    true
}

fn kubelet_checkpoint(input: &[u8]) -> bool {
    let Some(checkpoint) = accepted(Checkpoint::parse(input)) else {
        return false;
    };
    for entry in &checkpoint.entries {
        accepted(entry.response());
        assert!(entry.resource_name != "nvidia.com/gpu" || checkpoint.has_nvidia_gpus());
    }
    true
}

/// Paths are absolute, no root is the host's own, and a later line comes first.
fn driver_ready(input: &[u8]) -> bool {
    let [text] = parts(input);
    let ready = DriverReady::parse(&text);
    for path in ready.roots.iter().chain(&ready.dev_root) {
        assert!(path.is_absolute() && text.contains(path.to_str().unwrap()));
    }
    assert!(ready.roots.iter().all(|root| root.parent().is_some()));
    if let Some(saved) = with_bom_and_crlf(&text) {
        assert_eq!(DriverReady::parse(&saved), ready);
    }
    let later = DriverReady::parse(format!("{text}\nNVIDIA_DRIVER_ROOT=/later"));
    assert_eq!(later.roots, [&["/later".into()], &ready.roots[..]].concat());
    assert_eq!(later.dev_root, ready.dev_root);
    !ready.roots.is_empty()
}

/// An address is in sysfs's form, and a message that merely quotes the driver reports nothing.
fn kernel_line(input: &[u8]) -> bool {
    let [line] = parts(input);
    let Some(record) = kernel_log::parse(&line) else {
        return false;
    };
    let (head, message) = line.split_once(';').unwrap();
    assert_eq!(head.split(',').nth(1).unwrap().parse(), Ok(record.number));
    assert_eq!(kernel_log::parse(&format!("{head};a[1]: {message}")), None);
    assert_eq!(kernel_log::parse(&format!("{head};a[1]: {line}")), None);
    let address = match &record.message {
        Message::Xid(xid) => Some(&xid.address),
        Message::Sxid { address, .. } | Message::StartFailed { address } => Some(address),
        Message::DriverLoaded => None,
    };
    assert!(address.is_none_or(|address| normal_bus_id(address).as_ref() == Some(address)));
    assert_eq!(kernel_log::parse(&format!("{line}\n")), Some(record));
    true
}

/// Each value comes from its own column, and no block device passes for a character device.
fn proc_file(input: &[u8]) -> bool {
    let [text] = parts(input);
    let mount = mount_table::parse(&text);
    if let Some(mount) = &mount {
        let columns: Vec<_> = text.split(' ').skip(3).take(2).collect();
        assert_eq!(columns, [&mount.root, &mount.point]);
    }
    let major = Majors(text.clone()).gpus();
    let with_blocks = format!("{text}\nBlock devices:\n1 nvidia-frontend");
    assert_eq!(Majors(with_blocks).gpus(), major);

    let minors = MigMinors(text.clone());
    let first = minors.all().next();
    assert!(first.is_none_or(|(name, minor)| minors.get(name) == Some(minor)));
    let version = kernel::version_in_banner(&text);
    assert!((version.iter()).all(|found| text.contains(found.as_str())));
    mount.is_some() || major.is_some() || first.is_some() || version.is_some()
}

fn jetson_csv(input: &[u8]) -> bool {
    let (rows, flaws) = csv::parse(input);
    assert!(
        rows.iter()
            .all(|row| !row.path.is_empty() && !row.path.contains(char::is_control))
    );
    assert!(
        flaws
            .iter()
            .all(|flaw| flaw.cause.starts_with("line ") && !flaw.remedy.is_empty())
    );
    if let Some(text) = str::from_utf8(input).ok().and_then(with_bom_and_crlf) {
        assert_eq!(csv::parse(text.as_bytes()), (rows.clone(), flaws));
    }
    !rows.is_empty()
}
