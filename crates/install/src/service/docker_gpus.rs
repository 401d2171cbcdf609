//! Whether Docker needs a restart for `--gpus`. It looks for the hook only when it starts.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpukit_linux::file::{self, KIB, MIB};
use gpukit_linux::{atomic, program};
use serde::{Deserialize, Serialize};

use super::{Caller, Instance, Restart, docker_api};
use crate::engine::Kind;
use crate::journal::Format;
use crate::target::Target;
use crate::toolkit::HOOK;
use crate::{Run, links};

/// The answer holds for as long as Docker's process lives, and asking shows in `docker events`.
const LAST_ANSWER: &str = "/run/gpukit/docker-gpus.json";

#[derive(Serialize, Deserialize)]
struct Answer {
    format: Format,
    dockerd: Instance,
    offers_gpus: bool,
}

impl Target {
    /// Whether this is a running Docker that refuses `--gpus`, and would offer it after a restart.
    /// A dry run counts on the hook that it would have linked.
    pub(crate) fn needs_restart_for_gpus(&self, run: Run<'_>) -> bool {
        let is_ours_to_fix = self.service.caller == Caller::Install
            && matches!(self.service.restart, Restart::Auto | Restart::Later);
        if self.engine.kind != Kind::Docker || !is_ours_to_fix {
            return false;
        }
        let ask = || match self.running()? {
            Some(dockerd) if self.would_find_hook(&dockerd, run)? => {
                self.offers_gpus(dockerd, run).map(|offers| !offers)
            }
            _ => Ok(false),
        };
        ask().unwrap_or_else(|error: io::Error| {
            run.warn(format_args!(
                "cannot tell whether docker offers --gpus, so it is not restarted for that: {error}"
            ));
            false
        })
    }

    fn would_find_hook(&self, dockerd: &Instance, run: Run<'_>) -> io::Result<bool> {
        let environment = file::read(format!("/proc/{}/environ", dockerd.pid), MIB)?;
        let mut entries = environment.split(|byte| *byte == 0);
        let path = entries.find_map(|entry| entry.strip_prefix(b"PATH="));
        let has_hook = |directory: PathBuf| {
            (run.dry && directory == Path::new(links::DIRECTORY))
                || program::is_executable(&self.engine.host.seen(directory.join(HOOK)))
        };
        Ok(std::env::split_paths(OsStr::from_bytes(path.unwrap_or_default())).any(has_hook))
    }

    /// The stored answer is only a cache: without it Docker is asked again.
    fn offers_gpus(&self, dockerd: Instance, run: Run<'_>) -> io::Result<bool> {
        let stored = file::read(LAST_ANSWER, KIB).ok();
        let last = stored.and_then(|bytes| serde_json::from_slice::<Answer>(&bytes).ok());
        if let Some(last) = last.filter(|last| last.dockerd == dockerd) {
            return Ok(last.offers_gpus);
        }
        let answer = Answer {
            format: Format::One,
            dockerd,
            offers_gpus: docker_api::offers_gpus(&self.service.socket)?,
        };
        if !run.dry {
            let _ = atomic::write_volatile(LAST_ANSWER, &serde_json::to_vec(&answer)?, 0o644);
        }
        Ok(answer.offers_gpus)
    }
}
