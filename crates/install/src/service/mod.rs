//! A running engine: asking it, restarting it, and waiting for it to come back.

pub(crate) mod docker;
pub(crate) mod docker_api;
pub(crate) mod docker_cdi;
mod docker_gpus;
pub(crate) mod docker_users;
mod impact;
pub(crate) mod pending;
mod process;
mod restart;

pub(crate) use self::docker_api::SHORT_ID;
pub use self::docker_gpus::Feature;
pub(crate) use self::process::{Instance, is_absent};
pub(crate) use self::restart::Restarted;
