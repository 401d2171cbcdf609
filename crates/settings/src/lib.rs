//! Bottlerocket's names and forms for the keys of [`gpukit_config`], and the files that follow them.
//!
//! An [`Edit`] is checked input. A plan is what an edit would do to the node, and [`transaction`]
//! does all of that or none of it.

pub mod describe;
mod edit;
mod forms;
mod journal;
pub mod names;
mod plan;
mod plugin_config;
mod render;
mod service;
mod settings;
mod store;
pub mod transaction;
mod warnings;

pub use edit::{Edit, MAX_INPUT};
pub use gpukit_config::plugin::PATH as PLUGIN_CONFIG;
pub use plan::{Scope, without_settings};
pub use render::drop_in::render as plugin_drop_in;
pub use service::unit_text as plugin_unit;
pub use settings::Settings;
