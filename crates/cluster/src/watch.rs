//! Follows the few objects of one kind that belong to this node.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use gpukit_model::Result;
use kube::runtime::watcher::{Config, Error, Event, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::client::{problem, unreachable};
use crate::pace::backoff;

const FIRST_ANSWER: Duration = Duration::from_secs(10);
/// A watch that has lasted this long ends a row of failures.
const STABLE: Duration = Duration::from_secs(60);
const GONE: u16 = 410;

type Events<K> = BoxStream<'static, Result<Event<K>, Error>>;

pub struct Watch<K> {
    /// It may be replaced after a failure, as when a certificate has been renewed.
    pub client: Client,
    fields: String,
    events: Option<(Events<K>, Instant)>,
    objects: BTreeMap<String, K>,
    failures: u32,
}

impl<K> Watch<K>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    /// `fields` is a field selector.
    pub fn new(client: Client, fields: String) -> Self {
        Self {
            client,
            fields,
            events: None,
            objects: BTreeMap::new(),
            failures: 0,
        }
    }

    /// All objects as they are now, and from then on at each change. After an error it starts anew,
    /// so that the next success shows without a change.
    pub async fn next(&mut self) -> Result<Vec<K>> {
        let next = self.next_change().await;
        if next.is_err() {
            let was_stable =
                (self.events.take()).is_some_and(|(_, since)| since.elapsed() > STABLE);
            self.failures = if was_stable {
                1
            } else {
                self.failures.saturating_add(1)
            };
        }
        next.map(|()| self.objects.values().cloned().collect())
    }

    async fn next_change(&mut self) -> Result<()> {
        if self.events.is_none() && self.failures > 0 {
            tokio::time::sleep(backoff(self.failures)).await;
        }
        let mut patience = Duration::MAX;
        let (events, _) = self.events.get_or_insert_with(|| {
            let config = Config::default().fields(&self.fields);
            (
                watcher(Api::all(self.client.clone()), config).boxed(),
                Instant::now(),
            )
        });
        loop {
            let event = tokio::time::timeout(patience, events.next())
                .await
                .unwrap_or_default();
            match event.ok_or_else(|| unreachable("it gives no answer"))? {
                Ok(Event::Init) => (self.objects, patience) = (BTreeMap::new(), FIRST_ANSWER),
                Ok(Event::InitApply(object)) => _ = self.objects.insert(object.name_any(), object),
                Ok(Event::InitDone) => return Ok(()),
                Ok(Event::Apply(object)) => {
                    self.objects.insert(object.name_any(), object);
                    return Ok(());
                }
                Ok(Event::Delete(object)) => {
                    self.objects.remove(&object.name_any());
                    return Ok(());
                }
                // The API server no longer has the history to go on from, so the watcher lists again.
                Err(Error::WatchError(status)) if status.code == GONE => {}
                Err(Error::WatchError(status)) => return Err(problem(&kube::Error::Api(status))),
                Err(
                    Error::InitialListFailed(error)
                    | Error::WatchStartFailed(error)
                    | Error::WatchFailed(error),
                ) => {
                    return Err(problem(&error));
                }
                Err(error) => return Err(unreachable(error)),
            }
        }
    }
}
