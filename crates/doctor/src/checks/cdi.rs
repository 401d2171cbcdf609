//! CDI specs on disk.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpukit_cdi::specs::{SpecFile, Specs};
use gpukit_cdi::stale;
use gpukit_cdi::{Existing, Header};
use gpukit_grant::{OUR_KINDS, why_moved};
use gpukit_linux::program;
use gpukit_model::cdi::{DEVICE_PLUGIN_KIND, GPU_KIND, MANAGEMENT_KIND, NODE_SPEC};
use gpukit_model::edits::Edits;
use gpukit_model::platform::Platform;
use gpukit_model::text::quoted;
use gpukit_node::kernel;

use super::{Findings, or_ok};
use crate::facts::{Facts, unreadable};
use crate::report::{Finding, listed};
use crate::setup::{Manager, Setup};

pub(crate) fn load(setup: &Setup) -> Specs {
    let directories = setup.config.config.spec_dirs.iter();
    let mut directories: Vec<_> = directories
        .map(|directory| setup.host.reach(directory))
        .collect();
    directories.dedup();
    Specs::load_all(&directories)
}

pub(super) fn specs(facts: &Facts) -> Findings {
    let specs = load(facts.setup());
    let mut faults = Vec::new();
    for broken in &specs.broken {
        // Engines pass over a broken file, which hurts if no other stands in for it.
        let only_one = |kind: &&str| broken.may_be_of(kind) && specs.of_kind(kind).next().is_none();
        // A file that does not show its kind is no sign that the rarer kinds are in use.
        let is_nameless = OUR_KINDS.iter().all(|kind| broken.may_be_of(kind));
        let kinds = if is_nameless {
            &[GPU_KIND][..]
        } else {
            &OUR_KINDS
        };
        let finding = Finding::of(kinds.iter().any(only_one), &broken.problem);
        let (setup, on_host) = (facts.setup(), facts.setup().host.on_host(&broken.path));
        faults.push(
            match on_host == Path::new(NODE_SPEC) && setup.is_installed() {
                true => finding.remedy(format!(
                    "for a spec of every GPU, run `sudo gpukit cdi generate --output={NODE_SPEC}`; \
                 add the --device-id that it had, if any"
                )),
                false => finding,
            },
        );
    }

    let (mut in_use, mut conflicts) = (BTreeSet::new(), BTreeSet::new());
    for name in specs.names() {
        match specs.find(&name) {
            Ok((file, _)) => _ = in_use.insert(&file.path),
            // Files that conflict mostly do so in every name.
            Err(problem) if conflicts.insert(problem.cause.replace(&name, "")) => {
                let is_ours = name
                    .split_once('=')
                    .is_some_and(|(kind, _)| OUR_KINDS.contains(&kind));
                faults.push(Finding::of(is_ours, &problem));
            }
            Err(_) => {}
        }
    }

    let mut ours = specs
        .files
        .iter()
        .filter(|file| OUR_KINDS.contains(&&*file.spec.kind))
        .peekable();
    if ours.peek().is_none() {
        return or_ok(
            faults,
            "there is none for NVIDIA GPUs, and the GPU runtime needs none",
        );
    }
    let is_ordinary = facts.platform().is_ordinary();
    if is_ordinary && kernel::module_version().map_err(unreadable)?.is_none() {
        faults.push(Finding::skip(
            "no driver is loaded to compare the specs with",
        ));
        return Ok(faults);
    }
    let paths = listed(ours.clone().map(|file| match is_narrow(facts, file) {
        Some(true) => format!("{} (only some devices)", file.path.display()),
        _ => file.path.display().to_string(),
    }));
    faults.extend(ours.filter_map(|file| {
        widened(facts, &specs, file)
            .or_else(|| out_of_date(facts, file, in_use.contains(&file.path)))
    }));
    or_ok(faults, format!("up to date: {paths}"))
}

fn is_narrow(facts: &Facts, file: &SpecFile) -> Option<bool> {
    let inventory = facts
        .inventory()
        .ok()
        .filter(|_| file.spec.kind == GPU_KIND)?;
    Some(Existing::read(&file.path).ok()?.is_narrow(inventory))
}

/// A narrowed spec limits nothing while a spec of every GPU overrides it.
fn widened(facts: &Facts, specs: &Specs, file: &SpecFile) -> Option<Finding> {
    let (winner, _) = specs.find(&format!("{GPU_KIND}=all")).ok()?;
    if file.spec.kind != GPU_KIND || winner.path == file.path {
        return None;
    }
    (is_narrow(facts, file)? && !is_narrow(facts, winner)?).then(|| {
        let (narrow, wide) = (file.path.display(), winner.path.display());
        let on_host = facts.setup().host.on_host(&winner.path);
        Finding::warn(
            format!("{narrow} has only some devices, but {wide} gives every GPU"),
            format!("run `sudo rm {}`", quoted(&on_host)),
        )
    })
}

