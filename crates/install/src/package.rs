//! A node that has the deb or the rpm.
//!
//! The package manager owns the programs, and they read the site's config, so an install only
//! registers them with the engines. The package's scripts call [`before_removal`].

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpukit_config::location::{Location, SITE_CONFIG};
use gpukit_config::low_level::LowLevel;
use gpukit_linux::file::{self, KIB};
use gpukit_linux::{atomic, program};
use gpukit_model::cdi::NODE_SPEC;
use gpukit_model::programs::{OUR_RUNTIME, PRESTART_HOOKS};
use gpukit_model::rootfs::{HOOK_COMMAND, HOOK_NAME};
use gpukit_model::{Problem, Remedy, Result};

use crate::engine::{Handler, Kind, Request};
use crate::journal::{self, Journal};
use crate::register::Progress;
use crate::service::Caller;
use crate::target::Target;
use crate::toolkit::{RUNTIME, Release, Status, Toolkit};
use crate::uninstall::Restarts;
use crate::{NOT_WRITABLE, Run, register, uninstall};

pub(crate) const PROGRAMS: &str = "/usr/bin";
pub(crate) const STATE: &str = "/var/lib/gpukit/package";
/// Holds the package's version.
const MARKER: &str = "/usr/lib/gpukit/package";
/// In the state directory. The package's last script moves these to where its programs were.
const PLACEHOLDERS: &str = "placeholders";
const PLACEHOLDER_START: &str = "#!/bin/sh\n# A placeholder, left when gpukit was removed";

const RUNTIMES: [&str; 4] = [
    RUNTIME,
    "nvidia-container-runtime.cdi",
    "nvidia-container-runtime.legacy",
    OUR_RUNTIME,
];
/// Where podman and CRI-O are given programs, beside the engines' own configs.
const OTHER_CONFIGS: [&str; 4] = [
    "/etc/containers/containers.conf",
    "/etc/containers/containers.conf.d/*",
    "/etc/containers/oci/hooks.d/*",
    "/usr/share/containers/oci/hooks.d/*",
];

pub const REINSTALL: &str = "reinstall the gpukit package, then run `sudo gpukit install`";

/// That of the installed package, if there is one.
pub fn version() -> Option<String> {
    Some(file::read_utf8(MARKER, KIB).ok()?.trim().to_owned())
}

/// The package's programs, if the running one is among them.
pub fn running() -> Option<Toolkit> {
    let is_ours = program::this_one().ok()? == Path::new(PROGRAMS).join("gpukit");
    (is_ours && Path::new(MARKER).exists()).then(Toolkit::of_package)
}

/// Whether a runtime is the script that a removed package left in its place.
pub fn is_placeholder(program: &Path) -> bool {
    file::read_utf8(program, 4 * KIB).is_ok_and(|text| text.starts_with(PLACEHOLDER_START))
}

/// Docker also takes a bare name.
pub(crate) fn holds(program: &str) -> bool {
    let (directory, name) = program.rsplit_once('/').unwrap_or((PROGRAMS, program));
    RUNTIMES.contains(&name) && program::is_same(Path::new(directory), Path::new(PROGRAMS))
}

pub(crate) fn status() -> Status {
    let names = RUNTIMES
        .into_iter()
        .chain(PRESTART_HOOKS)
        .chain([HOOK_NAME]);
    let lost = names.filter(|name| !program::is_executable(&Path::new(PROGRAMS).join(name)));
    Status {
        path: PROGRAMS.into(),
        config: SITE_CONFIG.into(),
        packaged: true,
        current: version().map(|version| Release {
            generation: 0,
            version,
        }),
        previous: None,
        faults: lost.map(|name| format!("{name} is missing")).collect(),
    }
}

/// Gives an engine the handler `nvidia`. It gets no other, so that its config also suits NVIDIA's
/// packages.
pub fn register(
    target: &Target,
    as_default: bool,
    enable_cdi: bool,
    run: Run<'_>,
) -> Result<Progress> {
    let toolkit = Toolkit::of_package();
    let mut journal = Journal::load(&toolkit)?;
    let state = target.state()?;
    let held = |name: &str| state.handlers.get(name)?.clone().filter(|is| holds(is));
    if !journal.knows(target) && state.handlers.keys().any(|name| held(name).is_some()) {
        // Docker may still need its restart for `--gpus`.
        if !as_default && !enable_cdi && target.engine.kind != Kind::Docker {
            return Ok(Progress::default());
        }
        if journal.set_up_by_site.insert(target.name.clone()) && !run.dry {
            journal.store(&toolkit)?;
        }
    }
    let name = "nvidia";
    let request = Request {
        handlers: vec![Handler {
            name: name.to_owned(),
            program: held(name).unwrap_or_else(|| format!("{PROGRAMS}/{RUNTIME}")),
        }],
        default: (as_default || register::inherits_default(&toolkit, target)?)
            .then(|| name.to_owned()),
        enable_cdi,
        ..Request::default()
    };
    register::add(&toolkit, target, &request, run)
}

