//! Changes an engine's config and restarts the engine, as one job that is finished or undone.

use std::path::Path;

use gpukit_linux::host::Host;
use gpukit_linux::{atomic, program};
use gpukit_model::programs::is_gpu_runtime;
use gpukit_model::{Problem, Remedy, Result};

use crate::engine::{Handler, Kind, Plan, Replaced, Request, hook};
use crate::journal::{Entry, Journal, Pending};
use crate::predecessor::Predecessor;
use crate::service::{Caller, Restart, Restarted, docker, docker_users, pending};
use crate::target::Target;
use crate::toolkit::{HOOK, RUNTIME, Toolkit};
use crate::{NOT_WRITABLE, Run, package};
use gpukit_edit::change::FileChange;

const MODES: [&str; 2] = ["cdi", "legacy"];

/// What a job has done for an engine.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    pub changed: bool,
    /// A restart is still due, and the administrator has been told.
    pub awaits_restart: bool,
}

/// The three handlers of a toolkit. `name` names the first, unless it is that of another.
pub fn request(toolkit: &Toolkit, name: &str, as_default: bool) -> Request {
    let program = toolkit.path().join(RUNTIME).display().to_string();
    let modes = MODES.map(|mode| Handler {
        name: format!("nvidia-{mode}"),
        program: format!("{program}.{mode}"),
    });
    let is_mode = modes.iter().any(|handler| handler.name == name);
    let first = Handler {
        name: if is_mode { "nvidia" } else { name }.to_owned(),
        program,
    };
    Request {
        handlers: std::iter::once(first).chain(modes).collect(),
        default: as_default.then(|| name.to_owned()),
        ..Request::default()
    }
}

/// The programs that the toolkit's runtime should hand over to on this engine, best first.
///
/// An engine's config that cannot be read must not stop a repair, so the last install's choice then
/// holds. A first install fails instead, since a guess could bypass a sandbox.
pub fn low_level_runtimes(toolkit: &Toolkit, target: &Target) -> Result<Vec<String>> {
    runtimes_of_engine(toolkit, target).or_else(|problem| toolkit.runtimes().ok_or(problem))
}

fn runtimes_of_engine(toolkit: &Toolkit, target: &Target) -> Result<Vec<String>> {
    let entry = Journal::load(toolkit)?.take(&target.on_host()?);
    let undo = entry.map(|entry| entry.undo).unwrap_or_default();
    // A takeover of NVIDIA's drop-in uncovers the site's own default.
    let plan = target
        .engine
        .configure(&request(toolkit, "nvidia", true), &undo);
    let state = target
        .engine
        .inspect(&plan.map_or(undo, |plan| plan.undo))?;
    let mut runtimes = state.low_level_runtimes;
    let default = state
        .default
        .and_then(|name| state.handlers.get(&name)?.clone());
    let hides_the_sites = default.is_some_and(|program| toolkit.holds(&program))
        && runtimes.first().is_some_and(|first| first == "runc");
    // Where that default was overwritten, the toolkit's config still tells its program.
    let last = toolkit.runtimes().unwrap_or_default().into_iter().next();
    if let Some(last) = last.filter(|_| hides_the_sites)
        && state
            .handlers
            .values()
            .flatten()
            .any(|program| *program == last)
    {
        runtimes.retain(|program| *program != last);
        runtimes.insert(0, last);
    }
    Ok(runtimes)
}

/// Whether NVIDIA's package had made `nvidia` the default in the drop-in. A request that names no
/// default would withdraw that.
pub fn inherits_default(toolkit: &Toolkit, target: &Target) -> Result<bool> {
    let predecessor = match Journal::load(toolkit)?.take(&target.on_host()?) {
        Some(entry) => entry.predecessor,
        None => Predecessor::find(target)?,
    };
    Ok(predecessor.is_some_and(|predecessor| predecessor.was_default))
}

