//! The device plugin. Each update works out what the node should offer, and tells the kubelet.
//!
//! An update checks everything again. Watching files would need a case each for a swapped ConfigMap,
//! a recreated socket, a deleted CDI spec, and a driver's sockets that come and go.

mod allocations;
mod cdi;
mod config_file;
mod endpoint;
mod handover;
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
mod shares;
mod sides;
mod socket;
mod socket_watch;
mod stored;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, PoisonError};

use gpukit_health::Snapshot;
use gpukit_model::{ErrorKind, Problem, Result};

pub use self::allocations::{GpuPod, gpu_pods};
pub use self::config_file::{Choice, ConfigFile};
use self::endpoint::{Endpoint, SETTLE};
use self::handover::{Bridges, Lead};
use self::holders::Holders;
use self::offer::{Offer, Offers};
pub use self::options::PluginOptions;
use self::planner::Planner;
pub use self::shares::mps_daemons;
use self::sides::Moves;
pub use self::socket_watch::SocketWatch;
use crate::claims::{Availability, ClaimOffer};
use crate::cri::Engine;
use crate::sockets;
use crate::stamp::Stamp;
use gpukit_config::plugin::{Config, ResourceName};

/// Dropping it removes its sockets.
pub struct DevicePlugin {
    options: Arc<PluginOptions>,
    planner: Arc<Mutex<Planner>>,
    /// It is dropped before the sockets, whose removal makes a successor try it.
    lead: Lead,
    /// Whom this plugin stood by for at the last update.
    predecessor: Option<String>,
    config: Option<Config>,
    endpoints: BTreeMap<ResourceName, Endpoint>,
    holders: Holders,
    moves: Moves,
    claims: Option<ClaimOffer>,
    /// The engine's last answer, and the socket that gave it.
    engine: Option<(Stamp, Engine)>,
}

impl DevicePlugin {
    pub fn new(options: Arc<PluginOptions>) -> Self {
        Self {
            planner: Arc::new(Mutex::new(Planner::new(options.clone()))),
            options,
            lead: Lead::default(),
            predecessor: None,
            config: None,
            endpoints: BTreeMap::new(),
            holders: Holders::default(),
            moves: Moves::default(),
            claims: None,
            engine: None,
        }
    }

    /// Whether this plugin is the node's, and no longer stands by for another.
    pub fn leads(&self) -> bool {
        !self.options.hands_over || self.lead.is_taken()
    }

    /// The config that is served, or else the newest that could be read.
    pub fn config(&self) -> Option<&Config> {
        self.config.as_ref()
    }

    /// What the last update has left for the DRA driver.
    pub fn claims(&self) -> Option<&ClaimOffer> {
        self.claims.as_ref()
    }

    /// Returns what is on offer, or why the kubelet cannot allocate GPUs. An unhealthy GPU is no
    /// error. `in_slices` are the UUIDs of the GPUs that the node's ResourceSlices list.
    pub async fn update(
        &mut self,
        snapshot: Snapshot,
        choice: Choice,
        in_slices: &BTreeSet<String>,
        warnings: &mut Vec<String>,
    ) -> Result<String> {
        if self.options.hands_over {
            let predecessor = self.lead.take().await?;
            if predecessor.is_none() && self.predecessor.is_some() {
                Endpoint::await_predecessor(self.endpoints.values()).await;
            }
            self.predecessor = predecessor;
        }
        let engine = self.engine().await;
        let (planner, holders, leads) = (self.planner.clone(), self.holders.known(), self.leads());
        let planned = snapshot.clone();
        let planning = tokio::task::spawn_blocking(move || {
            let mut planner = planner.lock().unwrap_or_else(PoisonError::into_inner);
            planner.stands_by = !leads;
            planner.plan(&planned, &choice, engine.as_ref(), holders)
        });
        // A panic there ends the daemon as one here would, instead of leaving stale offers.
        let plan = (planning.await).unwrap_or_else(|error| resume_unwind(Box::new(error)));
        warnings.extend(plan.warnings);
        self.config = plan.config;
        let mut claims = ClaimOffer {
            is_enabled: self.config.as_ref().is_some_and(|config| config.dra),
            ..ClaimOffer::off(snapshot)
        };
        let mut result = match plan.offers {
            Ok(offers) => self.offer(offers, in_slices, &mut claims, warnings).await,
            Err(problem) => {
                for endpoint in self.endpoints.values() {
                    endpoint.suspend(&problem);
                }
                claims.spec = Err(problem.clone());
                Err(problem)
            }
        };
        self.claims = Some(claims);
        result = result.and(self.maintain_sockets().await);
        let summaries: Vec<_> = self.endpoints.values().map(Endpoint::summary).collect();
        result.map(|()| match &self.predecessor {
            Some(other) => format!("it stands by until {other} has gone"),
            None if summaries.is_empty() => "DRA has every GPU".to_owned(),
            None => summaries.join(", "),
        })
    }

