//! Limits an unprivileged pod to the GPUs that the kubelet allocated to it.

use std::borrow::Cow;
use std::path::Path;

use gpukit_config::keys;
use gpukit_model::cdi::is_another_vendors;
use gpukit_model::request::{Asked, Container, Extra, IMEX_CHANNELS, VISIBLE_DEVICES};
use gpukit_model::request::{RequestRules, UnprivilegedEnv};
use gpukit_model::{Problem, Result, comma_list};

use crate::kubelet::{Checkpoint, ContainerAllocateResponse, DEVICE_PLUGINS, PodContainer};
use crate::outcome::{Failure, Warnings};

/// What the device plugins answered for one container.
#[derive(Default)]
struct Allocation(Vec<ContainerAllocateResponse>);

/// The container as it would be if only the device plugins had asked for its GPUs.
pub(crate) fn confine<'a>(
    container: &'a Container,
    rules: &RequestRules,
    warnings: &mut Warnings,
) -> Result<Cow<'a, Container>, Failure> {
    let unchanged = Ok(Cow::Borrowed(container));
    let asked = asked_if_trusted(container, rules);
    // A pod's own `env` can overwrite the plugin's variable with `void`, but cannot remove it. So a
    // container without the variable has no allocation to restore.
    let may_be_allocated = asked.is_some() || container.variable(VISIBLE_DEVICES).is_some();
    if rules.unprivileged_env == UnprivilegedEnv::Accepted
        || container.privileged
        || !may_be_allocated
    {
        return unchanged;
    }
    let Some(pod) = PodContainer::of(container).filter(|pod| !pod.is_node_agent()) else {
        return unchanged;
    };
    let asked = asked.filter(|names| names != &["none"]);
    let (allocation, why_none) = match Allocation::of(&pod) {
        Ok(None) => return unchanged,
        Ok(Some(allocation)) => (allocation, allocated_nothing()),
        // The checkpoint is unreadable. Except on WSL2, `all` comes from CUDA's images and not from a
        // plugin, and a pod that merely uses such an image must start, without a GPU.
        Err(problem) if asked.as_ref().is_none_or(|names| names == &["all"]) => {
            (Allocation::default(), problem)
        }
        Err(problem) => return Err(Failure::node(problem)),
    };

    let confined = allocation.imposed_on(container, rules);
    let is_by_variable = !allocation.listed(VISIBLE_DEVICES).is_empty();
    match confined.asked(rules, true) {
        Asked::Ignored if is_by_variable => return Err(Failure::node(allocation_ignored())),
        Asked::Nothing if asked.is_some() && !is_by_variable && !allocation.uses_cdi() => {
            let warning = format!("starting the container without a GPU: {why_none}");
            // An administrator who has set the key has decided that such pods get nothing.
            match rules.unprivileged_env {
                UnprivilegedEnv::Ignored => warnings.for_log.push(warning),
                _ => warnings.for_user.push(warning),
            }
        }
        _ => {}
    }
    Ok(Cow::Owned(confined))
}

/// The devices that the container would ask for if its variables were accepted.
fn asked_if_trusted(container: &Container, rules: &RequestRules) -> Option<Vec<String>> {
    let trusting = RequestRules {
        unprivileged_env: UnprivilegedEnv::Accepted,
        ..rules.clone()
    };
    match container.asked(&trusting, true) {
        Asked::Devices(names) => Some(names),
        Asked::Nothing | Asked::Ignored => None,
    }
}

impl Allocation {
    /// `None` where the kubelet manages no GPUs.
    fn of(pod: &PodContainer<'_>) -> Result<Option<Self>> {
        let Some(checkpoint) = Checkpoint::of_gpus(Path::new(DEVICE_PLUGINS))? else {
            return Ok(None);
        };
        let entries = checkpoint.entries.iter().filter(|entry| pod.holds(entry));
        let responses = entries.map(|entry| entry.response());
        Ok(Some(Self(responses.collect::<Result<_>>()?)))
    }

    /// The values of `variable` for all resources together. The kubelet passes on only one of them.
    fn listed(&self, variable: &str) -> Vec<&str> {
        let lists = (self.0.iter()).filter_map(|response| response.envs.get(variable));
        let names = lists.flat_map(|list| comma_list(list));
        names.filter(|name| *name != "void").collect()
    }

    fn uses_cdi(&self) -> bool {
        self.0.iter().any(ContainerAllocateResponse::uses_cdi)
    }

    /// The container with its requests replaced by this allocation. Requests by mount stay, since a
    /// pod that may mount host paths could make itself a node agent anyway.
    fn imposed_on(&self, container: &Container, rules: &RequestRules) -> Container {
        let mut confined = container.clone();
        // CRI-O copies a pod's own annotations into the OCI config.
        confined.annotations.retain(|key, names| {
            let is_allocated =
                |response: &ContainerAllocateResponse| response.annotations.get(key) == Some(names);
            comma_list(names).all(is_another_vendors) || self.0.iter().any(is_allocated)
        });

        let devices = self.listed(VISIBLE_DEVICES).join(",");
        let devices = match container.variable(VISIBLE_DEVICES) {
            // CDI specs set `void`, so the engine has already served the allocation.
            Some("void") if self.uses_cdi() => "void",
            // `none` gives the driver's files but no GPU, so it takes nothing from the scheduler.
            Some("none") if devices.is_empty() => "none",
            _ => &devices,
        };
        let is_swarms = |entry: &str| {
            (rules.swarm_variables.iter()).any(|name| entry.split('=').next() == Some(name))
        };
        confined.env.retain(|entry| {
            !(is_swarms(entry) || (devices == "none" && Extra::is_variable(entry)))
        });
        confined.env.extend([
            format!("{VISIBLE_DEVICES}={devices}"),
            format!("{IMEX_CHANNELS}={}", self.listed(IMEX_CHANNELS).join(",")),
        ]);
        confined
    }
}

fn allocated_nothing() -> Problem {
    Problem::refused(
        "the kubelet has allocated it no GPU",
        format!(
            "request nvidia.com/gpu in its resource limits, or a claim; if it needs none, \
             {VISIBLE_DEVICES}=void ends this warning"
        ),
    )
}

fn allocation_ignored() -> Problem {
    let key = keys::ACCEPT_UNPRIVILEGED_ENV.name;
    Problem::refused(
        format!(
            "the device plugin has allocated this container's GPUs by {VISIBLE_DEVICES}, which is \
             ignored because {key} is false"
        ),
        "give the plugin the list strategy cdi-cri, or remove that key from config.toml; pods \
         still get only their allocation",
    )
}
