//! The node's one daemon.
