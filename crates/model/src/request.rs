//! What a container asks for, read from its annotations, mounts and environment.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use crate::{Version, comma_list};

pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
pub const IMEX_CHANNELS: &str = "NVIDIA_IMEX_CHANNELS";
/// A mount of /dev/null beneath this directory names a device. Only the kubelet can add one.
pub const MOUNT_REQUEST_DIRECTORY: &str = "/var/run/nvidia-container-devices";

/// Which ways of asking for a GPU count.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestRules {
    pub unprivileged_env: UnprivilegedEnv,
    pub accept_volume_mounts: bool,
    pub annotation_prefixes: Vec<String>,
    pub swarm_variables: Vec<String>,
    pub ignore_imex: bool,
}

/// What `NVIDIA_VISIBLE_DEVICES` means in a container without `CAP_SYS_ADMIN`, by the key
/// `accept-nvidia-visible-devices-envvar-when-unprivileged`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UnprivilegedEnv {
    /// The key is `true`.
    Accepted,
    /// The key is unset. The variable counts, except in a pod on a node whose GPUs the kubelet
    /// manages: that gets what it was allocated.
    AcceptedOutsidePods,
    /// The key is `false`.
    Ignored,
}

impl UnprivilegedEnv {
    pub fn from_key(value: Option<bool>) -> Self {
        match value {
            Some(true) => Self::Accepted,
            None => Self::AcceptedOutsidePods,
            Some(false) => Self::Ignored,
        }
    }

    pub fn is_ignored(self) -> bool {
        self == Self::Ignored
    }
}

/// The parts of an OCI config that a request is made of.
#[derive(Debug, Clone, Default)]
pub struct Container {
    /// `NAME=value`. Of duplicates, the last counts.
    pub env: Vec<String>,
    pub annotations: BTreeMap<String, String>,
    /// Where /dev/null is mounted.
    pub null_mounts: Vec<PathBuf>,
    /// The paths of the host that are mounted.
    pub mount_sources: Vec<PathBuf>,
    /// `CAP_SYS_ADMIN` is in the bounding set.
    pub privileged: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Asked {
    Nothing,
    /// The environment asks for GPUs, but the config does not accept that from this container.
    Ignored,
    /// Not empty, and without repeats. `all` and `none` stand alone.
    Devices(Vec<String>),
}

/// Device groups that a variable adds to a GPU request, and that CDI specs call modes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Extra {
    Gds,
    Mofed,
    Nvswitch,
    Gdrcopy,
}

impl Extra {
    const ALL: [Self; 4] = [Self::Gds, Self::Mofed, Self::Nvswitch, Self::Gdrcopy];

    pub fn variable(self) -> &'static str {
        match self {
            Self::Gds => "NVIDIA_GDS",
            Self::Mofed => "NVIDIA_MOFED",
            Self::Nvswitch => "NVIDIA_NVSWITCH",
            Self::Gdrcopy => "NVIDIA_GDRCOPY",
        }
    }

    /// As in a CDI kind.
    pub fn class(self) -> &'static str {
        match self {
            Self::Gds => "gds",
            Self::Mofed => "mofed",
            Self::Nvswitch => "nvswitch",
            Self::Gdrcopy => "gdrcopy",
        }
    }

    /// Whether `NAME=value` sets the variable of a group.
    pub fn is_variable(entry: &str) -> bool {
        let name = entry.split('=').next();
        Self::ALL.iter().any(|extra| name == Some(extra.variable()))
    }
}

impl Container {
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env
            .iter()
            .rev()
            .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// The first source that yields anything wins. Sources never merge.
    pub fn asked(&self, rules: &RequestRules, with_annotations: bool) -> Asked {
        let mut devices = Vec::new();
        if with_annotations {
            devices = self.annotated_devices(rules);
        }
        if devices.is_empty() {
            devices = self
                .mounted_names(rules)
                .filter_map(mounted_device)
                .collect();
            devices.retain(|name| name != "void");
        }
        if devices.is_empty() {
            devices = self.env_devices(rules);
            if !devices.is_empty() && !self.may_use_env(rules) {
                return Asked::Ignored;
            }
        }
        if devices.is_empty() {
            Asked::Nothing
        } else {
            Asked::Devices(simplify(devices))
        }
    }