/// Makes the engine use an installed toolkit.
pub fn add(
    toolkit: &Toolkit,
    target: &Target,
    request: &Request,
    run: Run<'_>,
) -> Result<Progress> {
    let mut job = Job::resume(toolkit, target, run)?;
    let earlier = std::mem::replace(&mut job.entry.request, request.clone()).handlers;
    let is_gone = |old: &Handler| request.handlers.iter().all(|new| new.name != old.name);
    job.entry
        .request
        .handlers
        .extend(earlier.into_iter().filter(is_gone));
    if target.finds_runtimes_itself()? {
        return job.have_it_look_again(request);
    }
    let plan = target.engine.configure(request, &job.entry.undo)?;
    if let Some(predecessor) = &mut job.entry.predecessor {
        predecessor.follow(target, &plan);
    }
    let mut progress = Progress {
        changed: job.entry.pending.is_some() || !plan.changes.is_empty(),
        awaits_restart: false,
    };
    if !progress.changed && target.needs_restart_for_gpus(run) {
        match target.held_back_restart() {
            Some(restart) => {
                run.warn(restart.problem());
                progress.awaits_restart = true;
            }
            None => progress.changed = true,
        }
    }
    if progress.changed {
        progress.awaits_restart = job.carry_out(plan)? != Restarted::Fully;
    }
    job.store()?;
    Ok(progress)
}

/// Takes the toolkit out of the engine's config. Returns what must still happen before the engine
/// is rid of it, each as a clause that can follow "until".
pub fn remove(toolkit: &Toolkit, target: &Target, run: Run<'_>) -> Result<Vec<String>> {
    if target.finds_runtimes_itself()? {
        return Ok(Vec::new());
    }
    let mut job = Job::resume(toolkit, target, run)?;
    job.is_removal = true;
    // Also those of which there is no record, as NVIDIA's installer leaves them.
    let handlers = &mut job.entry.request.handlers;
    let now = target.state()?.handlers;
    // Another toolkit may have taken them over, and goes on serving when the package has gone.
    let is_taken = |handler: &Handler| match now.get(&handler.name) {
        Some(Some(program)) => is_gpu_runtime(program) && !toolkit.holds(program),
        _ => false,
    };
    handlers.retain(|handler| !(toolkit.is_packaged() && is_taken(handler)));
    for (name, program) in now {
        if let Some(program) = program.filter(|program| toolkit.holds(program))
            && handlers.iter().all(|known| known.name != name)
        {
            handlers.push(Handler { name, program });
        }
    }
    if handlers.is_empty() {
        if toolkit.is_packaged() && !run.dry {
            job.journal.store(toolkit)?;
        }
        return Ok(Vec::new());
    }
    // The Operator deletes its pods itself, and its installer cannot see the host's bundles.
    if target.service.caller != Caller::Installer {
        let pods = crate::in_use::pods(toolkit, target.engine.kind)?;
        if !pods.is_empty() {
            return keep_for_pods(job, &pods).map(|need| vec![need]);
        }
    }
    let users = job.stranded_containers()?;
    let kept: Vec<_> = users.iter().map(|user| &*user.runtime).collect();
    let mut plan = (target.engine).revert_except(&job.entry.request, &job.entry.undo, &kept)?;
    // Where our package has replaced NVIDIA's, that drop-in names the very runtime that is to go.
    if let Some(predecessor) = job
        .entry
        .predecessor
        .as_ref()
        .filter(|_| !toolkit.is_packaged())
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
        run.say(format_args!(
            "note: docker keeps the runtime {runtime}, without which {containers} could not start again"
        ));
        needs.push(format!("you have removed or recreated {containers}"));
    }
    if has_reread {
        job.entry.request = Request {
            handlers: staying,
            ..Request::default()
        };
    }
    if !needs.is_empty() {
        job.store()?;
    } else if !run.dry {
        job.journal.store(toolkit)?;
    }
    Ok(needs)
}

