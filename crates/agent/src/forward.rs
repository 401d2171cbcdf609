// FORWARDER

use gpukit_config::location::{Loaded, Location};
use gpukit_kube::config::Config;
use gpukit_linux::host::Host;
use gpukit_model::Result;
use gpukit_settings::{PLUGIN_CONFIG, Settings, keys};

pub(crate) fn effective(_: &Host) -> Loaded {
    Location::find(None).load()
}

pub(crate) struct AgentConfig {
    pub(crate) nri: bool,
    pub(crate) nri_namespaces: Vec<String>,
    pub(crate) nri_management_namespaces: Vec<String>,
}

pub(crate) fn agent(settings: &Settings) -> AgentConfig {
    let names = |key| {
        settings
            .get(key)
            .and_then(|names| serde_json::from_value(names.clone()).ok())
            .unwrap_or_default()
    };
    AgentConfig {
        nri: settings.get(keys::NRI).is_some_and(|on| on == true),
        nri_namespaces: names(keys::NRI_NAMESPACES),
        nri_management_namespaces: names(keys::NRI_MANAGEMENT),
    }
}

pub(crate) struct PluginConfig {
    pub(crate) config: Config,
    pub(crate) warnings: Vec<String>,
    pub(crate) document: Box<str>,
}

pub(crate) fn plugin_config(_: &Settings) -> Result<PluginConfig> {
    let (config, warnings) = Config::load(PLUGIN_CONFIG.as_ref())?;
    let text = gpukit_model::Remedy::remedy(std::fs::read_to_string(PLUGIN_CONFIG), "try again")?;
    Ok(PluginConfig {
        config,
        warnings,
        document: text.into(),
    })
}
