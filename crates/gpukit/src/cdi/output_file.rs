//! Where a `cdi` command puts its spec.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpukit_cdi::specs::{Format, Specs};
use gpukit_config::Config;
use gpukit_discover::cdi::{self, Origin, Recipe, refresh};
use gpukit_linux::program;
use gpukit_model::cdi::{DYNAMIC_DIRECTORY, Spec};
use gpukit_model::{Problem, Result};
use gpukit_node::devices::is_gpu_node;

use crate::output;

pub(super) struct OutputFile {
    /// `None` for standard output.
    pub(super) path: Option<PathBuf>,
    pub(super) format: Format,
}

impl OutputFile {
    /// Without `format`, the file's extension decides, and then YAML.
    pub(super) fn new(path: Option<&Path>, format: Option<Format>) -> Result<Self> {
        let path = path.filter(|path| {
            !["", "-", "/dev/stdout"]
                .iter()
                .any(|name| path.as_os_str() == *name)
        });
        if let Some(directory) = path.filter(|path| path.is_dir()) {
            let cause = format!("{} is a directory", directory.display());
            return Err(Problem::new(
                cause,
                "name a file in it, such as nvidia.yaml",
            ));
        }
        let format = format.or(path.and_then(Format::of)).unwrap_or(Format::Yaml);
        let path = path.map(|path| match (path.extension(), format) {
            (Some(_), _) => path.to_owned(),
            (None, Format::Json) => path.with_extension("json"),
            (None, Format::Yaml) => path.with_extension("yaml"),
        });
        Ok(Self { path, format })
    }

    /// A spec that was not generated here has no `origin`.
    pub(super) fn emit(&self, spec: &Spec, origin: Option<&Origin>) -> Result<()> {
        let text = match origin {
            Some(origin) => origin.render(spec, self.format)?,
            None => self.format.render(spec)?,
        };
        let Some(path) = &self.path else {
            return output::print(text);
        };
        let is_in_use = refresh::is_in_spec_directory(path, &Config::default());
        let _lock = is_in_use.then(refresh::lock).transpose()?;
        let before = is_in_use.then(|| gpus_of_all(&spec.kind)).flatten();
        let state = if cdi::write_text(path, &text)? {
            "Wrote"
        } else {
            "Unchanged:"
        };
        output::note(format_args!(
            "{state} {} (CDI {})",
            path.display(),
            spec.cdi_version
        ));
        if Format::of(path).is_none() {
            output::warn("engines read only specs whose names end in .yaml or .json");
        } else if is_in_use {
            warn_if_not_in_force(path, spec, origin.map(|origin| &origin.recipe));
        }
        if let Some((before, file)) = before
            && gpus_of_all(&spec.kind).is_some_and(|(now, _)| !now.is_subset(&before))
        {
            output::warn(format_args!(
                "{}=all now gives GPUs that {} left out; to keep them out, run this again with --device-id",
                spec.kind,
                file.display()
            ));
        }
        Ok(())
    }
}

/// The GPUs' nodes that the engines give for `all`, and the file that says so.
fn gpus_of_all(kind: &str) -> Option<(BTreeSet<PathBuf>, PathBuf)> {
    let specs = Specs::load(&Config::default().spec_dirs, &[kind]);
    let (file, all) = specs.find(&format!("{kind}=all")).ok()?;
    let nodes = all
        .container_edits
        .device_nodes
        .iter()
        .map(|node| node.path.clone());
    Some((
        nodes.filter(|path| is_gpu_node(path)).collect(),
        file.path.clone(),
    ))
}

fn warn_if_not_in_force(path: &Path, spec: &Spec, recipe: Option<&Recipe>) {
    let specs = Specs::load(&Config::default().spec_dirs, &[&spec.kind]);
    let overridden = spec.devices.iter().find_map(|device| {
        match specs.find(&format!("{}={}", spec.kind, device.name)) {
            Ok((file, _)) if program::is_same(&file.path, path) => None,
            Ok((file, _)) => Some(format!("{} overrides this spec", file.path.display())),
            Err(conflict) => Some(conflict.to_string()),
        }
    });
    overridden.iter().for_each(output::warn);
    let is_narrow = recipe.is_some_and(|recipe| recipe.mode.is_none() && !recipe.has_every_gpu());
    if is_narrow && program::is_same(&path.with_file_name(""), Path::new(DYNAMIC_DIRECTORY)) {
        output::warn(format_args!(
            "a reboot empties {DYNAMIC_DIRECTORY}; to keep this choice of devices, write the spec to /etc/cdi"
        ));
    }
}
