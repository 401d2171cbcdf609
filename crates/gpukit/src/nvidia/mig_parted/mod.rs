//! `nvidia-mig-parted`.

mod hooks;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use gpukit_config::plugin::parse_as;
use gpukit_linux::atomic;
use gpukit_mig::parted::checkpoint::Checkpoint;
use gpukit_mig::parted::{self, Configs};
use gpukit_mig::{Declared, Layout, Node, Obstacle, Origin, Resets};
use gpukit_model::problem::REPORT_BUG;
use gpukit_model::{Problem, Remedy, Result};

use self::hooks::{Hooks, Stage};
use super::given::{Given, given};
use super::switch;
use crate::mig::{self, driver_settings};
use crate::output;

/// Partitions GPUs with MIG, from a file of named layouts.
#[derive(Parser)]
#[command(name = "nvidia-mig-parted", version, mut_args = switch::with_value)]
struct Flags {
    /// Accepted and not used
    #[arg(long, short, global = true, env = "MIG_PARTED_DEBUG")]
    debug: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Declare a layout, and give it to the GPUs
    #[command(mut_args = switch::with_value)]
    Apply {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        hooks: HooksFile,
        /// Reset no GPU, and leave a mode that needs it pending
        #[arg(long, short, env = "MIG_PARTED_SKIP_RESET")]
        skip_reset: bool,
    },
    /// Fail unless every GPU has a layout's form
    #[command(mut_args = switch::with_value)]
    Assert {
        #[command(flatten)]
        selection: Selection,
        /// Only check the file
        #[arg(long, short = 'a', env = "MIG_PARTED_VALID_CONFIG")]
        valid_config: bool,
    },
    /// Print the layout that the GPUs have
    Export {
        #[arg(long, short, env = "MIG_PARTED_OUTPUT_FORMAT", default_value = "yaml")]
        output_format: Format,
        /// The name to give it
        #[arg(
            long,
            short = 'l',
            env = "MIG_PARTED_CONFIG_LABEL",
            default_value = "current"
        )]
        config_label: String,
    },
    /// Print the default layouts of this node's GPUs
    GenerateConfig {
        #[arg(long, short, default_value = "yaml")]
        output_format: Format,
        #[arg(long, short = 'f')]
        output_file: Option<Given<PathBuf>>,
    },
    /// Save each instance with its place
    Checkpoint(CheckpointFile),
    /// Declare what a checkpoint holds, and give it to the GPUs
    Restore {
        #[command(flatten)]
        file: CheckpointFile,
        #[command(flatten)]
        hooks: HooksFile,
    },
}

#[derive(clap::Args)]
struct Selection {
    /// The file of layouts; - is standard input
    #[arg(long, short = 'f', env = "MIG_PARTED_CONFIG_FILE")]
    config_file: PathBuf,
    /// The layout's name [default: the file's only one]
    #[arg(long, short = 'c', env = "MIG_PARTED_SELECTED_CONFIG")]
    selected_config: Option<Given<String>>,
    /// Only the MIG mode counts
    #[arg(long, short, env = "MIG_PARTED_MODE_CHANGE_ONLY")]
    mode_only: bool,
}

#[derive(clap::Args)]
struct HooksFile {
    /// Programs to run around the steps
    #[arg(long, short = 'k', env = "MIG_PARTED_HOOKS_FILE")]
    hooks_file: Option<Given<PathBuf>>,
}

#[derive(clap::Args)]
struct CheckpointFile {
    #[arg(long, short = 'f', env = "MIG_PARTED_CHECKPOINT_FILE")]
    checkpoint_file: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Yaml,
    Json,
}

