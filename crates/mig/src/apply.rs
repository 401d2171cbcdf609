//! Carries plans out. Each GPU is changed by itself, so that one that is held delays no other.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpukit_grant::cache;
use gpukit_health::cordons::{self, Cordon, Cordons, Purpose};
use gpukit_health::{Reset, Time};
use gpukit_holders::Overview;
use gpukit_linux::host::Host;
use gpukit_linux::lock::Lock;
use gpukit_linux::process::Proc;
use gpukit_model::cdi::NODE_SPEC;
use gpukit_model::inventory::{DriverSettings, Inventory};
use gpukit_model::text::{abridged, printable};
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::lookup;
use gpukit_nvml::{ChangeMig, MigGpu, MigStep, Worker};

use crate::declared::{self, Declared, Places};
use crate::geometry::{self, Instance};
use crate::layout::Layout;
use crate::node::Node;
use crate::plan::Plan;
use crate::release;

/// A monitor looks for new instances every five seconds. Until then it would offer the old ones.
const REDISCOVERY: Duration = Duration::from_secs(6);
/// The driver may reset a GPU to change its mode.
const STEP_TIMEOUT: Duration = Duration::from_secs(120);
const GPU_MAJOR: u32 = 195;

/// Whether a GPU may be reset for its mode to take effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resets {
    Forbidden,
    Allowed,
}

/// What has kept a GPU from its layout.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Obstacle {
    Held(Problem),
    /// Its mode is set, and takes effect with the next reset.
    NeedsReset(Problem),
    Failed(Problem),
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// The plans that were carried out.
    pub done: Vec<Plan>,
    /// By the index of the GPU.
    pub obstacles: BTreeMap<u32, Obstacle>,
}

/// A layout that fits and is declared, and whose plans' devices are cordoned.
pub struct Change<'a> {
    node: Node,
    layout: Layout,
    pub plans: Vec<Plan>,
    lock: &'a Lock,
}

impl Obstacle {
    pub fn problem(&self) -> &Problem {
        let (Self::Held(problem) | Self::NeedsReset(problem) | Self::Failed(problem)) = self;
        problem
    }
}

impl Outcome {
    /// All obstacles as one error, with the remedy of the first that waiting will not end.
    pub fn result(&self) -> Result<()> {
        let mut all = self.obstacles.values();
        let Some(worst) = all.clone().min_by_key(|it| matches!(it, Obstacle::Held(_))) else {
            return Ok(());
        };
        let causes = Vec::from_iter(all.by_ref().map(|it| &*it.problem().cause));
        Err(Problem {
            cause: causes.join("; "),
            ..worst.problem().clone()
        })
    }
}

impl Plan {
    /// Why it cannot be carried out while its devices have these holders.
    pub fn held(&self, holders: &Overview) -> Option<Problem> {
        let held = |(index, uuid): (String, &str)| {
            Some(format!("GPU {index} {}", holders.who_holds(uuid)?))
        };
        let held = Vec::from_iter(self.doomed().into_iter().filter_map(held));
        let remedy = "let that work end, and then the agent or `gpukit mig apply` goes on; \
                      or declare the old layout again";
        (!held.is_empty()).then(|| Problem::new(held.join("; "), remedy).with_kind(ErrorKind::Busy))
    }

    fn cordons(&self) -> Vec<Cordon> {
        let cordon = |instance| Cordon {
            uuid: Some(self.gpu.uuid.clone()),
            address: self.gpu.pci_bus_id.clone(),
            instance,
            reason: Some("a new MIG layout".to_owned()),
            since: Time::now(),
            purpose: Purpose::Mig,
        };
        match self.switches() {
            true => vec![cordon(None)],
            false => self.destroy.iter().map(|it| cordon(Some(it.id))).collect(),
        }
    }
}

impl<'a> Change<'a> {
    /// Changes nothing if the layout does not fit.
    pub fn begin(declared: &Declared, settings: &DriverSettings, lock: &'a Lock) -> Result<Self> {
        let node = Node::read(settings)?;
        let plans = node.plans(&declared.layout)?;
        declared.save(lock)?;
        cordons::set_for_mig(plans.iter().flat_map(Plan::cordons).collect())?;
        Ok(Self {
            node,
            layout: declared.layout.clone(),
            plans,
            lock,
        })
    }

