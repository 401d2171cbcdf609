//! Installing and uninstalling on a node that has the deb or the rpm.
//!
//! The package manager owns the programs, and they read the config in /etc, so an install only
//! registers them with the engines. The package's scripts call [`before_removal`].

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpukit_config::location::Location;
use gpukit_config::low_level::LowLevel;
use gpukit_linux::file::{self, KIB};
use gpukit_linux::host::Host;
use gpukit_linux::{atomic, program};
use gpukit_model::cdi::NODE_SPEC;
use gpukit_model::programs::PRESTART_HOOKS;
use gpukit_model::rootfs::{HOOK_COMMAND, HOOK_NAME};
use gpukit_model::{Remedy, Result};
use tracing::warn;

use crate::engine::{Handler, Kind, Request};
use crate::journal::{Entry, Journal};
use crate::register::Outcome;
use crate::target::{Caller, Target};
pub use crate::toolkit::packaged::version;
use crate::toolkit::packaged::{PROGRAMS, RUNTIMES, holds};
use crate::toolkit::{RUNTIME, Toolkit};
use crate::uninstall::{self, Restarts};
use crate::{NOT_WRITABLE, Run, in_use, register, search, unregister};

/// In the state directory. The package's last script moves these to where its programs were.
const PLACEHOLDERS: &str = "placeholders";
const PLACEHOLDER_START: &str = "#!/bin/sh\n# A placeholder, left when gpukit was removed";

/// Where podman and CRI-O are given programs, beside the engines' own configs.
const OTHER_CONFIGS: [&str; 4] = [
    "/etc/containers/containers.conf",
    "/etc/containers/containers.conf.d/*",
    "/etc/containers/oci/hooks.d/*",
    "/usr/share/containers/oci/hooks.d/*",
];

/// Whether a runtime is the script that a removed package left in its place.
pub fn is_placeholder(program: &Path) -> bool {
    file::read_text(program, 4 * KIB).is_ok_and(|text| text.starts_with(PLACEHOLDER_START))
}

/// Gives an engine only the handler `nvidia`, so that its config also suits NVIDIA's packages.
pub(crate) fn register(target: &Target, request: &Request, run: Run) -> Result<Outcome> {
    let toolkit = Toolkit::of_package();
    let is_new = !Journal::load(&toolkit)?.knows(target);
    let state = target.state()?;
    if is_new && state.programs().any(holds) {
        // Docker may still need its restart for `--gpus`.
        if request.default.is_none() && !request.enable_cdi && target.engine.kind != Kind::Docker {
            return Ok(Outcome::default());
        }
        let name = target.name.clone();
        Journal::update(&toolkit, run, |journal| journal.preconfigured.insert(name))?;
    }
    let existing = state.handlers.get("nvidia").cloned().flatten();
    let handlers = vec![Handler {
        name: "nvidia".to_owned(),
        program: (existing.filter(|program| holds(program)))
            .unwrap_or(format!("{PROGRAMS}/{RUNTIME}")),
    }];
    let request = Request {
        handlers,
        ..request.clone()
    };
    register::add(&toolkit, target, &request, run)
}

