//! Starts a real container through each of the node's routes, and judges what it sees.

mod bare;
mod container;
mod engines;
pub mod own_files;
pub mod probe;
mod verdict;

use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use gpukit_config::Mode;
use gpukit_config::low_level::LowLevel;
use gpukit_grant::cache;
use gpukit_health::cordons::Cordons;
use gpukit_holders::{DeviceHolders, Overview};
use gpukit_linux::{file, program};
use gpukit_model::beneath;
use gpukit_model::cdi::{GPU_KIND, LIVE_KIND};
use gpukit_model::inventory::Inventory;
use gpukit_model::select::Device;

use self::container::Container;
use self::probe::{Answer, Question};
use self::verdict::Expected;
use crate::checks::cdi;
use crate::facts::{Facts, gpu_nodes};
use crate::report::Finding;
use crate::routes::{Client, Way};
use crate::setup::Manager;

/// CUDA alone takes seconds to start on a GPU that sleeps.
const TIMEOUT: Duration = Duration::from_secs(60);
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(20);

/// One container to start.
struct Trial<'a> {
    facts: &'a Facts,
    inventory: &'a Inventory,
    /// The UUIDs of the sound devices that a container would be refused.
    withheld: &'a [String],
    /// What the container asks, as a user would name it.
    asked: String,
    client: &'a Client,
    way: &'a Way,
}

pub(crate) fn run(facts: &Facts) -> Vec<Finding> {
    attempt(facts).unwrap_or_else(|finding| vec![finding])
}

fn attempt(facts: &Facts) -> Result<Vec<Finding>, Finding> {
    let setup = facts.setup();
    if !setup.host.is_here() || !rustix::process::geteuid().is_root() {
        let skipped = Finding::skip("only root on the host can start a container");
        return Err(skipped.remedy(match setup.manager {
            Manager::Chart => "start a pod that requests nvidia.com/gpu instead",
            _ => "run `sudo gpukit doctor --smoke` there",
        }));
    }
    if facts.gpus().is_ok_and(|gpus| gpus.timed_out) {
        return Err(Finding::skip("a container would hang as NVML does"));
    }
    let runtime = setup.runtime.as_deref().ok_or_else(|| {
        Finding::fail(
            "there is no GPU runtime",
            "put gpukit-runtime beside gpukit",
        )
    })?;
    // As at any start, this loads modules and makes nodes if they are missing.
    let inventory = &cache::load(&setup.config.config.driver)
        .map_err(|unavailable| Finding::of(true, &unavailable.problem))?
        .inventory;
    remove_leftovers(facts, runtime);
    let withheld = &withheld(facts);

    let directly = Way::Runtime {
        handler: String::new(),
        program: runtime.to_owned(),
    };
    let trial = |asked, client, way| Trial {
        facts,
        inventory,
        withheld,
        asked,
        client,
        way,
    };
    let mut trials = vec![trial(
        runtime.display().to_string(),
        &Client::None,
        &directly,
    )];
    for route in facts.routes() {
        // A route that is known to give no GPU has its finding already.
        let Ok(way) = &route.way else { continue };
        let asked = match route.client {
            Client::None => format!("as {} does, but with no engine,", route.name),
            _ => format!("by {}", route.name),
        };
        trials.push(trial(asked, &route.client, way));
    }
    let run = |trial: &Trial<'_>| trial.run().unwrap_or_else(|finding| finding);
    Ok(trials.iter().map(run).collect())
}

/// If that cannot be told, the container's own error says why.
fn withheld(facts: &Facts) -> Vec<String> {
    let config = &facts.setup().config.config;
    if config.exclusive_gpus {
        let rows = Overview::read(&config.driver)
            .into_iter()
            .flat_map(|overview| overview.devices);
        let taken = rows.filter(|row| {
            row.cordon.is_some() || row.holders.as_ref().is_some_and(DeviceHolders::is_held)
        });
        return taken.map(|row| row.device.uuid).collect();
    }
    let (Ok(gpus), Ok(cordons)) = (facts.gpus(), Cordons::read()) else {
        return Vec::new();
    };
    let devices = gpus.snapshot.devices.iter();
    let cordoned = devices.filter(|device| cordons.of(device, &gpus.snapshot).is_some());
    cordoned.map(|device| device.uuid.clone()).collect()
}

