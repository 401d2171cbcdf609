//! `gpukit cdi`, which is also `nvidia-ctk cdi`.

mod generate;

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueEnum};
use gpukit_discover::cdi;
use gpukit_linux::{Context, file};
use gpukit_model::cdi::Spec;
use gpukit_model::config::Config;
use gpukit_model::reroot::{Reroot, Side};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::config::Location;
use gpukit_node::specs::{self, Format, Specs};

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
    /// Look here instead of /etc/cdi and /var/run/cdi; a later folder wins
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
            Self::List(flags) => flags.run(),
            Self::Transform(Transform::Root(flags)) => flags.run(),
        }
    }
}

impl List {
    fn run(mut self) -> Result<()> {
        self.spec_dir.retain(|folder| folder != Path::new(""));
        let folders = if self.spec_dir.is_empty() {
            Config::default().spec_dirs
        } else {
            self.spec_dir
        };
        let specs = Specs::load_all(&folders);
        specs
            .broken
            .iter()
            .for_each(|file| output::warn(&file.problem));
        let mut names = specs.names();
        names.retain(|name| specs.find(name).map_err(output::warn).is_ok());
        output::note(format_args!("Found {} CDI devices", names.len()));
        output::print(
            names
                .into_iter()
                .map(|name| name + "\n")
                .collect::<String>(),
        )
    }
}

impl TransformRoot {
    fn run(self) -> Result<()> {
        let (name, text) = if self.input == Path::new("-") {
            let bytes = file::read_stream(std::io::stdin(), specs::MAX_SIZE);
            (
                Path::new("standard input"),
                bytes.and_then(file::text).cannot("read", "standard input"),
            )
        } else {
            (&*self.input, file::read_text(&self.input, specs::MAX_SIZE))
        };
        let text = text.remedy("give a CDI spec in JSON or YAML")?;
        let mut spec = specs::parse(&text).map_err(|problem| problem.within(name.display()))?;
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
        emit(&spec, self.output.as_deref(), None)
    }
}

/// Without `format`, the file's extension decides, and then YAML.
fn emit(spec: &Spec, output: Option<&Path>, format: Option<Format>) -> Result<()> {
    let output = output.filter(|path| {
        !["", "-", "/dev/stdout"]
            .iter()
            .any(|name| path.as_os_str() == *name)
    });
    let format = format
        .or(output.and_then(Format::of))
        .unwrap_or(Format::Yaml);
    let Some(output) = output else {
        return output::print(format.render(spec)?);
    };
    if output.is_dir() {
        let cause = format!("{} is a directory", output.display());
        return Err(Problem::new(
            cause,
            "name a file in it, such as nvidia.yaml",
        ));
    }
    let mut path = output.to_owned();
    if path.extension().is_none() {
        path.set_extension(if format == Format::Json {
            "json"
        } else {
            "yaml"
        });
    }
    let state = if cdi::write(&path, spec, format)? {
        "Wrote"
    } else {
        "Unchanged:"
    };
    output::note(format_args!(
        "{state} {} (CDI {})",
        path.display(),
        spec.cdi_version
    ));
    warn_if_engines_will_miss(&path, spec);
    Ok(())
}

fn warn_if_engines_will_miss(path: &Path, spec: &Spec) {
    if Format::of(path).is_none() {
        output::warn("engines read only specs whose names end in .yaml or .json");
    }
    let folder = path.parent().map(Path::to_owned).filter(|folder| {
        Config::default()
            .spec_dirs
            .iter()
            .any(|usual| usual.canonicalize().ok() == folder.canonicalize().ok())
    });
    let neighbours = Specs::load(folder.as_slice(), &[&spec.kind]);
    if let Some(conflict) = neighbours
        .names()
        .iter()
        .find_map(|name| neighbours.find(name).err())
    {
        output::warn(conflict);
    }
}