/// A remedy that adds no device to the spec.
fn how_to_renew(facts: &Facts, file: &SpecFile, on_host: &Path) -> String {
    let existing = Existing::read(&file.path).ok();
    let recipe = (existing.as_ref()).and_then(|existing| existing.recipe(facts.inventory().ok()));
    let Some(recipe) = recipe else {
        return "generate it again, with a --device-id for each device that it should have".into();
    };
    let mut words = recipe.flags();
    words.push(format!("--output={}", on_host.display()));
    let words: Vec<_> = words.iter().map(quoted).collect();
    let then = match existing.is_some_and(|existing| existing.header == Header::Foreign) {
        true => ", and repeat the edits that it should keep",
        false => "",
    };
    format!("run `sudo gpukit cdi generate {}`{then}", words.join(" "))
}

fn out_of_date(facts: &Facts, file: &SpecFile, in_use: bool) -> Option<Finding> {
    let setup = facts.setup();
    let (shown, on_host) = (file.path.display(), setup.host.on_host(&file.path));
    let remedy = || match &*file.spec.kind {
        _ if !in_use => format!("run `sudo rm {}`", quoted(&on_host)),
        DEVICE_PLUGIN_KIND => "restart the device plugin".to_owned(),
        MANAGEMENT_KIND if setup.manager == Manager::Operator => setup.install().to_owned(),
        _ => how_to_renew(facts, file, &on_host),
    };
    let edits: Vec<_> = file
        .spec
        .all_edits()
        .map(|edits| as_seen(facts, edits))
        .collect();
    let moved = || {
        let inventory = facts.inventory().ok()?;
        // A lost GPU is no fault of the spec.
        let listed = file.spec.devices.iter();
        why_moved(
            file,
            listed.filter(|device| !inventory.may_be_lost(&device.name)),
            inventory,
        )
    };
    let reason = match stale::why(&edits) {
        Ok(reason) => reason
            .or_else(moved)
            .or_else(|| why_incomplete(facts, file)),
        Err(problem) => return Some(Finding::of(in_use, &problem)),
    };
    if let Some(reason) = reason {
        // The GPU runtime sees this and serves the live inventory. Engines read the file blindly.
        let has_client = |name| setup.host.program(name).is_some();
        let has_reader = !setup.engines.is_empty() || has_client("podman") || has_client("nerdctl");
        let detail = format!("{shown} is stale: {reason}");
        return Some(Finding::fault(in_use && has_reader, detail, remedy()));
    }
    let mut hooks = edits.iter().flat_map(|edits| &edits.hooks);
    let gone = hooks.find(|hook| !program::is_executable(&setup.host.reach(&hook.path)))?;
    let detail = format!(
        "{shown} runs the hook {}, which is missing",
        gone.path.display()
    );
    Some(Finding::fault(in_use, detail, remedy()))
}

/// A spec that was made for every GPU lacks one that has come since.
fn why_incomplete(facts: &Facts, file: &SpecFile) -> Option<String> {
    let inventory = (facts.inventory().ok()).filter(|_| is_narrow(facts, file) == Some(false))?;
    // JetPack's lists are edited by hand. NVIDIA's specs do not mount the lists themselves.
    if inventory.driver.platform == Platform::Tegra {
        let mounts = &file.spec.container_edits.mounts;
        let mut listed = inventory.driver.files.iter().map(|it| &it.path);
        let lacks = |path: &&PathBuf| {
            path.extension().is_none_or(|it| it != "csv")
                && mounts.iter().all(|it| it.container_path != **path)
        };
        if let Some(path) = listed.find(lacks) {
            return Some(format!("it lacks {}", path.display()));
        }
    }
    let nodes = file.spec.all_edits().flat_map(|edits| &edits.device_nodes);
    let paths = BTreeSet::from_iter(nodes.map(|node| &node.path));
    let missing = inventory.usable_devices().find(|device| {
        let of_instance = device.mig.iter().flat_map(|mig| &mig.nodes);
        !(of_instance.chain(device.gpu.nodes())).all(|node| paths.contains(&node.path))
    })?;
    Some(format!("it lacks GPU {}", missing.index()))
}

/// With the host's paths turned into ours.
fn as_seen(facts: &Facts, edits: &Edits) -> Edits {
    let (host, mut edits) = (&facts.setup().host, edits.clone());
    for mount in &mut edits.mounts {
        mount.host_path = host.reach(&mount.host_path);
    }
    // The host may be mounted without its /dev, and then ours stands in.
    let own_dev = facts
        .installation()
        .is_ok_and(|found| found.roots().dev_root == Path::new("/"));
    for node in edits.device_nodes.iter_mut().filter(|_| !own_dev) {
        node.host_path = Some(host.reach(node.source()));
    }
    edits
}
