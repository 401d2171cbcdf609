//! Finds the driver and asks it for its GPUs, to make an inventory.
//!
//! Each platform is one source of an inventory, and [`locate`] chooses among them.

mod catalog;
pub mod driver_ready;
mod files;
mod installation;
mod joint;
mod layout;
mod linux;
pub mod modules;
pub mod nodes;
mod platform;
pub mod roots;
mod search;
pub mod tegra;
mod tree;
mod wsl2;

use gpukit_grant::cache::Reply;
use gpukit_node::fingerprint::Fingerprint;
pub use installation::Installation;
pub use platform::locate;
pub use search::Search;

#[derive(Debug)]
pub struct Report {
    /// The roots that were tried, in order.
    pub attempts: Vec<roots::Attempt>,
    pub reply: Reply,
}

pub fn discover(search: &Search) -> Report {
    let mut fingerprint = Fingerprint::default();
    let (attempts, found) = locate(search, &mut fingerprint);
    let reply = found.and_then(|found| Ok(found.discover(search, fingerprint)?));
    Report { attempts, reply }
}
