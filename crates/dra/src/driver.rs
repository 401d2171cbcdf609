//! Prepares and unprepares claims, and keeps what it has prepared in step with the node.

use std::collections::BTreeSet;
use std::sync::Arc;

use gpukit_kube::claims::records::{self, Record, Uid};
use gpukit_kube::claims::{ClaimOffer, DRIVER};
use gpukit_kube::pod_resources;
use gpukit_linux::host::Host;
use gpukit_model::problem::REPORT_BUG;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use tokio::sync::{Mutex, watch};

use crate::api::Api;
use crate::{allocation, mps, prepare, specs};

pub struct Driver {
    pub(crate) offers: watch::Receiver<Arc<ClaimOffer>>,
    pub(crate) api: watch::Receiver<Option<Api>>,
    /// Claims wait here, so that they do not each take a thread to wait for the file lock.
    turn: Mutex<()>,
}

impl Driver {
    pub fn new(
        offers: watch::Receiver<Arc<ClaimOffer>>,
        api: watch::Receiver<Option<Api>>,
    ) -> Self {
        let turn = Mutex::new(());
        Self { offers, api, turn }
    }

    fn offer(&self) -> Arc<ClaimOffer> {
        self.offers.borrow().clone()
    }

    async fn fetch(&self, namespace: &str, name: &str, uid: &Uid) -> Result<Record> {
        let api = self.api.borrow().clone();
        let no_api = || {
            Problem::new(
                "the API server has not been reached",
                "see the log of gpukit's agent",
            )
        };
        allocation::fetch(&api.ok_or_else(no_api)?, namespace, name, uid).await
    }

    pub(crate) async fn prepare(&self, namespace: &str, name: &str, uid: Uid) -> Result<Record> {
        let prepared = self.try_prepare(namespace, name, uid.clone()).await;
        if let Err(refusal) = &prepared {
            let line = format!("the claim {namespace}/{name}: {refusal}");
            let (namespace, name) = (namespace.to_owned(), name.to_owned());
            let record = Record {
                namespace,
                name,
                ..Record::default()
            };
            // The kubelet asks again every few seconds, and the pod's events have each answer.
            match blocking(move || prepare::note_refusal(&uid, &record)).await {
                Ok(true) => tracing::warn!("{line}"),
                Ok(false) => tracing::debug!("{line}"),
                Err(problem) => tracing::warn!("{line}; {problem}"),
            }
        }
        prepared
    }

    async fn try_prepare(&self, namespace: &str, name: &str, uid: Uid) -> Result<Record> {
        let stored = records::load(&uid).ok().flatten();
        let stored = stored.filter(|record| !record.devices.is_empty());
        let record = match (self.fetch(namespace, name, &uid).await, stored) {
            (Ok(new), Some(old)) if !new.has_devices_of(&old) => {
                self.unprepare(uid.clone()).await?;
                new
            }
            // A pod that has had its devices can start again although the claim cannot be read.
            (Err(problem), Some(old)) if problem.kind != ErrorKind::NotFound => old,
            (fetched, _) => fetched?,
        };
        let turn = self.turn.lock().await;
        let (offer, id) = (self.offer(), uid.clone());
        let record = blocking(move || prepare::reserve(&id, record, &offer)).await?;
        drop(turn);
        let offer = self.offer();
        blocking(move || prepare::configure(&uid, &record, &offer).map(|()| record)).await
    }

    pub(crate) async fn unprepare(&self, uid: Uid) -> Result<()> {
        let offer = self.offer();
        blocking(move || prepare::unprepare(&uid, &offer)).await
    }

    /// Keeps the claims' MPS daemons running. Writes the specs that are missing, or all of them, for
    /// containers that restart. Returns how many claims are prepared, and what is wrong with them.
    pub async fn renew_specs(&self, all: bool) -> Result<(usize, Vec<String>)> {
        let (_turn, offer) = (self.turn.lock().await, self.offer());
        blocking(move || {
            let _lock = prepare::lock()?;
            let (records, mut warnings) = (records::all()?, Vec::new());
            for (uid, record) in &records {
                let written = match (record, &offer.spec) {
                    (Err(problem), _) => Err(problem.clone().with_remedy(
                        "none is needed: it is written again or removed with its claim",
                    )),
                    (Ok(record), Ok(node)) => match mps::keep(uid, record, &offer) {
                        // Without its spec, the engine starts no container of the claim.
                        Err(problem) => specs::remove(uid).and(Err(problem
                            .within(format!("the claim {}/{}", record.namespace, record.name)))),
                        Ok(()) if all || !specs::path(uid).exists() => {
                            specs::write(uid, record, node)
                        }
                        Ok(()) => Ok(()),
                    },
                    _ => Ok(()),
                };
                warnings.extend(written.err().map(|problem| problem.to_string()));
            }
            Ok((records.len(), warnings))
        })
        .await
    }

    /// Unprepares the claims that have ended without a word from the kubelet, as when it has lost
    /// its own records. One must be among the `suspects` of the last call, since a kubelet that has
    /// just started lists no pod. Returns the new suspects.
    pub async fn sweep(&self, suspects: &BTreeSet<Uid>) -> Result<BTreeSet<Uid>> {
        let read = || {
            Ok((
                records::all()?,
                pod_resources::claims(Host::visible().as_ref())?,
            ))
        };
        let (records, in_use) = blocking(read).await?;
        let mut unused = BTreeSet::new();
        for (uid, record) in records {
            if in_use.iter().any(|name| name.contains(uid.as_str())) {
                continue;
            }
            let has_ended = match &record {
                _ if !suspects.contains(&uid) => false,
                Ok(old) => match self.fetch(&old.namespace, &old.name, &uid).await {
                    Ok(new) => !old.devices.is_empty() && !new.has_devices_of(old),
                    Err(problem) => problem.kind == ErrorKind::NotFound,
                },
                Err(problem) => problem.kind == ErrorKind::Damaged,
            };
            if has_ended {
                tracing::info!(
                    "{DRIVER} forgets the claim {}, which has ended",
                    uid.as_str()
                );
                self.unprepare(uid).await?;
            } else {
                unused.insert(uid);
            }
        }
        Ok(unused)
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.remedy(REPORT_BUG)?
}
