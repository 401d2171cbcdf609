//! Runs the DRA driver while the config gives it GPUs, or a claim that it has prepared is left.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpukit_dra::{Api, Driver, Publisher, Registration, Slice, gpus_in, watch_slices};
use gpukit_kube::claims::{ClaimOffer, DRIVER, records};
use gpukit_model::Result;
use tokio::sync::watch;

use super::device_plugin::{Role, STANDS_BY};
use super::node_watch::NodeAddress;
use crate::supervisor::{Service, State};

const INTERVAL: Duration = Duration::from_secs(1);
const RECONNECT: Duration = Duration::from_secs(5);
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// How long a stopping agent goes on answering the kubelet, while its successor registers.
const LINGER: Duration = Duration::from_secs(3);
/// How long a driver that is off outlasts its last claim. The kubelet may have missed the answer.
const LAST_CALL: Duration = Duration::from_secs(30);

/// `None` until the API server has answered or failed.
type Slices = Option<Result<Arc<[Slice]>>>;

/// Without an `address`, it uses the kubelet's credentials. `in_slices` gets the UUIDs of the GPUs
/// that the scheduler was last seen to have.
pub(crate) async fn run(
    service: Service,
    address: Option<NodeAddress>,
    lingers: bool,
    mut roles: watch::Receiver<Role>,
    in_slices: watch::Sender<BTreeSet<String>>,
) -> Result<()> {
    loop {
        let Some(offer) = until_needed(&service, &mut roles).await else {
            return Ok(());
        };
        service.report(State::Starting);
        let (apis, slices) = (watch::Sender::new(None), watch::Sender::new(None));
        let offers = watch::Sender::new(offer);
        let driver = Arc::new(Driver::new(offers.subscribe(), apis.subscribe()));
        let mut serving = Serving {
            registration: Registration::new(driver.clone()),
            driver,
            publisher: Publisher::default(),
            offers,
            apis: apis.subscribe(),
            slices: slices.subscribe(),
            renewed: None,
            suspects: (Instant::now(), BTreeSet::new()),
        };
        tokio::select! {
            biased;
            () = service.stopping() => {
                if lingers {
                    tokio::time::sleep(LINGER).await;
                }
                return Ok(());
            }
            () = follow_slices(address.as_ref(), &apis, &slices, &in_slices) => {}
            () = serving.until_unneeded(&service, &mut roles) => {}
        }
        in_slices.send_replace(BTreeSet::new());
    }
}

/// `None` at a shutdown.
async fn until_needed(
    service: &Service,
    roles: &mut watch::Receiver<Role>,
) -> Option<Arc<ClaimOffer>> {
    loop {
        let Role { leads, claims, .. } = roles.borrow_and_update().clone();
        match claims.filter(|offer| offer.is_enabled || records::directory().exists()) {
            Some(offer) if leads => return Some(offer),
            Some(_) => service.report(Ok(STANDS_BY.to_owned())),
            None => service.report(State::Off),
        }
        tokio::select! {
            () = service.stopping() => return None,
            changed = roles.changed() => changed.ok()?,
        }
    }
}

/// It connects anew after each failure, since the kubelet's certificate is renewed from time to time.
async fn follow_slices(
    address: Option<&NodeAddress>,
    apis: &watch::Sender<Option<Api>>,
    slices: &watch::Sender<Slices>,
    in_slices: &watch::Sender<BTreeSet<String>>,
) {
    let mut known = None;
    loop {
        let api = match address {
            Some(NodeAddress { name, kubeconfig }) => {
                let client = gpukit_cluster::connect(kubeconfig.as_deref()).await;
                client.map(|client| Api {
                    client,
                    node: name.clone(),
                    is_kubelet: false,
                })
            }
            None => Api::as_kubelet().await,
        };
        let api = match api {
            Ok(api) => api,
            Err(problem) => {
                slices.send_replace(Some(Err(problem)));
                tokio::time::sleep(RECONNECT).await;
                continue;
            }
        };
        let changes = known.get_or_insert_with(|| watch_slices(&api));
        changes.client = api.client.clone();
        apis.send_replace(Some(api));
        let problem = loop {
            match changes.next().await {
                Ok(found) => {
                    in_slices.send_replace(gpus_in(&found));
                    slices.send_replace(Some(Ok(found.into())));
                }
                Err(problem) => break problem,
            }
        };
        slices.send_replace(Some(Err(problem.within("cannot watch the ResourceSlices"))));
    }
}

