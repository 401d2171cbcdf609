//! dcgm-exporter's files, requests for free GPUs, and what /proc and sysfs say of a process and a GPU.

use gpukit_agent::api::web_config::WebConfig;
use gpukit_agent::metrics::Selection;
use gpukit_holders::cgroups::container_id;
use gpukit_linux::file::decode;
use gpukit_linux::process::Process;
use gpukit_model::comma_list;
use gpukit_model::free::FreeRequest;
use gpukit_node::pci::Vgpu;

use crate::{Target, accepted, parts, texts, with_bom_and_crlf};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "counters_file",
        check: counters_file,
        seeds: || {
            texts(&[
                "# Clocks\nDCGM_FI_DEV_SM_CLOCK,  gauge, In MHz.\n\n\"DCGM_FI_DEV_FB_USED\",counter,\"a, \"\"b\"\"\"\n\
                 DCGM_FI_DRIVER_VERSION, label, x\nDCGM_EXP_P2P_STATUS, counter, y\n",
            ])
        },
    },
    Target {
        name: "web_config",
        check: |input| accepted(WebConfig::parse(&decode(input))).is_some(),
        seeds: || {
            texts(&[
                "tls_server_config:\n  cert_file: a\n  key_file: b\n  min_version: TLS13\n",
                "basic_auth_users: {a: $2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW}",
            ])
        },
    },
    Target {
        name: "pci_config",
        check: |input| input.first_chunk().and_then(Vgpu::parse).is_some(),
        seeds: || {
            let mut config = vec![0; 256];
            (config[6], config[0x34]) = (0x10, 0x40);
            config[0x40..0x4f].copy_from_slice(b"\x09\0\x20VF\x01\x03x\0\x16550.5");
            vec![config]
        },
    },
    Target {
        name: "free_request",
        check: free_request,
        seeds: || texts(&["free", "nvidia.com/gpu=free:12"]),
    },
    Target {
        name: "process_files",
        check: process_files,
        seeds: || {
            let stat = "47 (a) b) S 1 47 47 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 1234 9";
            texts(&[&format!(
                "{stat}\u{0}0::/a.slice/docker-{}.scope\n",
                "ab".repeat(32)
            )])
        },
    },
];

fn counters_file(input: &[u8]) -> bool {
    let read = |bytes: &[u8]| accepted(Selection::parse(&decode(bytes), &mut Vec::new()));
    let selection = read(input);
    if let Some(saved) = with_bom_and_crlf(&decode(input)).filter(|_| input.is_ascii()) {
        assert_eq!(read(saved.as_bytes()), selection);
    }
    selection.is_some()
}

fn free_request(input: &[u8]) -> bool {
    let names = Vec::from_iter(comma_list(&decode(input)).map(str::to_owned));
    let request = accepted(FreeRequest::among(&names)).flatten();
    assert!(request.is_none_or(|request| request.count > 0 && names.len() == 1));
    request.is_some()
}

fn process_files(input: &[u8]) -> bool {
    let [stat, cgroups] = parts(input);
    let id = container_id(&cgroups);
    assert!(id.is_none_or(|id| id.len() == 64 && cgroups.contains(id)));
    let process = Process::parse(&stat);
    assert!(
        process
            .as_ref()
            .is_none_or(|process| stat.contains(&format!("({})", process.name)))
    );
    process.is_some() && id.is_some()
}