    pub fn finish(mut self, resets: Resets) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let free = self.unheld(&mut outcome)?;
        if !free.is_empty() {
            self.carry_out(&free, resets, &mut outcome.obstacles)?;
            let left = self.refresh(&free, &mut outcome.obstacles)?;
            let waiting = self.plans.iter().filter(|plan| !free.contains(plan));
            let cordons = waiting.chain(&left).flat_map(Plan::cordons).collect();
            if cordons::has_kubelet() && free.iter().any(|plan| !plan.cordons().is_empty()) {
                sleep(REDISCOVERY);
            }
            cordons::set_for_mig(cordons)?;
        }
        outcome.done = free;
        (outcome.done).retain(|plan| !outcome.obstacles.contains_key(&plan.gpu.index));
        for lost in &self.node.lost {
            let problem = Problem::new(
                format!("GPU {} does not answer: {}", lost.index, lost.reason),
                "see `gpukit health`",
            );
            outcome.obstacles.insert(
                lost.index,
                Obstacle::Failed(problem.with_kind(ErrorKind::FaultyGpu)),
            );
        }
        let mut places = Places::load();
        for gpu in self
            .node
            .gpus
            .iter()
            .filter(|gpu| !outcome.obstacles.contains_key(&gpu.index))
        {
            places.gpus.insert(
                gpu.uuid.clone(),
                geometry::by_index(gpu).map(Instance::from).collect(),
            );
        }
        places.save(self.lock).and(Ok(outcome))
    }

    /// The plans whose devices nobody holds, once nobody can get them any more.
    fn unheld(&self, outcome: &mut Outcome) -> Result<Vec<Plan>> {
        if self.plans.iter().all(|plan| plan.doomed().is_empty()) {
            return Ok(self.plans.clone());
        }
        cordons::await_withdrawal();
        let (holders, mut free) = (self.node.holders()?, Vec::new());
        for plan in &self.plans {
            match plan.held(&holders) {
                Some(problem) => {
                    _ = outcome
                        .obstacles
                        .insert(plan.gpu.index, Obstacle::Held(problem))
                }
                None => free.push(plan.clone()),
            }
        }
        Ok(free)
    }

    fn carry_out(
        &mut self,
        plans: &[Plan],
        resets: Resets,
        obstacles: &mut BTreeMap<u32, Obstacle>,
    ) -> Result<()> {
        self.run(plans, obstacles, |plan| {
            plan.destroy.iter().cloned().map(MigStep::Destroy).collect()
        })?;
        let mut plans = plans.to_vec();
        for plan in plans
            .iter()
            .filter(|plan| resets == Resets::Forbidden && plan.awaits_reset())
        {
            obstacles
                .entry(plan.gpu.index)
                .or_insert(needs_reset(plan.gpu.index));
        }
        if plans
            .iter()
            .any(|plan| plan.mode.is_some() && !obstacles.contains_key(&plan.gpu.index))
        {
            // While the driver is released, monitors can use only an inventory that is current.
            cache::load(&self.node.settings).map_err(|why| why.problem)?;
            release::during(self.lock, 2 * STEP_TIMEOUT, || {
                self.switch(&plans, resets, obstacles)
            })?;
            plans = self.refresh_plans(&plans)?;
        }
        let create = |new: &Instance| MigStep::Create(new.placement, new.compute.clone());
        self.run(&plans, obstacles, |plan| {
            plan.create.iter().map(create).collect()
        })
    }

    fn switch(
        &mut self,
        plans: &[Plan],
        resets: Resets,
        obstacles: &mut BTreeMap<u32, Obstacle>,
    ) -> Result<()> {
        self.run(plans, obstacles, |plan| {
            plan.mode.map(MigStep::SetMode).into_iter().collect()
        })?;
        for plan in self
            .refresh_plans(plans)?
            .iter()
            .filter(|plan| plan.switches())
        {
            let (gpu, index) = (&plan.gpu, plan.gpu.index);
            let obstacle = match (obstacles.remove(&index), resets) {
                (Some(Obstacle::Failed(problem)), _) if problem.kind == ErrorKind::Busy => {
                    Obstacle::Failed(with_clients(problem, gpu))
                }
                (Some(obstacle), _) => obstacle,
                (None, Resets::Forbidden) => needs_reset(index),
                (None, Resets::Allowed) => {
                    match Reset::of(&gpu.pci_bus_id, &self.node.driver).and_then(|it| it.run()) {
                        Ok(()) => continue,
                        Err(problem) => Obstacle::Failed(with_clients(problem, gpu)),
                    }
                }
            };
            obstacles.insert(index, obstacle);
        }
        Ok(())
    }

    /// Takes the steps of each GPU that has met no obstacle, up to the first that fails.
    fn run(
        &self,
        plans: &[Plan],
        obstacles: &mut BTreeMap<u32, Obstacle>,
        steps: impl Fn(&Plan) -> Vec<MigStep>,
    ) -> Result<()> {
        let mut worker = Worker::of(&self.node.driver)?;
        for plan in plans {
            let (uuid, index) = (&plan.gpu.uuid, plan.gpu.index);
            if obstacles.contains_key(&index) {
                continue;
            }
            let take = |step| {
                worker.ask(
                    ChangeMig {
                        uuid: uuid.clone(),
                        step,
                    },
                    Instant::now() + STEP_TIMEOUT,
                )
            };
            if let Err(problem) = steps(plan).into_iter().try_for_each(take) {
                obstacles.insert(
                    index,
                    Obstacle::Failed(problem.within(format!("GPU {index}"))),
                );
            }
        }
        worker.stop(Instant::now() + self.node.settings.timeout);
        Ok(())
    }

    /// Reads the GPUs again, and returns what is left to do on those of `plans`.
    fn refresh_plans(&mut self, plans: &[Plan]) -> Result<Vec<Plan>> {
        self.node = Node::read(&self.node.settings)?;
        let mut left = self.node.plans_with(&self.layout, &|_| false)?;
        left.retain(|new| plans.iter().any(|old| old.gpu.uuid == new.gpu.uuid));
        Ok(left)
    }

    /// Like [`Self::refresh_plans`], at the end. The inventory's fingerprint does not show a mode.
    fn refresh(
        &mut self,
        plans: &[Plan],
        obstacles: &mut BTreeMap<u32, Obstacle>,
    ) -> Result<Vec<Plan>> {
        let inventory = cache::refresh(&self.node.settings)
            .map_err(|why| why.problem)?
            .inventory;
        renew_spec(&inventory)?;
        let left = self.refresh_plans(plans)?;
        for plan in &left {
            let cause = format!(
                "GPU {} has taken every step, and still needs this: {plan}",
                plan.gpu.index
            );
            let problem = Problem::new(
                cause,
                "stop whatever else changes MIG on this node, or reboot",
            );
            obstacles
                .entry(plan.gpu.index)
                .or_insert(Obstacle::Failed(problem));
        }
        Ok(left)
    }
}

