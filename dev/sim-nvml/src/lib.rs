//! A stand-in for `libnvidia-ml.so.1`. Every call answers from the state that the simulator keeps
//! on disk, so the node can change under a running program.
#![allow(unsafe_code, non_snake_case, reason = "this is a C interface")]

mod abi;
mod changes;
mod counters;
mod device;
mod events;
mod instances;
mod limits;
mod mig;
mod mig_changes;
mod mig_profiles;
mod processes;
mod sensors;
mod state;
mod system;
mod topology;
