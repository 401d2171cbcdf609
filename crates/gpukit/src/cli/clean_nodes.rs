//! `gpukit clean-nodes`.

use std::path::PathBuf;

use gpukit_model::{Remedy, Result};

use crate::output;

#[derive(clap::Args)]
pub(super) struct Args {
    /// What the agents were given as --release; the chart gives NAMESPACE/NAME
    #[arg(long, value_name = "NAME")]
    release: String,
    /// Reach the API server with this file [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let count = runtime
        .remedy("raise the limit on open files")?
        .block_on(async {
            let client = gpukit_cluster::connect(args.kubeconfig.as_deref()).await?;
            gpukit_cluster::clean_nodes(client, &args.release).await
        })?;
    output::print(format_args!("Nodes cleaned: {count}\n"))
}
