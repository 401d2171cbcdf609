//! Where a `cdi` command puts its spec.

use std::path::{Path, PathBuf};

use gpukit_cdi::{Format, Origin};
use gpukit_model::cdi::Spec;
use gpukit_model::{Problem, Result};
use tracing::{info, warn};

use crate::output;

pub(super) struct OutputFile {
    /// `None` for standard output.
    pub(super) path: Option<PathBuf>,
    pub(super) format: Format,
}

impl OutputFile {
    /// Without `format`, the file's extension decides, and then YAML.
    pub(super) fn new(path: Option<&Path>, format: Option<Format>) -> Result<Self> {
        let standard_output = ["", "-", "/dev/stdout"].map(Path::new);
        let path = path.filter(|path| !standard_output.contains(path));
        if let Some(directory) = path.filter(|path| path.is_dir()) {
            let cause = format!("{} is a directory", directory.display());
            return Err(Problem::invalid(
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
        let published =
            gpukit_cdi::publish(path, &text, spec, origin.map(|origin| &origin.recipe))?;
        let state = if published.changed {
            "Wrote"
        } else {
            "Unchanged:"
        };
        info!("{state} {} (CDI {})", path.display(), spec.cdi_version);
        for warning in published.warnings {
            warn!("{warning}");
        }
        Ok(())
    }
}
