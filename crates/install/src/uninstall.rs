//! Takes a toolkit off the node: first whatever names it, and its files last.

use std::path::Path;

use gpukit_linux::host::Host;
use gpukit_linux::{atomic, program};
use gpukit_model::cdi::NODE_SPEC;
use gpukit_model::text::quoted;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use tracing::{info, warn};

use crate::engine::Kind;
use crate::journal::{Entry, Journal};
use crate::search::{specs, text_of};
use crate::service::docker_users::{self, Container};
use crate::service::pending;
use crate::target::{Caller, Restart, Target, has_docker_desktop};
use crate::toolkit::{HOOK, RUNTIME, Toolkit};
use crate::{LINK_DIRECTORY, NOT_WRITABLE, Run, in_use, node_spec, units, unregister};

/// Which restarts the administrator allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Restarts {
    None,
    /// Those that stop no container.
    Harmless,
    Any,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Uninstalled {
    Fully,
    /// An engine or a container still needs the programs, and a warning has said which.
    Partly,
    /// The package's programs were taken out of the engines' configs, and stay.
    FromEngines,
    NothingFound,
}

/// Runs on the host.
pub fn uninstall(toolkit: &Toolkit, restarts: Restarts, run: Run) -> Result<Uninstalled> {
    if !toolkit.has_traces() {
        return Ok(Uninstalled::NothingFound);
    }
    let _locks = toolkit.lock_exclusively(run)?;
    if toolkit.is_packaged() {
        return unregister_package(toolkit, restarts, run).map(|()| Uninstalled::FromEngines);
    }
    toolkit.check_format()?;
    // After a rollback to another installer's toolkit, the engines use that one.
    if toolkit.is_foreign() {
        let (state, path) = (toolkit.state(), toolkit.path());
        info!("note: {} is another installer's, and stays", path.display());
        units::remove(toolkit, run)?;
        if run.step(format_args!("remove {}", state.display())) {
            toolkit.remove()?;
        }
        return Ok(Uninstalled::Fully);
    }
    let journal = Journal::load(toolkit)?;
    let targets = targets(toolkit, &journal, restarts, Caller::Uninstall)?;
    let (mut finders, mut edited) = (Vec::new(), Vec::new());
    for target in &targets {
        if target.finds_runtimes_itself()? {
            check_not_default(toolkit, target)?;
            finders.push(target);
        }
        if !target.has_nothing_to_edit()? {
            edited.push(target);
        }
    }

    // One failure must not keep the others' configs from being put back.
    let (mut problems, mut needs) = (Vec::new(), Vec::new());
    for target in edited {
        match unregister::remove(toolkit, target, run) {
            Ok(conditions) => needs.extend(conditions),
            Err(problem) => problems.push(problem),
        }
    }
    // The links go last: they are how the next run finds a toolkit in an unusual directory.
    let (links, files): (Vec<_>, Vec<_>) = journal.files.iter().partition(|path| path.is_symlink());
    for path in files.into_iter().filter(|path| !units::holds(path)) {
        problems.extend(remove_file(toolkit, path, run).err());
    }
    fail_with_all(problems, "; so the toolkit's programs stay")?;
    let containers = (in_use::runtimes()?.iter())
        .filter(|runtime| toolkit.holds(runtime))
        .count();
    if containers > 0 {
        needs.push(format!(
            "the containers that it started have ended ({containers} now)"
        ));
    }
    needs.extend(users_of_the_hook(toolkit, &targets)?);
    let mut left_behind = Vec::new();
    for spec in specs()? {
        if mentions(toolkit, &spec)? && !journal.files.contains(&spec) {
            left_behind.push(spec);
        }
    }
    let is_removable = node_spec::is_removable(toolkit)?;
    left_behind.retain(|spec| !is_removable || !program::is_same(spec, NODE_SPEC.as_ref()));
    // Where the earlier spec is put back, containers start from that one.
    let is_needed = is_removable && !node_spec::has_predecessor();
    if is_needed || !left_behind.is_empty() {
        needs.extend(users_of_specs(toolkit, &targets)?);
    }
    let path = toolkit.path();
    if !needs.is_empty() {
        warn!(
            "{} stays until {}; then run `gpukit uninstall --root={}`",
            path.display(),
            needs.join(", and until "),
            quoted(&toolkit.directory)
        );
        return Ok(Uninstalled::Partly);
    }
    let mut to_restart = Vec::new();
    for target in finders {
        to_restart.extend(names(toolkit, target)?.then_some(target));
    }
    // The units go first, since they would write the spec again.
    let had_units = units::remove(toolkit, run)?;
    node_spec::remove(toolkit, run)?;
    links
        .into_iter()
        .try_for_each(|link| remove_file(toolkit, link, run))?;
    if run.step(format_args!("remove {}", path.display())) {
        toolkit.unlink()?;
    }
    if had_units {
        units::hand_back(run)?;
    }
    for spec in left_behind {
        warn!(
            "{} names the toolkit's hook; remove it, or generate it again with the toolkit that follows",
            spec.display()
        );
    }
    // These drop their handlers only once they no longer find the programs.
    for target in to_restart {
        target.restart(target.serves_cri(), run)?;
    }
    if !run.dry {
        toolkit.remove()?;
    }
    Ok(Uninstalled::Fully)
}