fn remove_leftovers(facts: &Facts, runtime: &Path) {
    for id in container::leftovers() {
        bare::remove(runtime, &id);
        (facts.routes().iter()).for_each(|route| engines::remove(&route.client, &id));
        // What cannot be removed is in the way only of a process with the same id.
        let _ = std::fs::remove_dir_all(container::directory_of(&id));
    }
}

impl<'a> Trial<'a> {
    fn run(&self) -> Result<Finding, Finding> {
        let (device, name) = self.choose()?;
        let own = device.mig.iter().flat_map(|mig| &mig.nodes);
        let mut granted: Vec<_> = [&device.gpu.node].into_iter().chain(own).cloned().collect();
        let is_own = |node| granted.contains(node) || device.gpu.other_nodes.contains(node);
        let others = gpu_nodes(self.inventory).filter(|node| !is_own(node));
        let withheld = others.cloned().collect();
        let control = self.inventory.driver.control_nodes.iter();
        granted.extend(
            control
                .filter(|node| !node.path.ends_with("nvidia-modeset"))
                .cloned(),
        );
        let has_nvml = self.inventory.driver.nvml.is_some();
        let question = Question {
            granted,
            withheld,
            has_nvml,
        };
        let given = self.inventory.gpus.iter();
        let given = given.filter(|gpu| *gpu == device.gpu || !self.inventory.can_confine());

        let container = match self.inventory.can_confine() {
            true => format!(
                "a container that asked {} for GPU {}",
                self.asked,
                device.index()
            ),
            false => format!("a container that asked {} for all GPUs", self.asked),
        };
        let answer = self.ask(&name, &question).map_err(|error| {
            // Our own programs' errors end in their remedy.
            let (error, general) = (
                error.to_string(),
                "look the message up in docs/troubleshooting.md, or in the engine's manual",
            );
            let (cause, remedy) = error.rsplit_once(". To fix: ").unwrap_or((&error, general));
            Finding::fail(format!("{container} did not run: {cause}"), remedy)
        })?;
        let dev_root = &self.inventory.driver.roots.dev_root;
        let on_host =
            (question.granted.iter()).map(|node| probe::open(&beneath(dev_root, &node.path)));
        let expected = Expected {
            container,
            uuids: given.map(|gpu| &*gpu.uuid).collect(),
            on_host: on_host.collect(),
            question: &question,
        };
        Ok(verdict::judge(&expected, &answer))
    }

