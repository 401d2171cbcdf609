//! The files of NVIDIA's mig-parted.

pub mod checkpoint;
mod export;
mod filter;

use std::collections::BTreeMap;
use std::path::Path;

use gpukit_config::plugin::parse_as;
use gpukit_linux::file::{self, MIB};
use gpukit_model::mig_name::ProfileName;
use gpukit_model::problem::closest;
use gpukit_model::text::abridged;
use gpukit_model::{Problem, Remedy, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::filter::DeviceFilter;
use crate::layout::{Form, Layout, Rule};

/// NVIDIA's file for all its models has 25 KB.
pub const MAX_SIZE: u64 = MIB;

/// Layouts by name.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Configs {
    version: Version,
    mig_configs: BTreeMap<String, Vec<Entry>>,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    #[default]
    #[serde(rename = "v1")]
    V1,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
struct Entry(Rule);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
struct Written {
    #[serde(default, skip_serializing_if = "Value::is_null")]
    device_filter: Value,
    devices: Value,
    mig_enabled: bool,
    mig_devices: Option<BTreeMap<ProfileName, u32>>,
}

impl TryFrom<Written> for Entry {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let indices = match written.devices {
            all if all == "all" => None,
            list => Some(
                Vec::deserialize(list)
                    .or(Err("devices is neither all nor a list such as [0, 1]"))?,
            ),
        };
        let filters = match written.device_filter {
            none if none.is_null() || none == "" => Vec::new(),
            Value::Array(filters) => filters,
            one => vec![one],
        };
        let form = match (written.mig_enabled, written.mig_devices) {
            (true, Some(counts)) => Form::Devices(counts),
            (true, None) => {
                return Err("mig-enabled is true, so mig-devices is needed, if only as {}".into());
            }
            (false, Some(counts)) if !counts.is_empty() => {
                return Err("mig-enabled is false, so there can be no mig-devices".into());
            }
            (false, _) => Form::Off,
        };
        let filters = filters
            .into_iter()
            .map(DeviceFilter::try_from)
            .collect::<Result<_, _>>()?;
        Ok(Self(Rule {
            indices,
            filters,
            form,
        }))
    }
}

impl From<Entry> for Written {
    fn from(Entry(rule): Entry) -> Self {
        let mut filters = Vec::from_iter(rule.filters.into_iter().map(Value::from));
        Self {
            device_filter: match filters.len() {
                ..2 => filters.pop().unwrap_or_default(),
                _ => filters.into(),
            },
            devices: rule.indices.map_or("all".into(), Value::from),
            mig_enabled: rule.form != Form::Off,
            mig_devices: Some(match rule.form {
                Form::Devices(counts) => counts,
                _ => BTreeMap::new(),
            }),
        }
    }
}

/// The text of a file, or of standard input for `-`.
pub fn read(path: &Path) -> Result<String> {
    let bytes = match path == Path::new("-") {
        true => file::read_stream(std::io::stdin(), MAX_SIZE),
        false => file::read(path, MAX_SIZE),
    };
    Ok(file::decode(&bytes.remedy("name a file in mig-parted's format")?).into_owned())
}

impl Configs {
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&read(path)?).map_err(|problem| problem.within(path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let configs: Self = parse_as(text)?;
        match configs
            .mig_configs
            .iter()
            .find(|(_, entries)| entries.is_empty())
        {
            Some((name, _)) => Err(Problem::invalid(
                format!("the config {name:?} has no entry"),
                "give it one, or remove it",
            )),
            None => Ok(configs),
        }
    }

    /// The file's layout of this name, or else one of the default names. A file's only layout needs
    /// no name.
    pub fn select(&self, name: Option<&str>) -> Result<(String, Layout)> {
        let names = || self.mig_configs.keys().map(String::as_str);
        let Some(name) = name.or(names().next().filter(|_| names().count() == 1)) else {
            let cause = format!("the file has {} configs", names().count());
            return Err(Problem::invalid(
                cause,
                format!(
                    "name one, such as {}",
                    abridged(names().chain(["all-disabled"]), 8)
                ),
            ));
        };
        let own = self
            .mig_configs
            .get(name)
            .map(|entries| Layout(entries.iter().map(|it| it.0.clone()).collect()));
        let layout = own
            .or_else(|| Form::named(name).map(Layout::everywhere))
            .ok_or_else(|| {
                let defaults = ["all-disabled", "all-enabled", "all-balanced"];
                let remedy = match closest(name, names().chain(defaults)) {
                    Some(meant) => format!("write {meant}"),
                    None => format!(
                        "use {}",
                        abridged(
                            defaults.into_iter().chain(["all-PROFILE"]).chain(names()),
                            12
                        )
                    ),
                };
                Problem::invalid(format!("there is no MIG layout {name:?}"), remedy)
            })?;
        Ok((name.to_owned(), layout))
    }
}