/// Takes the package's runtime out of every engine's config, whoever put it there.
fn unregister_package(toolkit: &Toolkit, restarts: Restarts, run: Run) -> Result<()> {
    let mut problems = Vec::new();
    for target in targets(
        toolkit,
        &Journal::load(toolkit)?,
        restarts,
        Caller::Uninstall,
    )? {
        match unregister::remove(toolkit, &target, run) {
            Ok(needs) if needs.is_empty() => {}
            Ok(needs) => warn!(
                "{} has the GPU runtime until {}; then run `gpukit uninstall` again",
                target.name,
                needs.join(" and ")
            ),
            Err(problem) => problems.push(problem),
        }
    }
    fail_with_all(problems, "")?;
    if Journal::load(toolkit)?.choices.enable_agent {
        units::disable_agent(run)?;
    }
    Journal::update(toolkit, run, |journal| {
        journal.preconfigured.clear();
        journal.choices = Default::default();
        true
    })
}

/// One error with every cause, and the first one's remedy.
fn fail_with_all(problems: Vec<Problem>, consequence: &str) -> Result<()> {
    let causes: Vec<_> = problems.iter().map(|problem| &*problem.cause).collect();
    let cause = causes.join("; ") + consequence;
    (problems.into_iter().next()).map_or(Ok(()), |first| Err(Problem { cause, ..first }))
}

/// Docker runs the hook at each start of a container that was created with `--gpus`.
fn users_of_the_hook(toolkit: &Toolkit, targets: &[Target]) -> Result<Option<String>> {
    let is_ours = |hook: &Path| program::is_same(hook, &toolkit.path().join(HOOK));
    let link = Path::new(LINK_DIRECTORY).join(HOOK);
    if !is_ours(&link) || !program::find_all(HOOK).all(|hook| is_ours(&hook)) {
        return Ok(None);
    }
    let names = docker_containers(targets, |one| one.requests_gpus)?;
    Ok(until_removed(&names, "--gpus"))
}

/// An engine reads the spec again at each start of a container, and runs the hook that it names.
fn users_of_specs(toolkit: &Toolkit, targets: &[Target]) -> Result<Option<String>> {
    let mut names = docker_containers(targets, |one| one.requests_cdi_devices)?;
    // The second list includes Docker's running containers, which must not be named twice.
    if names.is_empty() {
        names = in_use::users_of_the_cdi_hook(toolkit)?;
    }
    Ok(until_removed(&names, "CDI devices"))
}

