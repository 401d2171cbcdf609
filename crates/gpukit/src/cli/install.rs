//! `gpukit install`, and what it shares with `status`, `rollback` and `uninstall`.

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use gpukit_cdi::specs::Specs;
use gpukit_config::location::SITE_CONFIG;
use gpukit_config::{Config, keys};
use gpukit_discover::{Search, roots};
use gpukit_install::choices::Choices;
use gpukit_install::engine::Request;
use gpukit_install::journal::Journal;
use gpukit_install::lock::Lock;
use gpukit_install::service::Restart;
use gpukit_install::target::Target;
use gpukit_install::toolkit::{DEFAULT_DIRECTORY, Toolkit};
use gpukit_install::{Run, links, package, register};
use gpukit_linux::program;
use gpukit_model::cdi::GPU_KIND;
use gpukit_model::{Problem, Result};
use gpukit_node::fingerprint::Fingerprint;

use super::install_config::{
    self, PolicyFlags, mend_settings, remembered_policy, site_config, update_policy_setting,
};
use crate::output;

const ENGINES: [&str; 6] = ["docker", "containerd", "crio", "k3s", "rke2", "microk8s"];

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    job: Job,
    /// Configure only these engines [default: all that are found]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(ENGINES))]
    engine: Vec<String>,
    /// Do not read, edit or restart any engine
    #[arg(long, conflicts_with_all = ["engine", "set_as_default", "enable_cdi"])]
    no_runtime_config: bool,
    /// Edit the engines' configs, but leave the restart for later
    #[arg(long)]
    no_restart: bool,
    /// Restart an engine even if that stops containers
    #[arg(long, conflicts_with_all = ["no_restart", "no_runtime_config"])]
    restart: bool,
    /// Make the GPU runtime each engine's default
    #[arg(long)]
    set_as_default: bool,
    /// Turn on CDI in Docker and containerd, where it is not on by default
    #[arg(long)]
    enable_cdi: bool,
    /// The fate of a GPU container on a node that cannot serve it [default: refuse]
    #[arg(long, value_name = "POLICY", value_parser = ["refuse", "start-without-gpu"])]
    on_gpu_failure: Option<String>,
    /// Forget the flags of earlier installs, which otherwise still hold
    #[arg(long)]
    reset: bool,
}

#[derive(clap::Args)]
pub(super) struct Place {
    /// The directory that holds `toolkit` [default: that of the last install; else none with the package, or /usr/local/nvidia]
    #[arg(long, visible_alias = "root", value_name = "DIR")]
    toolkit_install_dir: Option<PathBuf>,
}

impl Place {
    /// The one that was named, or else those that are installed, or else the package.
    pub(super) fn toolkits(&self) -> Vec<Toolkit> {
        let named = self.toolkit_install_dir.as_ref();
        match named.and_then(|directory| std::path::absolute(directory).ok()) {
            Some(directory) => vec![Toolkit::at(PathBuf::from_iter(directory.components()))],
            None => match Toolkit::all(&PathBuf::from("/")) {
                none if none.is_empty() => Vec::from_iter(package::running()),
                installed => installed,
            },
        }
    }

    pub(super) fn toolkit(&self) -> Result<Toolkit> {
        match &self.toolkits()[..] {
            [] => Ok(Toolkit::at(DEFAULT_DIRECTORY)),
            [one] => Ok(one.clone()),
            several => {
                let directories: Vec<_> = several
                    .iter()
                    .map(|one| one.directory.to_string_lossy())
                    .collect();
                let cause = format!("toolkits are installed in {}", directories.join(" and "));
                Err(Problem::new(cause, "choose one with --toolkit-install-dir"))
            }
        }
    }
}

#[derive(clap::Args)]
pub(super) struct Job {
    #[command(flatten)]
    pub place: Place,
    /// Show what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Job {
    pub(super) fn narrated(&self) -> Run<'static> {
        narrated(self.dry_run)
    }

    /// Keeps other installers out, for as long as the result lives.
    pub(super) fn exclude_others(&self, toolkit: &Toolkit) -> Result<Option<[Lock; 2]>> {
        let locks = || Ok([toolkit.own()?, toolkit.lock()?]);
        (!self.dry_run).then(locks).transpose()
    }
}

/// Tells a job's steps on standard output. One under way is finished even if nobody reads them.
pub(super) fn narrated(dry: bool) -> Run<'static> {
    Run {
        dry,
        tell: &|line| drop(output::print(format_args!("{line}\n"))),
    }
}

