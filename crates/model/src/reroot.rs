//! Moves the paths in a CDI spec from one root to another.

use std::path::{Path, PathBuf};

use crate::beneath;
use crate::cdi::Spec;
use crate::edits::Edits;

/// Whose paths are moved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Host,
    Container,
}

#[derive(Debug)]
pub struct Reroot<'a> {
    pub from: &'a Path,
    pub to: &'a Path,
    pub side: Side,
}

impl Reroot<'_> {
    pub fn apply(&self, spec: &mut Spec) {
        spec.all_edits_mut().for_each(|edits| self.edits(edits));
        spec.cdi_version = spec.lowest_version().to_owned();
    }

    fn edits(&self, edits: &mut Edits) {
        for node in &mut edits.device_nodes {
            let mut source = node.source().to_owned();
            self.path(if self.side == Side::Host {
                &mut source
            } else {
                &mut node.path
            });
            node.host_path = Some(source).filter(|source| *source != node.path);
        }
        for mount in &mut edits.mounts {
            match self.side {
                Side::Host => self.path(&mut mount.host_path),
                Side::Container => self.path(&mut mount.container_path),
            }
        }
        for hook in &mut edits.hooks {
            // `createContainer` and `startContainer` hooks run in the container's namespaces, but
            // the program of the former is still a path on the host.
            let (program, arguments) = match hook.hook_name.as_str() {
                "createContainer" => (Side::Host, Side::Container),
                "startContainer" => (Side::Container, Side::Container),
                _ => (Side::Host, Side::Host),
            };
            if program == self.side {
                self.path(&mut hook.path);
            }
            if arguments == self.side {
                hook.args
                    .iter_mut()
                    .for_each(|argument| *argument = self.argument(argument));
            }
        }
    }

    fn path(&self, path: &mut PathBuf) {
        if let Ok(rest) = path.strip_prefix(self.from)
            && path.is_absolute()
        {
            *path = beneath(self.to, rest);
        }
    }

    /// A path or `TARGET::LINK`, alone or after `--flag=`.
    fn argument(&self, argument: &str) -> String {
        let value_start = argument
            .find('=')
            .filter(|_| argument.starts_with('-'))
            .map_or(0, |at| at + 1);
        let (flag, value) = argument.split_at(value_start);
        let parts = value.split("::").map(|part| {
            let mut path = PathBuf::from(part);
            self.path(&mut path);
            path.to_string_lossy().into_owned()
        });
        format!("{flag}{}", parts.collect::<Vec<_>>().join("::"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn moved(side: Side) -> Value {
        let mut spec: Spec = serde_json::from_value(json!({
            "cdiVersion": "0.3.0",
            "kind": "a.com/nic",
            "containerEdits": {
                "deviceNodes": [{"path": "/old/dev/a"}],
                "hooks": [{
                    "hookName": "createContainer",
                    "path": "/old/hook",
                    "args": ["hook", "--link", "a::/old/b", "--folder=/old/lib"],
                }],
                "mounts": [
                    {"hostPath": "/old/a", "containerPath": "/old/b"},
                    {"hostPath": "/older/a", "containerPath": "/older/b"},
                ],
            },
        }))
        .unwrap();
        Reroot {
            from: Path::new("/old"),
            to: Path::new("/"),
            side,
        }
        .apply(&mut spec);
        assert_eq!(spec.cdi_version, "0.5.0");
        json!(spec.container_edits)
    }

    #[test]
    fn only_whole_names_on_the_chosen_side_move() {
        let (host, container) = (moved(Side::Host), moved(Side::Container));
        for (part, on_host, in_container) in [
            ("/deviceNodes/0/path", "/old/dev/a", "/dev/a"),
            ("/deviceNodes/0/hostPath", "/dev/a", "/old/dev/a"),
            ("/hooks/0/path", "/hook", "/old/hook"),
            ("/hooks/0/args/2", "a::/old/b", "a::/b"),
            ("/hooks/0/args/3", "--folder=/old/lib", "--folder=/lib"),
            ("/mounts/0/hostPath", "/a", "/old/a"),
            ("/mounts/0/containerPath", "/old/b", "/b"),
            ("/mounts/1/hostPath", "/older/a", "/older/a"),
        ] {
            assert_eq!(host.pointer(part).unwrap(), on_host, "{part}");
            assert_eq!(container.pointer(part).unwrap(), in_container, "{part}");
        }
    }
}
