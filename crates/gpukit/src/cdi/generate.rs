//! `cdi generate`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use gpukit_cdi::refresh::Refresh;
use gpukit_cdi::{Format, Generator, Naming, Origin, Owner, Recipe};
use gpukit_cdi::{is_in_spec_directory, service_settings};
use gpukit_config::Config;
use gpukit_config::location::Location;
use gpukit_discover::{Search, discover, roots};
use gpukit_model::cdi::Spec;
use gpukit_model::inventory::Inventory;
use gpukit_model::platform::Platform;
use gpukit_model::request::{Extra, simplify};
use gpukit_model::{ErrorKind, Problem, Result, comma_list};
use tracing::{info, warn};

use super::output_file::OutputFile;
use crate::driver::{self, RootArgs, any_path};
use crate::nvidia::switch;

/// The refresh service names its spec by this variable, in NVIDIA's unit as in ours. A command that
/// names its output this way counts as that service, and so never replaces a narrower spec.
const OUTPUT_VARIABLE: &str = "NVIDIA_CTK_CDI_OUTPUT_FILE_PATH";

#[derive(Args)]
#[command(args_override_self = true, mut_args = switch::with_value)]
pub(crate) struct Flags {
    /// Write the spec here, if it has changed [default: standard output] [env: NVIDIA_CTK_CDI_OUTPUT_FILE_PATH]
    #[arg(long, value_name = "FILE", value_parser = any_path)]
    output: Option<PathBuf>,
    /// [default: by the file's extension, else yaml]
    #[arg(
        long,
        ignore_case = true,
        env = "NVIDIA_CTK_CDI_GENERATE_OUTPUT_FORMAT"
    )]
    format: Option<FormatName>,
    /// What to describe
    #[arg(
        long,
        visible_alias = "discovery-mode",
        default_value = "auto",
        ignore_case = true
    )]
    #[arg(env = "NVIDIA_CTK_CDI_GENERATE_MODE")]
    mode: Mode,
    /// How to name devices
    #[arg(
        long,
        default_value = "index,uuid",
        value_delimiter = ',',
        value_name = "STRATEGY"
    )]
    #[arg(env = "NVIDIA_CTK_CDI_GENERATE_DEVICE_NAME_STRATEGIES")]
    device_name_strategy: Vec<Strategy>,
    #[command(flatten)]
    roots: RootArgs,
    /// The hook's path on the host [default: the gpukit-runtime beside this program]
    #[arg(long, visible_alias = "nvidia-ctk-path", value_name = "FILE", value_parser = any_path)]
    #[arg(env = "NVIDIA_CTK_CDI_HOOK_PATH")]
    nvidia_cdi_hook_path: Option<PathBuf>,
    /// The first half of the kind
    #[arg(
        long,
        alias = "cdi-vendor",
        default_value = "nvidia.com",
        env = "NVIDIA_CTK_CDI_GENERATE_VENDOR"
    )]
    vendor: String,
    /// The second half of the kind
    #[arg(
        long,
        alias = "cdi-class",
        default_value = "gpu",
        env = "NVIDIA_CTK_CDI_GENERATE_CLASS"
    )]
    class: String,
    /// Describe only these devices
    #[arg(long, aliases = ["device", "devices", "device-ids"], default_value = "all", value_name = "ID")]
    #[arg(env = "NVIDIA_CTK_CDI_GENERATE_DEVICE_IDS")]
    device_id: Vec<String>,
    /// Leave out the device named `all`
    #[arg(long, env = "NVIDIA_CTK_CDI_GENERATE_NO_ALL_DEVICE")]
    no_all_device: bool,
    /// Leave out a step of the hook, or `all`
    #[arg(
        long,
        alias = "disable-hooks",
        value_name = "HOOK",
        env = "NVIDIA_CTK_CDI_GENERATE_DISABLED_HOOKS"
    )]
    disable_hook: Vec<String>,
    /// Keep a step in spite of --disable-hook
    #[arg(
        long,
        alias = "enable-hooks",
        value_name = "HOOK",
        env = "NVIDIA_CTK_CDI_GENERATE_ENABLED_HOOKS"
    )]
    enable_hook: Vec<String>,
    /// disable-ipc-discoverer, no-additional-gids-for-device-nodes
    #[arg(
        long,
        alias = "feature-flags",
        value_name = "NAME",
        env = "NVIDIA_CTK_CDI_GENERATE_FEATURE_FLAGS"
    )]
    feature_flag: Vec<String>,
    /// Look for libraries only here, within the driver root
    #[arg(
        long,
        value_name = "DIR",
        env = "NVIDIA_CTK_CDI_GENERATE_LIBRARY_SEARCH_PATHS"
    )]
    library_search_path: Vec<String>,
    /// Look for Vulkan, EGL and OpenCL files only here, within the driver root
    #[arg(
        long,
        value_name = "DIR",
        env = "NVIDIA_CTK_CDI_GENERATE_CONFIG_SEARCH_PATHS"
    )]
    config_search_path: Vec<String>,
    /// Unused, since no ldconfig is run
    #[arg(
        long,
        value_name = "FILE",
        env = "NVIDIA_CTK_CDI_GENERATE_LDCONFIG_PATH"
    )]
    ldconfig_path: Option<String>,
    /// On Jetson, read these CSV files instead of JetPack's
    #[arg(
        long = "csv.file",
        value_name = "FILE",
        env = "NVIDIA_CTK_CDI_GENERATE_CSV_FILES"
    )]
    csv_file: Vec<String>,
    /// On Jetson, leave out the `sym` rows that match; a leading `**/` stands for any directory
    #[arg(
        long = "csv.ignore-pattern",
        value_name = "PATTERN",
        env = "NVIDIA_CTK_CDI_GENERATE_CSV_IGNORE_PATTERNS"
    )]
    csv_ignore_pattern: Vec<String>,
    /// On Jetson Orin, where images keep the forward-compatible libcuda [default: /usr/local/cuda/compat_orin]
    #[arg(long = "csv.compat-container-root", value_name = "DIR", value_parser = any_path)]
    #[arg(env = "NVIDIA_CTK_CDI_GENERATE_CSV_CONTAINER_COMPAT_ROOT")]
    csv_compat_root: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    Json,
    Yaml,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Auto,
    Nvml,
    Management,
    Imex,
    Gds,
    Mofed,
    Nvswitch,
    Gdrcopy,
    Wsl,
    Csv,
}

