//! Tests GPUs with CUDA kernels whose answers are known.
//!
//! ```text
//! run ──▶ lease ──▶ steps, peers ══ socket ══▶ child ──▶ checks ──▶ cuda ──▶ libcuda
//!  └──▶ verdict ──▶ the health ledger
//! ```
//!
//! Only a child process loads `libcuda`, since a faulty GPU can hang or crash its caller.

mod bandwidth;
mod checks;
mod child;
mod cuda;
mod lease;
mod peers;
mod report;
mod run;
mod steps;
mod subject;
mod verdict;

pub use child::{CHILD_COMMAND, serve};
pub use report::{Check, Report, Status, Tested};
pub use run::{DEFAULT_TIMEOUT, Options, run};
