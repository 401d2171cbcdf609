//! `nvidia-ctk config`: prints and edits config.toml.

use std::path::Path;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use gpukit_config::location::Location;
use gpukit_config::record::Record;
use gpukit_config::{self as config, Config, ConfigFile, KEYS, Key, Kind, keys};
use gpukit_discover::roots::OPERATOR_ROOT;
use gpukit_edit::toml::{Editor, spell};
use gpukit_install::change::FileChange;
use gpukit_install::toolkit::config::Remains;
use gpukit_model::{Problem, Result};
use serde_json::{Value, json};

use super::runtime::given;
use crate::nvidia::switch;
use crate::output;

/// The default file sets the keys that NVIDIA's does, and has the same ones commented out, since
/// scripts edit it with `sed`.
const SET_BY_DEFAULT: [Key; 16] = [
    keys::DISABLE_REQUIRE,
    keys::SUPPORTED_CAPABILITIES,
    keys::CLI_ENVIRONMENT,
    keys::CLI_LDCONFIG,
    keys::LOAD_KMODS,
    keys::LOG_LEVEL,
    keys::MODE,
    keys::RUNTIMES,
    keys::ANNOTATION_PREFIXES,
    keys::DEFAULT_KIND,
    keys::SPEC_DIRS,
    keys::CSV_MOUNT_SPEC_PATH,
    keys::LEGACY_CUDA_COMPAT_MODE,
    keys::HOOK_PATH,
    keys::SKIP_MODE_DETECTION,
    keys::CTK_PATH,
];
const EXAMPLES: [(Key, &str); 7] = [
    (keys::SWARM_RESOURCE, "DOCKER_RESOURCE_GPU"),
    (keys::CLI_DEBUG, "/var/log/nvidia-container-toolkit.log"),
    (keys::CLI_LDCACHE, "/etc/ld.so.cache"),
    (keys::CLI_PATH, "/usr/bin/nvidia-container-cli"),
    (keys::ROOT, OPERATOR_ROOT),
    (keys::CLI_USER, "root:video"),
    (keys::DEBUG, "/var/log/nvidia-container-runtime.log"),
];

#[derive(Args)]
#[command(args_override_self = true, mut_args = switch::with_value, args_conflicts_with_subcommands = true)]
pub(super) struct Command {
    /// The file to read [default: /etc/nvidia-container-runtime/config.toml]
    #[arg(short, long, visible_alias = "config", value_name = "FILE")]
    config_file: Option<String>,
    /// Set a key; a switch needs no value, and the value nil removes it
    #[arg(long, value_name = "KEY[=VALUE]")]
    set: Vec<String>,
    /// What separates the items of a list; in a value without it, a comma does
    #[arg(long, default_value = ":", value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    set_list_separator: String,
    /// Write the result back to the file
    #[arg(short, long)]
    in_place: bool,
    /// Write the result here [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<String>,
    #[command(subcommand)]
    defaults: Option<Defaults>,
}

#[derive(Subcommand)]
enum Defaults {
    /// Print the default config
    #[command(visible_aliases = ["create-default", "generate-default"])]
    Default {
        /// Write it here [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<String>,
    },
}

impl Command {
    pub(super) fn run(self, usual: Location) -> Result<()> {
        if let Some(Defaults::Default { output }) = &self.defaults {
            return write(given(output), default_text(), usual);
        }
        let source =
            given(&self.config_file).map_or(usual.clone(), |file| Location::find(Some(file)));
        let path = source.path.clone();
        let destination = match given(&self.output) {
            Some(_) if self.in_place => {
                return Err(Problem::new(
                    "--in-place and --output both name where to write",
                    "leave out one of them",
                ));
            }
            None if self.in_place => Some(&*path),
            output => output,
        };
        let text = Remains::of(&path)?.into_text(&default_text())?;
        let mut file =
            ConfigFile::parse(&text).map_err(|problem| problem.within(path.display()))?;
        for setting in &self.set {
            set(&mut file, setting, &self.set_list_separator)
                .map_err(|problem| problem.within(format!("--set {setting}")))?;
        }
        let text = file.to_string();
        // A damaged config would deny every container its GPUs.
        let config = Config::parse(&text)
            .map_err(|problem| problem.within(format!("{} would not be valid", path.display())))?;
        // NVIDIA's guide has every rootless user set it.
        let name = keys::NO_CGROUPS.name;
        if config.no_cgroups && self.set.iter().any(|setting| setting.starts_with(name)) {
            output::warn(format_args!(
                "rootless engines work without no-cgroups, and with it the containers of root's \
                 `docker run --gpus` cannot open their GPUs; to undo it, use --set {name}=false"
            ));
        }
        if self.in_place && source.is_installed_copy() {
            output::warn(format_args!(
                "the toolkit's installer owns {} and will undo this; for a lasting change use its \
                 variables, or `gpukit set`",
                path.display()
            ));
        }
        write(destination, text, usual)
    }
}