    /// Channel numbers as written.
    pub fn imex_channels(&self, rules: &RequestRules) -> Vec<String> {
        if rules.ignore_imex {
            return Vec::new();
        }
        let mounted = self
            .mounted_names(rules)
            .filter_map(|name| name.strip_prefix("imex/"));
        let mut channels: Vec<_> = mounted.map(str::to_owned).collect();
        if channels.is_empty() && self.may_use_env(rules) {
            let listed = comma_list(self.variable(IMEX_CHANNELS).unwrap_or_default());
            channels = listed.map(with_keyword_in_lower_case).collect();
        }
        // Channels isolate tenants from each other, so `all` grants none of them.
        let no_channel = channels
            .iter()
            .any(|word| ["all", "none", "void"].contains(&&**word));
        if no_channel {
            Vec::new()
        } else {
            simplify(channels)
        }
    }

    pub fn extras(&self) -> Vec<Extra> {
        let is_enabled = |extra: &Extra| self.variable(extra.variable()) == Some("enabled");
        Extra::ALL.into_iter().filter(is_enabled).collect()
    }

    /// A CUDA image from before the `NVIDIA_*` variables existed.
    pub fn is_legacy_image(&self) -> bool {
        let is_set = |name| self.variable(name).is_some_and(|value| !value.is_empty());
        is_set("CUDA_VERSION") && !is_set("NVIDIA_REQUIRE_CUDA")
    }

    /// Whether it wants what JetPack's further CSV files list, such as the host's CUDA toolkit.
    pub fn wants_every_csv_file(&self) -> bool {
        self.variable("NVIDIA_REQUIRE_JETPACK") == Some("csv-mounts=all")
    }

    /// The expressions that must all hold.
    pub fn requirements(&self) -> Vec<String> {
        let disabled = self
            .variable("NVIDIA_DISABLE_REQUIRE")
            .and_then(crate::parse_bool);
        if disabled == Some(true) {
            return Vec::new();
        }
        let mut variables = BTreeMap::new();
        variables.extend(
            (self.env.iter())
                .filter_map(|entry| entry.strip_prefix("NVIDIA_REQUIRE_")?.split_once('='))
                .filter(|(name, _)| !name.starts_with("JETPACK")),
        );
        let mut expressions: Vec<_> = variables.into_values().map(str::to_owned).collect();
        if self.is_legacy_image() {
            expressions.extend(self.variable("CUDA_VERSION").map(legacy_requirement));
        }
        expressions
    }

    fn may_use_env(&self, rules: &RequestRules) -> bool {
        self.privileged || !rules.unprivileged_env.is_ignored()
    }

    fn annotated_devices(&self, rules: &RequestRules) -> Vec<String> {
        let counts = |key: &str| rules.annotation_prefixes.iter().any(|p| key.starts_with(p));
        let lists = self.annotations.iter().filter(|(key, _)| counts(key));
        lists
            .flat_map(|(_, list)| comma_list(list))
            .map(str::to_owned)
            .collect()
    }

    fn mounted_names(&self, rules: &RequestRules) -> impl Iterator<Item = &str> {
        let mounts = if rules.accept_volume_mounts {
            &self.null_mounts[..]
        } else {
            &[]
        };
        let names = mounts
            .iter()
            .filter_map(|path| path.strip_prefix(MOUNT_REQUEST_DIRECTORY).ok());
        names
            .filter_map(Path::to_str)
            .filter(|name| !name.is_empty())
    }

