//! What a node should have installed. Each front end makes one such value from its flags.

use std::path::PathBuf;
use std::sync::OnceLock;

use gpukit_config::KeyValues;
use gpukit_linux::host::Host;

use crate::choices::Choices;
use crate::engine::Request;
use crate::spec::ManagementSpec;
use crate::target::Target;
use crate::toolkit::{Toolkit, Wanted};

pub struct Desired {
    pub toolkit: Toolkit,
    pub host: Host,
    pub config: ConfigSource,
    pub spec: Option<ManagementSpec>,
    pub routes: Vec<Route>,
    /// The first pass fills this in. A repair must not choose the low-level runtime again from
    /// files that may be damaged.
    pub(crate) programs: OnceLock<Wanted>,
}

/// Which config.toml the installed programs read.
pub enum ConfigSource {
    /// The one in /etc, as after `gpukit install`.
    System {
        /// To remember for the next install.
        choices: Choices,
        /// The value of `--on-gpu-failure`, if this very command was given one.
        policy: Option<String>,
        /// Earlier installs' flags, and a damaged journal, are to be forgotten.
        reset: bool,
        /// This very command was given `--enable-agent=false`.
        disables_agent: bool,
    },
    /// A copy inside the toolkit, as the GPU Operator expects.
    Own {
        keys: KeyValues,
        /// The last install's low-level runtimes outrank `keys`. An engine that is not read this
        /// time may still name the toolkit.
        keeps_runtimes: bool,
        /// For when neither `keys`, an engine nor an earlier install names any.
        default_runtimes: Option<Vec<String>>,
    },
}

/// How one engine comes to use the toolkit.
pub enum Route {
    Handlers {
        target: Box<Target>,
        request: Request,
        /// CRI-O's hook file, which an earlier install may have written instead.
        obsolete_hook: Option<PathBuf>,
    },
    HookFile(PathBuf),
}

/// The parts of an install.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Toolkit,
    Spec,
    Engines,
}

impl Part {
    /// In the order in which they are installed.
    pub const ALL: [Self; 3] = [Self::Toolkit, Self::Spec, Self::Engines];
}

impl Desired {
    /// Only the toolkit, with no spec and no engine.
    pub fn new(toolkit: Toolkit, host: Host, config: ConfigSource) -> Self {
        Self {
            toolkit,
            host,
            config,
            spec: None,
            routes: Vec::new(),
            programs: OnceLock::new(),
        }
    }

    /// The text of the toolkit's own config, once a pass has worked it out.
    pub fn config_text(&self) -> &str {
        self.programs.get().map_or("", |programs| &programs.config)
    }

    /// The paths whose change may mean that a part needs repair.
    pub(crate) fn watched(&self, part: Part) -> Vec<PathBuf> {
        let of_spec = |spec: &ManagementSpec| [spec.path.clone(), "/sys/module/nvidia".into()];
        let of_route = |route: &Route| match route {
            Route::Handlers { target, .. } => target.watched(),
            Route::HookFile(file) => vec![file.clone()],
        };
        match part {
            Part::Toolkit => self.toolkit.watched(),
            Part::Spec => self.spec.iter().flat_map(of_spec).collect(),
            Part::Engines => self.routes.iter().flat_map(of_route).collect(),
        }
    }
}
