//! Whether Docker needs a restart for `--gpus` or for CDI. It looks for the hook, and sets CDI up,
//! only when it starts.

use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::file::KIB;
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

/// What a running Docker may lack until it is restarted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Gpus,
    Cdi,
}

impl Target {
    /// What this running Docker refuses, and would offer after a restart. A dry run counts on the
    /// hook that it would have linked.
    pub(crate) fn missing_features(&self, run: Run) -> io::Result<Vec<Feature>> {
        let is_ours_to_fix = self.engine.kind == Kind::Docker
            && self.service.caller == Caller::Install
            && matches!(self.service.restart, Restart::Auto | Restart::Later);
        let mut missing = Vec::new();
        if is_ours_to_fix && let Some(dockerd) = self.running()? {
            if self.would_find_hook(&dockerd, run)? && !self.offers_gpus(dockerd, run)? {
                missing.push(Feature::Gpus);
            }
            missing.extend(self.lacks_cdi()?.then_some(Feature::Cdi));
        }
        Ok(missing)
    }

    /// The first of [`Self::missing_features`], with a warning in place of an error.
    pub(crate) fn needs_restart_for(&self, run: Run) -> Option<Feature> {
        let missing = self.missing_features(run).inspect_err(|error| {
            warn!(
                "cannot tell whether docker offers --gpus, so it is not restarted for that: {error}"
            );
        });
        missing.ok()?.first().copied()
    }

    fn would_find_hook(&self, dockerd: &Instance, run: Run) -> io::Result<bool> {
        let has_hook = |directory: &PathBuf| {
            (run.dry && directory == Path::new(LINK_DIRECTORY))
                || program::is_executable(&self.engine.host.seen(directory.join(PRESTART_HOOKS[0])))
        };
        Ok(dockerd.search_path()?.iter().any(has_hook))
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
