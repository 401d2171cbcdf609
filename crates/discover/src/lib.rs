//! Finds the driver and asks NVML, to make an inventory.
//!
//! Each platform is one source of an inventory. [`linux`] is the only one so far.

mod catalog;
pub mod driver_ready;
mod files;
mod layout;
pub mod linux;
pub mod modules;
pub mod nodes;
mod platform;
pub mod roots;
mod search;
mod tree;

use gpukit_grant::cache::Reply;
use gpukit_node::fingerprint::Fingerprint;
pub use search::Search;

#[derive(Debug)]
pub struct Report {
    /// The roots that were tried, in order.
    pub attempts: Vec<roots::Attempt>,
    pub reply: Reply,
}

pub fn discover(search: &Search) -> Report {
    let mut fingerprint = Fingerprint::default();
    let (attempts, located) = roots::locate(search, &mut fingerprint);
    let reply = located.and_then(|located| Ok(linux::discover(search, &located, fingerprint)?));
    Report { attempts, reply }
}
