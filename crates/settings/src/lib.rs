//! Typed settings, in the names of Bottlerocket's, and the files and services that follow them.
//!
//! [`keys`] defines them, [`Edit`] is checked input, a plan is what an edit would do to the node,
//! and [`transaction`] does that whole or not at all.

pub mod describe;
mod edit;
mod journal;
pub mod keys;
mod kind;
mod plan;
mod render;
mod service;
mod settings;
mod store;
pub mod transaction;

pub use edit::{Edit, MAX_INPUT};
pub use kind::Kind;
pub use plan::{Report, Scope, without_settings};
pub use render::drop_in::render as plugin_drop_in;
pub use render::plugin::PATH as PLUGIN_CONFIG;
pub use service::unit_text as plugin_unit;
pub use settings::Settings;
