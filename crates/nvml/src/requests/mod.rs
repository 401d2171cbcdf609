//! The operations that a worker offers.

pub(crate) mod counters;
pub(crate) mod cuda;
pub(crate) mod dxcore;
pub(crate) mod gpus;
pub(crate) mod kernel;
pub(crate) mod limits;
pub(crate) mod mig;
pub(crate) mod sensors;
pub(crate) mod topology;
pub(crate) mod usage;
pub(crate) mod xids;
