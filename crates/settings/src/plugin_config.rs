//! The device plugin's config as a value: the settings on top of the administrator's own config.

use gpukit_config::plugin::{Config, PATH};
use gpukit_edit::change;
use gpukit_model::Result;
use serde_json::Value;

use crate::render::plugin::Base;
use crate::render::{Displaced, drop_in, is_rendered};
use crate::{Settings, service, store};

#[derive(Debug, Clone, PartialEq)]
pub struct PluginConfig {
    pub config: Config,
    pub warnings: Vec<String>,
    /// The same as a document. Its JSON text is a config file.
    pub document: Value,
}

/// For a plugin that runs in the agent. One in its own unit reads the rendered file instead.
pub fn plugin_config(settings: &Settings) -> Result<PluginConfig> {
    let base = read_base(&displaced()?)?;
    let document = base.document(&Settings {
        inherited: base.inherited(),
        ..settings.clone()
    });
    let (config, warnings) = Config::from_document(&document, PATH.as_ref())?;
    Ok(PluginConfig {
        config,
        warnings,
        document,
    })
}

pub(crate) fn displaced() -> Result<Displaced> {
    Ok(store::DISPLACED.load()?.unwrap_or_default())
}

pub(crate) fn read_base(displaced: &Displaced) -> Result<Base> {
    let now = change::read(PATH.as_ref())?;
    let of_unit = drop_in::own_config(&unit_without_ours(displaced)?.unwrap_or_default());
    Base::new(now.as_deref(), displaced.original(PATH), of_unit)
}

/// The text of the plugin's unit, followed by the drop-ins that ours overrides or has replaced.
pub(crate) fn unit_without_ours(displaced: &Displaced) -> Result<Option<String>> {
    let Some(unit) = service::unit_text()? else {
        return Ok(None);
    };
    let earlier = service::earlier_drop_ins()?;
    let now = change::read(drop_in::PATH.as_ref())?;
    let replaced = (now.as_deref().filter(|text| !is_rendered(text)))
        .or(displaced.original(drop_in::PATH))
        .unwrap_or_default();
    Ok(Some([&unit, &earlier, replaced].join("\n\n")))
}
