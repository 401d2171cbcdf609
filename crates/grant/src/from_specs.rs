//! Serves CDI device names: from specs on disk, or live where ours are absent or out of date.

use std::collections::BTreeMap;
use std::path::Path;

use gpukit_cdi::specs::{SpecFile, Specs};
use gpukit_cdi::stale;
use gpukit_config::{Config, Mode};
use gpukit_model::cdi::{
    DEVICE_PLUGIN_KIND, GPU_KIND, MANAGEMENT_KIND, NODE_SPEC, SpecDevice, is_for_monitoring,
};
use gpukit_model::inventory::Inventory;
use gpukit_model::plan::Plan;
use gpukit_model::request::Container;
use gpukit_model::select::{Device, is_uuid};
use gpukit_model::{ErrorKind, Problem};
use gpukit_node::devices::is_gpu_node;
use gpukit_node::{devices, extras};

use crate::live::{self, Request};
use crate::out_of_use::{self, Exemption};
use crate::outcome::{Failure, Grant, Warnings};

/// The kinds of spec that describe NVIDIA GPUs.
pub const OUR_KINDS: [&str; 3] = [GPU_KIND, DEVICE_PLUGIN_KIND, MANAGEMENT_KIND];

/// A name that the live inventory must serve.
struct LiveName<'a> {
    name: &'a str,
    /// The out-of-date spec that has it.
    stale: Option<(&'a SpecFile, &'a SpecDevice)>,
}

/// `wanted` holds kinds and names.
pub(crate) fn grant(
    wanted: &[(&str, &str)],
    container: &Container,
    config: &Config,
    mode: Mode,
    warnings: &mut Warnings,
) -> Result<Grant, Failure> {
    let mut kinds: Vec<_> = wanted.iter().map(|(kind, _)| *kind).collect();
    kinds.sort_unstable();
    kinds.dedup();
    let specs = Specs::load(&config.spec_dirs, &kinds);
    let mut live_names = Vec::new();
    let mut found = Vec::new();
    for &(kind, name) in wanted {
        let is_absent = !specs.has_kind(kind);
        match specs.find(&format!("{kind}={name}")) {
            Ok(listed) => found.push(listed),
            // In the mode `cdi` the specs are the administrator's list of what may be given out.
            Err(_) if kind == GPU_KIND && is_absent && mode != Mode::Cdi => {
                live_names.push(LiveName { name, stale: None });
            }
            Err(problem) if OUR_KINDS.contains(&kind) && is_absent => {
                // After a reboot there is no spec until the driver is up. If the driver is down,
                // report that.
                live::inventory(&[], &config.driver, warnings)?;
                if kind != GPU_KIND {
                    return Err(Failure::Request(problem));
                }
                let remedy = format!("run `nvidia-ctk cdi generate --output={NODE_SPEC}`");
                return Err(Failure::node(problem.with_remedy(remedy)));
            }
            Err(problem) => return Err(Failure::Request(problem)),
        }
    }

    let is_for_monitoring = (wanted.iter()).any(|(kind, name)| is_for_monitoring(kind, name));
    let exemption = match is_for_monitoring {
        true => Exemption::Monitoring,
        false => Exemption::of(container),
    };
    let mut grant = Grant {
        is_for_monitoring,
        ..Grant::default()
    };
    // In the order of the request, since the later of two edits wins.
    let mut is_current = BTreeMap::new();
    for &(file, device) in &found {
        if !is_current.contains_key(&file.path) {
            let of_file = found.iter().filter(|(other, _)| other.path == file.path);
            let listed: Vec<_> = of_file.map(|(_, device)| *device).collect();
            let reason = why_outdated(file, &listed, config, warnings)?;
            is_current.insert(&file.path, reason.is_none());
            match reason {
                None => grant.from_specs.append(file.spec.container_edits.clone()),
                Some(reason) => warnings.for_log.push(format!(
                    "{} is out of date ({reason}), so the live inventory is used; \
                     `gpukit doctor` prints the `cdi generate` command that renews it",
                    file.path.display()
                )),
            }
        }
        if is_current[&file.path] {
            let mut edits = device.container_edits.clone();
            let is_named = device.name != "all";
            out_of_use::withhold_nodes(&mut edits, is_named, exemption, &config.driver, warnings)?;
            grant.from_specs.append(edits);
        } else {
            let (name, stale) = (&device.name, Some((file, device)));
            live_names.push(LiveName { name, stale });
        }
    }
    for node in &mut grant.from_specs.device_nodes {
        devices::complete(node).map_err(Failure::Request)?;
    }
    if !live_names.is_empty() {
        grant.plan = Some(serve_live(
            &live_names,
            container,
            config,
            exemption,
            warnings,
        )?);
    }
    Ok(grant)
}

/// Why the `listed` devices of a spec no longer describe this node. Other vendors' are not checked.
fn why_outdated(
    file: &SpecFile,
    listed: &[&SpecDevice],
    config: &Config,
    warnings: &mut Warnings,
) -> Result<Option<String>, Failure> {
    if !OUR_KINDS.contains(&&*file.spec.kind) {
        return Ok(None);
    }
    let own_edits = listed.iter().map(|device| &device.container_edits);
    let edits = std::iter::once(&file.spec.container_edits).chain(own_edits);
    let reason = stale::why(edits).map_err(Failure::node)?;
    if reason.is_some() || !listed.iter().any(|device| is_uuid(&device.name)) {
        return Ok(reason);
    }
    // The driver assigns minors each time it loads, so the device node that a spec lists for a UUID
    // may by now be another tenant's GPU.
    let inventory = live::inventory(&[], &config.driver, warnings)?;
    Ok(why_moved(file, listed.iter().copied(), &inventory))
}

