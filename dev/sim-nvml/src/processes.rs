//! The processes on a device, and their utilisation.

use std::path::Path;
use std::time::SystemTime;

use crate::abi::*;
use crate::state::{Handle, State, call};

#[derive(Clone, Copy)]
#[repr(C)]
struct Info {
    pid: u32,
    bytes: u64,
    gi: u32,
    ci: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Sample {
    pid: u32,
    microseconds: u64,
    /// Of the multiprocessors, the memory, the encoder and the decoder.
    percent: [u32; 4],
}

struct Process {
    info: Info,
    work: String,
    percent: u32,
    is_visible: bool,
}

/// A GPU's handle also gives those of its MIG devices.
fn all(state: &State, device: Handle) -> Result<Vec<Process>> {
    let parse = |entry: &str| {
        let [pid, work, bytes, percent, slot, is_foreign] = Vec::from_iter(entry.split(','))[..]
        else {
            return None;
        };
        let mig = match slot.parse() {
            Ok(slot) => state.mig_devices(device).nth(slot)?,
            Err(_) => device.gpu(),
        };
        Some(Process {
            info: Info {
                pid: pid.parse().ok()?,
                bytes: bytes.parse().ok()?,
                gi: mig.gi().unwrap_or(u32::MAX),
                ci: mig.ci().unwrap_or(u32::MAX),
            },
            work: work.to_owned(),
            percent: percent.parse().ok()?,
            is_visible: is_foreign == "true" || Path::new("/proc").join(pid).exists(),
        })
    };
    let list: String = state.of(state.check(device)?.gpu(), "processes")?;
    let mut processes = Vec::from_iter(list.split_whitespace().filter_map(parse));
    processes.retain(|process| device.gi().is_none_or(|gi| gi == process.info.gi));
    Ok(processes)
}

/// A process that the caller cannot see uses the device all the same. One that has ended is gone.
fn running(state: &State, device: Handle) -> Result<impl Iterator<Item = Info>> {
    let runs = |pid: u32| Path::new("/host/proc").join(pid.to_string()).exists();
    let processes = all(state, device)?.into_iter();
    let running = processes.filter(move |process| process.is_visible || runs(process.info.pid));
    Ok(running.map(|process| process.info))
}

pub(crate) fn memory(state: &State, device: Handle) -> u64 {
    let bytes = running(state, device)
        .into_iter()
        .flatten()
        .map(|info| info.bytes);
    bytes.filter(|bytes| *bytes != u64::MAX).sum()
}

pub(crate) fn is_busy(state: &State, device: Handle) -> Result<bool> {
    Ok(running(state, device)?.any(|info| device.ci().is_none_or(|ci| ci == info.ci)))
}

fn fill<T: Copy>(values: &[T], count: Option<&mut u32>, out: Buffer<T>) -> Result {
    let count = count.ok_or(INVALID_ARGUMENT)?;
    let room = std::mem::replace(count, values.len().try_into().or(Err(UNKNOWN))?);
    match values.len() {
        0 => Ok(()),
        length if length > room as usize => Err(INSUFFICIENT_SIZE),
        _ => out.fill(room, values),
    }
}

fn list(device: Handle, kinds: &[&str], count: Option<&mut u32>, out: Buffer<Info>) -> Code {
    call(|state| {
        match &*state.of::<String>(device.gpu(), "process_list")? {
            "Fails" => return Err(UNKNOWN),
            "Hangs" => loop {
                std::thread::park()
            },
            _ => {}
        }
        let mut processes = all(state, device)?;
        processes.retain(|process| process.is_visible && kinds.contains(&&*process.work));
        if device.ci().is_some() {
            processes.retain(|process| device.ci() == Some(process.info.ci));
        }
        fill(
            &Vec::from_iter(processes.iter().map(|process| process.info)),
            count,
            out,
        )
    })
}

macro_rules! lists {
    ($($name:ident: $kinds:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(device: Handle, count: Option<&mut u32>, out: Buffer<Info>) -> Code {
            list(device, &$kinds, count, out)
        }
    )*};
}

lists! {
    nvmlDeviceGetComputeRunningProcesses_v2: ["Compute", "Both", "Mps"];
    nvmlDeviceGetComputeRunningProcesses_v3: ["Compute", "Both", "Mps"];
    nvmlDeviceGetGraphicsRunningProcesses_v2: ["Graphics", "Both"];
    nvmlDeviceGetGraphicsRunningProcesses_v3: ["Graphics", "Both"];
    nvmlDeviceGetMPSComputeRunningProcesses_v2: ["Mps"];
    nvmlDeviceGetMPSComputeRunningProcesses_v3: ["Mps"];
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetProcessUtilization(
    gpu: Handle,
    out: Buffer<Sample>,
    count: Option<&mut u32>,
    since: u64,
) -> Code {
    call(|state| {
        state.of::<u32>(gpu, "utilization")?;
        if state.recorded(gpu, "mig") == Ok(true) {
            return Err(NOT_SUPPORTED);
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().or(Err(UNKNOWN))?;
        let now = u64::try_from(now.as_micros()).or(Err(UNKNOWN))?;
        let mut samples = Vec::new();
        for process in all(state, gpu)?
            .iter()
            .filter(|one| one.is_visible && one.work != "Mps")
        {
            // The driver's buffer also holds what the process did ten minutes ago.
            for (microseconds, percent) in [(now - 600_000_000, 100), (now, process.percent)] {
                if microseconds > since && percent > 0 {
                    samples.push(Sample {
                        pid: process.info.pid,
                        microseconds,
                        percent: [percent, 0, 0, 0],
                    });
                }
            }
        }
        if samples.is_empty() {
            return Err(NOT_FOUND);
        }
        fill(&samples, count, out)
    })
}
