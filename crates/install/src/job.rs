//! One transaction on an engine: edit its config, restart it, and undo the edit if it fails.

use gpukit_edit::change::FileChange;
use gpukit_edit::transaction::{Transaction, clean_up_after_crash};
use gpukit_linux::program;
use gpukit_model::Result;
use tracing::{info, warn};

use crate::Run;
use crate::engine::{Handler, Kind, Plan, Replaced, Request};
use crate::journal::{Entry, Journal, Pending};
use crate::predecessor::Predecessor;
use crate::service::{Restarted, docker};
use crate::target::{Restart, Target};
use crate::toolkit::{Toolkit, packaged};

pub(crate) struct Job<'a> {
    pub toolkit: &'a Toolkit,
    pub target: &'a Target,
    pub run: Run,
    pub entry: Entry,
    pub is_removal: bool,
    /// Without `entry`.
    journal: Journal,
    /// The entry's request before this job.
    request_before: Request,
}

impl<'a> Job<'a> {
    /// First finishes the transaction of a killed installer, so that the files match the journal.
    pub(crate) fn begin(toolkit: &'a Toolkit, target: &'a Target, run: Run) -> Result<Self> {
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
        // A restart that was left to the administrator has not been tried.
        entry.restarted_in_vain &= entry.target.service.restart != Restart::None
            || on_host.service.restart == Restart::None;
        entry.target = on_host;
        if let Some(pending) = entry.pending.as_mut().filter(|_| !run.dry) {
            // A pod's paths mean nothing on the host, nor the host's in a pod.
            if pending.seen_at != target.engine.config {
                pending.changes.clear();
                (target.watched().iter()).try_for_each(|path| clean_up_after_crash(path))?;
            } else if pending.stale.is_none() {
                Transaction::new(&pending.changes).finish()?;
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

    pub(crate) fn store(&self) -> Result<()> {
        match self.run.dry {
            true => Ok(()),
            false => self.journal.store_with(&self.entry, self.toolkit),
        }
    }

    /// Drops the engine from the journal.
    pub(crate) fn forget(self) -> Result<()> {
        match self.run.dry {
            true => Ok(()),
            false => self.journal.store(self.toolkit),
        }
    }

    pub(crate) fn carry_out(&mut self, plan: Plan) -> Result<Restarted> {
        let (target, run) = (self.target, self.run);
        for note in &plan.notes {
            info!("note: {note}");
        }
        for change in &plan.changes {
            run.step(format_args!(
                "edit {}'s {}",
                target.name,
                change.path.display()
            ));
        }
        if run.dry {
            // Only a dry run shows the diff. Its context may hold passwords, and many can read a
            // pod's log.
            info!("{}", plan.diff().trim_end());
            return target.restart(false, run);
        }
        if self.entry.pending.is_none() {
            target.check_reachable()?;
        }
        target
            .engine
            .check_plan(&plan, &self.toolkit.state().join("candidate"))?;
        self.toolkit.sync()?;
        let served_cri = target.service.restart != Restart::None && target.serves_cri();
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
            Err(mut problem) => {
                self.undo().map_err(|also| also.within(&problem.cause))?;
                let outcome = match target.revive(needs_cri, run) {
                    Ok(()) => "it runs on that".to_owned(),
                    Err(still) => format!("yet {}", still.cause),
                };
                problem.cause += &format!("; its old config is restored, and {outcome}");
                Err(problem)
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

    /// A revert restores the administrator's GPU runtime, whose package may have been removed since.
    /// As the default, it would then start no container at all.
    fn drop_lost_default(&mut self) -> Result<()> {
        let target = self.target;
        if !self.is_removal || !target.engine.host.is_here() {
            return Ok(());
        }
        let state = target.state()?;
        let is_lost = |path: &&str| packaged::holds(path) && program::find(path).is_none();
        let (Some(name), Some(program)) = (
            state.default.clone(),
            state.default_program().filter(is_lost),
        ) else {
            return Ok(());
        };
        let lost = Handler {
            name,
            program: program.to_owned(),
        };
        warn!(
            "{}'s former default runtime, {}, is taken out too, since {} has gone",
            target.name, lost.name, lost.program
        );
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
        self.commit(changes)?;
        Transaction::new(changes).apply()
    }

    /// Stores the changes in the journal, before any is applied.
    fn commit(&mut self, changes: &[FileChange]) -> Result<()> {
        let pending = self.entry.pending.get_or_insert_default();
        pending.changes.extend_from_slice(changes);
        if !changes.is_empty() {
            pending.stale = None;
        }
        self.store()
    }

    fn restart(&mut self, needs_cri: bool) -> Result<Restarted> {
        let (target, run) = (self.target, self.run);
        if let Some(temporary) = docker::explicit_defaults(target, &self.entry.request)? {
            let revert = temporary.reversed();
            self.commit(&[temporary.clone(), revert.clone()])?;
            temporary.apply()?;
            let restarted = target.restart(false, run);
            return revert.apply().and(restarted);
        }
        if target.service.restart != Restart::None
            && let Ok(Some(now)) = target.running()
        {
            let pending = self.entry.pending.get_or_insert_default();
            // The engine has been restarted already. That may be what killed the last installer, so
            // restarting it again could start a loop.
            if *pending.stale.get_or_insert_with(|| now.clone()) != now {
                return target.await_service(needs_cri).map(|()| Restarted::Fully);
            }
            self.store()?;
        }
        target.restart(needs_cri, run)
    }

    /// The files are restored before the journal is written, because on a full disk they matter more.
    fn undo(&mut self) -> Result<()> {
        let pending = self.entry.pending.take().unwrap_or_default();
        for path in Transaction::new(&pending.changes).undo()? {
            warn!(
                "{} was edited meanwhile, and is left as it is",
                path.display()
            );
        }
        (self.entry.undo, self.entry.request) = (pending.undo_before, pending.request_before);
        self.store()
    }
}