#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    Index,
    TypeIndex,
    Uuid,
}

/// Lists repeat their flag, take commas, or both.
fn items(lists: &[String]) -> impl Iterator<Item = &str> {
    lists.iter().flat_map(|list| comma_list(list))
}

impl Flags {
    pub(super) fn run(self, config: Location) -> Result<()> {
        let loaded = config.load();
        let config = loaded.intact()?;
        let format = self.format.map(|name| match name {
            FormatName::Json => Format::Json,
            FormatName::Yaml => Format::Yaml,
        });
        let path =
            (self.output.clone()).or_else(|| Some(std::env::var_os(OUTPUT_VARIABLE)?.into()));
        let file = OutputFile::new(path.as_deref(), format)?;
        let refreshed = (file.path.as_deref())
            .filter(|path| self.output.is_none() && is_in_spec_directory(path, config));
        if refreshed.is_some() {
            service_settings::check_applied()?;
        }

        let mut recipe = self.recipe();
        let generator = recipe.generator(config)?;
        let search = self.search(config, &recipe);
        if recipe.mode.is_some() {
            let spec = self.spec(&generator, search)?;
            return file.emit(&spec, Some(&Origin::new(recipe, Owner::Administrator)));
        }
        let inventory = inventory(&search)?;
        recipe.pin_devices(&inventory)?;
        let Some(path) = refreshed else {
            let origin = Origin::new(recipe, Owner::Administrator);
            return file.emit(&generator.gpus(&inventory)?, Some(&origin));
        };
        let refresh = Refresh {
            path,
            format: file.format,
            wanted: Origin::new(recipe, Owner::Service),
            is_service: true,
            inventory: &inventory,
            config,
        };
        for outcome in refresh.run()? {
            info!("{outcome}");
        }
        Ok(())
    }

    fn search(&self, config: &Config, recipe: &Recipe) -> Search {
        let mut settings = self.roots.over(config);
        settings.platform = recipe.platform.or(settings.platform);
        let compat = &mut settings.csv.compat_directory;
        *compat = recipe.csv_compat_root.clone().or(compat.take());
        Search {
            csv_files: recipe.csv_files.iter().map(PathBuf::from).collect(),
            csv_ignored: recipe.csv_ignore_patterns.clone(),
            library_directories: directories(&self.library_search_path),
            program_directories: variable_directories("PATH"),
            config_directories: self.config_directories(),
            ..Search::new(settings)
        }
    }

