//! What runs inside the smoke test's container.

use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use gpukit_model::inventory::Node;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::devices;
use gpukit_nvml::{DriverLibrary, ListGpus, Worker};
use libloading::Library;
use serde::{Deserialize, Serialize};

/// The subcommand of `gpukit` that calls [`answer`].
pub const COMMAND: &str = "smoke-probe";

pub(super) const CUDA: &str = "libcuda.so.1";
pub(super) const NVML: &str = "libnvidia-ml.so.1";
/// Within the time that the container gets.
const NVML_TIMEOUT: Duration = Duration::from_secs(40);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Question {
    /// What the container should have been given.
    pub(super) granted: Vec<Node>,
    /// The nodes of every other GPU and MIG device.
    pub(super) withheld: Vec<Node>,
    pub(super) has_nvml: bool,
}

/// What came of opening a node: the error's number, if any.
pub(super) type Opened = Option<i32>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Answer {
    /// These two are in the order of the question.
    pub(super) granted: Vec<Opened>,
    pub(super) withheld: Vec<Opened>,
    /// The loader's complaints.
    pub(super) unloadable: Vec<String>,
    /// The UUIDs of the GPUs that NVML sees.
    pub(super) nvml: Result<Vec<String>, String>,
    /// How many devices CUDA sees.
    pub(super) cuda: Result<c_int, String>,
}

/// Takes a question and returns the answer, both as JSON.
pub fn answer(question: &str) -> Result<String> {
    let remedy = "run `gpukit doctor --smoke`";
    let Question {
        granted,
        withheld,
        has_nvml,
    } = serde_json::from_str(question).remedy(remedy)?;
    let (cuda, nvml) = (
        load(CUDA),
        if has_nvml {
            nvml_uuids()
        } else {
            Ok(Vec::new())
        },
    );
    let nvml_unloadable = (nvml.as_ref().err())
        .filter(|problem| problem.kind == ErrorKind::NotFound)
        .map(|problem| &problem.cause);
    let answer = Answer {
        granted: granted.iter().map(|node| open(&node.path)).collect(),
        withheld: withheld.iter().map(open_by_number).collect(),
        unloadable: (cuda.as_ref().err().into_iter())
            .chain(nvml_unloadable)
            .cloned()
            .collect(),
        nvml: nvml.map_err(|problem| problem.cause),
        cuda: cuda.and_then(cuda_devices),
    };
    serde_json::to_string(&answer).remedy(remedy)
}

pub(super) fn open(path: &Path) -> Opened {
    File::open(path).err().map(number)
}

fn number(error: io::Error) -> i32 {
    error.raw_os_error().unwrap_or_default()
}

/// A container can make nodes, so the lack of one keeps it from nothing. Only its cgroup does.
fn open_by_number(node: &Node) -> Opened {
    let path = Path::new("/dev/.withheld");
    let made = devices::ensure(
        Path::new("/"),
        &Node {
            path: path.into(),
            gid: 0,
            ..node.clone()
        },
    );
    match made {
        Ok(_) => open(path),
        Err(_) => open(&node.path),
    }
}

#[expect(unsafe_code, reason = "loading a library runs its code")]
fn load(name: &str) -> Result<Library, String> {
    // SAFETY: this is the driver's own library, in a process that does nothing else.
    unsafe { Library::new(name) }.map_err(|error| error.to_string())
}

fn nvml_uuids() -> Result<Vec<String>> {
    let by_name = DriverLibrary {
        path: NVML.into(),
        search_path: Vec::new(),
    };
    let list = Worker::start(&by_name)?.ask(ListGpus, Instant::now() + NVML_TIMEOUT)?;
    if let Some(lost) = list.lost.first() {
        let cause = format!("NVML cannot list the GPUs: {}", lost.reason);
        return Err(Problem::new(cause, "see `dmesg | grep NVRM`"));
    }
    Ok(list.gpus.into_iter().map(|it| it.gpu.uuid).collect())
}

/// This makes no context, so it takes no GPU from a program that has it exclusively.
#[expect(unsafe_code, reason = "two calls do not warrant a crate of bindings")]
fn cuda_devices(library: Library) -> Result<c_int, String> {
    // CUDA starts threads, which would outlive their code.
    let library = Box::leak(Box::new(library));
    let mut count = 0;
    // SAFETY: the types are those of cuda.h. The second call writes one `int` and keeps no pointer.
    let code = unsafe {
        let init = library.get::<extern "C" fn(c_uint) -> c_int>(b"cuInit\0");
        let devices = library.get::<extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount\0");
        let (init, devices) = init
            .and_then(|init| Ok((init, devices?)))
            .map_err(|error| error.to_string())?;
        match init(0) {
            0 => devices(&raw mut count),
            code => code,
        }
    };
    match code {
        0 => Ok(count),
        code => Err(format!("CUDA fails to start with error {code}")),
    }
}
