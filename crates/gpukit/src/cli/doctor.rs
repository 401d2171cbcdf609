//! `gpukit doctor` and `gpukit bug-report`.

use std::path::PathBuf;
use std::process::ExitCode;

use gpukit_doctor::{Status, probe};
use gpukit_model::Result;

use crate::output;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also start a container through each route, and check that it sees one GPU and no other
    #[arg(long)]
    smoke: bool,
}

#[derive(clap::Args)]
pub(super) struct BugReportArgs {
    /// Write the archive here [default: gpukit-report-TIME.tar.gz]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(super) fn bug_report(args: &BugReportArgs) -> Result<()> {
    let now = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
    // tar would take a name with a colon for a file on another machine.
    let usual = || format!("gpukit-report-{}.tar.gz", now.replace(':', "")).into();
    let path = args.output.clone().unwrap_or_else(usual);
    gpukit_doctor::bug_report::write(&path)?;
    tracing::info!("Wrote {}", path.display());
    Ok(())
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let report = gpukit_doctor::examine(args.smoke);
    if args.json {
        output::print(format_args!("{:#}\n", report.to_json()))?;
    } else {
        output::print(&report)?;
    }
    Ok(ExitCode::from(u8::from(report.count(Status::Fail) > 0)))
}

/// What the smoke test runs in its container.
pub(super) fn probe(question: &str) -> Result<()> {
    output::print(format_args!("\n{}\n", probe::answer(question)?))
}
