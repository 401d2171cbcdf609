//! Adds a toolkit's runtime handlers to an engine's config.

use gpukit_model::{Problem, Result};
use tracing::{info, warn};

use crate::Run;
use crate::engine::{Handler, Plan, Request};
use crate::job::Job;
use crate::service::Restarted;
use crate::target::{Caller, Target};
use crate::toolkit::Toolkit;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Outcome {
    /// In a dry run, whether anything would change.
    pub changed: bool,
    /// An engine still needs a restart, which has been logged as a warning.
    pub awaits_restart: bool,
}

/// Makes the engine use an installed toolkit.
pub(crate) fn add(
    toolkit: &Toolkit,
    target: &Target,
    request: &Request,
    run: Run,
) -> Result<Outcome> {
    let mut job = Job::begin(toolkit, target, run)?;
    let mut request = request.clone();
    // Pods may rely on the default that NVIDIA's package set, and `None` would withdraw it.
    let was_default = (job.entry.predecessor.as_ref()).is_some_and(|old| old.was_default);
    if was_default && target.service.caller == Caller::Install {
        request.default.get_or_insert("nvidia".to_owned());
    }
    let earlier = std::mem::replace(&mut job.entry.request, request.clone()).handlers;
    let is_gone = |old: &Handler| !request.has(&old.name);
    job.entry
        .request
        .handlers
        .extend(earlier.into_iter().filter(is_gone));
    if target.has_nothing_to_edit()? {
        return restart_to_rescan(job, &request);
    }
    let plan = target.engine.configure(&request, &job.entry.undo)?;
    if let Some(predecessor) = &mut job.entry.predecessor {
        predecessor.follow(target, &plan);
    }
    let mut outcome = Outcome {
        changed: job.entry.pending.is_some() || !plan.changes.is_empty(),
        awaits_restart: false,
    };
    if !outcome.changed
        && let Some(feature) = target.needs_restart_for(run)
    {
        match target.held_back_restart(feature) {
            Some(restart) => {
                warn!("{}", restart.problem());
                outcome.awaits_restart = true;
            }
            None => outcome.changed = true,
        }
    }
    if outcome.changed {
        outcome.awaits_restart = job.carry_out(plan)? != Restarted::Fully;
    }
    job.store()?;
    Ok(outcome)
}

/// k3s and RKE2 search for our programs when they start, so all that they need is one restart.
fn restart_to_rescan(mut job: Job<'_>, request: &Request) -> Result<Outcome> {
    let (target, toolkit, run) = (job.target, job.toolkit, job.run);
    let has_found = || Ok::<_, Problem>(target.state()?.programs().any(|one| toolkit.holds(one)));
    let (name, config) = (&target.name, target.engine.config.display());
    let is_due = !has_found()? && !job.entry.restarted_in_vain;
    let mut awaits_restart = false;
    if is_due {
        info!("note: {config} stays as it is, since {name} adds the runtime itself");
        if request.default.is_some() {
            info!("note: to make it the default, give {name} --default-runtime=nvidia");
        }
        awaits_restart = job.carry_out(Plan::default())? != Restarted::Fully;
    }
    let restarted = !run.dry && job.entry.pending.is_none() && target.instance().is_ok();
    job.entry.restarted_in_vain = restarted && !has_found()?;
    if job.entry.restarted_in_vain {
        warn!(
            "{name} has not added the runtime: put {} first in its PATH, check that its \
                 template includes the base one, and restart it",
            toolkit.path().display()
        );
    } else if !is_due {
        job.entry.pending = None;
    }
    job.store()?;
    Ok(Outcome {
        changed: is_due,
        awaits_restart,
    })
}
