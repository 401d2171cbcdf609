//! CDI specs: reading, writing and checking them.

pub mod specs;
pub mod stale;