    fn env_devices(&self, rules: &RequestRules) -> Vec<String> {
        let mut lists: Vec<_> = rules
            .swarm_variables
            .iter()
            .filter_map(|name| self.variable(name))
            .collect();
        if lists.is_empty() {
            lists.extend(self.variable(VISIBLE_DEVICES));
        }
        if lists.is_empty() && self.is_legacy_image() {
            lists.push("all");
        }
        let devices: Vec<_> = lists
            .into_iter()
            .flat_map(comma_list)
            .map(with_keyword_in_lower_case)
            .collect();
        if devices.iter().any(|name| name == "void") {
            Vec::new()
        } else {
            devices
        }
    }
}

/// A version that cannot be parsed stays as it is, so that the requirement check reports it.
fn legacy_requirement(cuda_version: &str) -> String {
    let numbers = cuda_version
        .trim_start_matches('v')
        .split(['-', '+'])
        .next();
    match numbers.and_then(|numbers| numbers.parse::<Version>().ok()) {
        Some(version) => format!("cuda>={}.{}", version.major(), version.minor()),
        None => format!("cuda>={cuda_version}"),
    }
}

/// NVIDIA's legacy route takes `ALL` for `all`.
pub fn with_keyword_in_lower_case(name: &str) -> String {
    let mut keywords = ["all", "none", "void"].into_iter();
    (keywords
        .find(|word| word.eq_ignore_ascii_case(name))
        .unwrap_or(name))
    .to_owned()
}

fn mounted_device(name: &str) -> Option<String> {
    if name.starts_with("imex/") {
        return None;
    }
    match name.strip_prefix("cdi/") {
        Some(qualified) if qualified.contains('=') => Some(qualified.to_owned()),
        Some(path) => match path.splitn(3, '/').collect::<Vec<_>>()[..] {
            [vendor, class, device] => Some(format!("{vendor}/{class}={device}")),
            // It names no device, which the error for unknown devices will say.
            _ => Some(name.to_owned()),
        },
        None => Some(name.to_owned()),
    }
}

