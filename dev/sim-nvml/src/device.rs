//! Finding devices, and their plain properties.

use crate::abi::*;
use crate::processes;
use crate::state::{Handle, State, call};

#[repr(C)]
pub(crate) struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    device_id: u32,
    subsystem_id: u32,
    bus_id: [u8; 32],
}

/// Domain, bus and device of an address such as `0000:3b:00.0`.
fn parse_bus_id(text: &str) -> Result<[u32; 3]> {
    let mut numbers = text
        .split([':', '.'])
        .map(|part| u32::from_str_radix(part, 16).ok());
    let mut next = || numbers.next().flatten().ok_or(INVALID_ARGUMENT);
    Ok([next()?, next()?, next()?])
}

pub(crate) fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|i| text.as_bytes().get(i).copied().unwrap_or(0))
}

impl PciInfo {
    /// NVML writes addresses in upper case, and the newer field with a domain of eight digits.
    pub(crate) fn new(bus_id: &str, device_id: u32) -> Result<Self> {
        let [domain, bus, device] = parse_bus_id(bus_id)?;
        Ok(Self {
            legacy_bus_id: padded(&format!("{domain:04X}:{bus:02X}:{device:02X}.0")),
            domain,
            bus,
            device,
            device_id: device_id << 16 | 0x10de,
            subsystem_id: 0x134f_10de,
            bus_id: padded(&format!("{domain:08X}:{bus:02X}:{device:02X}.0")),
        })
    }
}

#[repr(C)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

fn memory_bytes(state: &State, device: Handle) -> Result<u64> {
    Ok(state.of::<u64>(device, "memory_mib")? << 20)
}

fn used_bytes(state: &State, device: Handle) -> u64 {
    let own = state.of::<u64>(device, "memory_used_mib").unwrap_or(0) << 20;
    own + processes::memory(state, device)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(out: Out<u32>) -> Code {
    call(|state| put(out, state.get("count")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<Handle>) -> Code {
    call(|state| put(out, state.open(Handle::new(index, None, None))?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByUUID(uuid: Text, out: Out<Handle>) -> Code {
    call(|state| {
        let uuid = Ok(uuid.get()?.to_owned());
        let mut devices = state
            .gpus()
            .flat_map(|gpu| state.mig_devices(gpu).chain([gpu]));
        let found = devices.find(|&device| state.recorded(device, "uuid") == uuid);
        put(out, state.open(found.ok_or(NOT_FOUND)?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(bus_id: Text, out: Out<Handle>) -> Code {
    call(|state| {
        let wanted = Ok(parse_bus_id(bus_id.get()?)?);
        let address = |gpu| parse_bus_id(&state.recorded::<String>(gpu, "bus_id")?);
        let found = state.gpus().find(|&gpu| address(gpu) == wanted);
        put(out, state.open(found.ok_or(NOT_FOUND)?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetIndex(device: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of(device, "index")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetName(device: Handle, out: Buffer<u8>, size: u32) -> Code {
    call(|state| out.text(size, &state.of::<String>(device, "name")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUUID(device: Handle, out: Buffer<u8>, size: u32) -> Code {
    call(|state| out.text(size, &state.of::<String>(device, "uuid")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMinorNumber(device: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of(device, "minor")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPciInfo_v3(device: Handle, out: Out<PciInfo>) -> Code {
    call(|state| {
        put(
            out,
            PciInfo::new(
                &state.of::<String>(device, "bus_id")?,
                state.of(device, "pci_device")?,
            )?,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetBrand(device: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of(device, "brand")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCudaComputeCapability(
    device: Handle,
    major: Out<i32>,
    minor: Out<i32>,
) -> Code {
    call(|state| {
        put(major, state.of(device, "compute_major")?)?;
        put(minor, state.of(device, "compute_minor")?)
    })
}

/// The result is total, free and used.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo(device: Handle, out: Out<[u64; 3]>) -> Code {
    call(|state| {
        let (total, used) = (memory_bytes(state, device)?, used_bytes(state, device));
        put(out, [total, total.saturating_sub(used), used])
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: Handle, out: Option<&mut MemoryV2>) -> Code {
    call(|state| {
        let (out, total) = (out.ok_or(INVALID_ARGUMENT)?, memory_bytes(state, device)?);
        state.since(11060)?;
        check_version::<MemoryV2>(out.version, 2)?;
        let used = used_bytes(state, device);
        let reserved = state.of::<u64>(device, "memory_reserved_mib").unwrap_or(0) << 20;
        *out = MemoryV2 {
            version: out.version,
            total,
            reserved,
            free: total.saturating_sub(used + reserved),
            used,
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPersistenceMode(device: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of::<bool>(device, "persistence")?.into()))
}

#[repr(C)]
struct AddressingMode {
    version: u32,
    value: u32,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetAddressingMode(gpu: Handle, out: Option<&mut AddressingMode>) -> Code {
    const HMM: u32 = 1;
    call(|state| {
        state.since(13000).and(state.check(gpu))?;
        let out = out.ok_or(INVALID_ARGUMENT)?;
        check_version::<AddressingMode>(out.version, 1)?;
        out.value = HMM;
        Ok(())
    })
}
