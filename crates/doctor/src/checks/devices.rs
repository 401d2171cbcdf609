//! Device nodes and their links. The shim makes both when it finds them missing, so their absence
//! is a risk only for the routes that go around it.

use std::path::Path;

use gpukit_discover::nodes::{MAKE_CONTROL_NODES, Nodes};
use gpukit_model::inventory::Node;
use gpukit_node::devices::{self, CHAR_LINKS};
use gpukit_node::kernel::Params;

use super::{Findings, or_ok};
use crate::facts::{CONTROL_NODE, Facts, gpu_nodes, unreadable};
use crate::report::{Finding, counted, listed};
use crate::setup::Manager;

/// Those that a GPU container is given.
fn wanted(facts: &Facts) -> Result<Vec<Node>, Finding> {
    let mut nodes = match facts.located()? {
        Some(located) => Nodes::new(&located.roots, &located.host, false)
            .and_then(|mut driver| driver.control())
            .map_err(unreadable)?,
        None => facts.inventory().map(|_| Vec::new())?,
    };
    nodes.extend(facts.inventory().into_iter().flat_map(gpu_nodes).cloned());
    nodes.sort_by(|one, other| one.path.cmp(&other.path));
    nodes.dedup();
    Ok(nodes)
}

pub(super) fn nodes(facts: &Facts) -> Findings {
    let roots = facts.installation()?.roots();
    let wanted = wanted(facts)?;
    if facts.platform().is_ordinary() && !Params::read().map_err(unreadable)?.allow_making_nodes() {
        return managed_nodes(facts, &wanted);
    }
    let (mut missing, mut faults) = (Vec::new(), Vec::new());
    for node in &wanted {
        let path = roots.node_on_host(&node.path).display().to_string();
        match devices::existing(&roots.dev_root, &node.path).map_err(unreadable)? {
            None => missing.push(path),
            Some(found) if number(&found) != number(node) => {
                let detail = format!(
                    "{path} is {}, but the driver has {}",
                    number(&found),
                    number(node)
                );
                faults.push(Finding::warn(detail, facts.setup().refresh()));
            }
            Some(_) => {}
        }
    }
    if !missing.is_empty() {
        let detail = format!(
            "missing until a container of root's passes through the GPU runtime: {}",
            listed(missing)
        );
        faults.push(Finding::warn(detail, facts.setup().refresh()));
    }
    let directory = roots.node_on_host(Path::new("/dev"));
    or_ok(
        faults,
        format!(
            "{} in {}",
            counted(wanted.len(), "node"),
            directory.display()
        ),
    )
}

/// With `ModifyDeviceFiles: 0` a GPU's node is missing on purpose, and nothing makes a control node.
fn managed_nodes(facts: &Facts, given: &[Node]) -> Findings {
    let roots = facts.installation()?.roots();
    let mut findings = Vec::new();
    for path in [CONTROL_NODE, "/dev/nvidia-uvm"].map(Path::new) {
        if given.iter().all(|node| node.path != path) {
            let path = roots.node_on_host(path);
            let detail = format!("{} is missing or out of date", path.display());
            findings.push(Finding::fail(detail, MAKE_CONTROL_NODES));
        }
    }
    let detail = "ModifyDeviceFiles is 0, so no node is made";
    findings.push(
        match facts
            .inventory()
            .map(|inventory| &inventory.withheld_gpus[..])
        {
            Ok(gpus @ [_, ..]) => Finding::warn(
                format!(
                    "{detail}, and a GPU without one is withheld: {}",
                    listed(gpus)
                ),
                "unless that is meant, make the GPU's /dev/nvidia node",
            ),
            _ => Finding::ok(detail),
        },
    );
    Ok(findings)
}

pub(super) fn links(facts: &Facts) -> Findings {
    let (host, roots) = (&facts.setup().host, facts.installation()?.roots());
    if !host.has_systemd() {
        return Err(Finding::skip(
            "only systemd needs them, and it is not running",
        ));
    }
    if devices::existing(&host.view, "/dev/null")
        .map_err(unreadable)?
        .is_none()
    {
        return Err(Finding::skip("the host's /dev is not mounted here"));
    }
    let mut missing = Vec::new();
    for node in wanted(facts)? {
        let link = host.reach(Path::new(CHAR_LINKS).join(number(&node)));
        let linked = devices::existing(Path::new("/"), link).map_err(unreadable)?;
        let present = devices::present(&roots.dev_root, &node).map_err(unreadable)?;
        if present.is_some() && linked.is_none_or(|found| number(&found) != number(&node)) {
            missing.push(number(&node));
        }
    }
    if missing.is_empty() {
        return Ok(vec![Finding::ok(format!(
            "each node has its link in {CHAR_LINKS}"
        ))]);
    }
    let detail = format!(
        "{CHAR_LINKS} lacks {}, so `systemctl daemon-reload` can take a running container's GPU",
        listed(missing)
    );
    let remedy = match facts.setup().manager {
        Manager::Chart => "give the engine runc 1.2 or later, or crun, which need no such links",
        _ => facts.setup().refresh(),
    };
    Err(Finding::warn(detail, remedy))
}

fn number(node: &Node) -> String {
    format!("{}:{}", node.major, node.minor)
}
