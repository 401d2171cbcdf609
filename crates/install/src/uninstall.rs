//! Takes a toolkit off the node: first whatever names it, and its files last.

use std::path::{Path, PathBuf};

use gpukit_linux::atomic;
use gpukit_linux::file::{self, MIB};
use gpukit_model::config::Config;
use gpukit_model::{Problem, Remedy, Result};

use crate::engine::Kind;
use crate::journal::Journal;
use crate::service::Restart;
use crate::target::Target;
use crate::toolkit::{RUNTIME, Toolkit};
use crate::{NOT_WRITABLE, Run, register};

/// Where containerd notes the runtime of each running container.
const RUNTIMES_IN_USE: [&str; 4] = [
    "/run/containerd/io.containerd.runtime.v2.task/*/*/runtime",
    "/run/docker/containerd/daemon/io.containerd.runtime.v2.task/*/*/runtime",
    "/run/k3s/containerd/io.containerd.runtime.v2.task/*/*/runtime",
    "/var/snap/microk8s/common/run/containerd/io.containerd.runtime.v2.task/*/*/runtime",
];

/// Runs on the host. The programs stay for as long as an engine or a container needs them, and the
/// result tells whether they are gone.
pub fn uninstall(toolkit: &Toolkit, may_restart: bool, run: Run<'_>) -> Result<bool> {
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
    let journal = Journal::load(toolkit, run)?;
    let targets = targets(toolkit, &journal, may_restart);
    let (finders, edited): (Vec<_>, Vec<_>) =
        targets.iter().partition(|t| t.finds_runtimes_itself());
    finders
        .iter()
        .try_for_each(|target| check_not_default(toolkit, target))?;

    // One failure must not keep the others' configs from being put back.
    let (mut problems, mut needs) = (Vec::new(), Vec::new());
    for target in edited {
        match register::remove(toolkit, target, run) {
            Ok(true) => {}
            Ok(false) => needs.push(format!("{} has been restarted", target.name)),
            Err(problem) => problems.push(problem),
        }
    }
    // The links go last: they are how the next run finds a toolkit in an unusual folder.
    let (links, files): (Vec<_>, Vec<_>) = journal.files.iter().partition(|path| path.is_symlink());
    for path in files {
        problems.extend(remove_file(toolkit, path, run).err());
    }
    if let Some(first) = problems.first() {
        let causes: Vec<_> = problems.iter().map(|problem| &*problem.cause).collect();
        let cause = format!("{}; so the toolkit's programs stay", causes.join("; "));
        return Err(Problem::new(cause, &first.remedy));
    }
    let containers = (runtimes_in_use().iter())
        .filter(|runtime| toolkit.holds(runtime))
        .count();
    if containers > 0 {
        needs.push(format!(
            "the containers that it started have ended ({containers} now)"
        ));
    }
    let path = toolkit.path();
    if !needs.is_empty() {
        run.warn(format_args!(
            "{} stays until {}; then run `gpukit uninstall --root={}`",
            path.display(),
            needs.join(" and "),
            toolkit.folder.display()
        ));
        return Ok(false);
    }
    links
        .into_iter()
        .try_for_each(|link| remove_file(toolkit, link, run))?;
    if run.step(format_args!("remove {}", path.display())) {
        toolkit.unlink()?;
    }
    for spec in specs() {
        if !run.dry && mentions(toolkit, &spec) {
            run.warn(format_args!(
                "{} names the toolkit's hook; remove it, or generate it again",
                spec.display()
            ));
        }
    }
    // These drop their handlers only once they no longer find the programs.
    for target in finders.into_iter().filter(|target| names(toolkit, target)) {
        target.restart(target.serves_cri(), run)?;
    }
    if !run.dry {
        toolkit.remove()?;
    }
    Ok(true)
}

/// The engines that were configured, and any other that names the toolkit.
pub(crate) fn targets(toolkit: &Toolkit, journal: &Journal, may_restart: bool) -> Vec<Target> {
    let mut targets: Vec<_> = journal
        .engines
        .iter()
        .map(|entry| entry.target.clone())
        .collect();
    for found in Target::detect(Path::new("/")) {
        if names(toolkit, &found) && !targets.iter().any(|known| known.is_same(&found)) {
            targets.push(found);
        }
    }
    for target in &mut targets {
        // Docker reloads. That the installer was to signal containerd shows that it is supervised.
        let takes_a_signal =
            target.engine.kind == Kind::Docker || target.service.restart == Restart::Signal;
        target.service.restart = match may_restart {
            false => Restart::Later,
            true if takes_a_signal && target.instance().is_ok() => Restart::Signal,
            true => Restart::Auto,
        };
    }
    targets
}

/// A config that cannot be parsed may still be the one that the engine runs on.
fn names(toolkit: &Toolkit, target: &Target) -> bool {
    match target.state() {
        Ok(state) => state
            .handlers
            .values()
            .flatten()
            .any(|program| toolkit.holds(program)),
        Err(_) => target.watched().iter().any(|path| mentions(toolkit, path)),
    }
}

/// Whether a link's target, or a file's text, has a path into the toolkit.
fn mentions(toolkit: &Toolkit, path: &Path) -> bool {
    let text = match path.read_link() {
        Ok(target) if target.starts_with(toolkit.path()) => return true,
        _ => file::read_text(path, 64 * MIB).unwrap_or_default(),
    };
    match toolkit.is_packaged() {
        true => text.contains(RUNTIME),
        false => text.contains(&*toolkit.path().to_string_lossy()),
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
    if mentions(toolkit, path) && run.step(format_args!("remove {}", path.display())) {
        atomic::remove(path).remedy(NOT_WRITABLE)?;
    }
    Ok(())
}

pub(crate) fn files(pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    glob::glob(pattern).into_iter().flatten().flatten()
}

/// The files in the usual folders for CDI specs.
pub(crate) fn specs() -> impl Iterator<Item = PathBuf> {
    let folders = Config::default().spec_dirs.into_iter();
    let entries = folders.flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
    entries.map(|entry| entry.path())
}

/// The program of each running container. An engine stops and deletes it with that one.
pub(crate) fn runtimes_in_use() -> Vec<String> {
    let text = |path: PathBuf| file::read_text(path, MIB).unwrap_or_default();
    let tasks = RUNTIMES_IN_USE.into_iter().flat_map(files).map(text);
    let monitored = files("/proc/[0-9]*/cmdline").map(text).filter_map(|line| {
        let mut words = line.split('\0');
        words.next().filter(|name| name.ends_with("conmon"))?;
        words.find(|word| ["-r", "--runtime"].contains(word))?;
        words.next().map(str::to_owned)
    });
    let tasks = tasks.map(|runtime| runtime.trim().to_owned());
    tasks.chain(monitored).collect()
}
