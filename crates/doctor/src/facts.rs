//! What more than one check needs. Each fact is found once, by the first check that asks.

use std::sync::OnceLock;
use std::time::Duration;

use gpukit_discover::roots::{Attempt, Located};
use gpukit_discover::{Installation, Search, locate};
use gpukit_health::{HealthConfig, Measurement};
use gpukit_model::Result;
use gpukit_model::inventory::{Inventory, Node};
use gpukit_model::platform::Platform;
use gpukit_node::fingerprint::Fingerprint;
use gpukit_node::{devices, kernel, lookup};

use crate::report::Finding;
use crate::routes::{self, Route};
use crate::setup::Setup;

/// Within the deadline of the whole run, so that the checks that wait for NVML still finish.
const NVML_DEADLINE: Duration = Duration::from_secs(8);
pub(crate) const CONTROL_NODE: &str = "/dev/nvidiactl";

#[derive(Default)]
pub(crate) struct Facts {
    setup: OnceLock<Setup>,
    routes: OnceLock<Vec<Route>>,
    driver: OnceLock<Driver>,
    gpus: OnceLock<Result<Measurement, Finding>>,
}

pub(crate) struct Driver {
    pub(crate) search: Search,
    pub(crate) attempts: Vec<Attempt>,
    pub(crate) located: Result<Installation>,
}

impl Facts {
    pub(crate) fn setup(&self) -> &Setup {
        self.setup.get_or_init(Setup::read)
    }

    /// For a caller that must not wait for a read that hangs.
    pub(crate) fn setup_if_read(&self) -> Option<&Setup> {
        self.setup.get()
    }

    pub(crate) fn routes(&self) -> &[Route] {
        self.routes.get_or_init(|| routes::find(self.setup()))
    }

    pub(crate) fn driver(&self) -> &Driver {
        self.driver.get_or_init(|| {
            let mut search = Search::new(self.setup().config.config.driver.clone());
            search.prepare = false;
            let (attempts, located) = locate(&search, &mut Fingerprint::default());
            let located = located.map_err(|unavailable| unavailable.problem);
            Driver {
                search,
                attempts,
                located,
            }
        })
    }

    pub(crate) fn platform(&self) -> Platform {
        let attempt = self.driver().attempts.last();
        attempt.map_or(Platform::Linux, |attempt| attempt.verdict.platform())
    }

    /// The error, here and below, is what a check says that cannot go on.
    pub(crate) fn installation(&self) -> Result<&Installation, Finding> {
        let located = self.driver().located.as_ref();
        located.map_err(|_| match kernel::module_version() {
            Ok(None) if self.platform().is_ordinary() => Finding::skip("no driver is loaded"),
            _ => Finding::skip("there is no usable driver"),
        })
    }

    /// For a check of what only an ordinary node has.
    pub(crate) fn require_ordinary(&self) -> Result<(), Finding> {
        match self.platform() {
            Platform::Linux => Ok(()),
            other => Err(Finding::skip(format!("it does not apply to {other}"))),
        }
    }

    /// `None` on a platform other than ordinary Linux.
    pub(crate) fn located(&self) -> Result<Option<&Located>, Finding> {
        Ok(match self.installation()? {
            Installation::Linux(located) => Some(located),
            _ => None,
        })
    }

    pub(crate) fn gpus(&self) -> Result<&Measurement, Finding> {
        let ask = || {
            if let Some(located) = self.located()?
                && (devices::existing(&located.roots.dev_root, CONTROL_NODE).map_err(unreadable)?)
                    .is_none()
            {
                // NVML would make the nodes, and we change nothing.
                let detail = format!("NVML was not started, since {CONTROL_NODE} is missing");
                return Err(Finding::skip(detail));
            }
            let config = HealthConfig::new(self.driver().search.settings.clone());
            Ok(gpukit_health::measure(&config, NVML_DEADLINE))
        };
        self.gpus.get_or_init(ask).as_ref().map_err(Clone::clone)
    }

    pub(crate) fn inventory(&self) -> Result<&Inventory, Finding> {
        let inventory = self.gpus()?.snapshot.inventory.as_ref();
        inventory.map_err(|_| Finding::skip("NVML gave no list of GPUs"))
    }
}

/// What a check says that could not read what it judges.
pub(crate) fn unreadable(error: std::io::Error) -> Finding {
    Finding::of(true, &lookup::problem(error))
}

/// The nodes of the GPUs and of their MIG devices.
pub(crate) fn gpu_nodes(inventory: &Inventory) -> impl Iterator<Item = &Node> {
    inventory.gpus.iter().flat_map(|gpu| {
        let instances = gpu.mig_devices.iter().flat_map(|mig| &mig.nodes);
        gpu.nodes().chain(instances)
    })
}