struct Serving {
    driver: Arc<Driver>,
    registration: Registration,
    publisher: Publisher,
    offers: watch::Sender<Arc<ClaimOffer>>,
    apis: watch::Receiver<Option<Api>>,
    slices: watch::Receiver<Slices>,
    /// The offer for which all specs were last written.
    renewed: Option<Arc<ClaimOffer>>,
    /// When the last sweep was, and what it left.
    suspects: (Instant, BTreeSet<records::Uid>),
}

impl Serving {
    async fn until_unneeded(&mut self, service: &Service, roles: &mut watch::Receiver<Role>) {
        let (mut registrations, mut needed) = (self.registration.changes(), Instant::now());
        loop {
            let Some(offer) = roles.borrow_and_update().claims.clone() else {
                return;
            };
            self.offers
                .send_if_modified(|old| std::mem::replace(old, offer.clone()) != offer);
            let slices = self.slices.borrow_and_update().clone();
            let is_published = match &slices {
                Some(known) => known.as_ref().is_ok_and(|slices| !slices.is_empty()),
                None => true,
            };
            if offer.is_enabled || is_published || !records::all().is_ok_and(|all| all.is_empty()) {
                needed = Instant::now();
            } else if needed.elapsed() > LAST_CALL && records::remove_directory() == Ok(true) {
                return;
            }
            self.update(service, &offer, slices).await;
            tokio::select! {
                Ok(()) = roles.changed() => {}
                Ok(()) = self.slices.changed() => {}
                Ok(()) = registrations.changed() => {}
                () = tokio::time::sleep(INTERVAL) => {}
            }
        }
    }

    async fn update(&mut self, service: &Service, offer: &Arc<ClaimOffer>, slices: Slices) {
        let registered = self.registration.maintain().await;
        let api = self.apis.borrow().clone();
        // Slices of a driver that the kubelet cannot call would only strand pods, and those of
        // another driver are its own.
        let published = match (slices, api) {
            (Some(Ok(slices)), Some(api)) if registered == Ok(true) => {
                Some(self.publisher.publish(&api, offer, &slices).await)
            }
            (Some(Err(problem)), _) => Some(Err(problem)),
            _ => None,
        };
        let is_new = self
            .renewed
            .as_ref()
            .is_none_or(|old| old.spec != offer.spec);
        let (claims, mut warnings) = match self.driver.renew_specs(is_new).await {
            Ok(renewed) => renewed,
            Err(problem) => return service.report(State::Failed(problem)),
        };
        self.renewed = warnings.is_empty().then(|| offer.clone());
        if claims > 0 && self.suspects.0.elapsed() > SWEEP_INTERVAL {
            let swept = self.driver.sweep(&self.suspects.1).await;
            warnings.extend(swept.as_ref().err().map(ToString::to_string));
            self.suspects = (Instant::now(), swept.unwrap_or_default());
        }
        let usable = match &offer.spec {
            Err(problem) if offer.is_enabled => Err(problem.clone()),
            _ => Ok(()),
        };
        let summary = |offered| match offer.is_enabled {
            true => format!(
                "{DRIVER} has {offered} of {} devices on offer",
                offer.devices.len()
            ),
            false => format!("DRA is off; claims that have yet to end: {claims}"),
        };
        match (registered.and(usable), published) {
            (Err(problem), _) => service.report_with(State::Failed(problem), warnings),
            (Ok(()), Some(published)) => service.report_remote(published.map(summary), warnings),
            (Ok(()), None) => service.report_with(State::Starting, warnings),
        }
    }
}
