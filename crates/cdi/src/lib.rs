//! CDI specs: reading, checking, generating and writing them. Nothing here calls NVML.

mod existing;
mod format;
mod generate;
mod header;
mod ignore_case;
mod recipe;
pub mod refresh;
pub mod service_settings;
pub mod specs;
pub mod stale;
mod store;

pub use existing::Existing;
pub use format::{Format, MAX_SIZE, parse};
pub use generate::{Generator, Naming, default_hook};
pub use header::{Header, Origin, Owner};
pub use recipe::Recipe;
pub use store::{Published, is_in_spec_directory, publish, write};
