//! `gpukit refresh`, and the hidden subcommand by which it and the shim renew the cached inventory.

use gpukit_config::location::Location;
use gpukit_discover::Search;
use gpukit_grant::cache;
use gpukit_model::{Remedy, Result};

use crate::driver::{self, RootArgs};
use crate::output;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    roots: RootArgs,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let settings = args.roots.settings(Location::find(None))?;
    let inventory = driver::inventory_of(cache::refresh(&settings))?;
    let (driver, gpus, lost) = (
        &inventory.driver,
        inventory.gpus.len(),
        inventory.lost_gpus.len(),
    );
    let root = driver.roots.root.display();
    output::print(format_args!(
        "Driver {} in {root}, GPUs: {gpus}, lost: {lost}\n",
        driver.version
    ))
}

/// Prints the reply as JSON. A missing driver is a reply too, so the command succeeds.
pub(super) fn discover_for_cache(settings: &str) -> Result<()> {
    let remedy = "install gpukit and gpukit-runtime of the same release side by side";
    let search = Search::new(serde_json::from_str(settings).remedy(remedy)?);
    let reply = gpukit_discover::discover(&search).reply;
    let json = serde_json::to_string(&reply).remedy("keep the driver at a path that is UTF-8")?;
    output::print(format_args!("\n{json}\n"))
}
