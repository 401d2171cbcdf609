//! The devices that this process sees, their memory, and the faults that a test has planted.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, fs};

use crate::ptx::Memory;

/// As in `CUresult`.
pub(crate) type Result<T = ()> = std::result::Result<T, i32>;
pub(crate) const INVALID_VALUE: i32 = 1;
pub(crate) const WORD: usize = 8;
/// Small, since every thread is interpreted.
pub(crate) const FREE_BYTES: usize = 2 << 20;
pub(crate) const MULTIPROCESSORS: u32 = 2;

pub(crate) struct Machine {
    /// The simulator's name for each visible device's GPU, such as `gpu3`.
    pub(crate) gpus: Vec<String>,
    pub(crate) current: usize,
    /// By address, the device and the words.
    pub(crate) buffers: BTreeMap<u64, (usize, Vec<u64>)>,
    /// It moves only with copies.
    pub(crate) seconds: f64,
    /// A buffer's word whose lowest bit stays 0.
    pub(crate) stuck: Option<u64>,
}

static MACHINE: Mutex<Machine> = Mutex::new(Machine {
    gpus: Vec::new(),
    current: 0,
    buffers: BTreeMap::new(),
    seconds: 0.0,
    stuck: None,
});

pub(crate) fn machine() -> MutexGuard<'static, Machine> {
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The simulator's lines of `KEY=VALUE`, those that programs have changed first.
pub(crate) fn state() -> String {
    let files = ["changes", "nvml"].map(|name| {
        let mut roots = ["", "/host"].into_iter();
        roots.find_map(|root| fs::read_to_string(format!("{root}/.testbed/sim/{name}")).ok())
    });
    files.into_iter().flatten().collect()
}

impl Machine {
    pub(crate) fn start(&mut self) {
        let state = state();
        let visible = env::var("CUDA_VISIBLE_DEVICES").unwrap_or("gpu0.uuid".into());
        let gpu = |uuid| {
            Some(
                state
                    .lines()
                    .find(|line| line.contains(uuid))?
                    .split_once('.')?
                    .0
                    .to_owned(),
            )
        };
        self.gpus = visible.split_terminator(',').map_while(gpu).collect();
    }

    pub(crate) fn value(&self, device: usize, name: &str) -> Result<String> {
        let key = format!("{}.{name}=", self.gpus.get(device).ok_or(INVALID_VALUE)?);
        let value = state()
            .lines()
            .find_map(|line| line.strip_prefix(&key).map(str::to_owned));
        value.ok_or(INVALID_VALUE)
    }

    pub(crate) fn has(&self, device: usize, fault: &str) -> bool {
        self.value(device, "cuda")
            .is_ok_and(|planted| planted == fault)
    }

    pub(crate) fn free_bytes(&self) -> usize {
        let own = self
            .buffers
            .values()
            .filter(|(device, _)| *device == self.current);
        FREE_BYTES - own.map(|(_, words)| WORD * words.len()).sum::<usize>()
    }

    pub(crate) fn words(&mut self, address: u64, bytes: usize) -> Result<&mut [u64]> {
        let (start, (_, words)) = self
            .buffers
            .range_mut(..=address)
            .next_back()
            .ok_or(INVALID_VALUE)?;
        let first = (address - start) as usize / WORD;
        (words.get_mut(first..first + bytes / WORD))
            .filter(|_| address.is_multiple_of(8))
            .ok_or(INVALID_VALUE)
    }

    /// Lets the time of a copy pass, and spoils it if the device has that fault.
    pub(crate) fn carry(
        &mut self,
        device: usize,
        words: &mut [u64],
        rate: &str,
        fault: &str,
    ) -> Result {
        let rate: f64 = self.value(device, rate)?.parse().or(Err(INVALID_VALUE))?;
        self.seconds += (WORD * words.len()) as f64 / rate / 1e9;
        words[words.len() / 2] ^= u64::from(self.has(device, fault)) << 17;
        Ok(())
    }
}

impl Memory for Machine {
    fn load(&mut self, address: u64) -> Option<u64> {
        Some(self.words(address, WORD).ok()?[0])
    }

    fn store(&mut self, address: u64, word: u64) -> Option<()> {
        let lost = u64::from(self.stuck == Some(address));
        self.words(address, WORD).ok()?[0] = word & !lost;
        Some(())
    }
}
