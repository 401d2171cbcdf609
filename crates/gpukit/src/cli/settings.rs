//! `set`, `unset`, `apply`, `get` and `settings`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::http::Method;
use gpukit_config::location::Location;
use gpukit_config::{File, plugin};
use gpukit_install::toolkit::Toolkit;
use gpukit_linux::host::Host;
use gpukit_linux::{Context, file};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_settings::names::{ROOT, has_prefix};
use gpukit_settings::{Edit, MAX_INPUT, Scope, Settings, describe, transaction};
use serde_json::Value;

use super::apiclient::Common;
use crate::output;

#[derive(clap::Args)]
pub(super) struct Set {
    /// As in nvidia-container-runtime.mode=cdi; `gpukit settings` lists the keys
    #[arg(value_name = "KEY=VALUE", required_unless_present = "json")]
    pairs: Vec<String>,
    /// Give the settings as one JSON object instead
    #[arg(long, short, value_name = "OBJECT", conflicts_with = "pairs")]
    json: Option<String>,
    #[command(flatten)]
    change: Change,
}

#[derive(clap::Args)]
// The agent has no route that unsets.
#[command(mut_arg("socket_path", |flag| flag.hide(true)))]
pub(super) struct Unset {
    /// A key, or a group such as kubelet-device-plugins.nvidia
    #[arg(value_name = "KEY", required = true)]
    keys: Vec<String>,
    #[command(flatten)]
    change: Change,
}

#[derive(clap::Args)]
pub(super) struct Apply {
    /// TOML or JSON with a top-level `settings`: a path, a file:// URI, or - for standard input.
    /// Later ones win
    #[arg(value_name = "FILE", default_value = "-")]
    files: Vec<String>,
    #[command(flatten)]
    change: Change,
}

