//! What can come of a request for GPUs: a grant or a failure, and warnings with either.

use gpukit_model::Problem;
use gpukit_model::edits::Edits;
use gpukit_model::plan::Plan;
use gpukit_node::gpu_nodes::GpuNodes;
use gpukit_node::grants::Record;

use crate::cache::Unavailable;

#[derive(Debug, Default)]
pub struct Grant {
    /// From the live inventory.
    pub plan: Option<Plan>,
    /// From CDI specs on disk, in the order in which they apply.
    pub from_specs: Edits,
    /// The container asked for a monitoring device, which includes GPUs that are out of use.
    pub is_for_monitoring: bool,
    /// `None` until the GPUs have been claimed, where they have to be.
    pub holding: Option<Holding>,
}

impl Grant {
    pub(crate) fn nodes(&self) -> GpuNodes {
        let planned = self.plan.iter().flat_map(|plan| plan.edits.node_paths());
        GpuNodes::among(planned.chain(self.from_specs.node_paths()))
    }
}

/// What is to be recorded of a container that gets GPUs.
#[derive(Debug)]
pub struct Holding {
    pub record: Record,
    /// The GPUs are promised to this container alone, so it must not start without a record.
    pub is_claimed: bool,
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