    /// A device, and the name to ask for it by. The last is tried first, since a route that ignored
    /// the request would likeliest give the first.
    fn choose(&self) -> Result<(Device<'a>, String), Finding> {
        let (facts, config) = (self.facts, &self.facts.setup().config.config);
        let is_unhealthy = |device: &Device<'_>| {
            facts.gpus().is_ok_and(|gpus| {
                gpus.snapshot.device(device.uuid()).is_some()
                    && !gpus.snapshot.is_usable(device.uuid())
            })
        };
        let mut devices = Vec::from_iter(
            self.inventory
                .usable_devices()
                .filter(|one| !is_unhealthy(one)),
        );
        if devices.is_empty() {
            return Err(Finding::fail(
                "there is no usable GPU to ask for",
                "see `gpukit health`",
            ));
        }
        devices.retain(|device| !self.withheld.iter().any(|uuid| uuid == device.uuid()));
        devices.reverse();
        let none =
            || Finding::skip("every usable GPU is cordoned or held").remedy("see `gpukit ps`");
        let first = *devices.first().ok_or_else(none)?;
        // `ctr run --gpus` takes only the index of a whole GPU.
        let by_index =
            matches!(self.client, Client::Ctr { .. }) && !matches!(self.way, Way::Runtime { .. });
        devices.retain(|device| !by_index || device.mig.is_none());
        if !self.inventory.can_confine() {
            let is_whole = devices.len() == self.inventory.gpus.len() && !by_index;
            let cannot = || Finding::skip(format!("all GPUs cannot be asked for {}", self.asked));
            return is_whole
                .then(|| (first, "all".to_owned()))
                .ok_or_else(cannot);
        }
        let kind = match self.way {
            Way::Cdi { .. } => Some(GPU_KIND),
            Way::Runtime { program, .. } => match program.extension() {
                Some(forced) => forced == "cdi",
                None => config.mode == Mode::Cdi,
            }
            .then_some(&*config.default_kind),
            Way::Hook(_) | Way::Cli(_) => None,
        };
        let listed = cdi::load(facts.setup()).names();
        let named = devices.iter().find_map(|device| {
            let all = [
                device.index(),
                device.uuid().to_owned(),
                device.typed_index(),
            ];
            let mut names = all.into_iter().take(if by_index { 1 } else { usize::MAX });
            let is_served =
                |name: &String| kind.is_none_or(|kind| listed.contains(&format!("{kind}={name}")));
            Some((*device, names.find(is_served)?))
        });
        match (named, self.way, kind) {
            (Some(named), ..) => Ok(named),
            // The runtime's own error says what is wrong with the specs.
            (None, Way::Runtime { .. }, Some(GPU_KIND)) => Ok((first, first.uuid().to_owned())),
            // The kind for management containers has no name for a single GPU.
            (None, Way::Runtime { .. }, _) => Ok((first, format!("{LIVE_KIND}={}", first.uuid()))),
            (None, ..) => Err(Finding::skip(format!(
                "no usable GPU can be asked for {} alone",
                self.asked.trim_end_matches(',')
            ))),
        }
    }

    fn ask(&self, device: &str, question: &Question) -> io::Result<Answer> {
        let (config, way) = (&self.facts.setup().config.config, self.way);
        let mut container = Container::new([probe::COMMAND, &serde_json::to_string(question)?])?;
        let by_gpus_flag = matches!(
            self.client,
            Client::Docker {
                by_gpus_flag: true,
                ..
            }
        );
        if matches!(way, Way::Runtime { .. } | Way::Hook(_)) && !by_gpus_flag {
            container.ask_for(device, &config.requests);
        }
        let output = match (self.client, way) {
            (Client::Docker { socket, .. }, _) => {
                engines::docker(&container, socket, by_gpus_flag, way, device)
            }
            (Client::Ctr { socket }, _) => engines::ctr(&container, socket, way, device),
            (Client::Podman, _) => engines::podman(&container, device),
            (Client::None, Way::Runtime { program, .. }) => {
                bare::run(&container, program, way, device)
            }
            (Client::None, _) => match LowLevel::first(&config.runtimes) {
                Some(runtime) => bare::run(&container, &runtime.path, way, device),
                None => Err(io::Error::other("there is no low-level runtime")),
            },
        }?;
        // The driver's libraries may print too.
        let answer = output
            .lines()
            .find_map(|line| serde_json::from_str(line).ok());
        answer.ok_or_else(|| io::Error::other(last_line(&output).unwrap_or("it printed nothing")))
    }
}

/// The standard output of a command that runs the container, or else its last words.
fn output_of(command: &mut Command) -> io::Result<String> {
    let output = program::output(command, TIMEOUT)?;
    match (
        output.status.success(),
        last_line(&file::decode(&output.stderr)),
    ) {
        (true, _) => Ok(file::decode(&output.stdout).into_owned()),
        (false, Some(said)) => Err(io::Error::other(said)),
        (false, None) => Err(io::Error::other(output.status.to_string())),
    }
}

fn last_line(text: &str) -> Option<&str> {
    text.trim().lines().next_back()
}
