//! `nvidia-ctk config`: prints and edits config.toml.

use std::path::Path;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use gpukit_config::location::Location;
use gpukit_config::{Config, keys};
use gpukit_edit::change::FileChange;
use gpukit_edit::config_file::default_text;
use gpukit_edit::config_file::{ConfigFile, Remains};
use gpukit_model::{Problem, Result};
use tracing::warn;

use super::runtime::given;
use crate::nvidia::switch;
use crate::output;

#[derive(Args)]
#[command(args_override_self = true, mut_args = switch::with_value, args_conflicts_with_subcommands = true)]
pub(super) struct Command {
    /// The file to read [default: /etc/nvidia-container-runtime/config.toml]
    #[arg(short, long, visible_alias = "config", value_name = "FILE")]
    config_file: Option<String>,
    /// Set a key; a switch needs no value, and the value nil removes it
    #[arg(long, value_name = "KEY[=VALUE]")]
    set: Vec<String>,
    /// What separates the items of a list; in a value without it, a comma does
    #[arg(long, default_value = ":", value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    set_list_separator: String,
    /// Write the result back to the file
    #[arg(short, long)]
    in_place: bool,
    /// Write the result here [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<String>,
    #[command(subcommand)]
    defaults: Option<Defaults>,
}

#[derive(Subcommand)]
enum Defaults {
    /// Print the default config
    #[command(visible_aliases = ["create-default", "generate-default"])]
    Default {
        /// Write it here [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<String>,
    },
}

impl Command {
    pub(super) fn run(self, usual: Location) -> Result<()> {
        if let Some(Defaults::Default { output }) = &self.defaults {
            return write(given(output), default_text(), usual);
        }
        let source =
            given(&self.config_file).map_or(usual.clone(), |file| Location::find(Some(file)));
        let path = source.path.clone();
        let destination = match given(&self.output) {
            Some(_) if self.in_place => {
                return Err(Problem::invalid(
                    "--in-place and --output both name where to write",
                    "leave out one of them",
                ));
            }
            None if self.in_place => Some(&*path),
            output => output,
        };
        let text = Remains::of(&path)?.into_text(&default_text())?;
        let mut file =
            ConfigFile::parse(&text).map_err(|problem| problem.within(path.display()))?;
        for setting in &self.set {
            file.assign(setting, &self.set_list_separator)
                .map_err(|problem| problem.within(format!("--set {setting}")))?;
        }
        let text = file.to_string();
        // A damaged config would deny every container its GPUs.
        let config = Config::parse(&text)
            .map_err(|problem| problem.within(format!("{} would not be valid", path.display())))?;
        // NVIDIA's guide tells every rootless user to set this key.
        let name = keys::NO_CGROUPS.name;
        if config.no_cgroups && self.set.iter().any(|setting| setting.starts_with(name)) {
            warn!(
                "rootless engines work without no-cgroups, and with it the containers of root's \
                 `docker run --gpus` cannot open their GPUs; to undo it, use --set {name}=false"
            );
        }
        if self.in_place && source.is_installed_copy() {
            warn!(
                "the toolkit's installer owns {} and will undo this; for a lasting change use its \
                 variables, or `gpukit set`",
                path.display()
            );
        }
        write(destination, text, usual)
    }
}

fn write(destination: Option<&Path>, text: String, usual: Location) -> Result<()> {
    match destination {
        Some(path) if path != Path::new("/dev/stdout") => {
            FileChange::to(path, Some(text))?.map_or(Ok(()), |change| change.apply())?;
            // The new rules must outlive damage even if no container starts before it.
            if path == usual.path
                && let Err(error) = usual.load().keep_record(None)
            {
                warn!("cannot keep a record of {}: {error}", path.display());
            }
            Ok(())
        }
        _ => output::print(text),
    }
}
