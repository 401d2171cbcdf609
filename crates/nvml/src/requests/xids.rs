//! Waits for NVML's XID events.
#![expect(
    unsafe_code,
    reason = "nvml-wrapper's events lack the MIG instance, and one GPU's refusal frees its whole set"
)]

use std::io::{self, Write};
use std::sync::mpsc;
use std::time::Duration;

use gpukit_model::inventory::normal_bus_id;
use gpukit_model::{Remedy, Result};
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{EventSet, Nvml};
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlEventData_t};
use serde::{Deserialize, Serialize};

use crate::errors::RAISE_LIMITS;
use crate::protocol::{self, Request};
use crate::session::Session;

const WAIT_MS: u32 = 60_000;
/// While a GPU is lost, each wait may fail at once.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// Has the worker report XIDs from now on, through [`Worker::take_xids`](crate::Worker::take_xids).
/// A GPU or a driver that has no events is no error.
#[derive(Serialize, Deserialize)]
pub struct WatchXids;

#[derive(Debug, Serialize, Deserialize)]
pub struct XidEvent {
    pub pci_bus_id: String,
    /// The MIG GPU instance.
    pub instance: Option<u32>,
    pub code: u32,
}

impl Request for WatchXids {
    type Reply = ();

    fn answer(self, session: &'static Session) -> Result<()> {
        let nvml = session.nvml()?;
        let (registering, registered) = mpsc::channel::<()>();
        let thread = std::thread::Builder::new().spawn(move || {
            let set = register_all(nvml).filter(|(_, gpus)| !gpus.is_empty());
            drop(registering);
            set.map(|(set, gpus)| forward(nvml, &set, &gpus))
        });
        thread.remedy(RAISE_LIMITS)?;
        // Once the caller has the reply, no XID may be missed.
        let _ = registered.recv();
        Ok(())
    }
}

fn forward(nvml: &Nvml, set: &EventSet<'_>, gpus: &[Source]) -> io::Result<()> {
    loop {
        match wait(nvml, set) {
            Ok(event) => {
                let Some((_, address)) = gpus.iter().find(|(gpu, _)| *gpu == event.device) else {
                    continue;
                };
                let event = XidEvent {
                    pci_bus_id: address.clone(),
                    instance: Some(event.gpuInstanceId).filter(|id| *id != u32::MAX),
                    code: event.eventData.try_into().unwrap_or(u32::MAX),
                };
                // The library may have printed half a line.
                writeln!(io::stdout())?;
                protocol::send(io::stdout(), &event)?;
            }
            Err(NvmlError::Timeout) => {}
            Err(_) => std::thread::sleep(PAUSE_AFTER_ERROR),
        }
    }
}

/// A GPU's handle and its PCI address. The address is kept because a lost GPU no longer reports it.
type Source = (nvmlDevice_t, String);

fn register_all(nvml: &Nvml) -> Option<(EventSet<'_>, Vec<Source>)> {
    let mut indices: Vec<_> = (0..nvml.device_count().ok()?).collect();
    'retry: loop {
        let (set, mut gpus) = (nvml.create_event_set().ok()?, Vec::new());
        for (at, index) in indices.iter().enumerate() {
            match register(nvml, *index, &set) {
                Ok(gpu) => gpus.push(gpu),
                // This one error leaves the set in an undefined state.
                Err(NvmlError::Unknown) => {
                    indices.remove(at);
                    continue 'retry;
                }
                Err(_) => {}
            }
        }
        return Some((set, gpus));
    }
}

fn register(nvml: &Nvml, index: u32, set: &EventSet<'_>) -> Result<Source, NvmlError> {
    let gpu = nvml.device_by_index(index)?;
    let address = normal_bus_id(&gpu.pci_info()?.bus_id).ok_or(NvmlError::GetPciInfoFailed)?;
    let function = nvml_sym(nvml.lib().nvmlDeviceRegisterEvents.as_ref())?;
    // SAFETY: `gpu` and `set` borrow the started NVML, so both handles are live. The GPU's is kept
    // only to be compared.
    unsafe {
        let kinds = EventTypes::CRITICAL_XID_ERROR.bits();
        nvml_try(function(gpu.handle(), kinds, set.handle()))?;
        Ok((gpu.handle(), address))
    }
}

fn wait(nvml: &Nvml, set: &EventSet<'_>) -> Result<nvmlEventData_t, NvmlError> {
    let function = nvml_sym(nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    let mut event = nvmlEventData_t {
        device: std::ptr::null_mut(),
        eventType: 0,
        eventData: 0,
        gpuInstanceId: u32::MAX,
        computeInstanceId: u32::MAX,
    };
    // SAFETY: `set` borrows the started NVML and only this thread uses it. The function fills the
    // one struct that it is given.
    nvml_try(unsafe { function(set.handle(), &mut event, WAIT_MS) })?;
    Ok(event)
}
