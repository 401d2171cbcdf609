//! The config.toml that `nvidia-ctk config default` prints.

use gpukit_config::{File, InDefaultFile, Key, keys};

use crate::toml::spell;

pub fn default_text() -> String {
    let split = |key: &Key| key.name.rsplit_once('.').unwrap_or(("", key.name));
    let is_set = |key: &Key| key.in_default_file == InDefaultFile::Set;
    let (mut all, mut text) = (Vec::from_iter(keys::of(File::Toml)), String::new());
    // The keys of a table come together, wherever their entries are.
    all.sort_by_key(|key| keys::of(File::Toml).position(|first| split(&first).0 == split(key).0));
    for keys in all.chunk_by(|one, other| split(one).0 == split(other).0) {
        let table = split(&keys[0]).0;
        // Scripts append the tables that NVIDIA's file lacks, and a table may appear only once.
        if table != "gpukit" && !keys.iter().any(is_set) {
            continue;
        }
        if !table.is_empty() {
            text += &format!("\n[{table}]\n");
        }
        for key in keys {
            let (mark, value) = match key.in_default_file {
                InDefaultFile::Set => ("", key.kind.default_value()),
                InDefaultFile::Commented => ("#", key.kind.default_value()),
                InDefaultFile::Example(example) => ("#", example.into()),
            };
            text += &format!("{mark}{} = {}\n", split(key).1, spell(&value));
        }
    }
    text
}
