//! This process's ledger together with the node's other one, if there is one.

use gpukit_model::{Problem, Result};
use gpukit_node::faults::{self, Fault, XidFilter};

use crate::directories::Directories;
use crate::ledger::Ledger;
use crate::store::Store;

pub(crate) struct Ledgers {
    directories: Directories,
    pub(crate) own: Store,
    other: Option<Store>,
}

impl Ledgers {
    pub(crate) fn new(directories: &Directories) -> Self {
        Self {
            directories: directories.clone(),
            own: Store::new(&directories.own),
            other: None,
        }
    }

    pub(crate) fn read(&mut self) {
        self.read_other();
        self.own.read(seed(self.other.as_ref()));
    }

    /// See [`Store::update`].
    pub(crate) fn update(&mut self, change: impl FnOnce(&mut Store)) -> Result<bool> {
        self.read_other();
        self.own.update(seed(self.other.as_ref()), change)
    }

    fn read_other(&mut self) {
        let directory = &self.directories.other;
        let known = self.other.take();
        if faults::is_within_reach(directory) {
            let other = known.unwrap_or_else(|| Store::new(directory));
            self.other.insert(other).read(None);
            // If the other ledger is deleted, its faults are forgotten: only our own is written again.
            self.other.take_if(|other| !other.has_file());
        }
    }

    pub(crate) fn other(&self) -> Option<&Store> {
        self.other.as_ref()
    }

    pub(crate) fn seed(&self) -> Option<&Ledger> {
        seed(self.other())
    }

    fn stores(&self) -> impl Iterator<Item = &Store> {
        std::iter::once(&self.own).chain(&self.other)
    }

    /// Why the stored faults are not known.
    pub(crate) fn why_unknown(&self) -> Option<Problem> {
        self.stores().find_map(Store::why_unknown)
    }

    pub(crate) fn stored_filters(&self) -> Vec<XidFilter> {
        self.stores()
            .flat_map(|store| store.ledger.filters())
            .collect()
    }

    /// All of our own faults, and the other ledger's fatal ones. Its transient faults are left out,
    /// since its monitor may no longer be there to end them.
    pub(crate) fn faults(&self) -> impl Iterator<Item = &Fault> {
        let own = &self.own.ledger;
        let foreign = self.other.iter().flat_map(move |Store { ledger, .. }| {
            ledger.faults.iter().filter(move |fault| {
                let uuid_in = |ledger: &Ledger| fault.gpu(&ledger.gpus)?.uuid.clone();
                let is_replaced = uuid_in(ledger)
                    .zip(uuid_in(own))
                    .is_some_and(|(a, b)| a != b);
                fault.is_fatal(&[]) && !is_replaced
            })
        });
        own.faults.iter().chain(foreign)
    }
}

/// A new ledger starts as a copy of the other, or the kernel log would bring back cleared faults.
fn seed(other: Option<&Store>) -> Option<&Ledger> {
    other
        .filter(|other| other.is_loaded())
        .map(|other| &other.ledger)
}
