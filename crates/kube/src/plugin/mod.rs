//! The device plugin: once a second, and at each change of health, it works out what the node
//! should offer and makes the kubelet see that.
//!
//! Looking at everything anew covers what file watches would each need a case for: swapped
//! ConfigMaps, remade sockets, a deleted CDI spec, a driver's sockets that come and go.

mod allocations;
mod cdi;
mod endpoint;
mod holders;
mod hook;
mod lost;
mod mig_history;
mod node_config;
mod offer;
mod prerequisites;
mod source;
mod stamp;
mod stored;
mod survey;

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpukit_health::Snapshot;
use gpukit_linux::host::Host;
use gpukit_model::inventory::Inventory;
use gpukit_model::{Problem, Remedy, Result, plan};
use tokio::sync::watch;

use self::endpoint::Endpoint;
use self::holders::Holders;
use self::offer::Offer;
pub use self::source::Source;
use self::stamp::Stamp;
use self::survey::{Offers, Survey, Surveyor};
use crate::config::ResourceName;
use crate::engine::{self, Engine};
use crate::{Log, api, host};

const ROUND: Duration = Duration::from_secs(1);

pub struct Options {
    pub source: Source,
    /// `None` serves without registering.
    pub kubelet_socket: Option<PathBuf>,
    /// As the host has it. Without it the usual places are tried.
    pub cri_socket: Option<PathBuf>,
    /// `None` in a container that cannot see the host.
    pub host: Option<Host>,
    /// The host's driver root and dev root, where they are mounted at other paths here.
    pub roots_on_host: Option<(PathBuf, PathBuf)>,
    /// Keep a copy of `gpukit-runtime` at this path of the host, and make it the CDI hook.
    pub install_hook: Option<PathBuf>,
    pub cdi: plan::Options,
    pub log: Log,
}

impl Options {
    pub fn new(source: Source, log: Log) -> Self {
        Self {
            source,
            kubelet_socket: Some(api::KUBELET_SOCKET.into()),
            cri_socket: None,
            host: host::visible(),
            roots_on_host: None,
            install_hook: None,
            cdi: plan::Options::default(),
            log,
        }
    }

    fn as_on_host(&self, mut inventory: Inventory) -> Inventory {
        if let Some(on_host) = self.roots_on_host.clone() {
            let roots = &mut inventory.driver.roots;
            (roots.root_on_host, roots.dev_root_on_host) = on_host;
        }
        inventory
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Status {
    /// Why the kubelet cannot give out GPUs. Unhealthy GPUs are not among the reasons.
    pub problem: Option<Problem>,
    pub resources: BTreeMap<String, Count>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Count {
    pub capacity: u32,
    pub allocatable: u32,
}

impl Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "has {} of {} allocatable",
            self.allocatable, self.capacity
        )
    }
}

/// Serves until the future is dropped, which removes the sockets. `report` is told of each change.
pub async fn run(
    options: Arc<Options>,
    mut snapshots: watch::Receiver<Snapshot>,
    report: impl Fn(&Status),
) -> Result<()> {
    let mut surveyor = Surveyor::new(options.clone());
    let mut plugin = Plugin {
        options,
        endpoints: BTreeMap::new(),
        holders: Holders::default(),
        engine: None,
    };
    let mut last = Status::default();
    loop {
        let engine = plugin.engine().await;
        let snapshot = snapshots.borrow_and_update().clone();
        let holders = plugin.holders.known();
        let work = tokio::task::spawn_blocking(move || {
            (
                surveyor.survey(&snapshot, engine.as_ref(), holders),
                surveyor,
            )
        });
        let survey;
        (survey, surveyor) = work
            .await
            .remedy("start it again, and report this as a bug")?;
        let status = plugin.serve(survey).await;
        if status != last {
            status.log_changes(&last, plugin.options.log);
            report(&status);
            last = status;
        }
        if let Ok(changed) = tokio::time::timeout(ROUND, snapshots.changed()).await {
            changed.map_err(|_| {
                Problem::new("the health monitor has stopped", "start the plugin again")
            })?;
            // A storm of events must not become a storm of rounds.
            tokio::time::sleep(ROUND / 20).await;
        }
    }
}

