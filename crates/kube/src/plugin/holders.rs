//! Keeps a GPU from being given out twice when its sharing or MIG layout changes under a running pod.
//!
//! The kubelet only compares ids, so to it `GPU-a` and `GPU-a::0` are two devices.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use gpukit_config::plugin::ResourceName;
use gpukit_linux::host::Host;
use gpukit_model::memory::share_mount;
use gpukit_model::{Problem, Result};

use super::allocations::{Allocation, Allocations, REACH_THE_API};
use super::mig_history::MigHistory;
use super::offer::Offers;
use crate::resources::{Device, Resources, find, replicated};
use crate::stamp::Stamp;

/// The kubelet's answer may miss a pod that is being admitted, so it is asked again this often.
const RECHECK: Duration = Duration::from_secs(10);
/// For this long after a change, the kubelet may still record allocations from the old offers.
pub(super) const SETTLE_TIME: Duration = Duration::from_secs(3);
/// A kubelet that has just started answers before the API server has told it of its pods.
const SYNC_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Holders {
    /// What was on offer when the holders were last known, and since when.
    checked: Option<(Resources, Instant)>,
    /// When the kubelet was last asked, and whether that made the holders known.
    asked: Option<(Instant, Result<()>)>,
    /// The socket of the pod-resources API when it last answered.
    socket: Option<Stamp>,
    /// When a new socket first answered in place of another.
    restarted: Option<Instant>,
    /// What the checkpoint held when it could last be read.
    recorded: Vec<Allocation>,
    mig_history: MigHistory,
    /// By UUID, why a device is withheld for a pod that got it under an earlier config or layout.
    held: BTreeMap<String, String>,
    checkpoint_may_be_stale: bool,
    api_answered: bool,
    warnings: Vec<String>,
}

impl Holders {
    /// Fails while it is not known which devices pods hold.
    pub(super) fn known(&self) -> Result<()> {
        self.asked
            .as_ref()
            .map_or(Ok(()), |(_, known)| known.clone())
    }

    /// Whether a device is withheld for a pod that only the checkpoint lists. That pod may have
    /// ended, and a device list makes the kubelet write the file without it.
    pub(super) fn wants_new_checkpoint(&self) -> bool {
        self.checkpoint_may_be_stale
    }

    /// Marks as unusable each device that a pod holds, or may hold, under another sharing or MIG
    /// layout. Fails if that is every device and only the administrator can free one.
    pub(super) async fn withhold(
        &mut self,
        offers: &mut Offers,
        host: Option<&Host>,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        if !self.is_settled(offers) {
            self.update(offers, Allocations::read(host).await);
        }
        warnings.extend_from_slice(&self.warnings);
        let known = self.known();
        for (name, offer) in &mut *offers {
            let checked = self.checked.as_ref().and_then(|(all, _)| all.get(name));
            for device in &offer.devices {
                let is_same =
                    |old: &Device| old.uuid == device.uuid && old.replicas == device.replicas;
                let reason = match (self.held.get(&device.uuid), &known) {
                    (Some(reason), _) => reason.clone(),
                    (None, Err(_)) if !checked.into_iter().flatten().any(is_same) => {
                        "until it is known which GPUs pods hold".to_owned()
                    }
                    (None, _) => continue,
                };
                offer.unusable.insert(device.uuid.clone());
                warnings.push(format!("device {} is withheld {reason}", device.index));
            }
        }
        let mut devices = offers.values().flat_map(|offer| &offer.devices);
        // Only an allocation renews the checkpoint, and now there can be none.
        if !self.api_answered
            && !self.held.is_empty()
            && devices.all(|device| self.held.contains_key(&device.uuid))
        {
            let cause = "the kubelet's checkpoint lists a pod on every GPU, and does not show when they end";
            Err(Problem::new(cause, REACH_THE_API))
        } else if self.checked.is_some() {
            Ok(())
        } else {
            known
        }
    }

    fn is_settled(&self, offers: &Offers) -> bool {
        let (Some((_, since)), Some((asked, Ok(())))) = (&self.checked, &self.asked) else {
            return false;
        };
        self.has_checked(offers)
            && since.elapsed() > SETTLE_TIME
            && asked.elapsed() < RECHECK
            && self.held.is_empty()
            && !self.kubelet_is_new()
    }

    fn has_checked(&self, offers: &Offers) -> bool {
        let offered = offers.iter().map(|(name, offer)| (name, &offer.devices));
        (self.checked.as_ref()).is_some_and(|(checked, _)| offered.eq(checked))
    }

    fn kubelet_is_new(&self) -> bool {
        self.restarted
            .is_some_and(|time| time.elapsed() < SYNC_TIME)
    }