fn write(destination: Option<&Path>, text: String, usual: Location) -> Result<()> {
    match destination {
        Some(path) if path != Path::new("/dev/stdout") => {
            FileChange::to(path, Some(text))?.map_or(Ok(()), |change| change.apply())?;
            // The new rules must outlive damage even if no container starts before it.
            if path == usual.path
                && let Err(error) = Record::keep_without_runtime(&usual.load())
            {
                output::warn(format_args!(
                    "cannot keep a record of {}: {error}",
                    path.display()
                ));
            }
            Ok(())
        }
        _ => output::print(text),
    }
}

fn set(file: &mut ConfigFile, setting: &str, separator: &str) -> Result<()> {
    let (name, text) = setting
        .split_once('=')
        .map_or((setting, None), |(name, text)| (name, Some(text)));
    let Some(key) = KEYS.iter().find(|key| key.name == name) else {
        let remedy = config::suggest(name).map_or(
            "see `nvidia-ctk config default` for the keys".to_owned(),
            |known| format!("use {known}"),
        );
        return Err(Problem::new("there is no such key", remedy));
    };
    let parts: Vec<_> = name.split('.').collect();
    let value = match (key.kind, text) {
        (Kind::Flag(_), Some("nil")) => return file.put(name, None),
        (Kind::Flag(_), None) => json!(true),
        (Kind::Flag(_), Some(text)) => json!(
            switch::parse(text).map_err(|remedy| Problem::new("the key is a switch", remedy))?
        ),
        (_, None) => {
            return Err(Problem::new(
                "the key needs a value",
                format!("write {name}=VALUE"),
            ));
        }
        (Kind::Seconds(_), Some(text)) => text.parse::<u32>().map_or(json!(text), Value::from),
        (Kind::List(_), Some(text)) => {
            let items = text.split(if text.contains(separator) {
                separator
            } else {
                ","
            });
            items.filter(|item| !item.is_empty()).collect()
        }
        (Kind::Text(_) | Kind::Path | Kind::Choice(_), Some(text)) => json!(text),
    };
    if file.get(name).is_none()
        && let Some(uncommented) = uncomment(&file.0, &parts)
    {
        file.0 = uncommented;
    }
    file.set(name, &value)
}

/// The file with the `#` taken off the line that would set `key`. Left there, the line would
/// become a duplicate when someone else takes it off.
fn uncomment(file: &Editor, key: &[&str]) -> Option<Editor> {
    let (text, name) = (file.to_string(), key.last()?);
    let marks = text
        .match_indices('#')
        .map(|(at, _)| (&text[..at], text[at + 1..].trim_start_matches(' ')));
    marks
        .filter(|(_, rest)| rest.starts_with(name))
        .filter_map(|(before, rest)| Editor::parse(&format!("{before}{rest}")).ok())
        .find(|uncommented| uncommented.get(key).is_some())
}

pub(crate) fn default_text() -> String {
    let split = |key: &Key| key.name.rsplit_once('.').unwrap_or(("", key.name));
    let mut text = String::new();
    for keys in KEYS.chunk_by(|one, other| split(one).0 == split(other).0) {
        let table = split(&keys[0]).0;
        // Scripts append the tables that NVIDIA's file lacks, and a table may appear only once.
        if table != "gpukit" && !keys.iter().any(|key| SET_BY_DEFAULT.contains(key)) {
            continue;
        }
        if !table.is_empty() {
            text += &format!("\n[{table}]\n");
        }
        for key in keys {
            let mark = if SET_BY_DEFAULT.contains(key) {
                ""
            } else {
                "#"
            };
            let example = EXAMPLES.iter().find(|(known, _)| known == key);
            let value = example.map_or_else(|| key.kind.default_value(), |(_, text)| json!(text));
            text += &format!("{mark}{} = {}\n", split(key).1, spell(&value));
        }
    }
    text
}
