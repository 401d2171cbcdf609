//! Turns the flags into what is to be installed. Everything is checked before anything changes.

use std::path::{Path, PathBuf};

use gpukit_config::location::SITE_CONFIG;
use gpukit_config::{self as config, Config, KEYS, keys};
use gpukit_install::engine::{Kind, Request, Source};
use gpukit_install::register;
use gpukit_install::service::{Caller, Restart};
use gpukit_install::target::Target;
use gpukit_install::toolkit::overrides::{self, Overrides};
use gpukit_install::toolkit::{HOOK, Toolkit};
use gpukit_model::{Problem, Result, beneath};
use serde_json::json;

use super::flags::{self, Flags};
use super::nri::NriPlugin;
use super::spec::ManagementSpec;
use crate::nvidia::ctk;
use crate::output;

const HOST_MOUNT: &str = "/host";

pub(super) struct Options {
    pub toolkit: Toolkit,
    pub host_root: PathBuf,
    /// What the flags set in config.toml.
    pub keys: Overrides,
    pub spec: Option<ManagementSpec>,
    pub route: Route,
    pub nri: Option<NriPlugin>,
    pub daemon: bool,
    pub cleanup_on_exit: bool,
    pub ignore_errors: bool,
    pub debug: bool,
}

/// How the engine comes to use the toolkit.
pub(super) enum Route {
    /// That is left to others.
    None,
    Handlers {
        target: Box<Target>,
        request: Request,
        /// CRI-O's, which an earlier install may have written.
        spent_hook: Option<PathBuf>,
    },
    Hook(PathBuf),
}

impl Options {
    pub(super) fn new(flags: &Flags) -> Result<Self> {
        let toolkit = Toolkit::at(flags.path(flags::INSTALL_DIR).unwrap_or_default());
        let mounted = Path::new(HOST_MOUNT).is_dir();
        let usual_root = || if mounted { HOST_MOUNT } else { "/" }.into();
        let host_root = flags.path(flags::HOST_ROOT).unwrap_or_else(usual_root);
        let spec = ManagementSpec::new(flags)?;
        Ok(Self {
            keys: config_keys(flags, &toolkit)?,
            route: route(flags, &toolkit, &host_root, spec.is_some())?,
            nri: NriPlugin::new(flags)?,
            daemon: !flags.switch(flags::NO_DAEMON)?,
            cleanup_on_exit: flags.switch(flags::CLEANUP_ON_EXIT)?,
            ignore_errors: flags.switch(flags::IGNORE_ERRORS)?,
            debug: flags.switch(flags::DEBUG)?,
            toolkit,
            host_root,
            spec,
        })
    }

    /// A toolkit from `gpukit install` obeys the host's config, and ours will not.
    pub(super) fn check_strictness(&self) -> Result<()> {
        let key = keys::ACCEPT_UNPRIVILEGED_ENV.name;
        let in_force = self.toolkit.config_location();
        if self.keys.contains_key(key) || in_force.is_installed_copy() {
            return Ok(());
        }
        let site = in_force.at(beneath(&self.host_root, SITE_CONFIG)).load();
        if !site.config.requests.unprivileged_env.is_ignored() {
            return Ok(());
        }
        Err(Problem::new(
            format!(
                "the host's {SITE_CONFIG} sets {key} = false, which the new toolkit would not read"
            ),
            "set ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED for the installer, or remove that key",
        ))
    }
}

pub(super) fn pid_file(flags: &Flags) -> Result<PathBuf> {
    let path = flags.path(flags::PID_FILE).unwrap_or_default();
    if !path.ends_with("toolkit.pid") {
        let remedy = "name it toolkit.pid, which is what the driver container looks for";
        return Err(flags::PID_FILE.refuse(&path.to_string_lossy(), remedy));
    }
    Ok(path)
}

fn config_keys(flags: &Flags, toolkit: &Toolkit) -> Result<Overrides> {
    let mut all = Overrides::new();
    let mut set = |key: config::Key, value| all.insert(key.name.to_owned(), value);
    for (flag, key) in flags::CONFIG_KEYS {
        let value = match key.kind {
            // An explicit `true` would let pods take more than they were allocated.
            _ if key == keys::ACCEPT_UNPRIVILEGED_ENV && !flags.is_given(flag) => continue,
            config::Kind::Flag(_) => json!(flags.switch(flag)?),
            config::Kind::List(_) if !flags.list(flag).is_empty() => json!(flags.list(flag)),
            config::Kind::List(_) => continue,
            _ if flags.optional(flag).is_some() => json!(flags.text(flag)),
            _ => continue,
        };
        let alone = overrides::apply("", &[(key.name.to_owned(), value.clone())].into())?;
        Config::parse(&alone).map_err(|problem| flag.refuse(&flags.text(flag), &problem.remedy))?;
        set(key, value);
    }
    let root = flags.path(flags::DRIVER_ROOT).unwrap_or_default();
    set(keys::ROOT, json!(root));
    // Nothing of ours runs ldconfig, but other tools read these keys.
    let ldconfig = beneath(&root, "sbin/ldconfig");
    set(
        keys::CLI_LDCONFIG,
        json!(format!("@{}", ldconfig.display())),
    );
    set(
        keys::CLI_PATH,
        json!(toolkit.path().join("nvidia-container-cli")),
    );
    set(keys::CTK_PATH, json!(toolkit.path().join("nvidia-ctk")));
    set(keys::HOOK_PATH, json!(toolkit.path().join(HOOK)));
    if let Some(dev_root) = flags.path(flags::DEV_ROOT) {
        set(keys::DEV_ROOT, json!(dev_root));
    }
    // The GPU Operator exports this from its driver-ready file.
    if std::env::var("IS_HOST_DRIVER").is_ok_and(|value| value == "false") {
        set(keys::DRIVER_CONTAINER, json!(true));
    }
    for feature in flags.list(flags::FEATURES) {
        let name = format!("features.{feature}");
        match KEYS.iter().find(|key| key.name == name) {
            Some(key) => drop(set(*key, json!(true))),
            None => output::warn(format_args!("ignoring the unknown feature {feature:?}")),
        }
    }
    Ok(all)
}