/// Leaves the handlers, and withdraws only the default, so that no further pod comes to need them.
fn keep_for_pods(job: Job<'_>, pods: &[String]) -> Result<String> {
    let (target, pods) = (job.target, pending::listed("pod", pods));
    let mut request = job.entry.request;
    if request.default.take().is_some() {
        add(job.toolkit, target, &request, job.run)?;
    }
    job.run.say(format_args!(
        "note: {} keeps the GPU runtime, without which {pods} could not restart a container",
        target.name
    ));
    Ok(format!("you have deleted {pods}"))
}

/// Writes the hook file by which CRI-O runs the toolkit's hook. No restart is needed.
pub fn add_hook(toolkit: &Toolkit, host: &Host, file: &Path, run: Run<'_>) -> Result<bool> {
    let plan = hook::configure(file, &toolkit.path().join(HOOK).to_string_lossy())?;
    let changed = !plan.changes.is_empty();
    if changed && run.step(format_args!("write {}", file.display())) {
        toolkit.sync()?;
        atomic::create_directories(file.with_file_name("")).remedy(NOT_WRITABLE)?;
    }
    Journal::claim(toolkit, host, file, run)?;
    if !run.dry {
        plan.apply()?;
    }
    Ok(changed)
}

/// Removes a hook file, if it runs this toolkit's hook.
pub fn remove_hook(toolkit: &Toolkit, host: &Host, file: &Path, run: Run<'_>) -> Result<()> {
    let plan = hook::revert(file)?;
    let hook = toolkit.path().join(HOOK).display().to_string();
    let mut texts = plan.changes.iter().filter_map(|change| change.old.as_ref());
    if texts.any(|text| text.contains(&hook)) && run.step(format_args!("remove {}", file.display()))
    {
        plan.apply()?;
        Journal::release(toolkit, host, file)?;
    }
    Ok(())
}

struct Job<'a> {
    toolkit: &'a Toolkit,
    target: &'a Target,
    run: Run<'a>,
    /// Without `entry`.
    journal: Journal,
    entry: Entry,
    /// That of `entry` before this job.
    request_before: Request,
    is_removal: bool,
}

impl<'a> Job<'a> {
    /// Makes the edits that a killed installer had begun, so that the files match its record.
    fn resume(toolkit: &'a Toolkit, target: &'a Target, run: Run<'a>) -> Result<Self> {
        let (mut journal, on_host) = (Journal::load(toolkit)?, target.on_host()?);
        let mut entry = match journal.take(&on_host) {
            Some(entry) => entry,
            None => Entry {
                target: on_host.clone(),
                request: Request::default(),
                undo: Replaced::default(),
                pending: None,
                restarted_in_vain: false,
                predecessor: Predecessor::find(target)?,
            },
        };
        // A restart that was left to the site has not been tried.
        entry.restarted_in_vain &= entry.target.service.restart != Restart::None
            || on_host.service.restart == Restart::None;
        entry.target = on_host;
        if let Some(pending) = entry.pending.as_mut().filter(|_| !run.dry) {
            if pending.seen_at != target.engine.config {
                pending.changes.clear();
            }
            for change in &pending.changes {
                // A file that the site has edited since is left to the new plan.
                if pending.stale.is_none() && gpukit_edit::change::read(&change.path)? == change.old
                {
                    change.apply()?;
                }
            }
            for directory in target.watched().iter().filter(|path| path.is_dir()) {
                atomic::sync_directory(directory).remedy(NOT_WRITABLE)?;
                atomic::remove_leftovers(directory);
            }
        }
        Ok(Self {
            toolkit,
            target,
            run,
            journal,
            request_before: entry.request.clone(),
            is_removal: false,
            entry,
        })
    }

    fn store(&self) -> Result<()> {
        if self.run.dry {
            return Ok(());
        }
        self.journal.store_with(&self.entry, self.toolkit)
    }

