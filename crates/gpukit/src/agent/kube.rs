//! The agent's duties in Kubernetes: the device plugin and the NRI plugin, and whether they serve.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use gpukit_health::Snapshot;
use gpukit_kube::nri::{self, Rules};
use gpukit_kube::{Log, plugin};
use gpukit_model::{Problem, Result, comma_list};
use gpukit_settings::{PLUGIN_CONFIG, Settings, keys, transaction};
use serde_json::Value;
use tokio::sync::watch;

use super::{Duties, blocking};
use crate::output;

pub(crate) const LOG: Log = Log {
    note: |message| output::note(message),
    warn: |message| output::warn(message),
};
const DEVICE_PLUGIN: &str = "the device plugin";
const SETTINGS: &str = "the settings store";
const NRI_PLUGIN: &str = "the NRI plugin";

#[derive(Clone, clap::Args)]
#[group(id = "kubernetes")]
#[command(next_help_heading = "Kubernetes (each flag outranks the settings)")]
pub(super) struct Args {
    /// Run the device plugin from this file, which is read again when it changes
    #[arg(long, value_name = "FILE")]
    device_plugin_config: Option<PathBuf>,
    /// Keep a copy of gpukit-runtime at this path of the host, as the hook of the plugin's CDI specs
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    install_hook: Option<PathBuf>,
    /// The engine's socket on the host, to learn whether it acts on CDI devices [default: search for it]
    #[arg(long, value_name = "PATH")]
    cri_socket: Option<PathBuf>,
    /// Run the NRI plugin
    #[arg(long)]
    nri: bool,
    /// The engine's NRI socket on the host
    #[arg(long, value_name = "PATH", default_value = nri::DEFAULT_SOCKET)]
    nri_socket: PathBuf,
    /// Only pods in these namespaces, and in the management ones, may ask for devices by annotation; * means all
    #[arg(long, value_name = "NAMES")]
    nri_allowed_namespaces: Option<String>,
    /// Pods in these namespaces may ask for any device, also for management.nvidia.com/gpu
    #[arg(long, value_name = "NAMES")]
    nri_management_namespaces: Option<String>,
}

fn absolute(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    let is_file = path.is_absolute() && path.file_name().is_some();
    is_file.then_some(path).ok_or("give a file's full path")
}

/// What the flags and the settings ask for together.
#[derive(Debug, Clone, Default, PartialEq)]
struct Wanted {
    device_plugin: bool,
    nri: bool,
    rules: Rules,
}

/// For each duty that is wanted, what to tell of it, or why it does not serve.
pub(super) type Board = watch::Sender<BTreeMap<&'static str, Result<String>>>;

pub(super) fn routes(board: Board) -> Router {
    Router::new()
        .route("/readyz", get(readiness))
        .with_state(board)
}

pub(super) fn start(
    args: &Args,
    snapshots: watch::Receiver<Snapshot>,
    board: Board,
    duties: &mut Duties,
) {
    let mut follower = Follower {
        args: args.clone(),
        board: board.clone(),
        settings: None,
        has_own_unit: false,
        complaint: None,
    };
    let first = follower.wanted();
    for (duty, _) in [
        (DEVICE_PLUGIN, first.device_plugin),
        (NRI_PLUGIN, first.nri),
    ]
    .iter()
    .filter(|(_, on)| *on)
    {
        post(&board, duty, Err(starting()));
    }
    let (rules_sender, rules) = watch::channel(first.rules.clone());
    let (sender, wanted) = watch::channel(first);
    duties.spawn_until_stopped("following the settings", async move {
        loop {
            tokio::time::sleep(super::settings::LOOK_EVERY).await;
            let now;
            (now, follower) = blocking(move || (follower.wanted(), follower)).await?;
            rules_sender.send_replace(now.rules.clone());
            sender.send_replace(now);
        }
    });

    let source = plugin::Source {
        file: Some(
            args.device_plugin_config
                .clone()
                .unwrap_or(PLUGIN_CONFIG.into()),
        ),
        flags: Box::new(|_| {}),
    };
    let options = Arc::new(plugin::Options {
        cri_socket: args.cri_socket.clone(),
        install_hook: args.install_hook.clone(),
        ..plugin::Options::new(source, LOG)
    });
    let nri_options = nri::Options {
        socket: args.nri_socket.clone(),
        host: options.host.clone(),
        name: "gpukit".to_owned(),
        index: nri::DEFAULT_INDEX,
        log: LOG,
    };
    let duty = while_wanted(
        DEVICE_PLUGIN,
        wanted.clone(),
        |wanted| wanted.device_plugin,
        board.clone(),
        move |board| {
            plugin::run(options.clone(), snapshots.clone(), move |status| {
                post(&board, DEVICE_PLUGIN, status.summary());
            })
        },
    );
    duties.spawn_until_stopped(DEVICE_PLUGIN, duty);
    let duty = while_wanted(
        NRI_PLUGIN,
        wanted,
        |wanted| wanted.nri,
        board,
        move |board| {
            nri::run(nri_options.clone(), rules.clone(), move |problem| {
                post(
                    &board,
                    NRI_PLUGIN,
                    problem.cloned().map_or(Ok("connected".to_owned()), Err),
                );
            })
        },
    );
    duties.spawn_until_stopped(NRI_PLUGIN, duty);
}