pub(super) fn run(args: &Args) -> Result<()> {
    let (toolkit, run) = (args.job.place.toolkit()?, args.job.narrated());
    let choices = args.choices(&toolkit, run)?;
    let targets = targets(&choices, args, run)?;
    if !run.dry {
        mend_settings(run);
    }
    update_policy_setting(args.on_gpu_failure.as_deref(), run)?;
    let site = site_config()?;
    report_driver(&site, run);
    let _locks = args.job.exclude_others(&toolkit)?;
    if args.reset && Journal::set_aside_if_damaged(&toolkit, run)? && run.dry {
        run.say("Nothing was changed. The further steps can be shown once the journal is moved.");
        return Ok(());
    }
    let mut changed = false;
    if !toolkit.is_packaged() {
        let (policy, reset) = (args.on_gpu_failure.as_deref(), args.reset);
        changed |= install_config::install(&toolkit, PolicyFlags { policy, reset }, &targets, run)?;
        changed |= links::add(&toolkit, run)?;
    }

    let Choices {
        set_as_default,
        enable_cdi,
        ..
    } = choices;
    let register = |target| {
        if toolkit.is_packaged() {
            return package::register(target, set_as_default, enable_cdi, run);
        }
        let as_default = set_as_default || register::inherits_default(&toolkit, target)?;
        let request = Request {
            enable_cdi,
            ..register::request(&toolkit, "nvidia", as_default)
        };
        register::add(&toolkit, target, &request, run)
    };
    choices.store(&toolkit, run)?;
    let (mut failure, mut awaits_restart) = (None, false);
    for target in &targets {
        match register(target) {
            Ok(progress) => {
                changed |= progress.changed;
                awaits_restart |= progress.awaits_restart;
            }
            // The other engines are still served.
            Err(problem) => failure.replace(problem).iter().for_each(output::error),
        }
    }
    failure.map_or(Ok(()), Err)?;
    run.say(match (changed, run.dry) {
        (false, _) if !awaits_restart => "Already installed; nothing to change.",
        (_, true) => "Nothing was changed: this was a dry run.",
        (_, false) if awaits_restart => "Installed, except for the restart named above.",
        (_, false) => "Installed. `gpukit status` checks it, and `gpukit uninstall` undoes it.",
    });
    Ok(())
}

impl Args {
    /// Those of earlier installs, with this one's laid over them.
    fn choices(&self, toolkit: &Toolkit, run: Run<'_>) -> Result<Choices> {
        if let Some(policy) = self
            .on_gpu_failure
            .as_ref()
            .filter(|_| toolkit.is_packaged())
        {
            let key = keys::ON_GPU_FAILURE.name;
            return Err(Problem::new(
                format!("the package's programs take on-gpu-failure from {SITE_CONFIG}"),
                format!("run `nvidia-ctk config --in-place --set {key}={policy}`"),
            ));
        }
        let earlier = match self.reset {
            true => Choices::default(),
            false => Choices::load(toolkit)?,
        };
        let is_for_engines = !self.engine.is_empty() || self.set_as_default || self.enable_cdi;
        let named = Some(&self.engine).filter(|names| !names.is_empty());
        let choices = Choices {
            engines: named.unwrap_or(&earlier.engines).clone(),
            no_runtime_config: self.no_runtime_config
                || (earlier.no_runtime_config && !is_for_engines),
            set_as_default: self.set_as_default || earlier.set_as_default,
            enable_cdi: self.enable_cdi || earlier.enable_cdi,
            on_gpu_failure: (self.on_gpu_failure.clone())
                .or_else(|| remembered_policy(toolkit, earlier.on_gpu_failure.clone())),
        };
        let mut kept = earlier.flags();
        kept.retain(|flag| choices.flags().contains(flag));
        if !kept.is_empty() {
            run.say(format_args!(
                "As before: {} (--reset forgets this)",
                kept.join(" ")
            ));
        }
        Ok(choices)
    }
}

fn targets(choices: &Choices, args: &Args, run: Run<'_>) -> Result<Vec<Target>> {
    if choices.no_runtime_config {
        return Ok(Vec::new());
    }
    let found = Target::detect_all(&gpukit_linux::host::Host::here())?;
    let is_absent = |name: &&String| found.iter().all(|target| target.name != **name);
    if let Some(name) = choices.engines.iter().find(is_absent) {
        let remedy = "install and start it first; for unusual paths use nvidia-ctk-installer";
        let remedy = match args.engine.is_empty() {
            true => "an earlier install named it; give --engine again, or --reset",
            false => remedy,
        };
        return Err(Problem::new(
            format!("{name} was not found on this node"),
            remedy,
        ));
    }
    let mut chosen = Vec::new();
    for mut target in found {
        let is_chosen = match choices.engines.is_empty() {
            true => !target.has_cri_disabled()?,
            false => choices.engines.contains(&target.name),
        };
        if !is_chosen {
            continue;
        }
        run.say(format_args!(
            "Engine: {} ({})",
            target.name,
            target.engine.config.display()
        ));
        if args.no_restart {
            target.service.restart = Restart::Later;
        }
        target.service.may_stop_containers = args.restart;
        chosen.push(target);
    }
    let has_spec = || Specs::load(&Config::default().spec_dirs, &[GPU_KIND]).has_kind(GPU_KIND);
    if program::find("podman").is_some() && has_spec() {
        run.say("Engine: podman needs no config, only the CDI spec that is there");
    } else if program::find("podman").is_some() && package::version().is_some() {
        run.say("Engine: podman needs no config, only the spec of nvidia-cdi-refresh.service");
    } else if program::find("podman").is_some() {
        run.say(
            "Engine: podman needs no config, only a CDI spec: \
                 nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml",
        );
    } else if chosen.is_empty() {
        run.warn("no engine was found; run this again once there is one");
    }
    Ok(chosen)
}

/// A node may be prepared before its driver is, so this only warns.
fn report_driver(site: &str, run: Run<'_>) {
    let search = Search {
        prepare: false,
        ..Search::new(Config::salvage(site).driver)
    };
    match roots::locate(&search, &mut Fingerprint::default()).1 {
        Ok(driver) => run.say(format_args!(
            "Driver: {} in {}",
            driver.version,
            driver.roots.root.display()
        )),
        Err(unavailable) => run.warn(format_args!(
            "no GPU can be served yet: {}",
            unavailable.problem
        )),
    }
}
