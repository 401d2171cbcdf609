//! Device nodes and their links. The shim makes both when it finds them missing, so their absence
//! is a risk only for the routes that go around it.

use std::path::{Path, PathBuf};

use gpukit_discover::nodes::Nodes;
use gpukit_linux::systemd;
use gpukit_model::inventory::Node;
use gpukit_node::devices::{self, CHAR_LINKS};

use super::{Findings, or_ok};
use crate::facts::{Facts, REFRESH, gpu_nodes};
use crate::report::{Finding, counted, listed};

/// Those that a GPU container is given.
fn wanted(facts: &Facts) -> Result<Vec<Node>, Finding> {
    let located = facts.located()?;
    let mut nodes = Nodes::new(&located.roots, &located.host, false).control();
    nodes.extend(facts.inventory().into_iter().flat_map(gpu_nodes).cloned());
    nodes.sort_by(|one, other| one.path.cmp(&other.path));
    nodes.dedup();
    Ok(nodes)
}

pub(super) fn nodes(facts: &Facts) -> Findings {
    let roots = &facts.located()?.roots;
    let wanted = wanted(facts)?;
    let (mut missing, mut faults) = (Vec::new(), Vec::new());
    for node in &wanted {
        let path = roots.node_on_host(&node.path).display().to_string();
        match devices::existing(&roots.dev_root, &node.path) {
            None => missing.push(path),
            Some(found) if number(&found) != number(node) => {
                let detail = format!(
                    "{path} is {}, but the driver has {}",
                    number(&found),
                    number(node)
                );
                faults.push(Finding::warn(detail, REFRESH));
            }
            Some(_) => {}
        }
    }
    if !missing.is_empty() {
        let detail = format!(
            "missing until a container of root's passes through the GPU runtime: {}",
            listed(missing)
        );
        faults.push(Finding::warn(detail, REFRESH));
    }
    let folder = roots.node_on_host(Path::new("/dev"));
    or_ok(
        faults,
        format!("{} in {}", counted(wanted.len(), "node"), folder.display()),
    )
}

pub(super) fn links(facts: &Facts) -> Findings {
    let (host, roots) = (&facts.setup().host, &facts.located()?.roots);
    if !systemd::is_running(&host.view) {
        return Err(Finding::skip(
            "only systemd needs them, and it is not running",
        ));
    }
    if devices::existing(&host.view, "/dev/null").is_none() {
        return Err(Finding::skip("the host's /dev is not mounted here"));
    }
    let mut wanted = wanted(facts)?;
    wanted.retain(|node| devices::present(&roots.dev_root, node).is_some());
    let link = |node: &Node| -> PathBuf { Path::new(CHAR_LINKS).join(number(node)) };
    let leads_there = |node: &&Node| {
        let found = devices::existing(Path::new("/"), host.reach(link(node)));
        found.is_some_and(|found| number(&found) == number(node))
    };
    let missing: Vec<_> = wanted
        .iter()
        .filter(|node| !leads_there(node))
        .map(number)
        .collect();
    if missing.is_empty() {
        return Ok(vec![Finding::ok(format!(
            "each node has its link in {CHAR_LINKS}"
        ))]);
    }
    let detail = format!(
        "{CHAR_LINKS} lacks {}, so `systemctl daemon-reload` can take a running container's GPU",
        listed(missing)
    );
    Err(Finding::warn(detail, REFRESH))
}

fn number(node: &Node) -> String {
    format!("{}:{}", node.major, node.minor)
}
