//! Takes a toolkit off the node: first whatever names it, and its files last.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gpukit_config::Config;
use gpukit_linux::file::{self, MIB};
use gpukit_linux::host::Host;
use gpukit_linux::{atomic, program};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::kernel;

use crate::engine::Kind;
use crate::journal::Journal;
use crate::service::{Caller, Restart, docker_users, pending};
use crate::target::Target;
use crate::toolkit::{HOOK, RUNTIME, Toolkit};
use crate::{NOT_WRITABLE, Run, UNREADABLE, in_use, links, register};

/// Which restarts the administrator allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Restarts {
    None,
    /// Those that stop no container.
    Harmless,
    Any,
}

/// Runs on the host. The programs stay for as long as an engine or a container needs them, and the
/// result tells whether they are gone.
pub fn uninstall(toolkit: &Toolkit, restarts: Restarts, run: Run<'_>) -> Result<bool> {
    // After a rollback to it, the engines are that toolkit's too.
    if toolkit.is_foreign() {
        let (state, path) = (toolkit.state(), toolkit.path());
        run.say(format_args!(
            "note: {} is another installer's, and stays",
            path.display()
        ));
        if run.step(format_args!("remove {}", state.display())) {
            toolkit.remove()?;
        }
        return Ok(true);
    }
    let journal = Journal::load(toolkit)?;
    let targets = targets(toolkit, &journal, restarts, Caller::Uninstall)?;
    let (mut finders, mut edited) = (Vec::new(), Vec::new());
    for target in &targets {
        if target.finds_runtimes_itself()? {
            check_not_default(toolkit, target)?;
            finders.push(target);
        } else {
            edited.push(target);
        }
    }

    // One failure must not keep the others' configs from being put back.
    let (mut problems, mut needs) = (Vec::new(), Vec::new());
    for target in edited {
        match register::remove(toolkit, target, run) {
            Ok(conditions) => needs.extend(conditions),
            Err(problem) => problems.push(problem),
        }
    }
    // The links go last: they are how the next run finds a toolkit in an unusual directory.
    let (links, files): (Vec<_>, Vec<_>) = journal.files.iter().partition(|path| path.is_symlink());
    for path in files {
        problems.extend(remove_file(toolkit, path, run).err());
    }
    if let Some(first) = problems.first() {
        let causes: Vec<_> = problems.iter().map(|problem| &*problem.cause).collect();
        let cause = format!("{}; so the toolkit's programs stay", causes.join("; "));
        return Err(Problem::new(cause, &first.remedy));
    }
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
    if !left_behind.is_empty() {
        needs.extend(users_of_specs(toolkit, &targets)?);
    }
    let path = toolkit.path();
    if !needs.is_empty() {
        run.warn(format_args!(
            "{} stays until {}; then run `gpukit uninstall --root={}`",
            path.display(),
            needs.join(" and "),
            toolkit.directory.display()
        ));
        return Ok(false);
    }
    let mut to_restart = Vec::new();
    for target in finders {
        to_restart.extend(names(toolkit, target)?.then_some(target));
    }
    links
        .into_iter()
        .try_for_each(|link| remove_file(toolkit, link, run))?;
    if run.step(format_args!("remove {}", path.display())) {
        toolkit.unlink()?;
    }
    for spec in left_behind {
        run.warn(format_args!(
            "{} names the toolkit's hook; remove it, or generate it again with the toolkit that follows",
            spec.display()
        ));
    }
    // These drop their handlers only once they no longer find the programs.
    for target in to_restart {
        target.restart(target.serves_cri(), run)?;
    }
    if !run.dry {
        toolkit.remove()?;
    }
    Ok(true)
}

