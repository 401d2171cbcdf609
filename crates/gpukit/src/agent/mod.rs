//! `gpukit agent`, the node's one daemon: some duties, and one socket that serves their routes.
//!
//! All tasks share one thread. Whatever can block goes through [`blocking`] or has a thread of its
//! own. An idle agent wakes for its health probes, and every two seconds to read the settings. A
//! plugin that is switched on adds a round each second.

pub(crate) mod client;
mod connections;
pub(crate) mod health;
mod health_metrics;
pub(crate) mod health_routes;
pub(crate) mod kube;
mod server;
mod settings;
mod upkeep;

use std::path::PathBuf;
use std::time::Duration;

use axum::Router;
use gpukit_model::{Problem, Remedy, Result};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::output;

pub(crate) const DEFAULT_SOCKET: &str = "/run/gpukit/api.sock";
/// How long duties have to clean up. Kubernetes kills a pod after 30 seconds.
const GRACE: Duration = Duration::from_secs(20);
const REPORT: &str = "start the agent again, and report this as a bug";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Serve the API on this Unix socket
    #[arg(long, short, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    socket_path: PathBuf,
    /// Let this group use the socket, and so change the node's settings
    #[arg(long, value_name = "GID")]
    socket_gid: Option<u32>,
    #[command(flatten)]
    health: health::Args,
    #[command(flatten)]
    kube: kube::Args,
}

/// Starts every duty, and returns all their routes. A new duty is added here and nowhere else.
fn start_duties(args: &Args, duties: &mut Duties) -> Result<Router> {
    let board = kube::Board::default();
    let (monitor, health_routes) = health::start(&args.health, duties)?;
    kube::start(&args.kube, monitor.subscribe(), board.clone(), duties);
    let routes = health_routes
        .merge(kube::routes(board))
        .merge(settings::start(duties));
    Ok(routes)
}

pub(crate) fn run(args: &Args) -> Result<()> {
    crate::log::become_daemon()?;
    let socket = server::Socket::claim(&args.socket_path, args.socket_gid)?;
    supervise(|duties| {
        let routes = start_duties(args, duties)?;
        duties.spawn("the API", socket.serve(routes, duties.stop())?);
        output::note(format_args!("serving on {}", args.socket_path.display()));
        Ok(())
    })
}

/// Runs the duties that `start` spawns, until a signal comes or one of them fails.
pub(crate) fn supervise(start: impl FnOnce(&mut Duties) -> Result<()>) -> Result<()> {
    let limits = "raise the limits on open files and threads";
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(32)
        .build()
        .remedy(limits)?;
    let result = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate()).remedy(limits)?;
        let mut interrupt = signal(SignalKind::interrupt()).remedy(limits)?;
        let mut quit = signal(SignalKind::quit()).remedy(limits)?;
        let mut duties = Duties {
            tasks: JoinSet::new(),
            stop: watch::Sender::new(false),
        };
        let mut result = start(&mut duties);
        if result.is_ok() {
            notify(NotifyState::Ready);
            result = tokio::select! {
                _ = terminate.recv() => Ok(()),
                _ = interrupt.recv() => Ok(()),
                _ = quit.recv() => Ok(()),
                ended = duties.until_one_fails() => ended,
            };
        }
        notify(NotifyState::Stopping);
        duties.wind_down().await;
        result
    });
    // A thread that hangs in the driver must not keep the process alive.
    runtime.shutdown_background();
    result
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        output::warn(format_args!("cannot notify systemd: {error}"));
    }
}

/// The agent's long-lived tasks.
pub(crate) struct Duties {
    tasks: JoinSet<Result<()>>,
    stop: watch::Sender<bool>,
}

impl Duties {
    /// `duty` must return soon after [`Stop::requested`]. If it fails or panics the agent exits 1,
    /// so it should ride out what can pass, such as a driver that is not there yet.
    pub(crate) fn spawn(
        &mut self,
        name: &'static str,
        duty: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        self.tasks
            .spawn(async move { duty.await.map_err(|problem| problem.within(name)) });
    }

    /// For a duty that cleans up when it is dropped.
    pub(crate) fn spawn_until_stopped(
        &mut self,
        name: &'static str,
        duty: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let stop = self.stop();
        self.spawn(name, async {
            tokio::select! {
                biased;
                () = stop.requested() => Ok(()),
                ended = duty => ended,
            }
        });
    }

    pub(crate) fn stop(&self) -> Stop {
        Stop(self.stop.subscribe())
    }

    async fn until_one_fails(&mut self) -> Result<()> {
        while let Some(ended) = self.tasks.join_next().await {
            ended.remedy(REPORT)??;
        }
        Ok(())
    }

    async fn wind_down(&mut self) {
        self.stop.send_replace(true);
        let all_ended = async {
            while let Err(problem) = self.until_one_fails().await {
                output::error(&problem);
            }
        };
        if tokio::time::timeout(GRACE, all_ended).await.is_err() {
            output::warn("stopping with work still under way");
        }
    }
}

/// Tells a duty that the agent is stopping.
#[derive(Clone)]
pub(crate) struct Stop(watch::Receiver<bool>);

impl Stop {
    pub(crate) async fn requested(mut self) {
        // An error means that the supervisor is gone, which is as good a reason.
        let _ = self.0.wait_for(|stop| *stop).await;
    }
}

/// Runs `work` off the runtime's thread. It goes on to its end even if the caller is dropped.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Problem> {
    tokio::task::spawn_blocking(work).await.remedy(REPORT)
}