/// Takes the package's runtime out of every engine's config, whoever put it there.
pub fn unregister(restarts: Restarts, run: Run<'_>) -> Result<()> {
    let toolkit = Toolkit::of_package();
    let mut journal = Journal::load(&toolkit)?;
    let mut problems = Vec::new();
    for target in uninstall::targets(&toolkit, &journal, restarts, Caller::Uninstall)? {
        match register::remove(&toolkit, &target, run) {
            Ok(needs) if needs.is_empty() => {}
            Ok(needs) => run.warn(format_args!(
                "{} has the GPU runtime until {}; then run `gpukit uninstall` again",
                target.name,
                needs.join(" and ")
            )),
            Err(problem) => problems.push(problem),
        }
    }
    if let Some(first) = problems.first() {
        let causes: Vec<_> = problems.iter().map(|problem| &*problem.cause).collect();
        return Err(Problem::new(causes.join("; "), &first.remedy));
    }
    if !run.dry {
        journal = Journal::load(&toolkit)?;
        journal.set_up_by_site.clear();
        journal.choices = Default::default();
        journal.store(&toolkit)?;
    }
    Ok(())
}

/// Undoes `gpukit install`, and prepares a placeholder for each program that is still needed.
///
/// What the site wrote is left alone: nothing tells a removal from the first half of a swap to
/// NVIDIA's packages, which that config will suit, and which overwrite the placeholders.
pub fn before_removal(run: Run<'_>) -> Result<()> {
    let toolkit = Toolkit::of_package();
    let _lock = toolkit.lock()?;
    // Without the journal every handler counts as the site's, and so gets a placeholder.
    let journal = Journal::load(&toolkit).inspect_err(|why| run.warn(&why.cause));
    let is_readable = journal.is_ok();
    let journal = journal.unwrap_or_default();
    let targets = uninstall::targets(
        &toolkit,
        &journal,
        Restarts::Harmless,
        Caller::PackageRemoval,
    )?;
    let mut needed = BTreeSet::from_iter(crate::in_use::runtimes()?);
    for target in &targets {
        if journal.knows(target) && !journal.set_up_by_site.contains(&target.name) {
            let needs = register::remove(&toolkit, target, run).inspect_err(|why| run.warn(why));
            needed.extend((needs != Ok(Vec::new())).then(|| RUNTIME.to_owned()));
        }
        match target.state() {
            Ok(state) => needed.extend(state.handlers.into_values().flatten()),
            Err(_) => needed.extend(programs_named_in(target.watched())?),
        }
    }
    needed.extend(programs_named_in(uninstall::files(OTHER_CONFIGS)?)?);
    retire_specs(run)?;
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
/// knows it for ours.
fn keep_unfinished_removals(toolkit: &Toolkit) -> Result<()> {
    let old = Journal::load(toolkit)?;
    let mut rest = Journal::default();
    let is_ours = |entry: &journal::Entry| !old.set_up_by_site.contains(&entry.target.name);
    rest.engines.extend(old.engines.into_iter().filter(is_ours));
    match rest.engines.is_empty() {
        true => atomic::remove(journal::path(toolkit))
            .map(drop)
            .remedy(NOT_WRITABLE),
        false => rest.store(toolkit),
    }
}

/// For files that cannot be parsed, or whose format is not ours to know.
fn programs_named_in(files: Vec<PathBuf>) -> Result<Vec<String>> {
    let mut programs = Vec::new();
    for path in files {
        let text = uninstall::text_of(&path)?;
        let words = text.split(['"', '\'']).filter(|word| !word.contains('\n'));
        programs.extend(words.map(str::to_owned));
    }
    Ok(programs)
}

/// The one that made the running containers, which may be a sandbox.
fn low_level_runtime() -> String {
    let loaded = Location::site().load();
    match LowLevel::find(&loaded) {
        Ok(found) => found.path.display().to_string(),
        Err(_) => (loaded.config.runtimes.into_iter().next()).unwrap_or_else(|| "runc".into()),
    }
}

/// Our specs call a hook command that NVIDIA's program lacks, so they cannot outlive the package.
fn retire_specs(run: Run<'_>) -> Result<()> {
    let hook = format!("{PROGRAMS}/{HOOK_NAME}");
    for spec in uninstall::specs()? {
        let text = uninstall::text_of(&spec)?;
        if !text.contains(&hook) || !text.contains(HOOK_COMMAND) {
            continue;
        }
        if !program::is_same(&spec, Path::new(NODE_SPEC)) {
            run.warn(format_args!(
                "{} needs gpukit's hook; remove it, or generate it again",
                spec.display()
            ));
        } else if let Err(error) = atomic::remove(&spec) {
            run.warn(error);
        }
    }
    Ok(())
}
