//! Takes over a drop-in that holds a copy of the whole CRI section, as NVIDIA's tools write it.
//!
//! The copy hides whatever the administrator later changed in the other files. After the takeover, a
//! key that those files set follows them again, and one that only the copy has is kept.

use gpukit_edit::toml::{spell, spell_key};
use gpukit_model::Result;
use serde_json::Value;

use super::schema::{self, Version};
use super::{Config, MARK};
use crate::engine::Request;
use crate::engine::file::EngineFile;
use gpukit_edit::document::{Document, at, is_hollow, is_zero, leaves};

/// containerd refuses a config that sets both keys of a pair.
const CONFLICTS: [[[&str; 2]; 2]; 2] = [
    [["cni", "bin_dir"], ["cni", "bin_dirs"]],
    [["registry", "config_path"], ["registry", "mirrors"]],
];

impl Config<'_> {
    /// Removes the copied settings from the drop-in. If the handlers go into the administrator's file
    /// at index `home`, the drop-in keeps nothing of the CRI section.
    pub(super) fn take_over(&mut self, home: Option<usize>, request: &Request) -> Result<()> {
        let imported = self.files.drop_in_position.is_some();
        let Some(drop_in) = self.files.drop_in.as_mut().filter(|file| file.exists()) else {
            return Ok(());
        };
        let own_version = Version::of(drop_in)?.unwrap_or(self.version);
        let settled = own_version == self.version && drop_in.document.to_string().starts_with(MARK);
        let Some(copy) = drop_in.get(&own_version.section()).cloned() else {
            return Ok(());
        };
        let nothing_to_do = if home.is_some() { !imported } else { settled };
        if nothing_to_do {
            return Ok(());
        }

        let configs = schema::section(
            &self.files.configs,
            self.version,
            self.merges != Some(false),
        );
        let defaults = at(&self.defaults, &own_version.section()).unwrap_or(&Value::Null);
        let our_default = schema::handlers(&copy).default_is_ours(request);
        let mut kept = Vec::new();
        for (key, value) in leaves(&copy) {
            match (&key[..], at(&configs, &key)) {
                (["containerd", "default_runtime_name"], _) if our_default => {}
                (["enable_cdi"], _) if request.enable_cdi => {}
                (["containerd", "runtimes", name, ..], _)
                    if request.has(name) && is_setting(&key, value, &configs, defaults) =>
                {
                    kept.push((key, value))
                }
                (_, Some(theirs)) => {
                    if theirs != value && imported {
                        let (key, theirs, value) = (spell_key(&key), spell(theirs), spell(value));
                        let path = drop_in.path.display();
                        self.notes.push(format!(
                            "{key} = {theirs} now takes effect; {path} had hidden it with {value}"
                        ));
                    }
                    // If containerd does not merge files, this value may be in a file that it
                    // ignores.
                    if self.merges != Some(true) {
                        kept.push((key, theirs));
                    }
                }
                _ if is_setting(&key, value, &configs, defaults) => kept.push((key, value)),
                _ => {}
            }
        }

        drop_in.document.remove(&own_version.section())?;
        if leaves(drop_in.document.values())
            .iter()
            .all(|(key, _)| key == &["version"])
        {
            let comments = comment_lines(drop_in);
            drop_in.document = Document::parse(&comments)?;
        }
        drop_in.document.set(&["version"], &self.version.0.into())?;
        let home = home.map_or(drop_in, |index| &mut self.files.configs[index]);
        for (key, value) in kept {
            let key = self.version.key(&key);
            if home.get(&key).is_none() {
                // These are the administrator's settings, so they get no undo record.
                home.document
                    .set(&key, value)
                    .map_err(|problem| home.blame(problem))?;
            }
        }
        Ok(())
    }
}

fn comment_lines(file: &EngineFile) -> String {
    let text = file.document.to_string();
    text.split_inclusive('\n')
        .filter(|line| line.trim_start().starts_with('#'))
        .collect()
}

/// Whether a key that only the copy has is a real setting. A copy of a dump is mostly defaults.
fn is_setting(key: &[&str], value: &Value, configs: &Value, defaults: &Value) -> bool {
    let conflicts = |[one, other]: &[[&str; 2]; 2]| {
        let set = |key| at(configs, key).is_some_and(|value| !is_zero(value) && !is_hollow(value));
        (key.starts_with(one) && set(other)) || (key.starts_with(other) && set(one))
    };
    match key {
        ["containerd", "runtimes", _, "sandboxer" | "sandbox_mode"] if value == "podsandbox" => {
            false
        }
        // containerd 1 gives a handler's other keys no defaults.
        [
            "containerd",
            "runtimes" | "default_runtime" | "untrusted_workload_runtime",
            ..,
        ] => !is_zero(value),
        _ => {
            at(defaults, key).map_or(value != "", |default| default != value)
                && !CONFLICTS.iter().any(conflicts)
        }
    }
}