    /// Docker's containers whose runtime a revert would leave without a program.
    fn stranded_containers(&self) -> Result<Vec<docker_users::Container>> {
        let (engine, request) = (&self.target.engine, &self.entry.request);
        if engine.kind != Kind::Docker {
            return Ok(Vec::new());
        }
        let plan = engine.revert(request, &self.entry.undo)?;
        let Some(change) = plan.changes.first() else {
            return Ok(Vec::new());
        };
        let after = docker::parse(self.target, change.new.as_deref())?;
        let survives = |name: &str| {
            let program = (after.get("runtimes")).and_then(|all| all[name]["path"].as_str());
            let can_be_checked = engine.host.is_here();
            program.is_some_and(|program| !can_be_checked || program::find(program).is_some())
        };
        let mut containers = docker_users::containers(self.target)?;
        containers.retain(|one| request.has(&one.runtime) && !survives(&one.runtime));
        Ok(containers)
    }

    /// k3s and RKE2 look for our programs at their start, so one restart is all that we can do.
    fn have_it_look_again(mut self, request: &Request) -> Result<Progress> {
        let (target, toolkit, run) = (self.target, self.toolkit, self.run);
        let has_found = || {
            let mut programs = target.state()?.handlers.into_values().flatten();
            Ok::<_, Problem>(programs.any(|program| toolkit.holds(&program)))
        };
        let (name, config) = (&target.name, target.engine.config.display());
        let is_due = !has_found()? && !self.entry.restarted_in_vain;
        let mut awaits_restart = false;
        if is_due {
            run.say(format_args!(
                "note: {config} stays as it is, since {name} adds the runtime itself"
            ));
            if request.default.is_some() {
                run.say(format_args!(
                    "note: to make it the default, give {name} --default-runtime=nvidia"
                ));
            }
            awaits_restart = self.carry_out(Plan::default())? != Restarted::Fully;
        }
        let restarted = !run.dry && self.entry.pending.is_none() && target.instance().is_ok();
        self.entry.restarted_in_vain = restarted && !has_found()?;
        if self.entry.restarted_in_vain {
            run.warn(format_args!(
                "{name} has not added the runtime: put {} first in its PATH, check that its \
                 template includes the base one, and restart it",
                toolkit.path().display()
            ));
        } else if !is_due {
            self.entry.pending = None;
        }
        self.store()?;
        Ok(Progress {
            changed: is_due,
            awaits_restart,
        })
    }

    fn carry_out(&mut self, plan: Plan) -> Result<Restarted> {
        let (target, run) = (self.target, self.run);
        for note in &plan.notes {
            run.say(format_args!("note: {note}"));
        }
        for change in &plan.changes {
            run.step(format_args!(
                "edit {}'s {}",
                target.name,
                change.path.display()
            ));
        }
        if run.dry {
            // Only here: the lines around ours may hold passwords, and a pod's log is widely read.
            run.say(plan.diff());
            return target.restart(false, run);
        }
        let is_new = self.entry.pending.is_none();
        if is_new {
            target.check_reachable()?;
        }
        target
            .engine
            .check_plan(&plan, &self.toolkit.state().join("candidate"))?;
        self.toolkit.sync()?;
        let watches = target.service.restart != Restart::None;
        let served_cri = watches && target.serves_cri();
        let undo_before = std::mem::replace(&mut self.entry.undo, plan.undo);
        let pending = self.entry.pending.get_or_insert_with(|| Pending {
            undo_before,
            request_before: self.request_before.clone(),
            ..Pending::default()
        });
        pending.seen_at.clone_from(&target.engine.config);
        pending.served_cri |= served_cri;
        let needs_cri = pending.served_cri;

        if let Err(problem) = self.edit_and_check(&plan.changes) {
            self.undo().map_err(|also| also.within(&problem.cause))?;
            return Err(problem);
        }
        match self.restart(needs_cri) {
            Ok(Restarted::No) => Ok(Restarted::No),
            Ok(restarted) => {
                self.entry.pending = None;
                Ok(restarted)
            }
            Err(problem) => {
                self.undo().map_err(|also| also.within(&problem.cause))?;
                let outcome = match target.revive(needs_cri, run) {
                    Ok(()) => "it runs on that".to_owned(),
                    Err(still) => format!("yet {}", still.cause),
                };
                let cause = format!(
                    "{}; its old config is restored, and {outcome}",
                    problem.cause
                );
                Err(Problem::new(cause, problem.remedy))
            }
        }
    }