async fn while_wanted<F: Future<Output = Result<()>>>(
    name: &'static str,
    mut wanted: watch::Receiver<Wanted>,
    is_on: fn(&Wanted) -> bool,
    board: Board,
    serve: impl Fn(Board) -> F,
) -> Result<()> {
    while wanted.wait_for(is_on).await.is_ok() {
        post(&board, name, Err(starting()));
        tokio::select! {
            ended = serve(board.clone()) => ended?,
            _ = wanted.wait_for(|wanted| !is_on(wanted)) => output::note(format_args!("stopped {name}")),
        }
        board.send_modify(|board| _ = board.remove(name));
    }
    Ok(())
}

fn starting() -> Problem {
    Problem::new("it is starting", "wait")
}

fn post(board: &Board, duty: &'static str, state: Result<String>) {
    board.send_modify(|board| _ = board.insert(duty, state));
}

async fn readiness(State(board): State<Board>) -> (StatusCode, String) {
    let board = board.borrow();
    let lines = board.iter().map(|(duty, state)| match state {
        Ok(summary) => format!("{duty} is serving: {summary}\n"),
        Err(problem) => format!("{duty} is not serving: {problem}\n"),
    });
    match board.values().all(Result::is_ok) {
        true if board.is_empty() => (StatusCode::OK, "neither plugin is switched on\n".to_owned()),
        true => (StatusCode::OK, lines.collect()),
        false => (StatusCode::SERVICE_UNAVAILABLE, lines.collect()),
    }
}

struct Follower {
    args: Args,
    board: Board,
    /// The last that could be read.
    settings: Option<Settings>,
    /// As last known. If that is wrong, our plugin yields to one that already serves the socket.
    has_own_unit: bool,
    complaint: Option<String>,
}

impl Follower {
    fn wanted(&mut self) -> Wanted {
        let fault = match transaction::stored() {
            Ok(settings) => self.settings.insert(settings).unapplied(),
            Err(problem) => Some(problem),
        };
        let mut complaint = fault.as_ref().map(Problem::to_string);
        // What cannot be read or applied may switch a plugin on, so the agent is not ready.
        match fault {
            Some(problem) => post(&self.board, SETTINGS, Err(problem)),
            None => self.board.send_modify(|board| _ = board.remove(SETTINGS)),
        }
        let (args, settings) = (&self.args, self.settings.clone().unwrap_or_default());
        let mut device_plugin = args.device_plugin_config.is_some();
        if !device_plugin && settings.runs_plugin() {
            match gpukit_settings::plugin_unit() {
                Ok(unit) => self.has_own_unit = unit.is_some(),
                Err(problem) => complaint = Some(problem.to_string()),
            }
            device_plugin = !self.has_own_unit;
            if self.has_own_unit {
                complaint.get_or_insert("leaving the device plugin to its own systemd unit".into());
            }
        }
        if let Some(complaint) = complaint.as_ref().filter(|_| complaint != self.complaint) {
            output::note(complaint);
        }
        self.complaint = complaint;
        let names = |flag: &Option<String>, key| match flag {
            Some(list) => comma_list(list).map(str::to_owned).collect(),
            None => (settings.get(key).and_then(Value::as_array).into_iter())
                .flatten()
                .filter_map(|name| Some(name.as_str()?.to_owned()))
                .collect(),
        };
        let rules = Rules {
            management_namespaces: names(&args.nri_management_namespaces, keys::NRI_MANAGEMENT),
            namespaces: names(&args.nri_allowed_namespaces, keys::NRI_NAMESPACES),
        };
        let nri = args.nri || settings.get(keys::NRI).is_some_and(|on| on == true);
        Wanted {
            device_plugin,
            nri,
            rules,
        }
    }
}
