//! Watches what GPUs need to reach those of other nodes. Only what has worked can be missed.

use std::time::Duration;

use gpukit_node::faults::State::Degraded;
use gpukit_node::faults::{Action, Cause, Ends, Rise, Uptime};
use gpukit_node::rdma::Rdma;
use serde::{Deserialize, Serialize};

use super::state::Ledger;

const FLAP_WINDOW: Duration = Duration::from_hours(1);
const FLAPS: u64 = 3;
/// What stands for an address in its fault.
const PEERMEM: &str = "nvidia-peermem";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct KnownRdma {
    /// Those that have been up in this boot, with how often each has gone down.
    ports: Vec<(String, Rise)>,
    /// In any boot.
    has_used_peermem: bool,
    lacks_peermem_since: Option<Uptime>,
}

impl KnownRdma {
    pub(super) fn forget_boot(&mut self) {
        (self.ports, self.lacks_peermem_since) = (Vec::new(), None);
    }

    /// For a port or a module that is meant to be gone.
    pub(super) fn forget(&mut self, is_named: impl Fn(&str) -> bool) {
        self.ports.retain(|(name, _)| !is_named(name));
        self.has_used_peermem &= !is_named(PEERMEM);
    }
}

impl Ledger {
    pub(super) fn enter_rdma(&mut self, now: &Rdma, at: Uptime, quiet: Duration) {
        let (known, mut found) = (&mut self.rdma, Vec::new());
        known
            .ports
            .retain(|(name, _)| now.ports.iter().any(|port| port.name == *name));
        for port in &now.ports {
            if port.is_up && known.ports.iter().all(|(name, _)| *name != port.name) {
                known.ports.push((port.name.clone(), Rise::default()));
            }
            for (name, downs) in known
                .ports
                .iter_mut()
                .filter(|(name, _)| *name == port.name)
            {
                let mut find = |cause, what| {
                    found.push((
                        name.clone(),
                        (
                            cause,
                            Degraded,
                            Action::CheckLinks,
                            format!("the InfiniBand port {name} {what}"),
                        ),
                    ));
                };
                if port
                    .downs
                    .is_some_and(|count| downs.to(count, at, FLAP_WINDOW) >= FLAPS)
                {
                    find(
                        Cause::PortFlaps,
                        format!("has gone down {FLAPS} times or more in an hour"),
                    );
                }
                if !port.is_up {
                    find(Cause::PortDown, "was up, and is down".to_owned());
                }
            }
        }
        known.has_used_peermem |= now.peermem.is_some_and(|users| users > 0);
        // After a boot or a new driver, it is loaded some time after the GPUs answer.
        let lacks_it = known.has_used_peermem && now.has_adapter && now.peermem.is_none();
        known.lacks_peermem_since = lacks_it.then(|| known.lacks_peermem_since.unwrap_or(at));
        if known
            .lacks_peermem_since
            .is_some_and(|since| since.plus(quiet) <= at)
        {
            let reason =
                format!("the module {PEERMEM} has been in use on this node, and is not loaded");
            found.push((
                PEERMEM.to_owned(),
                (Cause::NoPeermem, Degraded, Action::CheckDriver, reason),
            ));
        }
        self.end("a good probe", |fault| {
            matches!(
                fault.cause,
                Cause::PortDown | Cause::PortFlaps | Cause::NoPeermem
            ) && !(found.iter())
                .any(|(name, (cause, ..))| (name, cause) == (&fault.address, &fault.cause))
        });
        for (name, finding) in found {
            self.enter_fault(&name, finding, Ends::WhenGone, at);
        }
    }
}
