//! The engines of a node: where each keeps its config, and how it is restarted.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpukit_edit::{change, toml};
use gpukit_linux::host::Host;
use gpukit_linux::program;
use gpukit_model::engines::{ENGINES, EnginePaths, K3S, RKE2};
use gpukit_model::{Remedy, Result};
use serde::{Deserialize, Serialize};

use crate::engine::docker_flags::DockerFlags;
use crate::engine::{Engine, Kind, Replaced, Source, State};

/// containerd reloads the state of every container before it answers.
const DEFAULT_TIMEOUT_SECONDS: u32 = 120;
/// Beside the config of k3s or RKE2, whose newer releases import this directory.
const RANCHER_DROP_IN: &str = "config-v3.toml.d/99-nvidia.toml";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// `docker`, `containerd`, `crio`, `k3s`, `rke2` or `microk8s`.
    pub name: String,
    pub engine: Engine,
    pub service: Service,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Restart {
    /// The administrator restarts the engine.
    None,
    /// SIGHUP. Docker reloads; containerd exits, for its supervisor to start it again.
    Signal,
    Systemd,
    /// A reload if that is enough, else systemd, and nothing if the engine is not running.
    Auto,
    /// Not now, but remember that it is due.
    Later,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub socket: PathBuf,
    /// Its systemd unit is the first of these that is active, or else the first.
    pub units: Vec<String>,
    pub restart: Restart,
    /// How long it may take to come back.
    pub timeout_seconds: u32,
    /// The administrator has allowed a restart that stops containers. That holds for one command,
    /// so it is never stored.
    #[serde(skip)]
    pub may_stop_containers: bool,
    #[serde(skip)]
    pub caller: Caller,
    /// This command switches CDI on, which in a dry run the config does not show.
    #[serde(skip)]
    pub enables_cdi: bool,
}

/// The command that is running. Advice on how to finish a restart names its flags.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Caller {
    #[default]
    Install,
    Uninstall,
    /// `nvidia-ctk-installer`.
    Installer,
    PackageRemoval,
}

impl Service {
    fn new(paths: &EnginePaths) -> Self {
        Self {
            socket: paths.socket.into(),
            units: paths.units.iter().map(|unit| (*unit).to_owned()).collect(),
            restart: Restart::Auto,
            timeout_seconds: DEFAULT_TIMEOUT_SECONDS,
            may_stop_containers: false,
            caller: Caller::default(),
            enables_cdi: false,
        }
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.into())
    }
}

impl Target {
    /// The engine at its usual paths on this machine.
    pub fn usual(kind: Kind) -> Self {
        Self {
            name: kind.to_string(),
            engine: Engine::new(kind),
            service: Service::new(kind.paths()),
        }
    }

    /// The host's engines, running or not. It is for reports, so where this user may not look for a
    /// config, it goes by whether the engine is installed.
    pub fn detect(host: &Host) -> Vec<Self> {
        let find = |paths: &EnginePaths| {
            let config = first_existing(host, paths.configs).unwrap_or(None);
            Self::find(host, paths, config.copied()).ok()?
        };
        ENGINES.iter().filter_map(find).collect()
    }

    /// Like [`Self::detect`], for a command that changes the node and so must not overlook one.
    pub fn detect_all(host: &Host) -> Result<Vec<Self>> {
        let find = |paths: &EnginePaths| {
            Self::find(host, paths, first_existing(host, paths.configs)?.copied())
        };
        let found: io::Result<_> = ENGINES
            .iter()
            .map(find)
            .filter_map(Result::transpose)
            .collect();
        found.remedy(crate::UNREADABLE)
    }

    fn find(host: &Host, paths: &EnginePaths, config: Option<&str>) -> io::Result<Option<Self>> {
        let kind = paths.kind;
        if kind == Kind::Docker && has_docker_desktop(host) {
            return Ok(None);
        }
        let config = match config {
            Some(config) => config,
            None if paths.name == kind.paths().name && is_installed(host, kind)? => {
                paths.configs[0]
            }
            None => return Ok(None),
        };
        let source = paths.rendered.map(|path| Source::FileAt(host.seen(path)));
        let mut target = Self {
            name: paths.name.to_owned(),
            engine: Engine {
                config: host.seen(config),
                drop_in: paths.drop_in.map(|path| host.seen(path)),
                drop_in_host_path: paths.drop_in.filter(|_| !host.is_here()).map(PathBuf::from),
                host: host.clone(),
                sources: vec![source.unwrap_or(Source::File)],
                ..Engine::new(kind)
            },
            service: Service::new(paths),
        };
        target.service.socket = host.seen(paths.socket);
        if kind == Kind::Docker {
            target.engine.config = host.seen(DockerFlags::of(host).config());
        }
        if [K3S.name, RKE2.name].contains(&paths.name) {
            let on_host = Path::new(config).with_file_name(RANCHER_DROP_IN);
            target.engine.drop_in = Some(host.seen(&on_host));
            target.engine.drop_in_host_path = Some(on_host).filter(|_| !host.is_here());
            // A config that cannot be read is reported when it is to be edited.
            if target.uses_only_its_drop_in() != Ok(true) {
                target.forget_drop_in();
            }
        }
        Ok(Some(target))
    }

