//! `gpukit status`: what is installed, and whether it is intact.

use std::process::ExitCode;

use gpukit_install::status::{Report, report};
use gpukit_install::toolkit::{Release, Toolkit};
use gpukit_model::Result;
use serde_json::json;

use super::install::DirectoryArg;
use crate::output;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    directory: DirectoryArg,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Fails unless something is installed and all of it is intact.
pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let toolkits = Toolkit::select(args.directory.toolkit_install_dir.as_deref());
    let toolkits = toolkits.into_iter().filter(Toolkit::is_installed);
    let reports: Vec<_> = toolkits.map(|toolkit| report(&toolkit)).collect();
    let intact = !reports.is_empty() && reports.iter().all(|report| report.intact);
    output::print(if args.json {
        format!("{:#}\n", json!({ "toolkits": reports }))
    } else if reports.is_empty() {
        "No toolkit is installed. `sudo gpukit install` installs one; the Helm chart needs none.\n"
            .to_owned()
    } else {
        reports.iter().map(describe).collect::<Vec<_>>().join("\n")
    })?;
    Ok(if intact {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn describe(report: &Report) -> String {
    let toolkit = &report.toolkit;
    let release = |release: &Option<Release>| match release {
        Some(Release { version, .. }) if toolkit.packaged => {
            format!("gpukit {version}, from its package")
        }
        Some(Release {
            generation,
            version,
        }) => format!("gpukit {version}, generation {generation}"),
        None => "none".to_owned(),
    };
    let verdict = if toolkit.faults.is_empty() {
        "intact"
    } else {
        "damaged"
    };
    let mut rows = vec![("Toolkit", format!("{}: {verdict}", toolkit.path.display()))];
    rows.extend(toolkit.faults.iter().map(|fault| ("", fault.to_string())));
    rows.push(("In use", release(&toolkit.current)));
    rows.extend((!toolkit.packaged).then(|| ("Previous", release(&toolkit.previous))));
    rows.push(("Config", toolkit.config.display().to_string()));
    for engine in &report.engines {
        let mut handlers = engine.handlers.clone();
        let default = handlers
            .iter_mut()
            .find(|name| Some(&**name) == engine.default.as_ref());
        default.into_iter().for_each(|name| *name += " (default)");
        let handlers = Some(handlers.join(", ")).filter(|list| !list.is_empty());
        let handlers = handlers.as_deref().unwrap_or("does not use the toolkit");
        rows.push((
            "Engine",
            format!("{} ({}): {handlers}", engine.name, engine.config.display()),
        ));
        rows.extend(engine.faults.iter().map(|fault| ("", fault.clone())));
        rows.extend((engine.pending_restart.iter()).map(|restart| ("", restart.cause.clone())));
    }
    rows.extend((report.remedies().into_iter()).map(|remedy| ("To fix", remedy.to_owned())));
    rows.iter()
        .map(|(label, text)| format!("{label:10}{text}\n"))
        .collect()
}
