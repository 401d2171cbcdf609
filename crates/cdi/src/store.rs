//! Writes specs into the directories that engines read.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpukit_config::Config;
use gpukit_linux::lock::{Holder, Lock};
use gpukit_linux::{atomic, program};
use gpukit_model::cdi::{DYNAMIC_DIRECTORY, Spec};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::devices::is_gpu_node;

use crate::format::Format;
use crate::recipe::Recipe;
use crate::specs::Specs;

const LOCK: &str = "/run/gpukit/cdi-specs.lock";
const LOCK_WAIT: Duration = Duration::from_secs(20);

/// Writes the spec unless the file holds it already, and tells whether it did.
pub fn write(path: &Path, spec: &Spec, format: Format) -> Result<bool> {
    write_text(path, &format.render(spec)?)
}

pub(crate) fn write_text(path: &Path, text: &str) -> Result<bool> {
    atomic::write(path, text.as_bytes(), 0o644)
        .remedy("run as root, check that the disk has space, or choose another place for the spec")
}

/// A refresh reads a spec, decides and then writes. The lock keeps a command from writing in
/// between. A user who may not take it cannot write the node's specs either, and gets `None`.
pub(crate) fn lock() -> Result<Option<Lock>> {
    let made = atomic::create_directories(Path::new(LOCK).with_file_name(""));
    match made.and_then(|()| Lock::acquire(LOCK, Instant::now() + LOCK_WAIT)) {
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            let remedy = "wait for the other `cdi generate` or the agent, or stop it";
            Err(Problem::io(&error, Holder::remedy(LOCK, remedy)))
        }
        lock => Ok(lock.ok()),
    }
}

/// The directories that the engines read by default, and those that the runtime reads.
pub(crate) fn spec_directories(config: &Config) -> Vec<PathBuf> {
    let mut directories = Config::default().spec_dirs;
    directories.retain(|usual| !config.spec_dirs.contains(usual));
    [directories, config.spec_dirs.clone()].concat()
}

pub fn is_in_spec_directory(path: &Path, config: &Config) -> bool {
    let directories = spec_directories(config);
    directories.iter().any(|directory| is_in(path, directory))
}

pub(crate) fn is_in(path: &Path, directory: &Path) -> bool {
    (path.parent()).is_some_and(|parent| parent == directory || program::is_same(parent, directory))
}

#[derive(Debug)]
pub struct Published {
    pub changed: bool,
    /// Where the engines will not do what the administrator probably expects.
    pub warnings: Vec<String>,
}

/// Writes `text`, the rendered `spec`, to a file that an administrator has named. Unlike a refresh
/// it may widen access, and then warns. A spec that gpukit did not generate has no `recipe`.
pub fn publish(path: &Path, text: &str, spec: &Spec, recipe: Option<&Recipe>) -> Result<Published> {
    let (engines, kind) = (Config::default(), &spec.kind);
    let is_read_by_engines = is_in_spec_directory(path, &engines);
    let _lock = is_read_by_engines.then(lock).transpose()?;
    let load = || is_read_by_engines.then(|| Specs::load(&engines.spec_dirs, &[kind]));
    let (before, changed, after) = (load(), write_text(path, text)?, load());

    let mut warnings = Vec::new();
    if Format::of(path).is_none() {
        warnings.push("engines read only specs whose names end in .yaml or .json".to_owned());
    } else if let Some((before, after)) = before.zip(after) {
        warnings.extend(why_overridden(&after, path, spec));
        if recipe.is_some_and(|recipe| recipe.mode.is_none() && !recipe.has_every_gpu())
            && is_in(path, Path::new(DYNAMIC_DIRECTORY))
        {
            warnings.push(format!(
                "a reboot empties {DYNAMIC_DIRECTORY}; to keep this choice of devices, write the \
                 spec to /etc/cdi"
            ));
        }
        if let Some((old, file)) = gpus_of_all(&before, kind)
            && gpus_of_all(&after, kind).is_some_and(|(new, _)| !new.is_subset(&old))
        {
            warnings.push(format!(
                "{kind}=all now gives GPUs that {} left out; to keep them out, run this again \
                 with --device-id",
                file.display()
            ));
        }
    }
    Ok(Published { changed, warnings })
}

/// The GPU device nodes that `all` gives, and the file that defines it.
fn gpus_of_all<'a>(specs: &'a Specs, kind: &str) -> Option<(BTreeSet<&'a Path>, &'a Path)> {
    let (file, all) = specs.find(&format!("{kind}=all")).ok()?;
    let nodes = all.container_edits.node_paths();
    Some((nodes.filter(|path| is_gpu_node(path)).collect(), &file.path))
}

fn why_overridden(specs: &Specs, path: &Path, spec: &Spec) -> Option<String> {
    spec.devices.iter().find_map(|device| {
        match specs.find(&format!("{}={}", spec.kind, device.name)) {
            Ok((file, _)) if program::is_same(&file.path, path) => None,
            Ok((file, _)) => Some(format!("{} overrides this spec", file.path.display())),
            Err(conflict) => Some(conflict.to_string()),
        }
    })
}
