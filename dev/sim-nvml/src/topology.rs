//! NUMA, the PCIe tree and NVLink.

use crate::abi::*;
use crate::device::PciInfo;
use crate::state::{Handle, State, call};

const SAME_SWITCH: u32 = 10;
const SAME_NUMA_NODE: u32 = 40;
const SAME_SYSTEM: u32 = 50;
/// The limit is higher on a GPU that has more links than this.
const MAX_LINKS: u32 = 18;

fn common_ancestor(state: &State, a: Handle, b: Handle) -> Result<u32> {
    let (a, b) = (state.check(a)?, state.check(b)?);
    let same = |name| state.of::<u32>(a, name) == state.of(b, name);
    Ok(match (same("numa_node"), same("pcie_switch")) {
        (true, true) => SAME_SWITCH,
        (true, false) => SAME_NUMA_NODE,
        (false, _) => SAME_SYSTEM,
    })
}

fn of_link<T: std::str::FromStr>(state: &State, gpu: Handle, link: u32, name: &str) -> Result<T> {
    if link >= MAX_LINKS.max(state.of(gpu, "links").unwrap_or(0)) {
        return Err(INVALID_ARGUMENT);
    }
    state.of(gpu, &format!("link{link}.{name}"))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNumaNodeId(gpu: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of(gpu, "numa_node")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryAffinity(
    gpu: Handle,
    words: u32,
    out: Buffer<u64>,
    _scope: u32,
) -> Code {
    call(|state| {
        let node: u32 = state.of(gpu, "numa_node")?;
        let mask: Vec<u64> = (0..words)
            .map(|word| u64::from(word == node / 64) << (node % 64))
            .collect();
        out.fill(words, &mask)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTopologyCommonAncestor(a: Handle, b: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, common_ancestor(state, a, b)?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkState(gpu: Handle, link: u32, out: Out<u32>) -> Code {
    call(|state| put(out, of_link(state, gpu, link, "state")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkVersion(gpu: Handle, link: u32, out: Out<u32>) -> Code {
    call(|state| put(out, of_link(state, gpu, link, "version")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemoteDeviceType(gpu: Handle, link: u32, out: Out<u32>) -> Code {
    call(|state| put(out, of_link(state, gpu, link, "remote_type")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemotePciInfo_v2(
    gpu: Handle,
    link: u32,
    out: Out<PciInfo>,
) -> Code {
    call(|state| {
        let bus_id: String = of_link(state, gpu, link, "bus_id")?;
        put(
            out,
            PciInfo::new(&bus_id, of_link(state, gpu, link, "pci_device")?)?,
        )
    })
}
