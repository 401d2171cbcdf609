//! The simulator's state: lines of `KEY=VALUE`, such as `gpu0.minor=2`.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{fs, thread};

use crate::abi::*;
use crate::instances;

/// How many starts are not yet matched by a shutdown.
pub(crate) static USERS: AtomicU32 = AtomicU32::new(0);

pub(crate) const POLL: Duration = Duration::from_millis(20);

pub(crate) const DIRECTORY: &str = ".testbed/sim";

/// The node's root. A container may see it under `/host`, or through the host's first process.
pub(crate) fn root(candidates: &[&'static str]) -> &'static Path {
    let mut roots = candidates.iter().map(|root| Path::new(*root));
    let found = roots.find(|root| root.join(DIRECTORY).exists());
    found.unwrap_or(Path::new("/"))
}

/// One of the simulator's files, for reading.
pub(crate) fn path(name: &str) -> PathBuf {
    let root = root(&["/", "/host", "/proc/1/root"]);
    root.join(DIRECTORY).join(name)
}

/// NVML's opaque pointer to a GPU, a GPU instance or a compute instance (a MIG device). Its low
/// three bytes hold those ids, each plus one.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct Handle(usize);

impl Handle {
    pub(crate) fn new(gpu: u32, gi: Option<u32>, ci: Option<u32>) -> Self {
        let byte = |id: Option<u32>| id.map_or(0, |id| id.min(254) as usize + 1);
        Self(byte(Some(gpu)) << 16 | byte(gi) << 8 | byte(ci))
    }

    fn id(self, byte: usize) -> Option<u32> {
        u32::from(self.0.to_le_bytes()[byte]).checked_sub(1)
    }

    pub(crate) fn index(self) -> u32 {
        self.id(2).unwrap_or(u32::MAX)
    }

    pub(crate) fn gi(self) -> Option<u32> {
        self.id(1)
    }

    pub(crate) fn ci(self) -> Option<u32> {
        self.id(0)
    }

    pub(crate) fn gpu(self) -> Self {
        Self::new(self.index(), None, None)
    }

    pub(crate) fn key(self, name: &str) -> String {
        let part =
            |label, id: Option<u32>| id.map(|id| format!("/{label}{id}")).unwrap_or_default();
        format!(
            "gpu{}{}{}.{name}",
            self.index(),
            part("gi", self.gi()),
            part("ci", self.ci())
        )
    }
}

pub(crate) struct State(String);

impl State {
    /// Reads the state, and blocks for as long as it says that NVML hangs.
    pub(crate) fn read() -> Result<Self> {
        loop {
            let planted = fs::read_to_string(path("nvml")).or(Err(DRIVER_NOT_LOADED))?;
            // The first line with a key counts, so what programs have changed comes first.
            let changed = fs::read_to_string(path("changes")).or(Err(UNKNOWN))?;
            let state = Self(changed + &planted);
            if state.get("hung") != Ok(true) {
                return Ok(state);
            }
            thread::sleep(POLL);
        }
    }

    /// A key that the state lacks is a feature that the hardware does not support.
    pub(crate) fn get<T: FromStr>(&self, key: &str) -> Result<T> {
        let (_, rest) = self
            .0
            .split_once(&format!("\n{key}="))
            .ok_or(NOT_SUPPORTED)?;
        rest.lines()
            .next()
            .and_then(|value| value.parse().ok())
            .ok_or(UNKNOWN)
    }

    /// Like `of`, but also answers for a lost GPU.
    pub(crate) fn recorded<T: FromStr>(&self, handle: Handle, name: &str) -> Result<T> {
        match handle.gi() {
            None => self.get(&handle.key(name)),
            Some(_) => (instances::value(self, handle, name)?.parse()).or(Err(UNKNOWN)),
        }
    }

    pub(crate) fn of<T: FromStr>(&self, handle: Handle, name: &str) -> Result<T> {
        self.recorded(self.check(handle)?, name)
    }

    pub(crate) fn check(&self, handle: Handle) -> Result<Handle> {
        match self.recorded(handle, "lost") {
            Ok(false) => Ok(handle),
            Ok(true) => Err(GPU_IS_LOST),
            Err(_) => Err(INVALID_ARGUMENT),
        }
    }

    /// Like `check`, for a caller that does not have the handle yet.
    pub(crate) fn open(&self, handle: Handle) -> Result<Handle> {
        match self.recorded(self.check(handle)?.gpu(), "refusal")? {
            0 => Ok(handle),
            code => Err(code),
        }
    }

    /// For a function that came with this CUDA version. The real library would lack the symbol.
    pub(crate) fn since(&self, cuda: u32) -> Result {
        let has_it = self.get::<u32>("cuda")? >= cuda;
        has_it.then_some(()).ok_or(FUNCTION_NOT_FOUND)
    }

    pub(crate) fn deprecated(&self) -> Result {
        let is_gone: bool = self.get("without_deprecated")?;
        (!is_gone).then_some(()).ok_or(DEPRECATED)
    }

    pub(crate) fn gpus(&self) -> impl Iterator<Item = Handle> {
        (0..self.get("count").unwrap_or(0)).map(|index| Handle::new(index, None, None))
    }

    pub(crate) fn mig_devices(&self, gpu: Handle) -> impl Iterator<Item = Handle> {
        let all = instances::of(self, gpu).into_iter();
        all.flat_map(move |gi| {
            let handle =
                move |ci: instances::Compute| Handle::new(gpu.index(), Some(gi.id), Some(ci.id));
            gi.compute.into_iter().map(handle)
        })
    }
}

/// Runs the body of an entry point that needs NVML to have been started.
pub(crate) fn call(body: impl FnOnce(&State) -> Result) -> Code {
    if USERS.load(Ordering::SeqCst) == 0 {
        return UNINITIALIZED;
    }
    State::read()
        .and_then(|state| body(&state))
        .err()
        .unwrap_or(0)
}