    fn edit_and_check(&mut self, changes: &[FileChange]) -> Result<()> {
        let (engine, config) = (&self.target.engine, self.entry.target.engine.config.clone());
        // Docker's one file has been checked whole already.
        let accepted =
            !changes.is_empty() && engine.kind != Kind::Docker && engine.parse(&config).is_ok();
        self.edit(changes)?;
        self.drop_lost_default()?;
        match accepted.then(|| engine.parse(&config)) {
            Some(Err(error)) if config.exists() || engine.config.exists() => {
                Err(engine.rejection(&error))
            }
            _ => Ok(()),
        }
    }

    /// A revert gives back the site's GPU runtime, whose package may have been removed since. As the
    /// default, it would start no container at all.
    fn drop_lost_default(&mut self) -> Result<()> {
        let target = self.target;
        let state = (self.is_removal && target.engine.host.is_here()).then(|| target.state());
        let default = state.transpose()?.and_then(|mut state| {
            let name = state.default?;
            let program = state.handlers.remove(&name)??;
            Some(Handler { name, program })
        });
        let is_lost = |handler: &Handler| {
            package::holds(&handler.program) && program::find(&handler.program).is_none()
        };
        let Some(lost) = default.filter(is_lost) else {
            return Ok(());
        };
        self.run.warn(format_args!(
            "{}'s former default runtime, {}, is taken out too, since {} has gone",
            target.name, lost.name, lost.program
        ));
        let request = Request {
            handlers: vec![lost],
            ..Request::default()
        };
        self.edit(
            &target
                .engine
                .revert(&request, &Replaced::default())?
                .changes,
        )
    }

    fn edit(&mut self, changes: &[FileChange]) -> Result<()> {
        self.announce(changes)?;
        changes.iter().try_for_each(FileChange::apply)
    }

    /// Stores the changes as due.
    fn announce(&mut self, changes: &[FileChange]) -> Result<()> {
        let pending = self.entry.pending.get_or_insert_default();
        pending.changes.extend_from_slice(changes);
        if !changes.is_empty() {
            pending.stale = None;
        }
        self.store()
    }

    fn restart(&mut self, needs_cri: bool) -> Result<Restarted> {
        let (target, run) = (self.target, self.run);
        if let Some(there) = docker::spelled_out(target, &self.entry.request)? {
            let back = there.reversed();
            self.announce(&[there.clone(), back.clone()])?;
            there.apply()?;
            let restarted = target.restart(false, run);
            return back.apply().and(restarted);
        }
        if target.service.restart != Restart::None
            && let Ok(Some(now)) = target.running()
        {
            let pending = self.entry.pending.get_or_insert_default();
            // The restart may be what ended the last installer, so another could start a loop.
            if *pending.stale.get_or_insert_with(|| now.clone()) != now {
                return target.await_service(needs_cri).map(|()| Restarted::Fully);
            }
            self.store()?;
        }
        target.restart(needs_cri, run)
    }

    /// Gives the files their old text. The journal comes after them: on a full disk they matter more.
    fn undo(&mut self) -> Result<()> {
        let pending = self.entry.pending.take().unwrap_or_default();
        for change in pending.changes.iter().rev() {
            if gpukit_edit::change::read(&change.path)? == change.new {
                change.reversed().apply()?;
            }
        }
        (self.entry.undo, self.entry.request) = (pending.undo_before, pending.request_before);
        self.store()
    }
}
