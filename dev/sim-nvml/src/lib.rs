//! A stand-in for `libnvidia-ml.so.1`. Every call answers from the state that the simulator keeps
//! on disk, so the node can change under a running program.
#![allow(unsafe_code, non_snake_case, reason = "this is a C interface")]

mod abi;
mod counters;
mod device;
mod events;
mod mig;
mod processes;
mod sensors;
mod state;
mod system;
mod topology;
