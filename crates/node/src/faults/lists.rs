//! How a ledger stores its faults, for `#[serde(flatten, with)]`.
//!
//! Release 0.1.0 takes a ledger for damaged if `faults` has a cause that it does not know, and would
//! forget them all after a rollback. So the later causes have a list of their own.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Cause, Fault};

#[derive(Serialize, Deserialize)]
struct Lists<T> {
    faults: Vec<T>,
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    further_faults: Vec<T>,
}

pub fn serialize<S: Serializer>(all: &[Fault], serializer: S) -> Result<S::Ok, S::Error> {
    let (faults, further_faults) = all.iter().partition(|fault| fault.cause <= Cause::Fabric);
    Lists {
        faults,
        further_faults,
    }
    .serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Fault>, D::Error> {
    Lists::deserialize(deserializer).map(|lists| [lists.faults, lists.further_faults].concat())
}