/// Names the first of these devices whose UUID now belongs to other device nodes than the spec
/// lists.
pub fn why_moved<'a>(
    file: &SpecFile,
    listed: impl IntoIterator<Item = &'a SpecDevice>,
    inventory: &Inventory,
) -> Option<String> {
    let moved = listed.into_iter().find(|listed| {
        let found = || inventory.find(&listed.name);
        is_uuid(&listed.name) && !found().is_ok_and(|device| covers(file, listed, &device))
    });
    moved.map(|device| format!("{} is not at the nodes that it lists", device.name))
}

/// The nodes that asking for `listed` brings.
fn nodes<'a>(file: &'a SpecFile, listed: &'a SpecDevice) -> impl Iterator<Item = &'a Path> {
    let shared = file.spec.container_edits.node_paths();
    shared.chain(listed.container_edits.node_paths())
}

fn covers(file: &SpecFile, listed: &SpecDevice, device: &Device<'_>) -> bool {
    let instance = device.mig.iter().flat_map(|mig| &mig.nodes);
    instance
        .chain([&device.gpu.node])
        .all(|node| nodes(file, listed).any(|path| path == node.path))
}

fn serve_live(
    names: &[LiveName<'_>],
    container: &Container,
    config: &Config,
    exemption: Exemption,
    warnings: &mut Warnings,
) -> Result<Plan, Failure> {
    let plain: Vec<_> = names.iter().map(|live| live.name.to_owned()).collect();
    let inventory = live::inventory(&plain, &config.driver, warnings)?;
    let mut ids = Vec::new();
    for live in names {
        ids.extend(live.ids(&inventory).map_err(Failure::Request)?);
    }
    let mut request = Request::new(ids, container, config, false)?;
    request.exemption = exemption;
    request.stands_for_all = plain == ["all"];
    let mut stale_files = names.iter().filter_map(|live| Some(live.stale?.0));
    if names.iter().any(|live| live.stale.is_some()) {
        // The spec would have given none of these, and no failure may widen access.
        request.extras.clear();
        request.imex_channels.clear();
    }
    let mut plan = live::plan(&request, &inventory, warnings)?;
    if stale_files.any(|file| file.spec.kind == MANAGEMENT_KIND) {
        let roots = &inventory.driver.roots;
        let nodes = extras::management_nodes(&roots.dev_root).map_err(Failure::node)?;
        plan.add_nodes(roots, &nodes, &request.options);
    }
    Ok(plan)
}

impl LiveName<'_> {
    fn ids(&self, inventory: &Inventory) -> Result<Vec<String>, Problem> {
        let Some((file, listed)) = self.stale else {
            return Ok(vec![self.name.to_owned()]);
        };
        let ids = if self.name == "all" {
            // The spec may have been generated for some GPUs only, so `all` means those.
            let covered = |device: &Device<'_>| covers(file, listed, device);
            let devices = inventory.usable_devices().filter(covered);
            devices.map(|device| device.index()).collect()
        } else if nodes(file, listed).any(is_gpu_node) {
            vec![self.name.to_owned()]
        } else {
            // Specs of every `--mode` can have this kind, so `0` may be an IMEX channel and not a
            // GPU.
            Vec::new()
        };
        // A management container must start even if no GPU can run a workload.
        if ids.is_empty() && file.spec.kind != MANAGEMENT_KIND {
            let (path, name) = (file.path.display(), self.name);
            let cause = format!("{path} is out of date, and no GPU here is its device {name:?}");
            let remedy = "renew it with the `cdi generate` command that `gpukit doctor` prints";
            return Err(Problem::new(cause, remedy).with_kind(ErrorKind::NotFound));
        }
        Ok(ids)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn edits_follow_the_request_with_each_specs_own_before_its_first_device() {
        let directory = tempfile::tempdir().unwrap();
        for vendor in ["a", "b"] {
            let edits = |name: &str| json!({"env": [format!("LAST={vendor}{name}")]});
            let devices =
                ["x", "y"].map(|name| json!({"name": name, "containerEdits": edits(name)}));
            let spec = json!({
                "cdiVersion": "0.3.0",
                "kind": format!("{vendor}.com/nic"),
                "containerEdits": edits(""),
                "devices": devices,
            });
            std::fs::write(
                directory.path().join(format!("{vendor}.json")),
                spec.to_string(),
            )
            .unwrap();
        }
        let config = Config {
            spec_dirs: vec![directory.path().into()],
            ..Config::default()
        };
        let wanted = [("a.com/nic", "x"), ("b.com/nic", "x"), ("a.com/nic", "y")];
        let granted = grant(
            &wanted,
            &Container::default(),
            &config,
            Mode::Auto,
            &mut Warnings::default(),
        );
        let env = granted.ok().unwrap().from_specs.env;
        assert_eq!(env, ["LAST=a", "LAST=ax", "LAST=b", "LAST=bx", "LAST=ay"]);
    }
}
