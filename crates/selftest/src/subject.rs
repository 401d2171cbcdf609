//! One device under test, and its checks so far.

use std::time::Duration;

use gpukit_health::{Device, Flaw};
use gpukit_model::Result;
use gpukit_model::inventory::Gpu;

use crate::child::{Child, Reply, Step, Stop};
use crate::report::{Check, Status, Tested};

pub(crate) const START: &str = "cuda";
pub(crate) const HOST_COPIES: &str = "host-copies";
pub(crate) const PEER_COPIES: &str = "peer-copies";

pub(crate) struct Subject<'a> {
    pub(crate) device: &'a Device,
    /// `None` if it does not answer.
    pub(crate) gpu: Option<&'a Gpu>,
    pub(crate) checks: Vec<Check>,
    /// It is ended by the first step that fails.
    pub(crate) child: Option<Child>,
    /// The child runs on CPUs next to the GPU, and so has its memory there.
    pub(crate) is_near: bool,
}

impl Subject<'_> {
    pub(crate) fn name(&self) -> &str {
        self.device.index.as_ref().unwrap_or(&self.device.uuid)
    }

    pub(crate) fn start(&mut self, timeout: Duration) -> Result<()> {
        let child = self
            .child
            .insert(Child::new(&[&self.device.uuid], timeout)?);
        self.is_near = child.move_near(&self.device.pci_bus_id)
            || self.gpu.is_some_and(|gpu| gpu.numa_node.is_none());
        Ok(())
    }

    pub(crate) fn note(&mut self, name: &'static str, status: Status, detail: String) {
        self.checks.push(Check::new(name, status, detail));
    }

    /// A check that is taken again takes its own place.
    pub(crate) fn take(&mut self, name: &'static str, step: &Step) {
        if let Some(reply) = self.child.as_mut().map(|child| child.take(step)) {
            if let Some(child) = self.child.take_if(|_| reply.is_err()) {
                child.end();
            }
            self.checks.retain(|check| check.name != name);
            self.checks.push(check(name, reply));
        }
    }

    pub(crate) fn check(&mut self, name: &str) -> Option<&mut Check> {
        self.checks.iter_mut().find(|check| check.name == name)
    }

    pub(crate) fn has_started(&self) -> bool {
        (self.checks.iter()).any(|it| it.name == START && it.status != Status::Skipped)
    }

    pub(crate) fn status(&self) -> Status {
        match self.checks.iter().any(|it| it.status == Status::Fail) {
            true => Status::Fail,
            false if self.has_started() => Status::Pass,
            false => Status::Skipped,
        }
    }

    pub(crate) fn into_tested(self) -> Tested {
        Tested {
            index: self.device.index.clone(),
            uuid: self.device.uuid.clone(),
            status: self.status(),
            checks: self.checks,
        }
    }
}

pub(crate) fn check(name: &'static str, reply: Reply) -> Check {
    let failure = |flaw, detail| Check {
        flaw: Some(flaw),
        ..Check::new(name, Status::Fail, detail)
    };
    match reply {
        Ok(answer) => Check {
            gigabytes_per_second: answer.gigabytes_per_second,
            ..Check::new(name, Status::Pass, answer.detail)
        },
        Err(Stop::Wrong(detail)) => failure(Flaw::WrongAnswer, detail),
        Err(Stop::Failed(detail)) => failure(Flaw::NoResult, detail),
        Err(Stop::Taken) => Check::new(
            name,
            Status::Skipped,
            "its compute mode admits no further process".into(),
        ),
    }
}
