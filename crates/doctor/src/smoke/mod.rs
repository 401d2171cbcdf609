//! Starts a real container through the node's GPU runtime, and judges what it sees.

mod bundle;
pub mod probe;
mod verdict;

use std::path::Path;
use std::time::Duration;

use gpukit_config::Mode;
use gpukit_grant::cache;
use gpukit_model::beneath;
use gpukit_model::cdi::{GPU_KIND, LIVE_KIND};
use gpukit_model::inventory::Inventory;
use gpukit_model::select::Device;

use self::bundle::Bundle;
use self::probe::{Answer, Question};
use self::verdict::Expected;
use crate::checks::cdi;
use crate::facts::{Facts, gpu_nodes};
use crate::report::Finding;

/// CUDA alone takes seconds to start on a GPU that sleeps.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn run(facts: &Facts) -> Finding {
    attempt(facts).unwrap_or_else(|finding| finding)
}

fn attempt(facts: &Facts) -> Result<Finding, Finding> {
    let setup = facts.setup();
    if !setup.host.is_here() || !rustix::process::geteuid().is_root() {
        return Err(Finding::skip("only root on the host can start a container")
            .remedy("run `sudo gpukit doctor --smoke` there"));
    }
    if facts.gpus().is_ok_and(|gpus| gpus.timed_out) {
        return Err(Finding::skip("a container would hang as NVML does"));
    }
    let runtime = setup.runtime.as_deref().ok_or_else(|| {
        Finding::fail(
            "there is no GPU runtime",
            "put gpukit-runtime beside gpukit, or run `sudo gpukit install`",
        )
    })?;
    let config = &setup.config.config;
    // As at any start, this loads modules and makes nodes if they are missing.
    let inventory = cache::load(&config.driver)
        .map_err(|unavailable| Finding::of(true, &unavailable.problem))?
        .inventory;
    let (device, request) = choose(facts, &inventory, runtime)
        .ok_or_else(|| Finding::fail("there is no usable GPU to ask for", "see `gpukit health`"))?;

    let own = device.mig.iter().flat_map(|mig| &mig.nodes);
    let mut granted: Vec<_> = [&device.gpu.node].into_iter().chain(own).cloned().collect();
    let withheld = gpu_nodes(&inventory)
        .filter(|node| !granted.contains(node))
        .cloned()
        .collect();
    let control = inventory.driver.control_nodes.iter();
    granted.extend(
        control
            .filter(|node| !node.path.ends_with("nvidia-modeset"))
            .cloned(),
    );
    let question = Question { granted, withheld };
    let answer = ask(runtime, &request, facts, &question)?;
    let dev_root = &inventory.driver.roots.dev_root;
    let on_host = question
        .granted
        .iter()
        .map(|node| probe::open(&beneath(dev_root, &node.path)));
    let expected = Expected {
        container: format!(
            "a container that asked {} for GPU {}",
            runtime.display(),
            device.index()
        ),
        uuid: &device.gpu.uuid,
        on_host: on_host.collect(),
        question: &question,
    };
    Ok(verdict::judge(&expected, &answer))
}

/// A device, and the name to ask for it by. The last is tried first, since a runtime that ignored
/// the request would likeliest give the first.
fn choose<'a>(
    facts: &Facts,
    inventory: &'a Inventory,
    runtime: &Path,
) -> Option<(Device<'a>, String)> {
    let unhealthy = |device: &Device<'_>| {
        facts.gpus().is_ok_and(|gpus| {
            gpus.snapshot.device(device.uuid()).is_some() && !gpus.snapshot.is_usable(device.uuid())
        })
    };
    let mut devices: Vec<_> = inventory
        .usable_devices()
        .filter(|device| !unhealthy(device))
        .collect();
    devices.reverse();
    let (first, config) = (*devices.first()?, &facts.setup().config.config);
    let by_specs = match runtime.extension() {
        Some(forced) => forced == "cdi",
        None => config.mode == Mode::Cdi,
    };
    if !by_specs {
        return Some((first, first.uuid().to_owned()));
    }
    let (names, kind) = (cdi::load(facts.setup()).names(), &config.default_kind);
    let named = devices.iter().find_map(|device| {
        let mut aliases = [
            device.uuid().to_owned(),
            device.index(),
            device.typed_index(),
        ]
        .into_iter();
        Some((
            *device,
            aliases.find(|name| names.contains(&format!("{kind}={name}")))?,
        ))
    });
    // The kind for management containers has no name for a single GPU.
    let prefix = if kind == GPU_KIND {
        String::new()
    } else {
        format!("{LIVE_KIND}=")
    };
    named.or(Some((first, prefix + first.uuid())))
}

fn ask(
    runtime: &Path,
    request: &str,
    facts: &Facts,
    question: &Question,
) -> Result<Answer, Finding> {
    let failed = |cause: &str| {
        // Our own runtime's errors end in their remedy.
        let general =
            "look the message up in docs/troubleshooting.md, or in the low-level runtime's manual";
        let (cause, remedy) = cause.rsplit_once(". To fix: ").unwrap_or((cause, general));
        Finding::fail(
            format!("no container ran through {}: {cause}", runtime.display()),
            remedy,
        )
    };
    let question = serde_json::to_string(question).map_err(|error| failed(&error.to_string()))?;
    let rules = &facts.setup().config.config.requests;
    let output = Bundle::new(runtime)
        .and_then(|bundle| bundle.run(request, rules, &[probe::COMMAND, &question], TIMEOUT))
        .map_err(|error| failed(&error.to_string()))?;
    let (stdout, stderr) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    // The driver's libraries may print too.
    let answer = stdout
        .lines()
        .find_map(|line| serde_json::from_str(line).ok());
    answer.ok_or_else(|| match stderr.trim().lines().next_back() {
        Some(last_words) => failed(last_words),
        None => failed(&output.status.to_string()),
    })
}
