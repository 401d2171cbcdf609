//! Whether Docker needs a restart for `--gpus`. It looks for the hook only when it starts.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpukit_linux::file::{self, KIB, MIB};
use gpukit_linux::program;
use gpukit_linux::store::Format;
use gpukit_model::programs::PRESTART_HOOKS;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::docker_api;
use super::process::Instance;
use crate::engine::Kind;
use crate::target::{Caller, Restart, Target};
use crate::{LINK_DIRECTORY, Run};

/// The answer holds for as long as Docker's process lives, and asking shows in `docker events`.
const LAST_ANSWER: &str = "/run/gpukit/docker-gpus.json";
const FORMAT: Format = Format::new(KIB, 0o644);

#[derive(Serialize, Deserialize)]
struct Answer {
    dockerd: Instance,
    offers_gpus: bool,
}

impl Target {
    /// Whether this is a running Docker that refuses `--gpus`, and would offer it after a restart.
    /// A dry run counts on the hook that it would have linked.
    pub(crate) fn lacks_gpus(&self, run: Run) -> io::Result<bool> {
        let is_ours_to_fix = self.engine.kind == Kind::Docker
            && self.service.caller == Caller::Install
            && matches!(self.service.restart, Restart::Auto | Restart::Later);
        if is_ours_to_fix
            && let Some(dockerd) = self.running()?
            && self.would_find_hook(&dockerd, run)?
        {
            return Ok(!self.offers_gpus(dockerd, run)?);
        }
        Ok(false)
    }

    /// Like [`Self::lacks_gpus`], with a warning in place of an error.
    pub(crate) fn needs_restart_for_gpus(&self, run: Run) -> bool {
        self.lacks_gpus(run).unwrap_or_else(|error| {
            warn!(
                "cannot tell whether docker offers --gpus, so it is not restarted for that: {error}"
            );
            false
        })
    }

    fn would_find_hook(&self, dockerd: &Instance, run: Run) -> io::Result<bool> {
        let environment = file::read(format!("/proc/{}/environ", dockerd.pid), MIB)?;
        let mut entries = environment.split(|byte| *byte == 0);
        let path = entries.find_map(|entry| entry.strip_prefix(b"PATH="));
        let has_hook = |directory: PathBuf| {
            (run.dry && directory == Path::new(LINK_DIRECTORY))
                || program::is_executable(&self.engine.host.seen(directory.join(PRESTART_HOOKS[0])))
        };
        Ok(std::env::split_paths(OsStr::from_bytes(path.unwrap_or_default())).any(has_hook))
    }

    /// The stored answer is only a cache: without it Docker is asked again.
    fn offers_gpus(&self, dockerd: Instance, run: Run) -> io::Result<bool> {
        if let Ok(Some(last)) = FORMAT.load::<Answer>(LAST_ANSWER)
            && last.dockerd == dockerd
        {
            return Ok(last.offers_gpus);
        }
        let offers_gpus = docker_api::offers_gpus(&self.service.socket)?;
        if !run.dry {
            let _ = FORMAT.save(
                LAST_ANSWER,
                &Answer {
                    dockerd,
                    offers_gpus,
                },
            );
        }
        Ok(offers_gpus)
    }
}
