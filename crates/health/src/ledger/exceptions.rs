//! Keeps the monitors' exceptions, for the processes that lack their variables.

use gpukit_node::faults::Exceptions;

use super::{Ledger, push_bounded};
use crate::XidFilter;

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

    /// A monitor that has not run since the reboot may be gone for good.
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