pub(crate) fn main() -> Result<ExitCode> {
    // Scripts know only the statuses 0 and 1.
    let flags = match Flags::try_parse_from(switch::go_arguments()) {
        Ok(flags) => flags,
        Err(error) => {
            let _ = error.print();
            return Ok(ExitCode::from(u8::from(error.use_stderr())));
        }
    };
    let node = || Node::read(&driver_settings()?);
    match flags.command {
        Command::Apply {
            selection,
            hooks,
            skip_reset,
        } => {
            let (name, layout) = selection.layout()?;
            let hooks = hooks.load(vec![
                (
                    "MIG_PARTED_CONFIG_FILE",
                    selection.config_file.display().to_string(),
                ),
                ("MIG_PARTED_SELECTED_CONFIG", name.clone()),
                (
                    "MIG_PARTED_MODE_CHANGE_ONLY",
                    selection.mode_only.to_string(),
                ),
                ("MIG_PARTED_SKIP_RESET", skip_reset.to_string()),
            ])?;
            let resets = if skip_reset {
                Resets::Forbidden
            } else {
                Resets::Allowed
            };
            apply(name, layout, &hooks, resets, selection.mode_only)?;
            output::print("MIG configuration applied successfully\n")?;
        }
        Command::Assert {
            selection,
            valid_config,
        } => {
            let (_, layout) = selection.layout()?;
            if !valid_config {
                assert(&node()?, &layout)?;
            }
            output::print(match (valid_config, selection.mode_only) {
                (true, _) => "Selected MIG configuration is valid\n",
                (_, true) => "Selected MIG mode settings from configuration currently applied\n",
                _ => "Selected MIG configuration currently applied\n",
            })?;
        }
        Command::Export {
            output_format,
            config_label,
        } => {
            output::print(output_format.text(&Configs::of_present(&node()?.gpus, &config_label))?)?
        }
        Command::GenerateConfig {
            output_format,
            output_file,
        } => {
            let text = output_format.text(&Configs::of_defaults(&node()?.gpus))?;
            given(&output_file).map_or_else(|| output::print(&text), |path| write(&path, &text))?;
        }
        Command::Checkpoint(file) => {
            write(
                &file.checkpoint_file,
                &Format::Json.text(&Checkpoint::of(&node()?.gpus))?,
            )?;
            output::print("MIG configuration checkpointed successfully\n")?;
        }
        Command::Restore {
            file: CheckpointFile {
                checkpoint_file: path,
            },
            hooks,
        } => {
            let checkpoint: Checkpoint = parse_as(&parted::read(&path)?)
                .map_err(|problem| problem.within(path.display()))?;
            let (name, layout) = (
                path.display().to_string(),
                checkpoint.layout(&node()?.gpus)?,
            );
            let hooks = hooks.load(vec![("MIG_PARTED_CHECKPOINT_FILE", name.clone())])?;
            apply(name, layout, &hooks, Resets::Allowed, false)?;
            output::print("MIG configuration restored successfully\n")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Selection {
    fn layout(&self) -> Result<(String, Layout)> {
        let (name, layout) =
            Configs::load(&self.config_file)?.select(given(&self.selected_config).as_deref())?;
        Ok((
            name,
            if self.mode_only {
                layout.modes_only()
            } else {
                layout
            },
        ))
    }
}

impl HooksFile {
    fn load(&self, variables: Vec<(&'static str, String)>) -> Result<Hooks> {
        Hooks::load(given(&self.hooks_file).as_deref(), variables)
    }
}

impl Format {
    fn text(self, value: &impl serde::Serialize) -> Result<String> {
        match self {
            Self::Yaml => serde_saphyr::to_string(value).remedy(REPORT_BUG),
            Self::Json => Ok(serde_json::to_string_pretty(value).remedy(REPORT_BUG)? + "\n"),
        }
    }
}

fn write(path: &Path, text: &str) -> Result<()> {
    atomic::write(path, text.as_bytes(), 0o644)
        .map(drop)
        .remedy("name a file that can be written")
}

/// With `may_stay_pending`, a mode that waits for a reset is all that was asked for.
fn apply(
    name: String,
    layout: Layout,
    hooks: &Hooks,
    resets: Resets,
    may_stay_pending: bool,
) -> Result<()> {
    let (declared, settings) = (
        Declared {
            origin: Origin::Command,
            name,
            layout,
        },
        driver_settings()?,
    );
    hooks.run(Stage::ApplyStart)?;
    let steps = || {
        // The hooks stop the driver's clients, which must not happen for a layout that does not fit.
        let plans = Node::read(&settings)?.plans(&declared.layout)?;
        if plans.iter().any(|plan| plan.mode.is_some()) {
            hooks.run(Stage::PreApplyMode)?;
        }
        if plans
            .iter()
            .any(|plan| !plan.destroy.is_empty() || !plan.create.is_empty())
        {
            hooks.run(Stage::PreApplyConfig)?;
        }
        let mut outcome = mig::apply(&declared, &settings, resets)?;
        (outcome.obstacles)
            .retain(|_, it| !(may_stay_pending && matches!(it, Obstacle::NeedsReset(_))));
        outcome.result()
    };
    let applied = steps();
    applied.and(hooks.run(Stage::ApplyExit))
}

fn assert(node: &Node, layout: &Layout) -> Result<()> {
    let unnamed = node
        .gpus
        .iter()
        .filter(|gpu| layout.rule_for(gpu).is_none());
    let unnamed = unnamed.map(|gpu| format!("GPU {} has no entry", gpu.index));
    let lost = node
        .lost
        .iter()
        .map(|gpu| format!("GPU {} does not answer", gpu.index));
    let plans = node.plans(layout)?.into_iter();
    let differing = plans.map(|plan| format!("GPU {} needs this: {plan}", plan.gpu.index));
    match Vec::from_iter(unnamed.chain(lost).chain(differing)) {
        none if none.is_empty() => Ok(()),
        all => Err(Problem::new(
            format!("the layout is not in force: {}", all.join("; ")),
            "apply it",
        )),
    }
}
