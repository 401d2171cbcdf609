//! The NRI plugin, which the daemon runs in place of editing the engine's config.

use gpukit_kube::nri::{NriPlugin, Rules};
use gpukit_model::{Problem, Result};

use super::flags::{self, Flags};

/// `None` if it is switched off.
pub(super) fn plugin(flags: &Flags) -> Result<Option<(NriPlugin, Rules)>> {
    if !flags.switch(flags::NRI)? {
        return Ok(None);
    }
    let namespace = flags.optional(flags::NRI_NAMESPACE).ok_or_else(|| {
        Problem::new(
            format!(
                "{} needs {}",
                flags::NRI.label(),
                flags::NRI_NAMESPACE.label()
            ),
            "name the namespace whose pods may have management devices",
        )
    })?;
    let text = flags.text(flags::NRI_INDEX);
    let index = text.parse().ok().filter(|index| *index < 100);
    let called_as = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let own_name = || {
        called_as
            .file_name()
            .unwrap_or_default()
            .display()
            .to_string()
    };
    let name = std::env::var("NRI_PLUGIN_NAME")
        .ok()
        .filter(|name| !name.is_empty());
    let plugin = NriPlugin {
        socket: flags.path(flags::NRI_SOCKET).unwrap_or_default(),
        host: None,
        cri: None,
        name: name.unwrap_or_else(own_name),
        index: index.ok_or_else(|| flags::NRI_INDEX.refuse(&text, "give a number from 0 to 99"))?,
    };
    let rules = Rules {
        management_namespaces: [vec![namespace], flags.list(flags::NRI_MANAGEMENT)].concat(),
        namespaces: flags.list(flags::NRI_ALLOWED),
    };
    Ok(Some((plugin, rules)))
}
