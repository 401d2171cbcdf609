//! `gpukit cdi`, which is also `nvidia-ctk cdi`.

mod generate;
mod output_file;

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueEnum};
use gpukit_cdi::MAX_SIZE;
use gpukit_cdi::specs::Specs;
use gpukit_config::location::Location;
use gpukit_linux::{Context, file};
use gpukit_model::reroot::{Reroot, Side};
use gpukit_model::{Remedy, Result};
use tracing::{info, warn};

use self::output_file::OutputFile;
use crate::driver::any_path;
use crate::output;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Describe this node's GPUs in a CDI spec
    Generate(Box<generate::Flags>),
    /// List the devices in the CDI specs on disk
    List(List),
    /// Rewrite a CDI spec
    #[command(subcommand)]
    Transform(Transform),
}

#[derive(Args)]
pub(crate) struct List {
    /// Look here instead of in the spec-dirs of config.toml; a later directory wins
    #[arg(long, value_name = "DIR", env = "NVIDIA_CTK_CDI_SPEC_DIRS", value_delimiter = ',', value_parser = any_path)]
    spec_dir: Vec<PathBuf>,
}

#[derive(Subcommand)]
pub(crate) enum Transform {
    /// Move its paths from one root to another
    Root(TransformRoot),
}

#[derive(Args)]
#[command(args_override_self = true)]
pub(crate) struct TransformRoot {
    /// The root that the paths are under now
    #[arg(long, default_value = "/", value_name = "DIR", value_parser = any_path)]
    from: PathBuf,
    /// The root to put them under
    #[arg(long, default_value = "/", value_name = "DIR", value_parser = any_path)]
    to: PathBuf,
    /// The spec to read, or - for standard input
    #[arg(long, default_value = "-", value_name = "FILE")]
    input: PathBuf,
    /// Write the result here [default: standard output]
    #[arg(long, value_name = "FILE", value_parser = any_path)]
    output: Option<PathBuf>,
    /// Whose paths to move
    #[arg(long, default_value = "host")]
    relative_to: RelativeTo,
}

#[derive(Clone, Copy, ValueEnum)]
enum RelativeTo {
    Host,
    Container,
}

impl Command {
    pub(crate) fn run(self, config: Location) -> Result<()> {
        match self {
            Self::Generate(flags) => flags.run(config),
            Self::List(flags) => flags.run(config),
            Self::Transform(Transform::Root(flags)) => flags.run(),
        }
    }
}

impl List {
    fn run(mut self, config: Location) -> Result<()> {
        self.spec_dir.retain(|directory| directory != Path::new(""));
        let directories = if self.spec_dir.is_empty() {
            config.load().intact()?.spec_dirs.clone()
        } else {
            self.spec_dir
        };
        let specs = Specs::load_all(&directories);
        for file in &specs.broken {
            warn!("{}", file.problem);
        }
        let mut names = specs.names();
        names.retain(|name| {
            specs
                .find(name)
                .map_err(|problem| warn!("{problem}"))
                .is_ok()
        });
        info!("Found {} CDI devices", names.len());
        let lines: String = names.into_iter().map(|name| name + "\n").collect();
        output::print(lines)
    }
}

impl TransformRoot {
    fn run(self) -> Result<()> {
        let (name, bytes) = if self.input == Path::new("-") {
            let name = Path::new("standard input");
            let bytes = file::read_stream(std::io::stdin(), MAX_SIZE);
            (name, bytes.cannot("read", name))
        } else {
            (&*self.input, file::read(&self.input, MAX_SIZE))
        };
        let bytes = bytes.remedy("give a CDI spec in JSON or YAML")?;
        let spec = gpukit_cdi::parse(&file::decode(&bytes));
        let mut spec = spec.map_err(|problem| problem.within(name.display()))?;
        let side = match self.relative_to {
            RelativeTo::Host => Side::Host,
            RelativeTo::Container => Side::Container,
        };
        let [from, to] = [&self.from, &self.to].map(|root| Path::new("/").join(root));
        Reroot {
            from: &from,
            to: &to,
            side,
        }
        .apply(&mut spec);
        OutputFile::new(self.output.as_deref(), None)?.emit(&spec, None)
    }
}
