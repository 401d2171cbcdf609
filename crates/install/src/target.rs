//! The engines of a node: where each keeps its config, and how it is restarted.

use std::cell::Cell;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gpukit_edit::toml;
use gpukit_linux::{Root, program};
use gpukit_model::{Remedy, Result, beneath};
use serde::{Deserialize, Serialize};

use crate::change;
use crate::engine::{Engine, Kind, Source, State, Undo};
use crate::host::path_on_host;
use crate::service::{Restart, Service};

const RANCHER_SOCKET: &str = "/run/k3s/containerd/containerd.sock";
/// Each with its units. A node runs one of them.
const RANCHER: [(&str, [&str; 2]); 2] = [
    ("k3s", ["k3s", "k3s-agent"]),
    ("rke2", ["rke2-server", "rke2-agent"]),
];
/// The first that exists is used.
const RANCHER_TEMPLATES: [&str; 2] = ["config-v3.toml.tmpl", "config.toml.tmpl"];
const MICROK8S: &str = "/var/snap/microk8s";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// `docker`, `containerd`, `crio`, `k3s`, `rke2` or `microk8s`.
    pub name: String,
    pub engine: Engine,
    pub service: Service,
}

impl Target {
    /// The engine at its usual paths on this machine.
    pub fn usual(kind: Kind) -> Self {
        let socket = match kind {
            Kind::Containerd => "/run/containerd/containerd.sock",
            Kind::Crio => "/run/crio/crio.sock",
            Kind::Docker => "/run/docker.sock",
        };
        Self {
            name: kind.to_string(),
            engine: Engine::new(kind),
            service: Service::new(socket, &[&kind.to_string()]),
        }
    }

    /// The engines of the host whose `/` is seen at `host_root`, running or not, for a report that
    /// can do without those that cannot be looked up.
    pub fn detect(host_root: &Path) -> Vec<Self> {
        let root = Root::open(host_root);
        let exists = |path: &Path| root.as_ref().is_ok_and(|root| root.find(path).is_ok());
        Self::detect_by(host_root, exists)
    }

    /// Like [`Self::detect`], for a command that changes the node and so must not overlook one.
    pub fn detect_all(host_root: &Path) -> Result<Vec<Self>> {
        const REMEDY: &str = "run as root, and check that the path can be read";
        let (root, failure) = (Root::open(host_root).remedy(REMEDY)?, Cell::new(None));
        let found = Self::detect_by(host_root, |path| match root.find(path) {
            Ok(_) => true,
            Err(error) => {
                if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) {
                    failure.set(Some(error));
                }
                false
            }
        });
        failure.take().map_or(Ok(found), Err).remedy(REMEDY)
    }

    fn detect_by(host_root: &Path, exists: impl Fn(&Path) -> bool) -> Vec<Self> {
        let has_program = |name: &str| {
            let mut directories = program::SYSTEM_DIRECTORIES.iter();
            directories.any(|directory| exists(&Path::new(directory).join(name)))
        };
        let mut found = Vec::new();
        // Docker brings a containerd program, which need not be a service of its own.
        for (kind, sign) in [
            (Kind::Docker, Some("dockerd")),
            (Kind::Containerd, None),
            (Kind::Crio, Some("crio")),
        ] {
            let usual = Self::usual(kind);
            let (config, socket) = (&usual.engine.config, &usual.service.socket);
            if exists(config) || exists(socket) || sign.is_some_and(has_program) {
                found.push(usual);
            }
        }
        let bundled = |name: &str, config: PathBuf, service| Self {
            name: name.to_owned(),
            engine: Engine {
                config,
                drop_in: None,
                ..Engine::new(Kind::Containerd)
            },
            service,
        };
        for (name, units) in RANCHER {
            let directory = PathBuf::from(format!("/var/lib/rancher/{name}/agent/etc/containerd"));
            let files = RANCHER_TEMPLATES.iter().chain(&["config.toml"]);
            if let Some(config) = files
                .map(|name| directory.join(name))
                .find(|path| exists(path))
            {
                found.push(bundled(name, config, Service::new(RANCHER_SOCKET, &units)));
            }
        }
        let template = Path::new(MICROK8S).join("current/args/containerd-template.toml");
        if exists(&template) {
            let socket = format!("{MICROK8S}/common/run/containerd.sock");
            let service = Service::new(&socket, &["snap.microk8s.daemon-containerd"]);
            let mut microk8s = bundled("microk8s", template.clone(), service);
            let rendered = template.with_file_name("containerd.toml");
            microk8s.engine.sources = vec![Source::FileAt(rendered)];
            found.push(microk8s);
        }
        for target in &mut found {
            for path in target.paths() {
                *path = beneath(host_root, &path);
            }
            target.engine.host_root = host_root.to_owned();
            if host_root != Path::new("/") {
                target.engine.drop_in_host_path = Engine::new(target.engine.kind).drop_in;
            }
        }
        found
    }

    /// For an engine that was given by its paths: takes the name and the units of the distribution
    /// that they belong to. None of those reads the usual drop-in.
    pub fn identified(mut self) -> Result<Self> {
        self.engine.socket = Some(self.service.socket.clone());
        let directory = self.engine.config.parent().unwrap_or(Path::new("/"));
        let known = Self::detect_all(&self.engine.host_root)?
            .into_iter()
            .find(|known| {
                let theirs = known.engine.config.parent().unwrap_or(Path::new("/"));
                known.engine.kind == self.engine.kind && program::is_same(theirs, directory)
            });
        if let Some(known) = known.filter(|known| known.name != self.name) {
            (self.name, self.service.units) = (known.name, known.service.units);
            (self.engine.drop_in, self.engine.drop_in_host_path) = (None, None);
        }
        Ok(self)
    }

    /// The handlers that its files name now.
    pub fn state(&self) -> Result<State> {
        let mut engine = self.engine.clone();
        engine.sources = vec![Source::File];
        engine.inspect(&Undo::default())
    }

    /// k3s and RKE2 write containerd's config at each start, with a handler for each NVIDIA runtime
    /// that they find. Only a template that is plain TOML can be edited to any effect.
    pub(crate) fn finds_runtimes_itself(&self) -> Result<bool> {
        let marks = RANCHER.map(|(name, _)| format!("# File generated by {name}"));
        let is_rendered =
            |text: String| marks.iter().any(|mark| text.trim_start().starts_with(mark));
        let config = &self.engine.config;
        let is_rancher = RANCHER.iter().any(|(name, _)| *name == self.name);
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
            *path = path_on_host(&self.engine.host_root, path)?;
        }
        let engine = &mut target.engine;
        engine.drop_in = engine.drop_in_host_path.take().or(engine.drop_in.take());
        engine.host_root = "/".into();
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