/// Undoes `gpukit install`, and prepares a placeholder for each program that is still needed.
///
/// Handlers that the administrator wrote stay, because the removal may be the first half of a switch
/// to NVIDIA's packages. Those work with the same handlers, and overwrite the placeholders.
pub fn before_removal() -> Result<()> {
    let toolkit = Toolkit::of_package();
    let _lock = toolkit.lock()?;
    // Without the journal every handler counts as the administrator's, and so gets a placeholder.
    let journal = Journal::load(&toolkit).inspect_err(|why| warn!("{}", why.cause));
    let is_readable = journal.is_ok();
    let journal = journal.unwrap_or_default();
    let targets = uninstall::targets(
        &toolkit,
        &journal,
        Restarts::Harmless,
        Caller::PackageRemoval,
    )?;
    let mut needed = BTreeSet::from_iter(in_use::runtimes()?);
    for target in &targets {
        if journal.knows(target) && !journal.preconfigured.contains(&target.name) {
            let needs =
                unregister::remove(&toolkit, target, Run::APPLY).inspect_err(|why| warn!("{why}"));
            needed.extend((needs != Ok(Vec::new())).then(|| RUNTIME.to_owned()));
        }
        match target.state() {
            Ok(state) => needed.extend(state.handlers.into_values().flatten()),
            Err(_) => needed.extend(programs_named_in(target.watched())?),
        }
    }
    needed.extend(programs_named_in(search::files(OTHER_CONFIGS)?)?);
    retire_specs()?;
    if is_readable {
        keep_unfinished_removals(&toolkit)?;
    }

    let directory = toolkit.state().join(PLACEHOLDERS);
    let runtime = low_level_runtime().replace('\'', r"'\''");
    for name in RUNTIMES.into_iter().chain(PRESTART_HOOKS) {
        let path = format!("{PROGRAMS}/{name}");
        let is_it = |program: &String| {
            program == name || program::is_same(Path::new(program), Path::new(&path))
        };
        let mut named = needed.iter().filter(|program| program.ends_with(name));
        if !named.any(is_it) {
            atomic::remove(directory.join(name)).remedy(NOT_WRITABLE)?;
            continue;
        }
        let action = match PRESTART_HOOKS.contains(&name) {
            true => "exit 0".to_owned(),
            false => format!("exec '{runtime}' \"$@\""),
        };
        let script = format!(
            "{PLACEHOLDER_START}, since an engine or a container still named\n\
             # this program. It gives no GPU. Delete it once nothing names it.\n{action}\n"
        );
        atomic::write(directory.join(name), script.as_bytes(), 0o755).remedy(NOT_WRITABLE)?;
    }
    Ok(())
}

/// The journal outlives the package only for a handler that had to stay, so that the next install
/// knows that it is ours.
fn keep_unfinished_removals(toolkit: &Toolkit) -> Result<()> {
    let old = Journal::load(toolkit)?;
    let mut rest = Journal::default();
    let is_ours = |entry: &Entry| !old.preconfigured.contains(&entry.target.name);
    rest.engines.extend(old.engines.into_iter().filter(is_ours));
    match rest.engines.is_empty() {
        true => Journal::delete(toolkit),
        false => rest.store(toolkit),
    }
}

/// Every quoted word, for files that cannot be parsed or whose format is unknown.
fn programs_named_in(files: Vec<PathBuf>) -> Result<Vec<String>> {
    let mut programs = Vec::new();
    for path in files {
        let text = search::text_of(&path)?;
        let words = text.split(['"', '\'']).filter(|word| !word.contains('\n'));
        programs.extend(words.map(str::to_owned));
    }
    Ok(programs)
}

/// The runtime that created the running containers, which may be a sandbox.
fn low_level_runtime() -> String {
    let loaded = Location::system(&Host::here()).load();
    match LowLevel::find(&loaded) {
        Ok(found) => found.path.display().to_string(),
        Err(_) => (loaded.config.runtimes.into_iter().next()).unwrap_or_else(|| "runc".into()),
    }
}

/// Our specs call a hook command that NVIDIA's program lacks, so they cannot outlive the package.
fn retire_specs() -> Result<()> {
    let hook = format!("{PROGRAMS}/{HOOK_NAME}");
    for spec in search::specs()? {
        let text = search::text_of(&spec)?;
        if !text.contains(&hook) || !text.contains(HOOK_COMMAND) {
            continue;
        }
        if !program::is_same(&spec, Path::new(NODE_SPEC)) {
            warn!(
                "{} needs gpukit's hook; remove it, or generate it again",
                spec.display()
            );
        } else if let Err(error) = atomic::remove(&spec) {
            warn!("{error}");
        }
    }
    Ok(())
}
