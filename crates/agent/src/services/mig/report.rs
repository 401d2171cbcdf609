//! Tells the Node how far the layout of its label has come, and why.

use gpukit_cluster::{Change, Events, Pace, has_mig_state, pause_monitors, write_mig_state};
use gpukit_model::Problem;

use super::pass::Progress;
use crate::services::node_watch::Watched;

pub(super) struct NodeReport {
    events: Option<Events>,
    told: Option<Problem>,
    state: Option<&'static str>,
    pace: Pace,
    pause_pace: Pace,
}

impl NodeReport {
    pub(super) fn new(sends_events: bool) -> Self {
        Self {
            events: sends_events.then(Events::default),
            told: None,
            state: None,
            pace: Pace::default(),
            pause_pace: Pace::default(),
        }
    }

    /// Returns a warning if the write fails.
    pub(super) async fn pause_monitors(
        &mut self,
        watched: &Watched,
        is_paused: bool,
    ) -> Option<String> {
        let Watched::Current(client, node) = watched else {
            return None;
        };
        let written = self
            .pause_pace
            .write(pause_monitors(client, node, is_paused)?)
            .await;
        written.err().map(|problem| problem.to_string())
    }

    /// `None` is for a Node without the label. Returns a warning if a write fails.
    pub(super) async fn write(
        &mut self,
        watched: &Watched,
        progress: Option<&Progress>,
    ) -> Option<String> {
        let Watched::Current(client, node) = watched else {
            return None;
        };
        let (state, news) = match progress {
            None | Some(Progress::Undeclared) => (None, None),
            Some(Progress::Reached(_)) => (Some("success"), None),
            Some(Progress::Waiting(why)) => (
                Some("pending"),
                why.as_ref().map(|why| ("NvidiaMIGConfigPending", why)),
            ),
            Some(Progress::Failed(why) | Progress::Blocked(why) | Progress::Rejected(why)) => {
                (Some("failed"), Some(("NvidiaMIGConfigFailed", why)))
            }
        };
        if std::mem::replace(&mut self.state, state) != state {
            self.pace.forget_writes();
        }
        let mut result = match has_mig_state(node, state) {
            true => Ok(()),
            false => self.pace.write(write_mig_state(client, node, state)).await,
        };
        if let Some(events) = &mut self.events {
            let told = std::mem::replace(&mut self.told, news.map(|(_, why)| why.clone()));
            if let Some((reason, why)) = news.filter(|_| told != self.told) {
                let name = node.metadata.name.as_deref().unwrap_or_default();
                events.add(&[Change::of_node(reason, why.to_string())], name, &[]);
            }
            result = result.and(events.send(client, node).await);
        }
        result.err().map(|problem| problem.to_string())
    }
}
