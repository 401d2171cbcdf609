//! Links to the config that the node's label chooses, as config-manager does.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use gpukit_config::plugin::{Config, EMPTY, config_names, named_config};
use gpukit_linux::atomic;
use gpukit_linux::process::Proc;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::watch;

use super::node_watch::{NodeAddress, Watched};
use crate::supervisor::Service;

/// The kubelet changes a ConfigMap's files without notice.
const INTERVAL: Duration = Duration::from_secs(1);

pub struct LinkOptions {
    pub node: NodeAddress,
    pub label: String,
    pub directory: PathBuf,
    pub link: PathBuf,
    pub default: Option<String>,
    pub fallbacks: Vec<Fallback>,
    /// The program to tell of a change, and how.
    pub notify: Option<(String, Signal)>,
}

/// What applies if neither the label nor a default names a config.
#[derive(Debug, Clone, Copy)]
pub enum Fallback {
    Named,
    Single,
    Empty,
}

impl FromStr for Fallback {
    type Err = Problem;

    fn from_str(word: &str) -> Result<Self> {
        match word {
            "named" => Ok(Self::Named),
            "single" => Ok(Self::Single),
            "empty" => Ok(Self::Empty),
            _ => Err(Problem::invalid(
                format!("{word:?} is no strategy"),
                "give named, single or empty",
            )),
        }
    }
}

pub(crate) async fn once(service: Service, options: LinkOptions) -> Result<()> {
    let client = gpukit_cluster::connect(options.node.kubeconfig.as_deref()).await?;
    let node = gpukit_cluster::NodeWatch::new(client, options.node.name.clone())
        .next()
        .await?;
    let (target, has_changed) = options.link(gpukit_cluster::label(&node, &options.label))?;
    service.report(Ok(target.display().to_string()));
    if has_changed {
        options.signal()
    } else {
        Ok(())
    }
}

/// A wrong label leaves the link as it is, and a signal that fails is sent again.
pub(crate) async fn run(
    service: Service,
    options: LinkOptions,
    mut nodes: watch::Receiver<Watched>,
) -> Result<()> {
    let (mut text, mut owes_signal) = (Config::read(&options.link).ok(), false);
    loop {
        let node = nodes.borrow_and_update().last_seen().cloned();
        if let Some(node) = node {
            let linked = options.link(gpukit_cluster::label(&node, &options.label));
            service.report(linked.and_then(|(target, has_changed)| {
                let now = Config::read(&options.link).ok();
                owes_signal |= (std::mem::replace(&mut text, now) != text) || has_changed;
                if owes_signal {
                    options.signal()?;
                    owes_signal = false;
                }
                Ok(target.display().to_string())
            }));
        }
        if let Ok(Err(_)) = tokio::time::timeout(INTERVAL, nodes.changed()).await {
            return Ok(());
        }
    }
}

impl LinkOptions {
    /// Returns the link's target, and whether that has changed.
    fn link(&self, label: Option<&str>) -> Result<(PathBuf, bool)> {
        let target = self.choose(label)?;
        let has_changed = atomic::symlink(&target, &self.link);
        Ok((
            target,
            has_changed.remedy("name a writable place in --config-file-dst")?,
        ))
    }

    fn choose(&self, label: Option<&str>) -> Result<PathBuf> {
        if let Some(name) = label.or(self.default.as_deref()) {
            return named_config(&self.directory, name);
        }
        let names = config_names(&self.directory)?;
        let chosen = self
            .fallbacks
            .iter()
            .find_map(|fallback| match (fallback, &names[..]) {
                (_, []) => None,
                (Fallback::Named, _) => named_config(&self.directory, "default").ok(),
                (Fallback::Single, [only]) => Some(self.directory.join(only)),
                (Fallback::Single, _) => None,
                (Fallback::Empty, _) => Some(EMPTY.into()),
            });
        chosen.ok_or_else(|| {
            let (count, directory) = (names.len(), self.directory.display());
            Problem::new(
                format!("none of the {count} configs in {directory} is chosen"),
                format!(
                    "name one in the node's label {}, or in --default-config",
                    self.label
                ),
            )
        })
    }

    /// The oldest process of that name is the program itself, and later ones are its helpers.
    fn signal(&self) -> Result<()> {
        let Some((program, signal)) = &self.notify else {
            return Ok(());
        };
        let (name, proc) = (program.rsplit('/').next().unwrap_or(program), Proc::here());
        let remedy = "start that program, in a pod with shareProcessNamespace";
        let is_it =
            |pid: &u32| matches!(proc.command_line(*pid), Ok(Some(line)) if line.program() == name);
        let pid = proc.pids().remedy(remedy)?.into_iter().filter(is_it).min();
        let Some(pid) = pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) else {
            let problem = Problem::new(format!("no process is named {name}"), remedy);
            return Err(problem.with_kind(ErrorKind::NotFound));
        };
        kill_process(pid, *signal).remedy("run as the same user as that program")
    }
}
