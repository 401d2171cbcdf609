//! The NRI plugin, which the daemon runs in place of editing the engine's config.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpukit_kube::nri::{self, Rules};
use gpukit_model::{Problem, Remedy, Result};

use super::flags::{self, Flags};

pub(super) struct NriPlugin {
    options: nri::NriPlugin,
    rules: Rules,
    serving: Arc<AtomicBool>,
}

impl NriPlugin {
    pub(super) fn new(flags: &Flags) -> Result<Option<Self>> {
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
        let options = nri::NriPlugin {
            socket: flags.path(flags::NRI_SOCKET).unwrap_or_default(),
            host: None,
            name: name.unwrap_or_else(own_name),
            index: index
                .ok_or_else(|| flags::NRI_INDEX.refuse(&text, "give a number from 0 to 99"))?,
        };
        let rules = Rules {
            management_namespaces: [vec![namespace], flags.list(flags::NRI_MANAGEMENT)].concat(),
            namespaces: flags.list(flags::NRI_ALLOWED),
        };
        Ok(Some(Self {
            options,
            rules,
            serving: Arc::default(),
        }))
    }

    /// On a thread of its own, so that no container waits for a repair. It ends with the process.
    pub(super) fn start(&self) -> Result<()> {
        let limits = "raise the limits on open files and threads";
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .remedy(limits)?;
        let (serving, rules, plugin) = (
            self.serving.clone(),
            self.rules.clone(),
            self.options.clone(),
        );
        let serve = move || loop {
            let report = |result: Result<()>| serving.store(result.is_ok(), Ordering::Relaxed);
            report(Err(runtime.block_on(plugin.serve(|| rules.clone(), report))));
            std::thread::sleep(std::time::Duration::from_secs(1));
        };
        std::thread::Builder::new()
            .spawn(serve)
            .map(drop)
            .remedy(limits)
    }

    pub(super) fn is_serving(&self) -> bool {
        self.serving.load(Ordering::Relaxed)
    }
}