    /// If an engine that was given by its paths is bundled with k3s or the like, this takes that
    /// distribution's name and units. It keeps its drop-in only if the distribution imports that.
    pub fn identified(mut self) -> Result<Self> {
        self.engine.socket = Some(self.service.socket.clone());
        let directory = self.engine.config.parent().unwrap_or(Path::new("/"));
        let known = Self::detect_all(&self.engine.host)?
            .into_iter()
            .find(|known| {
                let theirs = known.engine.config.parent().unwrap_or(Path::new("/"));
                known.engine.kind == self.engine.kind && program::is_same(theirs, directory)
            });
        if let Some(known) = known.filter(|known| known.name != self.name) {
            (self.name, self.service.units) = (known.name, known.service.units);
            if !self.uses_only_its_drop_in()? {
                self.forget_drop_in();
            }
        }
        Ok(self)
    }

    fn forget_drop_in(&mut self) {
        (self.engine.drop_in, self.engine.drop_in_host_path) = (None, None);
    }

    /// Whether the distribution writes the main config, and that imports our drop-in.
    pub(crate) fn uses_only_its_drop_in(&self) -> Result<bool> {
        Ok(self.finds_runtimes_itself()? && self.engine.merges_drop_in()?)
    }

    /// Whether it has no file in which our handlers would last, so that it must find them itself.
    pub fn has_nothing_to_edit(&self) -> Result<bool> {
        Ok(self.finds_runtimes_itself()? && !self.engine.merges_drop_in()?)
    }

    /// The handlers that its files name now.
    pub fn state(&self) -> Result<State> {
        let mut engine = self.engine.clone();
        engine.sources = vec![Source::File];
        engine.inspect(&Replaced::default())
    }

    /// k3s and RKE2 write containerd's config at each start, with a handler for each NVIDIA runtime
    /// that they find. Only a template that is plain TOML can be edited to any effect.
    pub(crate) fn finds_runtimes_itself(&self) -> Result<bool> {
        let marks = [K3S.name, RKE2.name].map(|name| format!("# File generated by {name}"));
        let is_rendered =
            |text: String| marks.iter().any(|mark| text.trim_start().starts_with(mark));
        let config = &self.engine.config;
        let is_rancher = [K3S.name, RKE2.name].contains(&&*self.name);
        Ok(self.engine.is_template()?
            || (config.ends_with("config.toml")
                && (is_rancher || change::read(config)?.is_some_and(is_rendered))))
    }

    /// Only containerd's CRI plugin reads handlers, and Docker's packages turn that off.
    pub fn has_cri_disabled(&self) -> Result<bool> {
        if self.engine.kind != Kind::Containerd {
            return Ok(false);
        }
        // A file that cannot be parsed is reported when it is to be edited.
        let text = change::read(&self.engine.config)?;
        let file = text.and_then(|text| toml::Editor::parse(&text).ok());
        let disabled = file
            .as_ref()
            .and_then(|file| file.get(&["disabled_plugins"])?.as_array());
        let mut disabled = disabled.into_iter().flatten();
        Ok(disabled.any(|name| name == "cri" || name == "io.containerd.grpc.v1.cri"))
    }

    /// Every path whose change may undo our edits.
    pub fn watched(&self) -> Vec<PathBuf> {
        let Engine {
            config, drop_in, ..
        } = &self.engine;
        let files = drop_in.iter().chain([config]);
        let paths = files.flat_map(|file| file.ancestors().take(2));
        paths.map(Path::to_owned).collect()
    }

    /// The same engine, as a program on the host reaches it.
    pub(crate) fn on_host(&self) -> Result<Self> {
        let mut target = self.clone();
        for path in target.paths() {
            *path = self.engine.host.source_of(path).remedy(crate::NO_PROC)?;
        }
        let engine = &mut target.engine;
        engine.drop_in = engine.drop_in_host_path.take().or(engine.drop_in.take());
        engine.host = Host::here();
        if target.service.restart == Restart::Later {
            target.service.restart = Restart::Auto;
        }
        Ok(target)
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let (one, other) = (&self.engine, &other.engine);
        one.kind == other.kind && one.config == other.config
    }

    fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let engine = &mut self.engine;
        let sources = engine.sources.iter_mut().filter_map(|source| match source {
            Source::FileAt(path) => Some(path),
            _ => None,
        });
        let paths = [&mut engine.config, &mut self.service.socket];
        sources.chain(paths).chain(&mut engine.drop_in)
    }
}

/// Under WSL2, Docker Desktop links its client into the distribution, and has a proxy serve Docker's
/// socket. Its engine runs elsewhere, so nothing here may be edited or signalled for it.
pub fn has_docker_desktop(host: &Host) -> bool {
    let client = host.resolve(Path::new("/usr/bin/docker"));
    client.is_some_and(|path| path.starts_with("/mnt/wsl/docker-desktop"))
}

/// Whether an engine that has no config is there all the same.
fn is_installed(host: &Host, kind: Kind) -> io::Result<bool> {
    let mut signs = vec![PathBuf::from(kind.paths().socket)];
    // Docker brings a containerd program, which need not be a service of its own.
    if kind != Kind::Containerd {
        signs.extend(program::SYSTEM_DIRECTORIES.map(|path| Path::new(path).join(kind.program())));
    }
    Ok(first_existing(host, &signs)?.is_some())
}

fn first_existing<'a, P: AsRef<Path>>(host: &Host, paths: &'a [P]) -> io::Result<Option<&'a P>> {
    for path in paths {
        match host.try_resolve(path.as_ref()) {
            Ok(_) => return Ok(Some(path)),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}
