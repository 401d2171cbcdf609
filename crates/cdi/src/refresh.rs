//! Keeps the node's spec current for the agent and the refresh service, and never widens access.

use std::fmt;
use std::path::{Path, PathBuf};

use gpukit_config::Config;
use gpukit_linux::host::Host;
use gpukit_linux::{atomic, program};
use gpukit_model::cdi::NODE_SPEC;
use gpukit_model::inventory::Inventory;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::lookup;

use crate::existing::Existing;
use crate::format::Format;
use crate::header::{Header, Origin, Owner};
use crate::recipe::Recipe;
use crate::service_settings;
use crate::specs::Specs;
use crate::store::{is_in, lock, spec_directories, write_text};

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

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wrote(path) => write!(f, "wrote {}", path.display()),
            Self::Unchanged(path) => write!(f, "{} is unchanged", path.display()),
            Self::LeftAlone(path) => write!(
                f,
                "{} was narrowed or edited, so it is not renewed; `gpukit doctor` tells when it is stale",
                path.display()
            ),
            Self::YieldedTo(path) => write!(
                f,
                "there is no spec of every GPU, since it would override {}",
                path.display()
            ),
        }
    }
}

/// Keeps the default spec of every GPU current, for the agent. It does nothing in a container,
/// where the hook's path on the host is unknown, or if the refresh service has settings of its own.
pub fn node_spec(inventory: &Inventory) -> Result<Vec<Outcome>> {
    let roots = &inventory.driver.roots;
    if *roots != roots.clone().as_seen_here() || service_settings::exist()? {
        return Ok(Vec::new());
    }
    let effective = gpukit_config::effective(&Host::here());
    let refresh = Refresh {
        path: Path::new(NODE_SPEC),
        format: Format::Yaml,
        wanted: Origin::new(Recipe::default(), Owner::Gpukit),
        is_service: false,
        inventory,
        config: effective.intact()?,
    };
    refresh.run()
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
            // If the service's settings name devices, the administrator wants that spec in any case.
            if recipe.has_every_gpu() && (conflicts || !other.covers(recipe, self.inventory)) {
                outcomes.push(self.renew(&other)?);
                narrower = Some(other.path);
            }
        }

        if lookup::has_name(self.path).map_err(lookup::problem)? {
            let current =
                Existing::read(self.path).map_err(|problem| self.held_back_by(problem))?;
            if !self.owns(&current) {
                outcomes.push(self.renew(&current)?);
                return Ok(outcomes);
            }
        } else if let Some(broken) = specs.broken_of_kind(&recipe.kind) {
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

    /// Generates a spec again as its header says. A missing GPU stays in the header, so that it is
    /// listed again when it returns.
    fn renew(&self, old: &Existing) -> Result<Outcome> {
        let (Header::Intact(origin), Some(recipe)) =
            (&old.header, old.recipe(Some(self.inventory)))
        else {
            return Ok(Outcome::LeftAlone(old.path.clone()));
        };
        if !recipe.is_served_by(&self.inventory.driver) {
            return Ok(Outcome::LeftAlone(old.path.clone()));
        }
        let mut generator = recipe.generator(self.config)?;
        // The agent and the service may default to different hooks. Keeping the spec's hook stops
        // them from overwriting each other's spec for ever.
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