    /// Tells the kubelet of the plugin's devices, and puts DRA's into `claims`.
    async fn offer(
        &mut self,
        mut offers: Offers,
        in_slices: &BTreeSet<String>,
        claims: &mut ClaimOffer,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let unfit =
            (offers.get(&ResourceName::claims())).map_or(HashSet::new(), |it| it.unusable.clone());
        let host = self.options.host.as_ref();
        let mut result = self.holders.withhold(&mut offers, host, warnings).await;
        self.moves.withhold(&mut offers, in_slices, warnings);
        let refusal = offers.values().find_map(|offer| offer.suspended.clone());
        result = result.and(refusal.map_or(Ok(()), Err));
        if let Some(spec) = offers
            .values()
            .find_map(|offer| offer.common.claim_spec.clone())
        {
            claims.spec = Ok(spec);
        }
        if let Some(offer) = offers.remove(&ResourceName::claims()) {
            let availability = |uuid: &String| match offer.unusable.contains(uuid) {
                false => Availability::Offered,
                true if !unfit.contains(uuid) => Availability::Withheld,
                true if claims.snapshot.is_usable(uuid) => Availability::Cordoned,
                true => Availability::Unhealthy,
            };
            let uuids = offer.devices.iter().map(|device| &device.uuid);
            claims.devices = uuids
                .map(|uuid| (uuid.clone(), availability(uuid)))
                .collect();
            // An agent that stands by must be ready although its predecessor's plugin serves.
            if self.leads()
                && let Err(problem) = self.check_alone().await
            {
                claims
                    .devices
                    .values_mut()
                    .for_each(|it| *it = Availability::Withheld);
                result = Err(problem);
            }
            // Only a plugin's list makes the kubelet forget a finished pod in its checkpoint.
            if offers.is_empty() && self.holders.wants_new_checkpoint() {
                let devices = Vec::new();
                offers.insert(ResourceName::gpu(), Offer { devices, ..offer });
            }
        }
        self.replace_offers(offers).await;
        result
    }

    /// Fails if another program's device plugin may be giving out the GPUs that are DRA's.
    async fn check_alone(&self) -> Result<()> {
        let is_ours = |name: &String| {
            handover::is_bridge(name) || self.endpoints.values().any(|it| it.listens_at(name))
        };
        let Some(other) = socket::served()
            .await?
            .into_iter()
            .find(|name| !is_ours(name))
        else {
            return Ok(());
        };
        let cause =
            format!("another device plugin serves at {other}, and would give out the same GPUs");
        Err(Problem::new(cause, "stop that plugin").with_kind(ErrorKind::Busy))
    }

    /// The last step of an update. Alone, it is the quickest answer to a kubelet that has started.
    pub async fn maintain_sockets(&mut self) -> Result<()> {
        let (kubelet, leads) = (self.options.kubelet_socket.as_deref(), self.leads());
        let mut result = Ok(());
        for endpoint in self.endpoints.values_mut() {
            result = result.and(match leads {
                true => endpoint.maintain(kubelet).await,
                false => endpoint.stand_by().await,
            });
        }
        result
    }

    /// Passes the resources to an agent that stands by, and tells whether there is one.
    pub async fn hand_over(mut self) -> Result<bool> {
        self.endpoints.values().for_each(Endpoint::hide_bridge);
        self.lead.leave_queue();
        if self.predecessor.is_some() {
            // The leader may be handing over at this moment, as when both are being removed.
            tokio::time::sleep(SETTLE).await;
            self.withdraw(|_, endpoint| endpoint.is_bridged()).await;
            return Ok(false);
        }
        let options = self.options.clone();
        let kubelet = options.kubelet_socket.as_deref();
        let Some(kubelet) = kubelet.filter(|_| self.lead.is_taken()) else {
            return Ok(false);
        };
        let bridges = Bridges::find().await?;
        if bridges.is_empty() {
            return Ok(self.endpoints.is_empty() && self.lead.has_successor());
        }
        self.withdraw(|name, _| bridges.of(name).is_none()).await;
        for (name, endpoint) in &self.endpoints {
            if let Some(bridge) = bridges.of(name) {
                endpoint.hand_over(kubelet, bridge).await?;
            }
        }
        Ok(true)
    }

    async fn withdraw(&mut self, is_gone: impl Fn(&ResourceName, &Endpoint) -> bool) {
        let gone = Vec::from_iter(self.endpoints.extract_if(.., |name, it| is_gone(name, it)));
        for (_, endpoint) in gone {
            endpoint.withdraw().await;
        }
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
        self.withdraw(|name, _| !offers.contains_key(name)).await;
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
