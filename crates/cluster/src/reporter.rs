//! Keeps a Node's labels, conditions and taint true, and writes only what differs.

use std::time::Duration;

use gpukit_health::Snapshot;
use gpukit_model::text::abridged;
use gpukit_model::{ErrorKind, Problem, Result};
use k8s_openapi::api::core::v1::{NodeCondition, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::{Client, ResourceExt};
use serde_json::json;

use crate::conditions::{self, Condition, GPU_HEALTHY, Status};
use crate::labels::{Labels, TIMESTAMP};
use crate::node::{Node, pause};
use crate::node_object::{NodeObject, RELEASE, TAINT};
use crate::ownership::Owners;
use crate::pace::Pace;

/// A condition that has not changed is written this often, which shows that the agent is alive.
const HEARTBEAT: Duration = Duration::from_secs(5 * 60);

/// The default writes nothing, and removes what was written before.
#[derive(Debug, Clone, Default)]
pub struct ReportOptions {
    pub labels: bool,
    pub health_condition: bool,
    /// The type of a condition that only fatal faults make false.
    pub fatal_condition: Option<String>,
    pub taint: bool,
    pub release: Option<String>,
}

pub struct Reporter {
    node: NodeObject,
    options: ReportOptions,
    /// It differs between agents, so that those that started together drift apart.
    heartbeat: Duration,
    /// One kind of write that is refused must not hold up the others.
    conditions: Pace,
    taint: Pace,
    labels: Pace,
}

impl Reporter {
    pub fn new(client: Client, node: Node, options: ReportOptions) -> Self {
        Self {
            node: NodeObject::new(client, node),
            options,
            heartbeat: HEARTBEAT.mul_f64(1.0 + fastrand::f64() / 5.0),
            conditions: Pace::default(),
            taint: Pace::default(),
            labels: Pace::default(),
        }
    }

    /// Takes a Node from the watch, unless the answer to a write was newer.
    pub fn observe(&mut self, node: &Node) {
        let version = |node: &Node| node.resource_version()?.parse::<u64>().ok();
        let latest = &self.node.latest;
        if node.uid() != latest.uid() || version(node).is_none() || version(node) > version(latest)
        {
            self.node.latest = node.clone();
        }
    }

    /// Those of the Node's labels that gpukit has written, but for the timestamp.
    pub fn written_labels(&self) -> Labels {
        let node = &self.node.latest;
        let (mut labels, ours) = (node.labels().clone(), Owners::of_labels(node).ours);
        labels.retain(|name, _| ours.contains(name) && name != TIMESTAMP);
        labels
    }

    /// `snapshot` is `None` on a node that has no GPU and needs none.
    pub async fn report_health(
        &mut self,
        snapshot: Option<&Snapshot>,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let pause = pause(&self.node.latest);
        let health = snapshot.map(|snapshot| conditions::health(snapshot, pause.as_ref()));
        let hardware = snapshot.and_then(|snapshot| conditions::hardware(snapshot, pause.as_ref()));
        let mut wanted = Vec::new();
        if let Some(health) = health.filter(|_| self.options.health_condition) {
            wanted.push(self.node.entry(GPU_HEALTHY, &health));
        }
        if let (Some(name), Some(_)) = (&self.options.fatal_condition, snapshot) {
            let present = self.node.condition(name).cloned();
            if present.is_some() && !self.node.own_conditions().any(|own| own.type_ == *name) {
                warnings.push(format!(
                    "another program writes the condition {name}, so it is left alone"
                ));
            } else {
                wanted.extend(
                    hardware
                        .as_ref()
                        .map(|it| self.node.entry(name, it))
                        .or(present),
                );
            }
        }
        let conditions = self.write_conditions(wanted).await;
        let reason = match hardware {
            _ if !self.options.taint || snapshot.is_none() => None,
            Some(hardware) => (hardware.status == Status::False).then_some(hardware.reason),
            None => return conditions,
        };
        conditions.and(self.write_taint(reason).await)
    }

    /// Says that nobody watches the GPUs any more. A fault stays, with the time at which it began.
    pub async fn report_stop(&mut self) -> Result<()> {
        let problem = Problem::new("gpukit's agent has stopped", "see its pod");
        let stopped = Condition::unknown("AgentStopped", &problem);
        let wanted = self.node.own_conditions().map(|old| {
            match old.type_ == GPU_HEALTHY && old.status != Status::False.as_str() {
                true => self.node.entry(GPU_HEALTHY, &stopped),
                false => old.clone(),
            }
        });
        self.write_conditions(wanted.collect()).await
    }

    pub async fn report_labels(
        &mut self,
        mut wanted: Labels,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let (node, written) = (&self.node.latest, self.written_labels());
        wanted.retain(|_, _| self.options.labels);
        let Owners { ours, theirs } = Owners::of_labels(node);
        let foreign = |name: &str| {
            let value = node.labels().get(name)?;
            (theirs.contains(name) || !ours.contains(name)).then_some(value)
        };
        let differing = wanted.iter().filter_map(|(name, value)| {
            let found = foreign(name).filter(|found| *found != value)?;
            Some(format!("{name}={found} (gpukit finds {value})"))
        });
        let differing = Vec::from_iter(differing);
        if !differing.is_empty() {
            warnings.push(format!(
                "labels that others wrote are left alone: {}; remove them to have gpukit write them",
                abridged(differing, 5)
            ));
        }
        wanted.retain(|name, _| foreign(name).is_none());
        let release = self.options.release.as_ref();
        if wanted == written && node.annotations().get(RELEASE) == release {
            return Ok(());
        }
        // It is the time of the last change, so that an agent's restart writes nothing.
        if !wanted.is_empty() && foreign(TIMESTAMP).is_none() {
            wanted.insert(
                TIMESTAMP.to_owned(),
                Timestamp::now().as_second().to_string(),
            );
        }
        let annotations = Labels::from_iter(release.map(|name| (RELEASE.to_owned(), name.clone())));
        let metadata =
            json!({"name": node.name_any(), "labels": wanted, "annotations": annotations});
        tolerate_conflict(self.labels.write(self.node.apply_metadata(metadata)).await)
    }

    async fn write_conditions(&mut self, mut wanted: Vec<NodeCondition>) -> Result<()> {
        let now = Timestamp::now();
        let is_recent =
            |Time(time): &Time| now.duration_since(*time).unsigned_abs() < self.heartbeat;
        let is_current = |entry: &NodeCondition| {
            self.node.own_conditions().any(|own| own == entry)
                && entry.last_heartbeat_time.as_ref().is_some_and(is_recent)
        };
        if wanted.iter().all(is_current) && wanted.len() == self.node.own_conditions().count() {
            return Ok(());
        }
        for entry in &mut wanted {
            entry.last_heartbeat_time = Some(Time(now));
        }
        self.conditions
            .write(self.node.apply_conditions(wanted))
            .await
    }

    async fn write_taint(&mut self, reason: Option<String>) -> Result<()> {
        let (ours, mut taints) = self.node.taints();
        let wanted = reason.map(|reason| Taint {
            key: TAINT.to_owned(),
            value: Some(reason),
            effect: "NoSchedule".to_owned(),
            time_added: None,
        });
        if ours == wanted.as_slice() {
            return Ok(());
        }
        taints.extend(wanted);
        tolerate_conflict(self.taint.write(self.node.replace_taints(taints)).await)
    }
}

/// Another writer came first, and the watch is about to show what it wrote.
fn tolerate_conflict(result: Result<()>) -> Result<()> {
    result.or_else(|problem| {
        (problem.kind == ErrorKind::Busy)
            .then_some(())
            .ok_or(problem)
    })
}
