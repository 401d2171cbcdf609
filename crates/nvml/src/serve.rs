//! The worker's main function.

use std::any::{Any, type_name};
use std::ffi::CStr;
use std::io::{self, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use gpukit_model::problem::REPORT_BUG;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, getpid, kill_process};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::errors::RAISE_LIMITS;
use crate::protocol::{self, Request};
use crate::requests::{
    counters, cuda, dxcore, gpus, kernel, limits, mig, sensors, topology, usage, xids,
};
use crate::session::Session;

const HANDLERS: &[Handler] = &[
    handle::<counters::ReadCounters>,
    handle::<cuda::DescribeByCuda>,
    handle::<dxcore::ListDriverStores>,
    handle::<gpus::ListGpus>,
    handle::<gpus::ReadDriverVersion>,
    handle::<kernel::ListKernelGpus>,
    handle::<limits::LimitMemory>,
    handle::<limits::SwapComputeMode>,
    handle::<mig::ChangeMig>,
    handle::<mig::ReadMig>,
    handle::<sensors::ReadSensors>,
    handle::<topology::ReadTopology>,
    handle::<usage::ReadUsage>,
    handle::<xids::WatchXids>,
];

/// Returns `None` if the name is that of another request.
type Handler = fn(&str, &Value, &'static Session) -> Option<Result<Value>>;

/// Answers requests with the NVML at `library`, for as long as the parent is there.
pub fn serve(library: &Path) -> Result<()> {
    // The thread that waits for XIDs uses the session until the process ends.
    let session = &*Box::leak(Box::new(Session::new(library.to_owned())));
    answer_parent(c"gpukit-nvml", |(name, body): (String, Value)| {
        (HANDLERS.iter())
            .find_map(|handler| handler(&name, &body, session))
            .unwrap_or_else(|| Err(Problem::new(format!("{name} has no handler"), REPORT_BUG)))
    })
}

/// Makes this process a worker of that name, until its parent has gone.
pub fn answer_parent<M: DeserializeOwned, R: Serialize>(
    name: &CStr,
    mut answer: impl FnMut(M) -> R,
) -> Result<()> {
    let _ = rustix::thread::set_name(name);
    let socket = io::stdin().as_fd().try_clone_to_owned();
    let socket = UnixStream::from(socket.remedy(RAISE_LIMITS)?);
    let watcher = std::thread::Builder::new().spawn(die_with_parent);
    watcher.remedy(RAISE_LIMITS)?;
    let mut requests = BufReader::new(&socket);
    while let Ok(request) = protocol::receive(&mut requests) {
        protocol::send(&socket, &answer(request)).remedy(REPORT_BUG)?;
    }
    Ok(())
}

/// The main thread cannot see the socket close while it hangs in NVML. `PR_SET_PDEATHSIG` is no
/// substitute: it fires when the thread that started us ends, even if its process lives on.
fn die_with_parent() {
    while poll(&mut [PollFd::new(&io::stdin(), PollFlags::RDHUP)], None).is_err() {}
    // Unlike `exit`, this runs none of the library's destructors, which may hang too.
    let _ = kill_process(getpid(), Signal::KILL);
}

fn handle<R: Request>(
    name: &str,
    body: &Value,
    session: &'static Session,
) -> Option<Result<Value>> {
    let answer = || {
        let request = R::deserialize(body).remedy(REPORT_BUG)?;
        serde_json::to_value(request.answer(session)?).remedy(REPORT_BUG)
    };
    // nvml-wrapper panics if the library lacks one of the oldest functions.
    let incomplete = |panic: Box<dyn Any + Send>| {
        let detail =
            (panic.downcast_ref::<String>().map(String::as_str)).or(panic.downcast_ref().copied());
        let cause = format!(
            "NVML seems to lack a function that every driver has: {}",
            detail.unwrap_or("no detail")
        );
        let remedy = "reinstall the driver; if that does not help, report this as a bug";
        Err(Problem::new(cause, remedy).with_kind(ErrorKind::DriverUnavailable))
    };
    (name == type_name::<R>())
        .then(|| catch_unwind(AssertUnwindSafe(answer)).unwrap_or_else(incomplete))
}