/// A new instance may have the device nodes of an old one, whose name in a stale spec would lead to it.
/// A node without that spec gets none.
fn renew_spec(inventory: &Inventory) -> Result<()> {
    let is_due = lookup::exists(NODE_SPEC).map_err(lookup::problem)?
        && inventory.usable_devices().next().is_some();
    let renewed = is_due
        .then(|| gpukit_cdi::refresh::node_spec(inventory))
        .transpose();
    renewed
        .map(drop)
        .map_err(|problem| problem.within("the GPUs have changed, and the CDI spec has not"))
}

fn needs_reset(index: u32) -> Obstacle {
    Obstacle::NeedsReset(Problem::new(
        format!("GPU {index} needs a reset for its MIG mode to take effect"),
        "run `gpukit mig apply --reset`, or reboot; in a virtual machine only a reboot may do",
    ))
}

/// Declares no layout any more. The GPUs stay as they are, so a mode that waits for a reset is taken
/// back. The driver may be gone, so a failure of that is only returned, as a warning.
pub fn forget(settings: &DriverSettings, lock: &Lock) -> Result<Option<Problem>> {
    let cordons = Cordons::read()?.0;
    let waiting = Vec::from_iter(
        cordons
            .iter()
            .filter(|it| it.purpose == Purpose::Mig)
            .filter_map(|it| it.uuid.as_ref()),
    );
    let take_back = || {
        let node = Node::read(settings)?;
        let mut worker = Worker::of(&node.driver)?;
        for gpu in node.gpus.iter().filter(|gpu| waiting.contains(&&gpu.uuid)) {
            if let Some(mode) = gpu.mode.filter(|mode| mode.is_on != mode.is_on_next) {
                let (uuid, step) = (gpu.uuid.clone(), MigStep::SetMode(mode.is_on));
                worker.ask(ChangeMig { uuid, step }, Instant::now() + STEP_TIMEOUT)?;
            }
        }
        Ok(())
    };
    let failure = (!waiting.is_empty())
        .then(take_back)
        .and_then(Result::<()>::err);
    declared::remove(lock)?;
    Ok(failure.map(|problem| problem.within("a GPU may change its MIG mode at its next reset")))
}

/// The driver only says that there is another client. It may be a monitor, which NVML does not list.
fn with_clients(problem: Problem, gpu: &MigGpu) -> Problem {
    let openers = Proc::at(Host::likeliest().seen("/proc")).openers(GPU_MAJOR, gpu.minor);
    let processes = openers
        .into_iter()
        .flatten()
        .map(|it| format!("{} (pid {})", printable(&it.name), it.id.pid));
    let display = Path::new("/sys/module/nvidia_drm")
        .exists()
        .then(|| "perhaps the module nvidia_drm".to_owned());
    let clients = Vec::from_iter(processes.chain(display));
    match clients.is_empty() {
        true => problem,
        false => Problem {
            cause: format!("{}; it is open in {}", problem.cause, abridged(clients, 8)),
            ..problem
        },
    }
}
