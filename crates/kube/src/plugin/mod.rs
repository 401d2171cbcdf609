//! The device plugin. Each update works out what the node should offer, and tells the kubelet.
//!
//! An update checks everything again. File watches would need a case each for a swapped ConfigMap,
//! a recreated socket, a deleted CDI spec, and a driver's sockets that come and go.

mod allocations;
mod cdi;
mod config_file;
mod endpoint;
mod holders;
mod hook;
mod lost;
mod mig_history;
mod node_config;
mod offer;
mod options;
mod planner;
mod prerequisites;
mod server;
mod stamp;
mod stored;

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, PoisonError};

use gpukit_health::Snapshot;
use gpukit_model::Result;

pub use self::config_file::ConfigFile;
use self::endpoint::Endpoint;
use self::holders::Holders;
use self::offer::Offers;
pub use self::options::PluginOptions;
use self::planner::Planner;
use self::stamp::Stamp;
use crate::cri::Engine;
use crate::sockets;
use gpukit_config::plugin::ResourceName;

/// Dropping it removes its sockets.
pub struct DevicePlugin {
    options: Arc<PluginOptions>,
    planner: Arc<Mutex<Planner>>,
    endpoints: BTreeMap<ResourceName, Endpoint>,
    holders: Holders,
    /// The engine's last answer, and the socket that gave it.
    engine: Option<(Stamp, Engine)>,
}

impl DevicePlugin {
    pub fn new(options: Arc<PluginOptions>) -> Self {
        Self {
            planner: Arc::new(Mutex::new(Planner::new(options.clone()))),
            options,
            endpoints: BTreeMap::new(),
            holders: Holders::default(),
            engine: None,
        }
    }

    /// Returns what is on offer, or why the kubelet cannot allocate GPUs. An unhealthy GPU is no
    /// error.
    pub async fn update(
        &mut self,
        snapshot: Snapshot,
        warnings: &mut Vec<String>,
    ) -> Result<String> {
        let engine = self.engine().await;
        let (planner, holders) = (self.planner.clone(), self.holders.known());
        let planning = tokio::task::spawn_blocking(move || {
            let mut planner = planner.lock().unwrap_or_else(PoisonError::into_inner);
            planner.plan(&snapshot, engine.as_ref(), holders)
        });
        // A panic there ends the daemon as one here would, instead of leaving stale offers.
        let plan = (planning.await).unwrap_or_else(|error| resume_unwind(Box::new(error)));
        warnings.extend(plan.warnings);
        let mut result = match plan.offers {
            Ok(mut offers) => {
                let host = self.options.host.as_ref();
                let withheld = self.holders.withhold(&mut offers, host, warnings).await;
                self.replace_offers(offers).await;
                withheld
            }
            Err(problem) => {
                for endpoint in self.endpoints.values() {
                    endpoint.suspend(&problem);
                }
                Err(problem)
            }
        };
        let kubelet = self.options.kubelet_socket.as_deref();
        for endpoint in self.endpoints.values_mut() {
            result = result.and(endpoint.maintain(kubelet).await);
        }
        let summaries: Vec<_> = self.endpoints.values().map(Endpoint::summary).collect();
        result.map(|()| summaries.join(", "))
    }

    /// Asks again after the engine has restarted. While it is down, its last answer stands.
    async fn engine(&mut self) -> Option<Engine> {
        let host = self.options.host.as_ref();
        for socket in sockets::cri(host, self.options.cri_socket.as_deref()) {
            let Some(stamp) = Stamp::of(&socket) else {
                continue;
            };
            if matches!(self.engine, Some((known, _)) if known == stamp) {
                break;
            }
            if let Ok(engine) = Engine::ask(&socket).await {
                self.engine = Some((stamp, engine));
                break;
            }
        }
        self.engine.as_ref().map(|(_, engine)| engine.clone())
    }

    /// Resources that are gone are withdrawn first, so that no GPU is ever on offer twice.
    async fn replace_offers(&mut self, offers: Offers) {
        let gone: Vec<_> = self
            .endpoints
            .extract_if(.., |name, _| !offers.contains_key(name))
            .collect();
        for (_, endpoint) in gone {
            endpoint.withdraw().await;
        }
        for (name, offer) in offers {
            match self.endpoints.get(&name) {
                Some(endpoint) => endpoint.update(offer),
                None => _ = (self.endpoints).insert(name.clone(), Endpoint::new(name, offer)),
            }
        }
        if self.holders.wants_new_checkpoint()
            && let Some(endpoint) = self.endpoints.values_mut().next()
        {
            endpoint.repeat_list();
        }
    }
}