/// Docker runs the hook at each start of a container that was created with `--gpus`.
fn users_of_the_hook(toolkit: &Toolkit, targets: &[Target]) -> Result<Option<String>> {
    let link = Path::new(links::DIRECTORY).join(HOOK);
    let is_ours = |hook: &Path| program::is_same(hook, &toolkit.path().join(HOOK));
    let docker = (targets.iter()).find(|target| target.engine.kind == Kind::Docker);
    let is_the_only_hook = is_ours(&link) && program::find_all(HOOK).all(|hook| is_ours(&hook));
    let Some(docker) = docker.filter(|_| is_the_only_hook) else {
        return Ok(None);
    };
    let containers = docker_users::containers(docker)?.into_iter();
    let names: Vec<_> = containers
        .filter(|one| one.requests_gpus)
        .map(|one| one.name)
        .collect();
    let users = pending::containers(&names);
    Ok((!names.is_empty()).then(|| format!("you have removed {users}, made with --gpus")))
}

/// An engine reads the spec again at each start of a container, and runs the hook that it names.
fn users_of_specs(toolkit: &Toolkit, targets: &[Target]) -> Result<Option<String>> {
    let mut names = Vec::new();
    for docker in (targets.iter()).filter(|target| target.engine.kind == Kind::Docker) {
        let containers = docker_users::containers(docker)?.into_iter();
        names.extend(
            containers
                .filter(|one| one.requests_cdi_devices)
                .map(|one| one.name),
        );
    }
    // Docker's running containers are among these too, so they are listed only once it has none.
    if names.is_empty() {
        names = in_use::users_of_the_cdi_hook(toolkit)?;
    }
    let users = pending::containers(&names);
    Ok((!names.is_empty()).then(|| format!("you have removed {users}, made with CDI devices")))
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
        // Docker reloads. That the installer was to signal containerd shows that it is supervised.
        let takes_a_signal =
            target.engine.kind == Kind::Docker || target.service.restart == Restart::Signal;
        target.service.restart = match restarts {
            Restarts::None => Restart::Later,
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
        let mut programs = state.handlers.values().flatten();
        return Ok(programs.any(|program| toolkit.holds(program)));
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

/// For searching. It is empty where there is no regular file, or one too large to be a config.
pub(crate) fn text_of(path: &Path) -> Result<String> {
    use ErrorKind::{FileTooLarge, InvalidInput, IsADirectory, NotADirectory, NotFound};
    match file::read(path, 64 * MIB) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) => match error.kind() {
            NotFound | NotADirectory | IsADirectory | InvalidInput | FileTooLarge => {
                Ok(String::new())
            }
            _ => Err(Problem::new(error, UNREADABLE)),
        },
    }
}

fn check_not_default(toolkit: &Toolkit, target: &Target) -> Result<()> {
    let state = target.state()?;
    let program = state
        .default
        .and_then(|name| state.handlers.get(&name)?.clone());
    if program.is_some_and(|program| toolkit.holds(&program)) {
        let name = &target.name;
        return Err(Problem::new(
            format!(
                "the toolkit is the default runtime of {name}, which would not start without it"
            ),
            format!("take default-runtime out of {name}'s options, restart it, and run this again"),
        ));
    }
    Ok(())
}

/// Removes a link, hook file or CDI spec, unless it has since become another's.
fn remove_file(toolkit: &Toolkit, path: &Path, run: Run<'_>) -> Result<()> {
    if mentions(toolkit, path)? && run.step(format_args!("remove {}", path.display())) {
        atomic::remove(path).remedy(NOT_WRITABLE)?;
    }
    Ok(())
}

pub(crate) fn files(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<PathBuf>> {
    let matches = patterns
        .into_iter()
        .flat_map(|pattern| glob::glob(pattern.as_ref()))
        .flatten();
    // A container's directory goes when the container ends.
    let has_gone = |error: &glob::GlobError| error.error().kind() == ErrorKind::NotFound;
    let present = matches.filter(|found| !found.as_ref().is_err_and(has_gone));
    present.collect::<Result<_, _>>().remedy(UNREADABLE)
}

/// The files in the usual directories for CDI specs.
pub(crate) fn specs() -> Result<Vec<PathBuf>> {
    let mut specs = Vec::new();
    for directory in Config::default().spec_dirs {
        specs.extend(kernel::list(directory).remedy(UNREADABLE)?);
    }
    Ok(specs)
}