struct Plugin {
    options: Arc<Options>,
    endpoints: BTreeMap<ResourceName, Endpoint>,
    holders: Holders,
    /// The last answer, and the socket that gave it.
    engine: Option<(Stamp, Engine)>,
}

impl Plugin {
    /// Asks again after the engine has restarted. While it is down, its last answer stands.
    async fn engine(&mut self) -> Option<Engine> {
        let (host, named) = (self.options.host.as_ref(), &self.options.cri_socket);
        let sockets = match named {
            Some(socket) => vec![socket.as_path()],
            None => engine::SOCKETS.map(Path::new).into(),
        };
        let sockets: Vec<_> = sockets
            .iter()
            .map(|path| host::socket(host, path))
            .collect();
        let locate = |bound: &Path| engine::is_socket(bound).then(|| bound.to_owned());
        let found =
            std::iter::once_with(|| host::find_sockets(host.filter(|_| named.is_none()), locate));
        for socket in sockets.into_iter().chain(found.flatten()) {
            let Some(stamp) = Stamp::of(&socket) else {
                continue;
            };
            if self
                .engine
                .as_ref()
                .is_some_and(|(known, _)| *known == stamp)
            {
                break;
            }
            if let Ok(engine) = Engine::ask(&socket).await {
                self.engine = Some((stamp, engine));
                break;
            }
        }
        self.engine.as_ref().map(|(_, engine)| engine.clone())
    }

    async fn serve(&mut self, survey: Survey) -> Status {
        let mut status = Status {
            warnings: survey.warnings,
            ..Status::default()
        };
        match survey.offers {
            Ok(mut offers) => {
                let host = self.options.host.as_ref();
                let warnings = &mut status.warnings;
                status.problem = self
                    .holders
                    .withhold(&mut offers, host, warnings)
                    .await
                    .err();
                self.replace_offers(offers).await;
                if self.holders.wants_new_checkpoint() {
                    self.endpoints
                        .values_mut()
                        .take(1)
                        .for_each(Endpoint::repeat_list);
                }
            }
            Err(problem) => {
                status.problem = Some(problem);
                for endpoint in self.endpoints.values() {
                    let suspended = status.problem.clone();
                    let offer = Offer {
                        suspended,
                        ..(**endpoint.offer.borrow()).clone()
                    };
                    endpoint.update(offer);
                }
            }
        }
        for (name, endpoint) in &mut self.endpoints {
            let maintained = endpoint
                .maintain(self.options.kubelet_socket.as_deref())
                .await;
            status.problem = status.problem.or(maintained.err());
            let (offer, count) = (
                endpoint.offer.borrow(),
                status.resources.entry(name.to_string()).or_default(),
            );
            for device in &offer.devices {
                let ids = device.replicas.unwrap_or(1);
                count.capacity += ids;
                count.allocatable += ids * u32::from(offer.is_usable(device));
            }
        }
        status
    }

    /// What has not changed is left alone. What has gone goes first, so that no GPU is on offer twice.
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
                None => {
                    let endpoint = Endpoint::new(name.clone(), offer, self.options.log);
                    self.endpoints.insert(name, endpoint);
                }
            }
        }
    }
}

impl Status {
    /// What is on offer, with a line for each warning; or else the problem.
    pub fn summary(&self) -> Result<String> {
        self.problem.clone().map_or(Ok(()), Err)?;
        let counts: Vec<_> = self
            .resources
            .iter()
            .map(|(name, count)| format!("{name} {count}"))
            .collect();
        let warnings = self
            .warnings
            .iter()
            .map(|warning| format!("\n  warning: {warning}"));
        Ok(counts.join(", ") + &warnings.collect::<String>())
    }

    fn log_changes(&self, last: &Self, log: Log) {
        for warning in self
            .warnings
            .iter()
            .filter(|warning| !last.warnings.contains(warning))
        {
            (log.warn)(warning);
        }
        match &self.problem {
            Some(problem) if self.problem != last.problem => {
                (log.warn)(&format_args!("the device plugin is not serving: {problem}"));
            }
            Some(_) => {}
            None => {
                let is_news =
                    |name, count| last.problem.is_some() || last.resources.get(name) != Some(count);
                for (name, count) in self
                    .resources
                    .iter()
                    .filter(|(name, count)| is_news(*name, *count))
                {
                    (log.note)(&format_args!("{name} {count}"));
                }
            }
        }
    }
}
