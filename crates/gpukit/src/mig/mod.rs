//! `gpukit mig`.

mod show;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use gpukit_agent::api::DEFAULT_SOCKET;
use gpukit_config::location::Location;
use gpukit_linux::socket;
use gpukit_mig::parted::Configs;
use gpukit_mig::{Change, Declared, Form, Layout, Node, Origin, Outcome, Resets, declared};
use gpukit_model::inventory::DriverSettings;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_settings::transaction;

use crate::driver::RootArgs;
use crate::output;

/// For the agent to finish a change that it has begun.
const LOCK_WAIT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Declare a layout and give it to the GPUs, or go on with the one that is declared
    Apply(Apply),
    /// Declare no layout any more, and leave the GPUs as they are
    Forget,
}

#[derive(clap::Args)]
struct Apply {
    /// A name such as all-1g.10gb, all-balanced or all-disabled, or counts such as 3g.40gb=1 1g.10gb=4
    #[arg(value_name = "LAYOUT")]
    words: Vec<String>,
    /// Take the layout from this file in mig-parted's format; - is standard input
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// Only the GPUs with these indices. The others keep what was declared for them
    #[arg(
        long,
        value_name = "INDICES",
        value_delimiter = ',',
        requires = "words",
        conflicts_with = "file"
    )]
    gpus: Vec<u32>,
    /// Reset an idle GPU whose mode needs that, as on an A100 or an A30
    #[arg(long)]
    reset: bool,
    /// Print the steps, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub(crate) fn driver_settings() -> Result<DriverSettings> {
    RootArgs::default().settings(Location::find(None))
}

impl Args {
    pub(crate) fn run(&self) -> Result<()> {
        match &self.command {
            None => show::run(self.json),
            Some(Command::Apply(apply)) => apply.run(),
            Some(Command::Forget) => {
                if let Some(declared) = by_settings()? {
                    let remedy = "run `gpukit unset kubelet-device-plugins.nvidia.device-partitioning-strategy`";
                    return Err(Problem::refused(
                        format!("this node's layout is {declared}"),
                        remedy,
                    ));
                }
                if let Some(problem) =
                    gpukit_mig::forget(&driver_settings()?, &declared::lock(LOCK_WAIT)?)?
                {
                    tracing::warn!("{problem}");
                }
                output::print(
                    "No layout is declared. The GPUs keep their instances until the next reboot.\n",
                )
            }
        }
    }
}

fn by_settings() -> Result<Option<Declared>> {
    Ok(transaction::stored()?
        .partitioning()
        .map(Declared::by_settings))
}

/// The layout in force. The agent may not have stored that of the settings yet, or removed it.
fn in_force() -> Result<Option<Declared>> {
    Ok(match Declared::load()? {
        Some(stored) if stored.origin == Origin::Label => Some(stored),
        stored => by_settings()?.or(stored.filter(|it| it.origin == Origin::Command)),
    })
}

/// Fails if the layout in force outranks `declared`.
fn check_rank(declared: &Declared) -> Result<()> {
    match in_force() {
        Err(problem) if problem.kind == ErrorKind::Damaged && Declared::load().is_err() => Ok(()),
        old => old?.map_or(Ok(()), |old| old.admits(declared)),
    }
}

/// Declares the layout, and carries out what can be now.
pub(crate) fn apply(
    declared: &Declared,
    settings: &DriverSettings,
    resets: Resets,
) -> Result<Outcome> {
    let lock = declared::lock(LOCK_WAIT)?;
    check_rank(declared)?;
    Change::begin(declared, settings, &lock)?.finish(resets)
}

impl Apply {
    fn run(&self) -> Result<()> {
        let (declared, settings) = (self.declared()?, driver_settings()?);
        let node = Node::read(&settings)?;
        node.driver.platform.require_ordinary("MIG")?;
        if let Some(index) = self
            .gpus
            .iter()
            .find(|index| node.gpus.iter().all(|gpu| gpu.index != **index))
        {
            return Err(Problem::invalid(
                format!("this node has no GPU {index}"),
                "name those that `gpukit mig` lists",
            ));
        }
        if self.dry_run {
            check_rank(&declared)?;
            let steps = show::steps(&node, &declared.layout)?;
            return output::print(if steps.is_empty() {
                "Nothing would change.\n".to_owned()
            } else {
                show::lines(&steps)
            });
        }
        let resets = if self.reset {
            Resets::Allowed
        } else {
            Resets::Forbidden
        };
        let outcome = apply(&declared, &settings, resets)?;
        for plan in &outcome.done {
            output::print(format_args!("GPU {}: {plan}\n", plan.gpu.index))?;
        }
        if !socket::is_served(DEFAULT_SOCKET) && declared.origin != Origin::Label {
            tracing::warn!(
                "no agent runs here, so a reboot ends this layout. To fix: systemctl enable --now gpukit-agent"
            );
        }
        outcome.result()?;
        output::print(format_args!("The GPUs have the layout {declared}.\n"))
    }

    fn declared(&self) -> Result<Declared> {
        let (name, mut layout) = match (&self.file, &self.words[..]) {
            (None, []) => {
                let none = || {
                    Problem::invalid(
                        "no layout is declared",
                        "name one, as in `gpukit mig apply all-1g.10gb`",
                    )
                };
                return in_force()?.ok_or_else(none);
            }
            (Some(path), [] | [_]) => {
                Configs::load(path)?.select(self.words.first().map(String::as_str))?
            }
            (Some(_), _) => {
                return Err(Problem::invalid(
                    "a file takes one name",
                    "leave out --file, or the counts",
                ));
            }
            (None, [name]) if !name.contains('=') => Configs::default().select(Some(name))?,
            (None, counts) => (counts.join(" "), Layout::everywhere(counted(counts)?)),
        };
        if self.gpus.is_empty() {
            return Ok(Declared {
                origin: Origin::Command,
                name,
                layout,
            });
        }
        let earlier = in_force()?.map(|it| it.layout).unwrap_or_default();
        layout = (layout.0.into_iter())
            .fold(earlier, |all, rule| all.with(self.gpus.clone(), rule.form));
        Ok(Declared {
            origin: Origin::Command,
            name: "given for single GPUs".to_owned(),
            layout,
        })
    }
}

fn counted(words: &[String]) -> Result<Form> {
    let mut counts = BTreeMap::<_, u32>::new();
    for word in words {
        let parts = word
            .split_once('=')
            .and_then(|(name, count)| Some((name, count.parse::<u32>().ok()?)));
        let (name, count) = parts.ok_or_else(|| {
            Problem::invalid(
                format!("{word:?} is no count of a profile"),
                "write each like 1g.10gb=4",
            )
        })?;
        let total = counts.entry(name.parse()?).or_default();
        *total = total.saturating_add(count);
    }
    Ok(Form::Devices(counts))
}
