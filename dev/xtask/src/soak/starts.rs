//! One container: what it asks for, what it sees from inside, and whether that is right.

use std::fs;

use fastrand::Rng;
use gpukit_e2e::{Bundle, Gpu, Image, Outcome, PROBE};

use super::changes::{GPUS, State};

const TOOLKIT: &str = "/usr/local/nvidia/toolkit";
const CUDA: &str = "libcuda.so.1";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Route {
    Shim,
    LegacyShim,
    /// runc and the prestart hook, as for Docker's `--gpus`.
    Hook,
}

#[derive(Debug, Clone, PartialEq)]
enum Request {
    Nothing,
    All,
    Indices([usize; 2]),
    Uuid(String),
    UuidByMount(String),
    UuidByCdi(String),
}

#[derive(Debug)]
pub(super) struct Start {
    route: Route,
    request: Request,
    /// By `create`, `start`, `exec` and `delete` as an engine does, and not by `run`.
    in_steps: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Seen {
    Refused(String),
    NoGpu,
    Gpus {
        minors: Vec<u32>,
        /// The file name of the `libcuda` that loads.
        cuda: Option<String>,
    },
}

impl Start {
    pub(super) fn choose(rng: &mut Rng) -> Self {
        let uuid = Gpu::new(rng.u32(..GPUS)).uuid;
        let request = match rng.u8(..10) {
            0..4 => Request::Nothing,
            4 => Request::All,
            5 => Request::Indices([(); 2].map(|()| rng.usize(..GPUS as usize))),
            6 => Request::Uuid(uuid),
            7 => Request::UuidByMount(uuid),
            _ => Request::UuidByCdi(uuid),
        };
        let route = match rng.u8(..5) {
            _ if matches!(request, Request::UuidByCdi(_)) => Route::Shim,
            0 => Route::Hook,
            1 => Route::LegacyShim,
            _ => Route::Shim,
        };
        Self {
            route,
            request,
            in_steps: rng.u8(..4) == 0,
        }
    }

    fn bundle(&self, image: &Image) -> Bundle {
        let runtime = format!("{TOOLKIT}/nvidia-container-runtime");
        let bundle = match self.route {
            Route::Shim => Bundle::new(image).runtime(&runtime),
            Route::LegacyShim => Bundle::new(image).runtime(&format!("{runtime}.legacy")),
            Route::Hook => (Bundle::new(image).runtime("runc"))
                .hook("prestart", &[&format!("{runtime}-hook"), "prestart"]),
        };
        match &self.request {
            Request::Nothing => bundle,
            Request::All => bundle.gpus("all"),
            Request::Indices([one, other]) => bundle.gpus(&format!("{one},{other}")),
            Request::Uuid(uuid) => bundle.gpus(uuid),
            Request::UuidByMount(uuid) => {
                let name = format!("/var/run/nvidia-container-devices/{uuid}");
                bundle.bind("/dev/null", &name, &["ro"])
            }
            Request::UuidByCdi(uuid) => bundle.gpus(&format!("nvidia.com/gpu={uuid}")),
        }
    }

    /// Panics if a GPU's node does not open, or a GPU without a node does.
    pub(super) fn run(&self, image: &Image) -> Seen {
        let bundle = self.bundle(image);
        let outcome = if self.in_steps {
            in_steps(&bundle)
        } else {
            bundle.run(&[PROBE, CUDA])
        };
        let _ = fs::remove_dir_all(bundle.directory());
        if !outcome.succeeded() {
            return Seen::Refused(outcome.fails(&[]));
        }
        let report = outcome.report();
        let minors = report.gpu_minors();
        let cuda = (report.loads(CUDA)).then(|| report.library(CUDA).identity.clone());
        if report.nodes.is_empty() && cuda.is_none() {
            Seen::NoGpu
        } else {
            Seen::Gpus { minors, cuda }
        }
    }