#[derive(clap::Args)]
struct Change {
    /// Print a diff of the files, and change nothing
    #[arg(long, conflicts_with = "socket_path")]
    dry_run: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub(super) struct Get {
    /// What the names start with, or one route of the agent
    #[arg(value_name = "PREFIX|/URI", default_value = ROOT)]
    prefixes: Vec<String>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub(super) struct List {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
    /// Print the JSON Schema of what `apply` takes
    #[arg(long, conflicts_with = "json")]
    schema: bool,
    /// Print each value of the config.toml in force, and where it comes from
    #[arg(long, conflicts_with_all = ["schema", "socket_path"])]
    effective: bool,
    #[command(flatten)]
    common: Common,
}

impl Set {
    pub(super) fn run(&self) -> Result<()> {
        self.change.make(&match &self.json {
            Some(json) => Edit::from_json(json)?,
            None => Edit::from_pairs(&self.pairs)?,
        })
    }
}

impl Unset {
    pub(super) fn run(&self) -> Result<()> {
        if self.change.common.socket_path.is_some() {
            let remedy = "leave out --socket-path, and run as root";
            return Err(Problem::invalid(
                "the agent has no route that unsets",
                remedy,
            ));
        }
        self.change
            .make(&Edit::unsetting_from(&transaction::stored()?, &self.keys)?)
    }
}

impl Apply {
    pub(super) fn run(&self) -> Result<()> {
        let mut edit = Edit::default();
        for source in &self.files {
            let name = if source == "-" {
                "standard input"
            } else {
                source
            };
            let text = read(source, name)?;
            edit.merge(Edit::from_document(&text).map_err(|problem| problem.within(name))?);
        }
        self.change.make(&edit)
    }
}

/// Takes pipes too, so that `apply <(curl …)` works.
fn read(source: &str, name: &str) -> Result<String> {
    let from_file = |path: &OsStr| file::read_stream(std::fs::File::open(path)?, MAX_INPUT);
    let bytes = match source.split_once("://") {
        None if source == "-" => file::read_stream(std::io::stdin(), MAX_INPUT),
        None => from_file(source.as_ref()),
        Some(("file", path)) => {
            let path = path.strip_prefix("localhost").unwrap_or(path);
            let path: Vec<u8> = percent_encoding::percent_decode_str(path).collect();
            from_file(OsStr::from_bytes(&path))
        }
        Some(_) => {
            return Err(Problem::invalid(
                format!("cannot read {source}: gpukit does not download"),
                "pipe it in: curl -fsS URL | gpukit apply",
            ));
        }
    };
    let bytes = bytes
        .cannot("read", name)
        .remedy("give a TOML or JSON file")?;
    Ok(file::decode(&bytes).into_owned())
}

impl Change {
    fn make(&self, edit: &Edit) -> Result<()> {
        let common = &self.common;
        if self.dry_run {
            output::print(common.settings().preview(edit)?)
        } else if common.socket_path.is_none() {
            common.settings().commit(edit, Scope::Node)
        } else if edit.is_empty() {
            common.request(Method::POST, "/tx/apply", "").map(drop)
        } else {
            // The time makes the name unique, since containers can have the same process ids.
            let now = SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default();
            let tx = format!("tx=gpukit-{}-{}", std::process::id(), now.as_nanos());
            let values = edit.applied_to(Settings::default()).inner_tree(|_| true);
            common.request(
                Method::PATCH,
                &format!("/settings?{tx}"),
                &values.to_string(),
            )?;
            common
                .request(Method::POST, &format!("/tx/commit_and_apply?{tx}"), "")
                .map(drop)
        }
    }
}

impl Get {
    pub(super) fn run(&self) -> Result<()> {
        let found: Value = match &self.prefixes[..] {
            [uri] if uri.starts_with('/') => {
                let reply = self.common.request(Method::GET, uri, "")?;
                serde_json::from_str(&reply).remedy(format!(
                    "for a reply that is not JSON, use `gpukit raw -u {}`",
                    gpukit_model::text::quoted(uri)
                ))?
            }
            prefixes if prefixes.iter().any(|prefix| prefix.starts_with('/')) => {
                let remedy = "give either prefixes or one URI";
                return Err(Problem::invalid(
                    "a URI cannot be combined with more",
                    remedy,
                ));
            }
            prefixes => {
                let settings = current(&self.common)?;
                settings.tree(|name| prefixes.iter().any(|prefix| has_prefix(name, prefix)))
            }
        };
        output::print(format_args!("{found:#}\n"))
    }
}

impl List {
    pub(super) fn run(&self) -> Result<()> {
        if self.schema {
            return output::print(format_args!("{:#}\n", describe::schema()));
        }
        let settings = current(&self.common)?;
        let host = Host::likeliest();
        let mut effective = match Toolkit::all(&host).first() {
            Some(toolkit) => Location::of_toolkit(&host, &host.on_host(&toolkit.path())).load(),
            None => gpukit_config::effective(&host),
        };
        effective.credit_settings(&settings.values_in(File::Toml));
        if !self.effective {
            let plugin = plugin::values(&host.reach(plugin::PATH));
            let plugin = plugin.inspect_err(|problem| tracing::warn!("{problem}"));
            let node = describe::InForce {
                settings: &settings,
                config: &effective,
                plugin: &plugin.unwrap_or_default(),
            };
            return output::print(match self.json {
                true => format!("{:#}\n", describe::listing_json(&node)),
                false => describe::listing(&node),
            });
        }
        output::print(match self.json {
            true => format!("{:#}\n", describe::effective_json(&effective)),
            false => describe::effective(&effective),
        })?;
        effective.intact().map(drop)
    }
}

fn current(common: &Common) -> Result<Settings> {
    if common.socket_path.is_none() {
        return common.settings().read();
    }
    let reply = common.request(Method::GET, &format!("/?prefix={ROOT}"), "")?;
    let edit = Edit::from_json(&reply).map_err(|problem| problem.within("the agent's reply"))?;
    Ok(edit.applied_to(Settings::default()))
}
