//! What can come of a request for GPUs: a grant or a failure, and warnings with either.

use gpukit_model::Problem;
use gpukit_model::edits::Edits;
use gpukit_model::plan::Plan;

use crate::cache::Unavailable;

#[derive(Debug, Default)]
pub struct Grant {
    /// From the live inventory.
    pub plan: Option<Plan>,
    /// From CDI specs on disk, in the order in which they apply.
    pub from_specs: Edits,
    /// The container asked for a monitoring device, which includes faulty GPUs.
    pub is_for_monitoring: bool,
}

#[derive(Debug, Default)]
pub struct Warnings {
    pub for_log: Vec<String>,
    /// These say that the container gets less than it asked for, so its user must see them.
    pub for_user: Vec<String>,
}

#[derive(Debug)]
pub enum Failure {
    /// The request is wrong. The container is refused, whatever `on-gpu-failure` says.
    Request(Problem),
    /// The config or the driver is at fault, so `on-gpu-failure` decides.
    Node(Unavailable),
}

impl Failure {
    pub(crate) fn node(problem: Problem) -> Self {
        Self::Node(problem.into())
    }

    pub fn into_problem(self) -> Problem {
        match self {
            Self::Request(problem) | Self::Node(Unavailable { problem, .. }) => problem,
        }
    }
}
