//! Changes files that others own, and keeps every byte that a change does not concern.

pub mod toml;