    fn spec(&self, generator: &Generator, search: Search) -> Result<Spec> {
        let extra = |extra: Extra| {
            let spec = generator.extra(extra, &roots::for_nodes(&search)?)?;
            spec.ok_or_else(|| {
                let cause = format!(
                    "cannot make a CDI spec: this node has no {} device",
                    extra.class()
                );
                Problem::new(cause, "load its kernel module first").with_kind(ErrorKind::NotFound)
            })
        };
        match self.mode {
            Mode::Auto | Mode::Nvml | Mode::Wsl | Mode::Csv => generator.gpus(&inventory(&search)?),
            Mode::Management => generator.management(&inventory(&Search {
                use_nvml: false,
                ..search
            })?),
            Mode::Imex => generator.imex(&roots::for_nodes(&search)?),
            Mode::Gds => extra(Extra::Gds),
            Mode::Mofed => extra(Extra::Mofed),
            Mode::Nvswitch => extra(Extra::Nvswitch),
            Mode::Gdrcopy => extra(Extra::Gdrcopy),
        }
    }

    fn recipe(&self) -> Recipe {
        let hook = match &self.nvidia_cdi_hook_path {
            Some(path) if path.is_absolute() => Some(path.clone()),
            Some(path) if !path.as_os_str().is_empty() => {
                let found = path.to_str().and_then(gpukit_linux::program::find);
                let found = found.and_then(|path| std::path::absolute(path).ok());
                found.or_else(|| Some(PathBuf::from("/usr/bin").join(path)))
            }
            _ => None,
        };
        let names = self
            .device_name_strategy
            .iter()
            .map(|strategy| match strategy {
                Strategy::Index => Naming::Index,
                Strategy::TypeIndex => Naming::TypeIndex,
                Strategy::Uuid => Naming::Uuid,
            });
        let owned = |lists| items(lists).map(str::to_owned).collect();
        let mode = match self.mode {
            Mode::Auto | Mode::Nvml | Mode::Wsl | Mode::Csv => None,
            other => other.to_possible_value(),
        };
        let [driver_root, dev_root] = self.roots.absolute();
        Recipe {
            kind: format!("{}/{}", self.vendor, self.class),
            mode: mode.map(|mode| mode.get_name().to_owned()),
            names: names.collect(),
            device_ids: simplify(owned(&self.device_id)),
            all_device: !self.no_all_device,
            hook,
            disabled_hooks: owned(&self.disable_hook),
            enabled_hooks: owned(&self.enable_hook),
            feature_flags: owned(&self.feature_flag),
            driver_root,
            dev_root,
            library_search_paths: owned(&self.library_search_path),
            config_search_paths: owned(&self.config_search_path),
            platform: match self.mode {
                Mode::Wsl => Some(Platform::Wsl2),
                Mode::Csv => Some(Platform::Tegra),
                _ => None,
            },
            csv_files: items(&self.csv_file).map(absolute).collect(),
            csv_ignore_patterns: owned(&self.csv_ignore_pattern),
            csv_compat_root: (self.csv_compat_root.clone()).filter(|it| !it.as_os_str().is_empty()),
        }
    }

    /// Empty for the usual ones.
    fn config_directories(&self) -> Vec<PathBuf> {
        let (given, shared) = (
            directories(&self.config_search_path),
            variable_directories("XDG_DATA_DIRS"),
        );
        match given.is_empty() && !shared.is_empty() {
            true => [vec!["/etc".into()], shared].concat(),
            false => given,
        }
    }
}

/// A search path may also be a list with colons, like `LD_LIBRARY_PATH`, and may hold wildcards.
fn directories(lists: &[String]) -> Vec<PathBuf> {
    let patterns = items(lists).flat_map(|list| list.split(':'));
    let expand = |pattern: &str| {
        let matches = Vec::from_iter(glob::glob(pattern).into_iter().flatten().flatten());
        // Without a match here, it may still name a directory beneath the driver root.
        match matches.is_empty() {
            true => vec![pattern.into()],
            false => matches,
        }
    };
    (patterns
        .filter(|pattern| !pattern.is_empty())
        .flat_map(expand))
    .collect()
}

fn variable_directories(name: &str) -> Vec<PathBuf> {
    let list = std::env::var_os(name).unwrap_or_default();
    (std::env::split_paths(&list).filter(|path| path.is_absolute())).collect()
}

fn inventory(search: &Search) -> Result<Inventory> {
    let inventory = driver::inventory_of(discover(search).reply)?;
    for lost in &inventory.lost_gpus {
        warn!("{}", lost.warning());
    }
    Ok(inventory)
}

/// A spec's recipe must mean the same from any directory.
fn absolute(path: &str) -> String {
    std::path::absolute(path).map_or(path.to_owned(), |path| path.display().to_string())
}
