//! Stores each monitor's XID filter, so that processes without its environment obey it too.

use gpukit_node::faults::{Exceptions, XidFilter};

use super::state::{Ledger, push_bounded};

const MAX_EXCEPTIONS: usize = 8;

impl Ledger {
    /// For a monitor that starts: drops what it stored before, and what dates from an earlier boot.
    pub(crate) fn forget_exceptions(&mut self, monitor: &str) {
        self.exceptions
            .retain(|old| old.monitor != monitor && old.boot == self.boot);
    }

    pub(crate) fn enter_exceptions(&mut self, monitor: &str, filter: &XidFilter) {
        let exceptions = Exceptions {
            monitor: monitor.to_owned(),
            boot: self.boot.clone(),
            filter: filter.clone(),
        };
        if *filter != XidFilter::default() && !self.exceptions.contains(&exceptions) {
            push_bounded(&mut self.exceptions, MAX_EXCEPTIONS, exceptions);
        }
    }

    /// Those of this boot. A monitor that has not run since the reboot may have been removed.
    pub(crate) fn filters(&self) -> impl Iterator<Item = XidFilter> {
        let current = self
            .exceptions
            .iter()
            .filter(|stored| stored.boot == self.boot);
        current.map(|stored| stored.filter.clone())
    }

    pub(crate) fn without_exceptions(&self) -> Self {
        Self {
            exceptions: Vec::new(),
            ..self.clone()
        }
    }
}