/// Removes repeats. If the list has `all` or `none`, the first of those replaces it.
pub fn simplify(mut names: Vec<String>) -> Vec<String> {
    if let Some(word) = names.iter().find(|name| *name == "all" || *name == "none") {
        return vec![word.clone()];
    }
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    names
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn default_rules() -> RequestRules {
        RequestRules {
            unprivileged_env: UnprivilegedEnv::AcceptedOutsidePods,
            accept_volume_mounts: false,
            annotation_prefixes: vec!["cdi.k8s.io/".to_owned()],
            swarm_variables: Vec::new(),
            ignore_imex: false,
        }
    }

    fn container(env: &[&str], mounts: &[&str]) -> Container {
        Container {
            env: env.iter().map(|&entry| entry.to_owned()).collect(),
            null_mounts: mounts
                .iter()
                .map(|m| format!("{MOUNT_REQUEST_DIRECTORY}{m}").into())
                .collect(),
            ..Container::default()
        }
    }

    fn devices(names: &str) -> Asked {
        match names {
            "" => Asked::Nothing,
            _ => Asked::Devices(names.split(' ').map(str::to_owned).collect()),
        }
    }

    #[test]
    fn reads_the_environment() {
        let mut rules = default_rules();
        rules.swarm_variables = vec!["SWARM_A".into(), "SWARM_B".into()];
        for (env, expected) in [
            (&["PATH=/bin", "NO_EQUALS_SIGN"][..], ""),
            (&["NVIDIA_VISIBLE_DEVICES="], ""),
            (&["NVIDIA_VISIBLE_DEVICES_X=all"], ""),
            (&["NVIDIA_VISIBLE_DEVICES=all,void"], ""),
            (&["NVIDIA_VISIBLE_DEVICES= 2, 0,,2"], "2 0"),
            (&["NVIDIA_VISIBLE_DEVICES=0,none,all"], "none"),
            (&["NVIDIA_VISIBLE_DEVICES=0,all,none"], "all"),
            (
                &["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=1"],
                "1",
            ),
            (&["CUDA_VERSION=8.0"], "all"),
            (&["CUDA_VERSION=8.0", "NVIDIA_VISIBLE_DEVICES="], ""),
            (&["CUDA_VERSION=12.0", "NVIDIA_REQUIRE_CUDA=cuda>=12.0"], ""),
            (
                &["SWARM_B=3", "SWARM_A=2", "NVIDIA_VISIBLE_DEVICES=all"],
                "2 3",
            ),
            (&["SWARM_A=", "NVIDIA_VISIBLE_DEVICES=all"], ""),
        ] {
            assert_eq!(
                container(env, &[]).asked(&rules, true),
                devices(expected),
                "{env:?}"
            );
        }
    }

    #[test]
    fn annotations_beat_mounts_which_beat_the_environment() {
        let mut rules = default_rules();
        let mounts = [
            "/1",
            "X/2",
            "/cdi/a.com/nic/x",
            "/cdi/a.com/nic=y",
            "/imex/4",
            "",
        ];
        let mut asking = container(
            &["NVIDIA_VISIBLE_DEVICES=0", "NVIDIA_IMEX_CHANNELS=7"],
            &mounts,
        );
        assert_eq!(asking.asked(&rules, true), devices("0"));
        assert_eq!(asking.imex_channels(&rules), ["7"]);

        rules.accept_volume_mounts = true;
        assert_eq!(
            asking.asked(&rules, true),
            devices("1 a.com/nic=x a.com/nic=y")
        );
        assert_eq!(asking.imex_channels(&rules), ["4"]);

        asking
            .annotations
            .insert("cdi.k8s.io/b".into(), "a.com/nic=3".into());
        asking
            .annotations
            .insert("cdi.k8s.io/a".into(), "a.com/nic=1,a.com/nic=2".into());
        asking
            .annotations
            .insert("other/a".into(), "a.com/nic=9".into());
        assert_eq!(
            asking.asked(&rules, true),
            devices("a.com/nic=1 a.com/nic=2 a.com/nic=3")
        );
        assert_eq!(
            asking.asked(&rules, false),
            devices("1 a.com/nic=x a.com/nic=y")
        );
    }

    #[test]
    fn collects_requirements() {
        for (env, expected) in [
            (&["CUDA_VERSION=8.0.61"][..], &["cuda>=8.0"][..]),
            (
                &[
                    "NVIDIA_REQUIRE_A=1",
                    "NVIDIA_REQUIRE_A=2",
                    "NVIDIA_REQUIRE_JETPACK=x",
                ],
                &["2"],
            ),
            (&["NVIDIA_REQUIRE_A=1", "NVIDIA_DISABLE_REQUIRE=True"], &[]),
            (
                &["NVIDIA_REQUIRE_A=1", "NVIDIA_DISABLE_REQUIRE=yes"],
                &["1"],
            ),
        ] {
            assert_eq!(container(env, &[]).requirements(), expected, "{env:?}");
        }
    }

    proptest! {
        #[test]
        fn no_environment_gets_past_the_gate(
            env in prop::collection::vec(
                "(NVIDIA_VISIBLE_DEVICES|NVIDIA_IMEX_CHANNELS|CUDA_VERSION|SWARM)=(all|void|[0-2, ]){0,4}",
                0..4,
            ),
        ) {
            let mut rules = default_rules();
            rules.swarm_variables = vec!["SWARM".into()];
            let mut asking = Container { env, ..Container::default() };
            let open = asking.asked(&rules, true);

            rules.unprivileged_env = UnprivilegedEnv::Ignored;
            let closed = if open == Asked::Nothing { Asked::Nothing } else { Asked::Ignored };
            prop_assert_eq!(asking.asked(&rules, true), closed);
            prop_assert!(asking.imex_channels(&rules).is_empty());
            asking.privileged = true;
            prop_assert_eq!(asking.asked(&rules, true), open);
        }
    }
}
