//! Applies edits: to an OCI config, and inside a container's root.

pub mod hook;
pub mod live;
pub mod log;
pub mod oci;
mod rootfs;