    fn update(&mut self, offers: &Offers, allocations: Allocations) {
        let devices: Vec<_> = offers.values().flat_map(|offer| &offer.devices).collect();
        self.warnings.clear();
        if let Err(problem) = self.mig_history.record(&devices) {
            (self.warnings).push(format!("cannot keep a record of the MIG layout: {problem}"));
        }
        let (now, known) = (Instant::now(), allocations.check(self.checked.is_some()));
        self.checkpoint_may_be_stale = false;
        if let (_, Err(problem)) = self.asked.insert((now, known)) {
            self.warnings.push(problem.to_string());
            return;
        }
        let Allocations {
            listed,
            recorded,
            claims: (claims, _),
        } = allocations;
        self.api_answered = listed.is_some();
        if let Some((socket, _)) = &listed {
            let before = std::mem::replace(&mut self.socket, *socket);
            if before.is_some() && before != *socket {
                self.restarted = Some(now);
            }
        }
        // A kubelet that has just started lists no pod, so its API alone cannot free a device.
        if matches!(recorded, Ok(Some(_))) || !self.kubelet_is_new() {
            self.held.clear();
        }
        match recorded {
            Ok(recorded) => self.recorded = recorded.unwrap_or_default(),
            Err(problem) => {
                let warning = format!("the GPUs of init containers are not known: {problem}");
                self.warnings.push(warning);
            }
        }
        let from_api = listed.iter().flat_map(|(_, listed)| listed);
        let all = (from_api.chain(&claims).map(|held| (held, true)))
            .chain(self.recorded.iter().map(|held| (held, false)));
        let mut held = BTreeMap::new();
        for (allocation, is_listed) in all {
            let clashes = self.clashes(allocation, offers);
            for device in clashes.into_iter().chain(renamed(allocation, offers)) {
                held.entry(device.uuid.clone()).or_insert_with(|| {
                    self.checkpoint_may_be_stale |= !is_listed && listed.is_some();
                    reason(&allocation.pod, listed.is_some())
                });
            }
        }
        self.held.append(&mut held);
        if !self.has_checked(offers) {
            let offered =
                (offers.iter()).map(|(name, offer)| (name.clone(), offer.devices.clone()));
            self.checked = Some((offered.collect(), now));
        }
    }

    /// The devices that the kubelet counts as free, although this pod can use them.
    fn clashes<'a>(&self, held: &Allocation, offers: &'a Offers) -> Vec<&'a Device> {
        let inventory = offers.values().next().map(|offer| &offer.common.inventory);
        let (resource, id) = match &held.claimed {
            None => (held.resource.clone(), &*held.id),
            Some(name) => {
                let now = inventory.and_then(|inventory| inventory.by_claim_name(name));
                (
                    ResourceName::claims().to_string(),
                    now.map_or(&*held.id, |device| device.uuid()),
                )
            }
        };
        let devices = || offers.values().flat_map(|offer| &offer.devices);
        // The replicas' limits must not add up to more than the GPU has.
        let same = devices().find(|now| now.limits_memory && now.uuid == replicated(id));
        if let Some((now, (replicas, mounts))) = same.zip(held.given.as_ref()) {
            let limit = now
                .memory_of(*replicas)
                .map(|mib| share_mount(&now.uuid, mib));
            if limit.is_some_and(|limit| mounts.iter().all(|path| limit != Path::new(path))) {
                return vec![now];
            }
        }
        let is_counted = offers
            .iter()
            .any(|(name, offer)| name.to_string() == resource && find(&offer.devices, id).is_ok());
        if is_counted {
            return Vec::new();
        }
        // Google's plugin names a GPU by its device node, as in `nvidia0` and `nvidia0/gi1`.
        let node = format!("/dev/{}", id.split('/').next().unwrap_or(id));
        let gpus = || inventory.into_iter().flat_map(|inventory| &inventory.gpus);
        let by_node = gpus().find(|gpu| gpu.node.path == *node);
        let uuid = by_node.map_or(replicated(id), |gpu| &gpu.uuid);
        match devices().find(|now| now.uuid == uuid) {
            // A pod that asked for a replica expects to share the device.
            Some(now) if id.contains("::") && now.replicas.is_some() => Vec::new(),
            Some(now) => vec![now],
            None if uuid.starts_with("MIG-") => devices()
                .filter(|now| self.mig_history.may_reach(uuid, now))
                .collect(),
            // A whole GPU may have been partitioned since.
            None => {
                let index = gpus().find(|gpu| gpu.uuid == uuid).map(|gpu| gpu.index);
                devices()
                    .filter(|now| Some(now.gpu_index) == index)
                    .collect()
            }
        }
    }
}

/// The device of a claim, if a reload of the driver has given it another name than the scheduler's.
fn renamed<'a>(held: &Allocation, offers: &'a Offers) -> Option<&'a Device> {
    let inventory = &offers.values().next()?.common.inventory;
    let named = inventory.by_claim_name(held.claimed.as_ref()?);
    let mut devices = offers.values().flat_map(|offer| &offer.devices);
    let device = devices.find(|device| device.uuid == held.id)?;
    named
        .is_none_or(|named| named.uuid() != held.id)
        .then_some(device)
}

fn reason(pod: &str, api_answers: bool) -> String {
    let reason = format!(
        "until pod {pod} ends, which got it before its sharing, its MIG layout or dra.devices changed"
    );
    match api_answers {
        true => reason,
        false => format!(
            "{reason}. Without the kubelet's pod-resources API, its end shows only when another \
             pod gets a device. To fix: {REACH_THE_API}"
        ),
    }
}
