//! The drop-in that makes the device plugin's systemd unit read the rendered config.

use gpukit_model::{Problem, Result, comma_list, parse_bool};
use serde_json::{Value, json};

use super::plugin::PATH as CONFIG;
use crate::Settings;
use crate::keys::DRIVER_ROOT;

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
    Ok(Some(format!("[Service]\nExecStart=\n{rest}")))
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
            ));
        }
        // Go takes a flag with one dash or two. A dash before the program is systemd's.
        let flag = (bare.strip_prefix('-')).map_or("", |flag| flag.trim_start_matches('-'));
        let (name, has_value) = flag
            .split_once('=')
            .map_or((flag, false), |(name, _)| (name, true));
        let is_root = DRIVER_ROOT_FLAGS.contains(&name) && settings.get(DRIVER_ROOT).is_some();
        if DECIDED.contains(&name) || is_root {
            if !has_value {
                words.next();
            }
        } else if name != DECIDED_SWITCH {
            kept.push(word);
        }
    }
    Ok(format!("{} --config-file={CONFIG}", kept.join(" ")))
}

/// What the unit's own command tells the plugin, and our drop-in will not.
#[derive(Debug, Default)]
pub(crate) struct OwnConfig {
    /// Its config file, unless that is the one that we render.
    pub(crate) file: Option<String>,
    /// The values of its flags, by their paths in a config file.
    pub(crate) values: Vec<(&'static str, Value)>,
}

pub(crate) fn own_config(unit: &str) -> OwnConfig {
    let unquoted = |line: &str| -> Vec<String> {
        words(line)
            .iter()
            .map(|word| word.replace(['"', '\''], ""))
            .collect()
    };
    let environment: Vec<_> = (service_values(unit, "Environment").iter())
        .flat_map(|line| unquoted(line))
        .collect();
    let variables = || {
        environment
            .iter()
            .rev()
            .filter_map(|entry| entry.split_once('='))
    };
    let expand = |word: &String| {
        variables().fold(word.clone(), |word, (name, value)| {
            match word == format!("${name}") {
                true => value.to_owned(),
                false => word.replace(&format!("${{{name}}}"), value),
            }
        })
    };
    let words: Vec<_> = unquoted(&exec_start(unit).unwrap_or_default())
        .iter()
        .map(expand)
        .collect();
    // A switch takes its value only after an equals sign.
    let flag = |name: &str| {
        let rest = |word: &String| {
            Some(
                word.strip_prefix('-')?
                    .trim_start_matches('-')
                    .strip_prefix(name)?
                    .to_owned(),
            )
        };
        (0..words.len())
            .rev()
            .find_map(|at| match &*rest(&words[at])? {
                "" if name == DECIDED_SWITCH => Some("true".to_owned()),
                "" => words.get(at + 1).cloned(),
                rest => rest.strip_prefix('=').map(str::to_owned),
            })
    };
    let by_variable = || {
        Some(
            variables()
                .find(|(name, _)| *name == "CONFIG_FILE")?
                .1
                .to_owned(),
        )
    };
    let values = [
        (
            "flags.plugin.deviceListStrategy",
            flag("device-list-strategy").map(|list| json!(Vec::from_iter(comma_list(&list)))),
        ),
        (
            "flags.plugin.deviceIDStrategy",
            flag("device-id-strategy").map(Value::from),
        ),
        (
            "flags.plugin.passDeviceSpecs",
            flag(DECIDED_SWITCH)
                .and_then(|word| parse_bool(&word))
                .map(Value::from),
        ),
    ];
    OwnConfig {
        file: flag("config-file")
            .or_else(by_variable)
            .filter(|path| path != CONFIG),
        values: (values.into_iter())
            .filter_map(|(path, value)| Some((path, value?)))
            .collect(),
    }
}

/// A shell's `-c`, alone or after other letters.
fn is_script_flag(word: &str) -> bool {
    word.starts_with('-') && !word.starts_with("--") && word.ends_with('c')
}

fn exec_start(unit: &str) -> Option<String> {
    service_values(unit, "ExecStart").pop()
}

/// The values of a key in `[Service]`, by the rules of systemd.syntax(7). An empty one ends those
/// before it.
fn service_values(unit: &str, key: &str) -> Vec<String> {
    let (mut in_service, mut joined, mut found) = (false, String::new(), Vec::new());
    let lines = gpukit_model::without_bom(unit).lines().map(str::trim);
    // The empty line ends a continuation that the file leaves open.
    for line in lines
        .filter(|line| !line.starts_with(['#', ';']))
        .chain([""])
    {
        let backslashes = line.len() - line.trim_end_matches('\\').len();
        if backslashes % 2 == 1 {
            joined += &line[..line.len() - 1];
            joined.push(' ');
            continue;
        }
        let line = std::mem::take(&mut joined) + line;
        if line.starts_with('[') {
            in_service = line.trim() == "[Service]";
        } else if let Some((name, value)) = line.split_once('=')
            && in_service
            && name.trim() == key
        {
            match value.trim() {
                "" => found.clear(),
                value => found.push(value.to_owned()),
            }
        }
    }
    found
}

/// The words of a command line as they are written, with their quotes and escapes.
fn words(line: &str) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_separator = |c: char| {
        match c {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '"' | '\'' if quote.is_none() => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => return quote.is_none() && matches!(c, ' ' | '\t'),
        }
        false
    };
    (line.split(is_separator).filter(|word| !word.is_empty())).collect()
}
