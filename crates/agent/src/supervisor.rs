//! Runs a daemon's services, logs their states, and handles signals, systemd and shutdown.
//!
//! All services share one thread, so whatever can block goes through [`blocking`].

use std::collections::BTreeMap;
use std::time::Duration;

use gpukit_model::{Problem, Remedy, Result};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{debug, error, info, warn};

pub(crate) const REPORT_BUG: &str = "start it again, and report this as a bug";
const RAISE_LIMITS: &str = "raise the limits on open files and threads";

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) enum State {
    #[default]
    Starting,
    /// With a summary of what it provides.
    Ready(String),
    /// It keeps trying.
    Failed(Problem),
    /// It served, and now the API server fails it. The daemon stays ready, because an upgrade
    /// replaces all unready pods at once, and without a handover.
    Interrupted(Problem),
    /// A flag or a setting has switched it off, so it does not count for readiness.
    Off,
}

impl From<Result<String>> for State {
    fn from(result: Result<String>) -> Self {
        result.map_or_else(Self::Failed, Self::Ready)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Status {
    pub(crate) state: State,
    pub(crate) warnings: Vec<String>,
}

impl Status {
    pub(crate) fn is_ready(&self) -> bool {
        !matches!(self.state, State::Starting | State::Failed(_))
    }
}

/// By the name of the service.
pub(crate) type Statuses = BTreeMap<&'static str, Status>;

/// How a daemon stops. SIGTERM, SIGINT and SIGQUIT stop every daemon.
#[derive(Clone, Copy)]
pub(crate) struct Shutdown {
    /// Otherwise SIGHUP is ignored.
    pub(crate) on_hangup: bool,
    /// How long services may take to finish. `None` waits as long as it takes.
    pub(crate) grace: Option<Duration>,
}

pub(crate) struct Supervisor {
    tasks: JoinSet<Result<()>>,
    statuses: watch::Sender<Statuses>,
    stopping: watch::Sender<bool>,
}

/// Runs the services that `start` spawns, until a signal comes, one returns an error, or all have
/// ended. `start` may block, and a signal does not interrupt it.
pub(crate) fn supervise(
    shutdown: Shutdown,
    start: impl FnOnce(&mut Supervisor) -> Result<()>,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(32)
        .build()
        .remedy(RAISE_LIMITS)?;
    let mut supervisor = Supervisor {
        tasks: JoinSet::new(),
        statuses: watch::Sender::default(),
        stopping: watch::Sender::new(false),
    };
    let context = runtime.enter();
    let signalled = catch_signals(shutdown.on_hangup).remedy(RAISE_LIMITS)?;
    let mut result = start(&mut supervisor);
    drop(context);
    runtime.block_on(async {
        if result.is_ok() {
            notify(NotifyState::Ready);
            tokio::select! {
                () = signalled => {}
                ended = supervisor.until_error() => result = ended,
            }
        }
        notify(NotifyState::Stopping);
        let grace = shutdown.grace.unwrap_or(Duration::MAX);
        if (tokio::time::timeout(grace, supervisor.stop(&mut result)).await).is_err() {
            warn!("stopping with work still under way");
        }
    });
    // A thread that hangs must not keep the process alive.
    runtime.shutdown_background();
    result
}

/// Signals are caught from the call on, also before the future is polled.
fn catch_signals(on_hangup: bool) -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut quit = signal(SignalKind::quit())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = quit.recv() => {}
            _ = hangup.recv(), if on_hangup => {}
        }
    })
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        warn!("cannot notify systemd: {error}");
    }
}

impl Supervisor {
    /// Starts a service, which is dropped at shutdown. An error or a panic ends the daemon, so a
    /// service reports a problem that may pass as [`State::Failed`] instead.
    pub(crate) fn spawn<F>(&mut self, name: &'static str, run: impl FnOnce(Service) -> F)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.spawn_graceful(name, |service| {
            let running = run(service.clone());
            async move {
                tokio::select! {
                    biased;
                    () = service.stopping() => Ok(()),
                    ended = running => ended,
                }
            }
        });
    }

    /// Starts a service that finishes its work at shutdown. It must watch [`Service::stopping`].
    pub(crate) fn spawn_graceful<F>(&mut self, name: &'static str, run: impl FnOnce(Service) -> F)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        (self.statuses).send_modify(|all| _ = all.insert(name, Status::default()));
        let running = run(Service {
            name,
            statuses: self.statuses.clone(),
            stopping: self.stopping.subscribe(),
        });
        (self.tasks).spawn(async move { running.await.map_err(|problem| problem.within(name)) });
    }

    async fn until_error(&mut self) -> Result<()> {
        while let Some(ended) = self.tasks.join_next().await {
            ended.remedy(REPORT_BUG)??;
        }
        Ok(())
    }

    /// The first error becomes the daemon's result, and later ones are logged.
    async fn stop(&mut self, result: &mut Result<()>) {
        self.stopping.send_replace(true);
        while let Err(problem) = self.until_error().await {
            match result {
                Ok(()) => *result = Err(problem),
                Err(_) => error!("{problem}"),
            }
        }
    }
}

/// A service's link to the supervisor.
#[derive(Clone)]
pub(crate) struct Service {
    name: &'static str,
    statuses: watch::Sender<Statuses>,
    stopping: watch::Receiver<bool>,
}

impl Service {
    pub(crate) fn report(&self, state: impl Into<State>) {
        self.report_with(state, Vec::new());
    }

    /// Only changes are logged, so a service may report as often as it likes.
    pub(crate) fn report_with(&self, state: impl Into<State>, warnings: Vec<String>) {
        let (name, state) = (self.name, state.into());
        let new = Status { state, warnings };
        self.statuses.send_if_modified(|all| {
            let old = all.insert(name, new.clone()).unwrap_or_default();
            for warning in new.warnings.iter().filter(|w| !old.warnings.contains(w)) {
                warn!("{warning}");
            }
            match &new.state {
                state if *state == old.state => {}
                State::Starting => debug!("{name} is starting"),
                State::Ready(summary) => info!("{name} is serving: {summary}"),
                State::Failed(problem) | State::Interrupted(problem) => {
                    warn!("{name} is not serving: {problem}")
                }
                State::Off => info!("{name} is switched off"),
            }
            new != old
        });
    }

    /// For a service that depends on the API server. See [`State::Interrupted`].
    pub(crate) fn report_remote(&self, result: Result<String>, warnings: Vec<String>) {
        let old = self
            .statuses
            .borrow()
            .get(self.name)
            .map(|old| old.state.clone());
        let state = match (result, old) {
            (Err(problem), Some(State::Ready(_) | State::Interrupted(_))) => {
                State::Interrupted(problem)
            }
            (result, _) => result.into(),
        };
        self.report_with(state, warnings);
    }

    /// Of all services, this one included.
    pub(crate) fn statuses(&self) -> watch::Receiver<Statuses> {
        self.statuses.subscribe()
    }

    /// Returns when the daemon begins to shut down.
    pub(crate) async fn stopping(&self) {
        // An error means that the supervisor is gone, which also ends the service.
        let _ = self.stopping.clone().wait_for(|stopping| *stopping).await;
    }

    /// Sleeps, and tells whether the service should go on. A shutdown ends the sleep.
    pub(crate) async fn pause(&self, time: Duration) -> bool {
        tokio::time::timeout(time, self.stopping()).await.is_err()
    }
}

/// Runs `work` on another thread. It runs to its end even if the caller is dropped.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.remedy(REPORT_BUG)
}
