//! `gpukit mps`.

use gpukit_config::location::Location;
use gpukit_grant::cache;
use gpukit_model::inventory::Inventory;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_mps::Root;
use serde_json::json;

use crate::driver::{RootArgs, inventory_of};
use crate::output::{self, table};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// End the daemons that a removed agent has left and no pod holds, and restore the compute modes
    Stop,
}

impl Args {
    pub(super) fn run(&self) -> Result<()> {
        let (root, settings) = (
            Root::find(None),
            RootArgs::default().settings(Location::find(None))?,
        );
        let inventory = inventory_of(cache::load(&settings));
        let Some(Command::Stop) = self.command else {
            return self.show(&root, &inventory?);
        };
        let busy = || {
            Problem::new(
                "an agent or a device plugin keeps the MPS daemons",
                "switch MPS off in its config instead",
            )
        };
        let _lock = root
            .try_lock()?
            .ok_or_else(|| busy().with_kind(ErrorKind::Busy))?;
        let mut result = Ok(());
        for (uuid, stopped) in
            gpukit_agent::stop_unused(&root, &inventory.map(|it| it.driver), &settings)?
        {
            match stopped {
                Ok(()) => output::print(format_args!("The daemon of {uuid} has ended.\n"))?,
                Err(problem) => result = result.and(Err(problem.within(uuid))),
            }
        }
        result
    }

    fn show(&self, root: &Root, inventory: &Inventory) -> Result<()> {
        let (mut rows, mut entries) = (Vec::new(), Vec::new());
        for daemon in root.daemons()? {
            let Some((spec, _)) = daemon.spec()? else {
                continue;
            };
            let (problem, clients) = (
                daemon.serves(&spec).err(),
                daemon.clients(&inventory.driver).ok(),
            );
            for device in &spec.devices {
                rows.push([
                    inventory
                        .find(&device.uuid)
                        .map_or(device.uuid.clone(), |it| it.index()),
                    if daemon.is_for_shares() {
                        "shares".to_owned()
                    } else {
                        format!("claim {}", daemon.name)
                    },
                    spec.thread_percent
                        .map_or("all".to_owned(), |percent| format!("{percent}%")),
                    device
                        .memory_mib
                        .map_or("all".to_owned(), |mib| format!("{mib} MiB")),
                    clients
                        .as_ref()
                        .map_or("?".to_owned(), |pids| pids.len().to_string()),
                    problem
                        .as_ref()
                        .map_or("ready".to_owned(), Problem::to_string),
                ]);
            }
            entries.push(json!({
                "name": daemon.name,
                "devices": spec.devices,
                "thread_percent": spec.thread_percent,
                "multi_user": spec.is_multi_user,
                "clients": clients,
                "error": problem,
            }));
        }
        match (self.json, rows.is_empty()) {
            (true, _) => output::print(format_args!("{:#}\n", json!({"daemons": entries}))),
            (false, true) => output::print("gpukit runs no MPS daemon.\n"),
            (false, false) => output::print(table(
                ["DEVICE", "FOR", "THREADS", "MEMORY", "CLIENTS", "STATE"],
                rows,
            )),
        }
    }
}
