//! The drop-in that makes the device plugin's systemd unit read the rendered config.

use gpukit_config::Key;
use gpukit_config::keys::{
    ID_STRATEGY, LIST_STRATEGY, MIG_STRATEGY, PARTITIONING, PASS_DEVICE_SPECS, ROOT,
};
use gpukit_config::plugin::PATH as CONFIG;
use gpukit_model::{ErrorKind, Problem, Result, comma_list, parse_bool};
use serde_json::Value;

use super::unit::{arguments, environment, exec_start, words};
use crate::Settings;

pub(crate) const PATH: &str =
    "/etc/systemd/system/nvidia-k8s-device-plugin.service.d/exec-start.conf";
const USUAL_PROGRAM: &str = "/usr/bin/nvidia-device-plugin";
/// The plugin's flags for what settings decide. They would outrank the config file.
const DECIDED: [&str; 3] = ["config-file", "device-list-strategy", "device-id-strategy"];
const DECIDED_SWITCH: &str = "pass-device-specs";
const DRIVER_ROOT_FLAGS: [&str; 4] = [
    "driver-root",
    "nvidia-driver-root",
    "driver-root-ctr-path",
    "container-driver-root",
];

/// `unit` is the text of the unit, followed by that of the drop-ins that ours overrides.
pub fn render(settings: &Settings, unit: &str) -> Result<Option<String>> {
    if !settings.drives_plugin() {
        return Ok(None);
    }
    let rest = match settings.runs_plugin() {
        true => format!("ExecStart={}\n", command(settings, unit)?),
        // The unit stays active, so that switching the plugin on again is a restart like any other.
        false => "ExecStart=/bin/true\nType=oneshot\nRemainAfterExit=yes\nRestart=no\n".to_owned(),
    };
    let xids = settings.agent().disabled_health_checks;
    let variable =
        (!xids.is_empty()).then(|| format!("Environment=DP_DISABLE_HEALTHCHECKS={xids}\n"));
    Ok(Some(format!(
        "[Service]\nExecStart=\n{rest}{}",
        variable.unwrap_or_default()
    )))
}

/// The unit's own command, word for word, with our config file for the flags that settings decide.
fn command(settings: &Settings, unit: &str) -> Result<String> {
    let line = exec_start(unit).unwrap_or_else(|| USUAL_PROGRAM.to_owned());
    let mut words = words(&line).into_iter();
    let mut kept: Vec<&str> = Vec::new();
    while let Some(word) = words.next() {
        let bare = word.trim_matches(['"', '\'']);
        let is_script = kept.last().is_some_and(|last| is_script_flag(last));
        let has_shell = kept.iter().any(|word| word.ends_with("sh"));
        if bare == ";" || (is_script && (has_shell || bare.contains(char::is_whitespace))) {
            return Err(Problem::new(
                format!("cannot give the plugin a config file through the shell command `{line}`"),
                "make the unit's ExecStart run the plugin, or a script that passes its arguments on",
            ).with_kind(ErrorKind::Unsupported));
        }
        let (name, value) = flag(bare).unwrap_or_default();
        let is_root = DRIVER_ROOT_FLAGS.contains(&name) && settings.get(ROOT).is_some();
        let is_mig = name == "mig-strategy" && settings.has(PARTITIONING, "mig");
        if DECIDED.contains(&name) || is_root || is_mig {
            if value.is_none() {
                words.next();
            }
        } else if name != DECIDED_SWITCH {
            kept.push(word);
        }
    }
    Ok(format!("{} --config-file={CONFIG}", kept.join(" ")))
}

/// What the unit's own command tells the plugin. Our drop-in removes these flags.
#[derive(Debug, Default)]
pub(crate) struct OwnConfig {
    /// Its config file, unless that is the one that we render.
    pub(crate) file: Option<String>,
    /// The values of its flags.
    pub(crate) values: Vec<(Key, Value)>,
}

pub(crate) fn own_config(unit: &str) -> OwnConfig {
    let words = arguments(unit);
    let given = |wanted: &str| {
        (0..words.len())
            .rev()
            .find_map(|at| match flag(&words[at])? {
                (name, _) if name != wanted => None,
                (_, Some(value)) => Some(value),
                // A switch takes its value only after an equals sign.
                (DECIDED_SWITCH, None) => Some("true"),
                (_, None) => words.get(at + 1).map(String::as_str),
            })
    };
    let variable = (environment(unit).into_iter()).find(|(name, _)| name == "CONFIG_FILE");
    let file = (given("config-file").map(str::to_owned)).or(variable.map(|(_, path)| path));
    let values = [
        given("device-list-strategy").map(|list| (LIST_STRATEGY, comma_list(list).collect())),
        given("device-id-strategy").map(|word| (ID_STRATEGY, word.into())),
        given("mig-strategy").map(|word| (MIG_STRATEGY, word.into())),
        (given(DECIDED_SWITCH).and_then(parse_bool)).map(|on| (PASS_DEVICE_SPECS, on.into())),
    ];
    OwnConfig {
        file: file.filter(|path| path != CONFIG),
        values: values.into_iter().flatten().collect(),
    }
}

/// A flag's name, and its value if an equals sign follows. Go takes one dash or two.
fn flag(word: &str) -> Option<(&str, Option<&str>)> {
    let flag = word.strip_prefix('-')?.trim_start_matches('-');
    Some(
        flag.split_once('=')
            .map_or((flag, None), |(name, value)| (name, Some(value))),
    )
}

/// A shell's `-c`, alone or after other letters.
fn is_script_flag(word: &str) -> bool {
    word.starts_with('-') && !word.starts_with("--") && word.ends_with('c')
}
