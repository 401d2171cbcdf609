//! What the probe saw inside a container.

use std::collections::{BTreeMap, BTreeSet};

use rustix::io::Errno;

use crate::Outcome;

/// The probe's path in every [`Image`](crate::Image). Its arguments are libraries to load, and
/// the `MAJOR:MINOR` of devices to try besides GPU minors 0 to 31.
pub const PROBE: &str = "/probe";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// The call got as far as the driver, of which the simulated node has none.
    Allowed,
    /// By the device cgroup.
    Denied,
    /// By the node's owner and mode, or by a `nodev` mount.
    Forbidden,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Loaded {
    /// With links resolved.
    pub path: String,
    /// Empty unless the library is a generated one.
    pub identity: String,
}

#[derive(Debug, Default)]
pub struct Report {
    /// By path: `/dev/nvidia*`, `/dev/nvidia*/*`, `/dev/dri/*`, and those of WSL2 and Jetson.
    pub nodes: BTreeMap<String, Access>,
    /// By `MAJOR:MINOR`, through nodes that the probe made. Empty where it may make none.
    pub devices: BTreeMap<String, Access>,
    /// By the name asked for. An error is the loader's message.
    pub libraries: BTreeMap<String, Result<Loaded, String>>,
    pub env: BTreeMap<String, String>,
    /// What the engine, the runtime and the hooks wrote there.
    pub stderr: String,
}

fn access(errno: &str) -> Access {
    match errno
        .parse()
        .map(|errno| (errno != 0).then(|| Errno::from_raw_os_error(errno)))
    {
        Ok(None | Some(Errno::NXIO | Errno::NODEV)) => Access::Allowed,
        Ok(Some(Errno::PERM)) => Access::Denied,
        Ok(Some(Errno::ACCESS)) => Access::Forbidden,
        other => panic!("the probe could not try a device: {other:?}"),
    }
}

impl Outcome {
    /// Asserts success, and reads stdout as the probe's.
    #[track_caller]
    pub fn report(&self) -> Report {
        let mut report = Report {
            stderr: self.stderr.clone(),
            ..Report::default()
        };
        for line in self.ok().lines() {
            match line.split('\t').collect::<Vec<_>>()[..] {
                ["node", path, errno] => _ = report.nodes.insert(path.into(), access(errno)),
                ["device", number, errno] => {
                    _ = report.devices.insert(number.into(), access(errno))
                }
                ["library", name, path, identity] => {
                    let loaded = Loaded {
                        path: path.into(),
                        identity: identity.into(),
                    };
                    report.libraries.insert(name.into(), Ok(loaded));
                }
                ["missing", name, message] => {
                    _ = report.libraries.insert(name.into(), Err(message.into()))
                }
                ["env", variable] => {
                    // As for getenv(), the first of two variables of one name counts.
                    let (name, value) = variable.split_once('=').unwrap_or((variable, ""));
                    report.env.entry(name.into()).or_insert(value.into());
                }
                _ => panic!("the probe did not write this line: {line:?}"),
            }
        }
        assert!(!report.env.is_empty(), "the probe did not run: {self:?}");
        report
    }
}

impl Report {
    /// The minors of the container's GPUs, in ascending order. It asserts that every GPU node
    /// opens, and that no other GPU opens through a node that the container makes for itself.
    #[track_caller]
    pub fn gpu_minors(&self) -> Vec<u32> {
        let numbered =
            |entries: &BTreeMap<String, Access>, prefix, only_allowed: bool| -> BTreeSet<u32> {
                let entries = entries
                    .iter()
                    .filter(|(_, access)| !only_allowed || **access == Access::Allowed);
                entries
                    .filter_map(|(name, _)| name.strip_prefix(prefix)?.parse().ok())
                    .filter(|&minor| minor < 254)
                    .collect()
            };
        let present = numbered(&self.nodes, "/dev/nvidia", false);
        assert_eq!(
            numbered(&self.nodes, "/dev/nvidia", true),
            present,
            "a GPU's node does not open: {self:#?}"
        );
        let reachable = numbered(&self.devices, "195:", true);
        assert!(
            reachable.is_subset(&present),
            "GPUs {reachable:?} open, but only {present:?} have nodes"
        );
        present.into_iter().collect()
    }

    /// Whether the node exists and opens.
    pub fn opens(&self, path: &str) -> bool {
        self.nodes.get(path) == Some(&Access::Allowed)
    }

    /// Asserts that the library loaded.
    #[track_caller]
    pub fn library(&self, name: &str) -> &Loaded {
        match self.libraries.get(name) {
            Some(Ok(loaded)) => loaded,
            Some(Err(message)) => panic!("{name} did not load: {message}\nstderr: {}", self.stderr),
            None => panic!("the probe was not asked to load {name}"),
        }
    }

    /// Whether the library loaded. It asserts that the probe was asked to try.
    #[track_caller]
    pub fn loads(&self, name: &str) -> bool {
        assert!(
            self.libraries.contains_key(name),
            "the probe was not asked to load {name}"
        );
        self.libraries[name].is_ok()
    }
}
