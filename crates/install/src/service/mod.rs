//! A running engine: asking it, restarting it, and waiting for it to come back.

pub(crate) mod docker;
mod docker_api;
mod docker_gpus;
pub(crate) mod docker_users;
mod impact;
pub(crate) mod pending;
mod process;
mod restart;

pub(crate) use self::docker_api::SHORT_ID;
pub(crate) use self::process::{Instance, is_absent};
pub(crate) use self::restart::Restarted;
