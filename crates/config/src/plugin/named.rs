//! Chooses one of a directory's config files, as a mounted ConfigMap has them, by its name.

use std::path::{Path, PathBuf};

use gpukit_linux::file;
use gpukit_model::text::abridged;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};

/// The label of a Node that names its config.
pub const CONFIG_LABEL: &str = "nvidia.com/device-plugin.config";

/// Sorted. The kubelet keeps its own files in such a directory under names that start with `..`.
pub fn config_names(directory: &Path) -> Result<Vec<String>> {
    let paths = file::list(directory).remedy("mount the ConfigMap with the configs there")?;
    let files = paths.iter().filter(|path| !path.is_dir());
    let names = files.filter_map(|path| path.file_name()?.to_str());
    let mut names = Vec::from_iter(names.filter(|name| !name.starts_with("..")).map(Into::into));
    names.sort();
    Ok(names)
}

/// `name` is only compared with the directory's entries, so it cannot lead elsewhere.
pub fn named_config(directory: &Path, name: &str) -> Result<PathBuf> {
    let names = config_names(directory)?;
    if names.iter().any(|known| known == name) {
        return Ok(directory.join(name));
    }
    let remedy = match names.is_empty() {
        true => "add that config".to_owned(),
        false => format!("add that config, or name one of {}", abridged(&names, 20)),
    };
    let cause = format!("{} has no config named {name:?}", directory.display());
    Err(Problem::new(cause, remedy).with_kind(ErrorKind::NotFound))
}