/// The text of the installed config.toml.
pub(super) fn config_text(keys: &Overrides) -> Result<String> {
    let header = "# Installed by gpukit, which undoes edits to this file. Use the installer's options,\n\
                  # or `gpukit set`.\n";
    let defaults = ctk::default_config();
    let lines = defaults
        .split_inclusive('\n')
        .filter(|line| !line.starts_with('#'));
    overrides::apply(&String::from_iter([header].into_iter().chain(lines)), keys)
}

fn route(flags: &Flags, toolkit: &Toolkit, host_root: &Path, cdi: bool) -> Result<Route> {
    if flags.switch(flags::NO_RUNTIME_CONFIG)? || flags.switch(flags::NRI)? {
        return Ok(Route::None);
    }
    let name = flags.text(flags::RUNTIME);
    let kind = name.parse().map_err(|_| {
        let remedy = "name containerd, crio or docker; to leave every engine alone, use \
                      --no-runtime-config (NO_RUNTIME_CONFIG=true)";
        flags::RUNTIME.refuse(&name, remedy)
    })?;
    let hook = flags.path(flags::HOOKS_DIR).filter(|_| kind == Kind::Crio);
    let hook = hook.map(|directory| directory.join(flags.text(flags::HOOK_FILENAME)));
    match (&hook, &*flags.text(flags::CRIO_MODE)) {
        (Some(file), "hook") => return Ok(Route::Hook(file.clone())),
        (None, _) | (_, "config") => {}
        (_, mode) => return Err(flags::CRIO_MODE.refuse(mode, "use config or hook")),
    }
    let as_default = flags.switch(flags::SET_AS_DEFAULT)?;
    let annotations = flags.list(flags::HANDLER_ANNOTATIONS).into_iter();
    let request = Request {
        enable_cdi: match flags.is_given(flags::CDI_IN_RUNTIME) {
            true => flags.switch(flags::CDI_IN_RUNTIME)?,
            false => cdi,
        },
        container_annotations: annotations.map(|prefix| prefix + "*").collect(),
        runtime_type: flags.optional(flags::RUNTIME_TYPE),
        legacy: flags.switch(flags::LEGACY_CONFIG)?,
        ..register::request(toolkit, &flags.text(flags::RUNTIME_NAME), as_default)
    };
    Ok(Route::Handlers {
        target: Box::new(target(flags, kind, host_root)?),
        request,
        spent_hook: hook,
    })
}

fn target(flags: &Flags, kind: Kind, host_root: &Path) -> Result<Target> {
    let mut target = Target::usual(kind);
    let (engine, service) = (&mut target.engine, &mut target.service);
    engine.host = gpukit_linux::host::Host::at(host_root);
    engine.executable = flags.optional(flags::EXECUTABLE_PATH).map(PathBuf::from);
    if let Some(config) = flags.path(flags::CONFIG) {
        engine.config = config;
    }
    if kind != Kind::Docker && flags.is_given(flags::DROP_IN) {
        engine.drop_in = flags.path(flags::DROP_IN);
    }
    engine.drop_in_host_path = flags
        .path(flags::DROP_IN_ON_HOST)
        .filter(|_| engine.drop_in.is_some());
    let sources = flags.list(flags::CONFIG_SOURCES);
    let sources = sources.iter().map(|source| source.parse::<Source>());
    engine.sources = sources.collect::<Result<_>>()?;

    service.restart = match (&*flags.text(flags::RESTART_MODE), kind) {
        ("none", _) => Restart::None,
        ("systemd", _) | ("", Kind::Crio) => Restart::Systemd,
        ("" | "signal", Kind::Containerd | Kind::Docker) => Restart::Signal,
        (mode, Kind::Crio) => {
            return Err(flags::RESTART_MODE.refuse(mode, "use systemd or none for CRI-O"));
        }
        (mode, _) => return Err(flags::RESTART_MODE.refuse(mode, "use signal, systemd or none")),
    };
    service.may_stop_containers =
        flags.switch(flags::RESTART)? || flags.optional(flags::RESTART_MODE).is_some();
    service.caller = Caller::Installer;
    let seconds = flags.text(flags::RESTART_TIMEOUT);
    let timeout = seconds.parse().ok().filter(|seconds| *seconds > 0);
    service.timeout_seconds = timeout
        .ok_or_else(|| flags::RESTART_TIMEOUT.refuse(&seconds, "give a number of seconds"))?;
    match flags.optional(flags::SOCKET) {
        Some(socket) => service.socket = socket.trim_start_matches("unix://").into(),
        None if !service.socket.exists() => service.socket = beneath(host_root, &service.socket),
        None => {}
    }
    target.identified()
}
