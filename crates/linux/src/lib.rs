//! Linux building blocks that know nothing of GPUs.
//!
//! Every error names the action and the path, so that callers only add a remedy.

pub mod atomic;
pub mod bind;
mod budget;
pub mod cgroup;
pub mod confined;
pub mod cover;
pub mod detach;
pub mod elf;
mod error;
pub mod file;
pub mod host;
mod host_error;
pub mod installed;
pub mod ldcache;
pub mod ldconf;
pub mod lock;
pub mod mount_table;
pub mod namespace;
pub mod process;
pub mod program;
pub mod root;
pub mod socket;
pub mod store;
pub mod systemd;

pub use error::Context;
pub use root::Root;
