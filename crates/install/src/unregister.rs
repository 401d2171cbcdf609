//! Takes a toolkit's runtime handlers out of an engine's config.

use gpukit_linux::program;
use gpukit_model::Result;
use gpukit_model::programs::is_gpu_runtime;
use tracing::info;

use crate::engine::{Handler, Kind, Request};
use crate::job::Job;
use crate::service::{Restarted, docker, docker_users, pending};
use crate::target::{Caller, Restart, Target};
use crate::toolkit::Toolkit;
use crate::{Run, in_use, register};

/// Takes the toolkit out of the engine's config. Returns what must still happen before the engine
/// is rid of it, each as a clause that can follow "until".
pub(crate) fn remove(toolkit: &Toolkit, target: &Target, run: Run) -> Result<Vec<String>> {
    if target.has_nothing_to_edit()? {
        return Ok(Vec::new());
    }
    let mut job = Job::begin(toolkit, target, run)?;
    job.is_removal = true;
    let handlers = &mut job.entry.request.handlers;
    let now = target.state()?.handlers;
    // Another toolkit may have taken them over, and goes on serving when the package has gone.
    let is_taken = |handler: &Handler| match now.get(&handler.name) {
        Some(Some(program)) => is_gpu_runtime(program) && !toolkit.holds(program),
        _ => false,
    };
    handlers.retain(|handler| !(toolkit.is_packaged() && is_taken(handler)));
    // This includes handlers that the journal does not know, such as NVIDIA's installer leaves.
    for (name, program) in now {
        if let Some(program) = program.filter(|program| toolkit.holds(program))
            && handlers.iter().all(|known| known.name != name)
        {
            handlers.push(Handler { name, program });
        }
    }
    if handlers.is_empty() {
        if toolkit.is_packaged() {
            job.forget()?;
        }
        return Ok(Vec::new());
    }
    // The Operator deletes its pods itself, and its installer cannot see the host's bundles.
    if target.service.caller != Caller::Installer {
        let pods = in_use::pods(toolkit, target.engine.kind)?;
        if !pods.is_empty() {
            return keep_for_pods(job, &pods).map(|need| vec![need]);
        }
    }
    let users = stranded_containers(&job)?;
    let kept: Vec<_> = users.iter().map(|user| &*user.runtime).collect();
    let mut plan = (target.engine).revert_except(&job.entry.request, &job.entry.undo, &kept)?;
    if target.uses_only_its_drop_in()? {
        (plan.changes).retain(|change| Some(&change.path) == target.engine.drop_in.as_ref());
    }
    // If our package has replaced NVIDIA's, NVIDIA's drop-in names the runtime that is being removed.
    if !toolkit.is_packaged()
        && let Some(predecessor) = &job.entry.predecessor
    {
        predecessor.restore(target, &mut plan)?;
    }
    let is_due = !plan.changes.is_empty() || job.entry.pending.is_some();
    let mut has_reread = !is_due || job.carry_out(plan)? != Restarted::No;
    let (staying, going): (Vec<_>, Vec<_>) = (job.entry.request.handlers.iter().cloned())
        .partition(|handler| kept.contains(&&*handler.name));
    if target.engine.kind == Kind::Docker && target.service.restart != Restart::None && !run.dry {
        has_reread = has_reread && docker::has_dropped(target, &going);
    }

    let mut needs = Vec::new();
    if !has_reread {
        needs.push(format!("{} has been restarted", target.name));
    }
    for handler in &staying {
        let own = users.iter().filter(|user| user.runtime == handler.name);
        let names: Vec<_> = own.map(|user| user.name.clone()).collect();
        let (runtime, containers) = (&handler.name, pending::containers(&names));
        info!(
            "note: docker keeps the runtime {runtime}, without which {containers} could not start again"
        );
        needs.push(format!("you have removed or recreated {containers}"));
    }
    if has_reread {
        job.entry.request = Request {
            handlers: staying,
            ..Request::default()
        };
    }
    match needs.is_empty() {
        true => job.forget()?,
        false => job.store()?,
    }
    Ok(needs)
}

/// Leaves the handlers, and withdraws only the default, so that no further pod comes to need them.
fn keep_for_pods(job: Job<'_>, pods: &[String]) -> Result<String> {
    let (target, pods) = (job.target, pending::listed("pod", pods));
    let mut request = job.entry.request;
    if request.default.take().is_some() {
        register::add(job.toolkit, target, &request, job.run)?;
    }
    info!(
        "note: {} keeps the GPU runtime, without which {pods} could not restart a container",
        target.name
    );
    Ok(format!("you have deleted {pods}"))
}

/// Docker's containers whose runtime a revert would leave without a program.
fn stranded_containers(job: &Job<'_>) -> Result<Vec<docker_users::Container>> {
    let (engine, request) = (&job.target.engine, &job.entry.request);
    if engine.kind != Kind::Docker {
        return Ok(Vec::new());
    }
    let plan = engine.revert(request, &job.entry.undo)?;
    let Some(change) = plan.changes.first() else {
        return Ok(Vec::new());
    };
    let after = docker::parse(job.target, change.new.as_deref())?;
    let survives = |name: &str| {
        let program = (after.get("runtimes")).and_then(|all| all[name]["path"].as_str());
        let can_be_checked = engine.host.is_here();
        program.is_some_and(|program| !can_be_checked || program::find(program).is_some())
    };
    let mut containers = docker_users::containers(job.target)?;
    containers.retain(|one| request.has(&one.runtime) && !survives(&one.runtime));
    Ok(containers)
}
