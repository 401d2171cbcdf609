//! Keeps the node's spec current for the agent and the refresh service, and never widens access.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpukit_cdi::specs::{Format, Specs};
use gpukit_config::Config;
use gpukit_linux::lock::Lock;
use gpukit_linux::{Context, atomic, file, program};
use gpukit_model::inventory::Inventory;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::lookup;

use super::{Existing, Header, Origin, Owner, write_text};

const LOCK: &str = "/run/gpukit/cdi-specs.lock";
const LOCK_WAIT: Duration = Duration::from_secs(20);

pub struct Refresh<'a> {
    pub path: &'a Path,
    pub format: Format,
    /// What the spec is to hold, unless the administrator has arranged something else.
    pub wanted: Origin,
    pub is_service: bool,
    pub inventory: &'a Inventory,
    pub config: &'a Config,
}

/// What happened to a file, for the log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Wrote(PathBuf),
    Unchanged(PathBuf),
    /// It was narrowed or edited, and cannot be renewed.
    LeftAlone(PathBuf),
    /// The node's spec was removed or not written, because it would override this one.
    YieldedTo(PathBuf),
}

/// Keeps a refresh from replacing a spec that a command writes after the refresh has judged the
/// old one. A user who may not take the lock may not write the node's specs either.
pub fn lock() -> Result<Option<Lock>> {
    let made = atomic::create_directories(Path::new(LOCK).with_file_name(""));
    match made.and_then(|()| Lock::acquire(LOCK, Instant::now() + LOCK_WAIT)) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Err(Problem::new(
            error,
            "wait for the other `cdi generate` or the agent, or stop it",
        )),
        lock => Ok(lock.ok()),
    }
}

/// Those that the engines read by default, and those that the runtime reads.
fn spec_directories(config: &Config) -> Vec<PathBuf> {
    let mut directories = Config::default().spec_dirs;
    directories.retain(|usual| !config.spec_dirs.contains(usual));
    [directories, config.spec_dirs.clone()].concat()
}

pub fn is_in_spec_directory(path: &Path, config: &Config) -> bool {
    spec_directories(config)
        .iter()
        .any(|directory| is_in(path, directory))
}

fn is_in(path: &Path, directory: &Path) -> bool {
    (path.parent()).is_some_and(|parent| parent == directory || program::is_same(parent, directory))
}

impl Refresh<'_> {
    pub fn run(&self) -> Result<Vec<Outcome>> {
        let _lock = lock()?;
        let (mut outcomes, recipe) = (Vec::new(), &self.wanted.recipe);
        let specs = Specs::load(&spec_directories(self.config), &[&recipe.kind]);
        let mut narrower = None;
        for file in specs.of_kind(&recipe.kind) {
            if program::is_same(&file.path, self.path) {
                continue;
            }
            let other = Existing::read(&file.path)?;
            // Engines refuse a name that is in two files of one directory.
            let conflicts = (self.path.parent()).is_some_and(|ours| is_in(&other.path, ours));
            // Devices that the service's settings name are the administrator's choice too.
            if recipe.has_every_gpu() && (conflicts || !other.covers(recipe, self.inventory)) {
                outcomes.push(self.renew(&other)?);
                narrower = Some(other.path);
            }
        }

        let exists = file::optional(self.path.symlink_metadata().cannot("look at", self.path));
        if exists.map_err(lookup::problem)?.is_some() {
            let current =
                Existing::read(self.path).map_err(|problem| self.held_back_by(problem))?;
            if !self.owns(&current) {
                outcomes.push(self.renew(&current)?);
                return Ok(outcomes);
            }
        } else if let Some(broken) = specs
            .broken
            .iter()
            .find(|file| file.may_be_of(&recipe.kind))
        {
            return Err(self.held_back_by(broken.problem.clone()));
        }
        outcomes.push(match narrower {
            Some(other) => {
                atomic::remove(self.path).remedy("run as root")?;
                Outcome::YieldedTo(other)
            }
            None => {
                let spec = recipe.generator(self.config)?.gpus(self.inventory)?;
                write(self.path, &self.wanted.render(&spec, self.format)?)?
            }
        });
        Ok(outcomes)
    }

    /// A spec that cannot be read may have been a narrow one.
    fn held_back_by(&self, problem: Problem) -> Problem {
        problem.within(format_args!("{} is not renewed", self.path.display()))
    }

    fn owns(&self, current: &Existing) -> bool {
        match &current.header {
            Header::Intact(origin) => match origin.owner {
                Owner::Gpukit => true,
                Owner::Service => self.is_service,
                Owner::Administrator => false,
            },
            // JSON has no header. The service's settings name this file, so it is the service's.
            Header::Absent if self.is_service && self.format == Format::Json => true,
            Header::Absent | Header::Foreign => {
                current.spec.kind == self.wanted.recipe.kind
                    && current.covers(&self.wanted.recipe, self.inventory)
            }
        }
    }

    /// Generates a spec again as its header says. The header keeps naming a GPU that is away, so
    /// that it returns to the spec.
    fn renew(&self, old: &Existing) -> Result<Outcome> {
        let (Header::Intact(origin), Some(recipe)) =
            (&old.header, old.recipe(Some(self.inventory)))
        else {
            return Ok(Outcome::LeftAlone(old.path.clone()));
        };
        if !recipe.is_served_by(&self.inventory.driver.roots) {
            return Ok(Outcome::LeftAlone(old.path.clone()));
        }
        let mut generator = recipe.generator(self.config)?;
        // The agent and the service may each have a hook of their own, and must not take turns.
        let mut hooks = old.spec.container_edits.hooks.iter();
        if let Some(hook) = hooks.find(|hook| program::is_executable(&hook.path)) {
            generator.hook.clone_from(&hook.path);
        }
        let spec = generator.gpus(self.inventory)?;
        write(&old.path, &origin.render(&spec, Format::Yaml)?)
    }
}

fn write(path: &Path, text: &str) -> Result<Outcome> {
    Ok(match write_text(path, text)? {
        true => Outcome::Wrote(path.to_owned()),
        false => Outcome::Unchanged(path.to_owned()),
    })
}