    /// What the manual promises in that state. A refusal's words are left empty.
    fn expected(&self, state: &State) -> Seen {
        let (settings, refused) = (state.settings, Seen::Refused(String::new()));
        let counts = match self.request {
            Request::Nothing => false,
            Request::UuidByMount(_) => settings.accept_mounts,
            _ => settings.accept_variable,
        };
        if !counts {
            // Whoever wrote --gpus has asked for a GPU, and is told that the variable is not accepted.
            let is_by_variable =
                !matches!(self.request, Request::Nothing | Request::UuidByMount(_));
            return match self.route == Route::Hook && is_by_variable {
                true => refused,
                false => Seen::NoGpu,
            };
        }
        let is_shut_out = match &self.request {
            Request::UuidByCdi(_) => settings.mode == "legacy",
            _ => self.route == Route::Hook && settings.mode == "jit-cdi",
        };
        let version = match &state.driver {
            _ if is_shut_out => return refused,
            None if settings.start_without_gpu => return Seen::NoGpu,
            None => return refused,
            Some(version) => version,
        };
        let gpus: Option<Vec<&Gpu>> = match &self.request {
            Request::Nothing | Request::All => Some(state.gpus.iter().collect()),
            Request::Indices(indices) => indices.iter().map(|at| state.gpus.get(*at)).collect(),
            Request::Uuid(uuid) | Request::UuidByMount(uuid) | Request::UuidByCdi(uuid) => {
                let found = state.gpus.iter().find(|gpu| gpu.uuid == *uuid);
                found.map(|gpu| vec![gpu])
            }
        };
        gpus.map_or(refused, |gpus| {
            let mut minors: Vec<_> = gpus.iter().map(|gpu| gpu.minor).collect();
            minors.sort_unstable();
            minors.dedup();
            let cuda = Some(format!("libcuda.so.{version}"));
            Seen::Gpus { minors, cuda }
        })
    }

    /// `states` are those before and after the start. While the driver is being changed, a GPU
    /// container may also fail or lack a library, but it still gets no other GPU.
    pub(super) fn judge(
        &self,
        seen: &Seen,
        states: [&State; 2],
        driver_is_changing: bool,
    ) -> Result<(), String> {
        let expected = states.map(|state| self.expected(state));
        let may_fail = driver_is_changing && self.request != Request::Nothing;
        let may_be_unlisted = match (&self.request, &states[1].spec) {
            (Request::UuidByCdi(uuid), Some(listed)) => !listed.contains(uuid),
            _ => false,
        };
        let is_right = |expected: &Seen| match (seen, expected) {
            (Seen::Refused(_), _) if may_fail => true,
            (Seen::Refused(words), _) if may_be_unlisted && words.contains("unresolvable") => true,
            (Seen::Refused(words), Seen::Refused(_)) => words.contains("To fix: "),
            (Seen::NoGpu, _) if may_fail && states[0].settings.start_without_gpu => true,
            (Seen::Gpus { minors, .. }, Seen::Gpus { minors: right, .. }) if may_fail => {
                minors == right
            }
            _ => seen == expected,
        };
        if expected.iter().any(is_right) {
            return Ok(());
        }
        let what = match seen {
            Seen::Refused(_) if self.request == Request::Nothing => "an ordinary container failed",
            Seen::Refused(_) => "a container was wrongly refused",
            Seen::NoGpu => "a container got no GPU",
            Seen::Gpus { .. } => "a container got a wrong GPU or driver",
        };
        Err(format!("{what}; expected one of {expected:?}"))
    }

    pub(super) fn summary(&self, seen: &Seen) -> &'static str {
        match (&self.request, seen) {
            (Request::Nothing, _) => "Ordinary container",
            (_, Seen::Gpus { .. }) => "GPU container served",
            (_, Seen::NoGpu) => "GPU container started without a GPU",
            (_, Seen::Refused(_)) => "GPU container refused",
        }
    }
}

/// The probe's outcome, or that of a `create` that failed.
fn in_steps(bundle: &Bundle) -> Outcome {
    let call = |before: &[&str], after: &[&str]| {
        let mut command = bundle.command();
        command.current_dir(bundle.directory());
        Outcome::of(command.args(before).arg(bundle.id()).args(after))
    };
    bundle.save(&["/bin/sleep", "3600"]);
    let created = call(&["create"], &[]);
    if !created.succeeded() {
        return created;
    }
    call(&["start"], &[]).ok();
    let probed = call(&["exec"], &[PROBE, CUDA]);
    call(&["delete", "--force"], &[]).ok();
    probed
}
