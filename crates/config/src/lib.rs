//! The schema of every key, and the configuration that is in force.
//!
//! [`keys`] is the one table of keys. [`location`] decides which config.toml counts, and
//! [`effective`] reads it, with the origin of each value. [`plugin`] reads the device plugin's file.
//! This crate writes no config file, only the [`record`] that stands in for a damaged one.

mod effective;
pub mod keys;
pub mod location;
pub mod low_level;
pub mod options;
mod paths;
pub mod plugin;
pub mod record;
mod schema;
mod toml;
mod types;

pub use effective::{Effective, Origin, State, effective};
pub use keys::{AgentConfig, Config, KEYS};
pub use schema::{File, InDefaultFile, Key, KeyValues, Kind, Setting, leaf};
pub use toml::{UnknownKey, chosen, is_blank, spellings, suggest};
pub use types::{Mode, OnGpuFailure};
