//! The node's GPUs as MIG sees them, and the plans for all of them.

use std::time::Instant;

use gpukit_grant::cache;
use gpukit_holders::Overview;
use gpukit_model::inventory::{Driver, DriverSettings, LostGpu};
use gpukit_model::{Problem, Result};
use gpukit_nvml::{MigGpu, ReadMig, Worker};

use crate::declared::Places;
use crate::goal::Goal;
use crate::layout::{Form, Layout};
use crate::plan::Plan;

pub struct Node {
    pub gpus: Vec<MigGpu>,
    pub lost: Vec<LostGpu>,
    pub driver: Driver,
    pub(crate) settings: DriverSettings,
}

impl Node {
    /// It asks NVML, so the calling process must be `gpukit`.
    pub fn read(settings: &DriverSettings) -> Result<Self> {
        let driver = cache::load(settings)
            .map_err(|why| why.problem)?
            .inventory
            .driver;
        // One layout may serve a whole fleet, and asks nothing of a node that has no MIG.
        let (mut gpus, mut lost) = (Vec::new(), Vec::new());
        if driver.platform.is_ordinary() {
            let (mut worker, deadline) = (Worker::of(&driver)?, Instant::now() + settings.timeout);
            (gpus, lost) = worker.ask(ReadMig, deadline)?;
            // A worker that lingers would be in the way of a change of the mode.
            worker.stop(deadline);
        }
        Ok(Self {
            gpus,
            lost,
            driver,
            settings: settings.clone(),
        })
    }

    /// The plan for each GPU that does not have its layout. One that does not fit fails them all.
    pub fn plans(&self, layout: &Layout) -> Result<Vec<Plan>> {
        let plans = self.plans_with(layout, &|_| false)?;
        if plans.iter().all(|plan| plan.destroy.is_empty()) {
            return Ok(plans);
        }
        let holders = self.holders()?;
        self.plans_with(layout, &|uuid| holders.who_holds(uuid).is_some())
    }

    pub(crate) fn plans_with(
        &self,
        layout: &Layout,
        is_held: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<Plan>> {
        let (places, mut plans, mut is_in_force) = (Places::load(), Vec::new(), false);
        for gpu in &self.gpus {
            let within =
                |problem: Problem| problem.within(format!("GPU {} ({})", gpu.index, gpu.name));
            let goal = layout.rule_for(gpu).map(|rule| Goal::of(gpu, rule));
            if let Some(goal) = goal.transpose().map_err(within)?.flatten() {
                let preferred = places.gpus.get(&gpu.uuid).map_or(&[][..], Vec::as_slice);
                plans.push(Plan::new(gpu, &goal, is_held, preferred).map_err(within)?);
                is_in_force = true;
            }
        }
        // Bottlerocket's keys serve fleets in which only some nodes have MIG.
        let needs_mig = |form: &Form| !matches!(form, Form::Off | Form::ByModel(_));
        if !is_in_force && self.lost.is_empty() && layout.0.iter().any(|rule| needs_mig(&rule.form))
        {
            return Err(Problem::invalid(
                "the layout names no GPU of this node that has MIG",
                "compare its devices and its device-filter with what `gpukit mig` lists",
            ));
        }
        plans.retain(|plan| !plan.is_empty());
        Ok(plans)
    }

    pub fn holders(&self) -> Result<Overview> {
        Overview::before_change(&self.settings)
    }
}
