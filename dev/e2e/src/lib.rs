//! The harness of the end-to-end tests. `docs/testing.md` is its manual.
#![allow(clippy::panic, reason = "a test cannot go on without its fixtures")]

mod bundle;
mod claims;
mod cluster;
mod crash;
mod engine;
mod failed_reads;
mod files;
mod first_use;
mod image;
mod outcome;
mod power;
mod probe;
mod product;
mod sandbox;
mod testbed;

pub use bundle::{Bundle, Container};
pub use claims::{DRA_DRIVER, claim, dra_socket, selecting, sharing, template};
pub use cluster::{Churn, Cluster, chart_directory, deploy, helm};
pub use crash::{Call, Signal, at_each_call, kill_daemon_at, traced};
pub use engine::Engine;
pub use failed_reads::{Errno, FileRead, at_each_read, with_failed_reads};
pub use files::{read, scratch, symlink, write, write_program};
pub use first_use::install_from;
pub use gpukit_dist::image::NAME as PRODUCT_IMAGE;
pub use gpukit_dist::repository;
pub use gpukit_sim::{
    Brand, CSV_DIRECTORY, CudaFault, Driver, Fabric, Files, Gpu, GpuProcess, Layout, Library, Link,
    MigDevice, Mishap, Module, Node, Nvml, Platform, ProcessList, Sensors, Simulation, TRIPLET,
    VIDEO_GROUP, Work, driver_store, in_sandbox,
};
pub use image::Image;
pub use outcome::{Outcome, eventually, run, sh};
pub use power::{Snapshot, after_each_power_cut};
pub use probe::{Access, Loaded, PROBE, Report};
pub use product::{PROGRAMS_VARIABLE, build_product, install_product, product_image};
pub use sandbox::{Sandbox, sandboxed};
pub use serde_json::{Value, json};
pub use testbed::{Part, cache};