fn docker_containers(targets: &[Target], is_user: fn(&Container) -> bool) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for docker in (targets.iter()).filter(|target| target.engine.kind == Kind::Docker) {
        let users = docker_users::containers(docker)?
            .into_iter()
            .filter(is_user);
        names.extend(users.map(|one| one.name));
    }
    Ok(names)
}

fn until_removed(names: &[String], feature: &str) -> Option<String> {
    let users = pending::containers(names);
    (!names.is_empty()).then(|| format!("you have removed {users}, made with {feature}"))
}

/// The engines that were configured, and any other that names the toolkit.
pub(crate) fn targets(
    toolkit: &Toolkit,
    journal: &Journal,
    restarts: Restarts,
    caller: Caller,
) -> Result<Vec<Target>> {
    let mut targets: Vec<_> = journal
        .engines
        .iter()
        .map(|entry| entry.target.clone())
        .collect();
    for found in Target::detect_all(&Host::here())? {
        if !targets.iter().any(|known| known.is_same(&found)) && names(toolkit, &found)? {
            targets.push(found);
        }
    }
    for target in &mut targets {
        // Docker reloads on a signal. A containerd that the installer signalled must have a supervisor.
        let takes_a_signal =
            target.engine.kind == Kind::Docker || target.service.restart == Restart::Signal;
        target.service.restart = match restarts {
            Restarts::None => Restart::Later,
            // Docker Desktop may have taken the socket over since the install.
            _ if target.engine.kind == Kind::Docker && has_docker_desktop(&Host::here()) => {
                Restart::Later
            }
            _ if takes_a_signal && target.instance().is_ok() => Restart::Signal,
            _ => Restart::Auto,
        };
        target.service.may_stop_containers = restarts == Restarts::Any;
        target.service.caller = caller;
    }
    Ok(targets)
}

/// A config that cannot be parsed may still be the one that the engine runs on.
fn names(toolkit: &Toolkit, target: &Target) -> Result<bool> {
    if let Ok(state) = target.state() {
        return Ok(state.programs().any(|program| toolkit.holds(program)));
    }
    let paths = target.watched();
    (paths.iter()).try_fold(false, |named, path| Ok(named || mentions(toolkit, path)?))
}

/// Whether a link's target, or a file's text, has a path into the toolkit.
fn mentions(toolkit: &Toolkit, path: &Path) -> Result<bool> {
    let text = match path.read_link() {
        Ok(target) if target.starts_with(toolkit.path()) => return Ok(true),
        _ => text_of(path)?,
    };
    Ok(match toolkit.is_packaged() {
        true => text.contains(RUNTIME),
        false => text.contains(&*toolkit.path().to_string_lossy()),
    })
}

fn check_not_default(toolkit: &Toolkit, target: &Target) -> Result<()> {
    // A default that our drop-in sets goes with the drop-in.
    let is_ours = |entry: Entry| entry.request.default.is_some();
    if target.uses_only_its_drop_in()? && Journal::load(toolkit)?.take(target).is_some_and(is_ours)
    {
        return Ok(());
    }
    if (target.state()?.default_program()).is_some_and(|program| toolkit.holds(program)) {
        let name = &target.name;
        return Err(Problem::new(
            format!(
                "the toolkit is the default runtime of {name}, which would not start without it"
            ),
            format!("take default-runtime out of {name}'s options, restart it, and run this again"),
        )
        .with_kind(ErrorKind::Busy));
    }
    Ok(())
}

/// Removes a link, hook file or CDI spec, unless it no longer refers to the toolkit.
fn remove_file(toolkit: &Toolkit, path: &Path, run: Run) -> Result<()> {
    if mentions(toolkit, path)? && run.step(format_args!("remove {}", path.display())) {
        atomic::remove(path).remedy(NOT_WRITABLE)?;
    }
    Ok(())
}
