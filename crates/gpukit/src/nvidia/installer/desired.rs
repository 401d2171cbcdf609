//! Turns the flags into what is to be installed. Everything is checked before anything changes.

use std::path::{Path, PathBuf};

use gpukit_config::{self as config, Config, KEYS, KeyValues, keys};
use gpukit_discover::Search;
use gpukit_edit::config_file::with_keys;
use gpukit_install::desired::{ConfigSource, Desired, Route};
use gpukit_install::engine::{Kind, Request, Source};
use gpukit_install::spec::ManagementSpec;
use gpukit_install::target::{Caller, Restart, Target};
use gpukit_install::toolkit::{HOOK, Toolkit};
use gpukit_linux::host::{HOST_MOUNT, Host};
use gpukit_model::inventory::DriverSettings;
use gpukit_model::{Result, beneath};
use serde_json::json;
use tracing::warn;

use super::flags::{self, Flags};

pub(super) fn from_flags(flags: &Flags) -> Result<Desired> {
    let toolkit = Toolkit::at(flags.path(flags::INSTALL_DIR).unwrap_or_default());
    let mounted = Path::new(HOST_MOUNT).is_dir().then(|| HOST_MOUNT.into());
    let host = (flags.path(flags::HOST_ROOT).or(mounted)).map_or_else(Host::here, Host::at);
    let spec = spec(flags)?;
    let is_crio = flags.text(flags::RUNTIME) == "crio";
    let config = ConfigSource::Own {
        keys: config_keys(flags, &toolkit)?,
        keeps_runtimes: flags.switch(flags::NRI)?,
        default_runtimes: is_crio.then(|| vec!["crun".into(), "runc".into()]),
    };
    let route = route(flags, &toolkit, &host, spec.is_some())?;
    let mut desired = Desired::new(toolkit, host, config);
    (desired.spec, desired.routes) = (spec, Vec::from_iter(route));
    Ok(desired)
}

pub(super) fn pid_file(flags: &Flags) -> Result<PathBuf> {
    let path = flags.path(flags::PID_FILE).unwrap_or_default();
    if !path.ends_with("toolkit.pid") {
        let remedy = "name it toolkit.pid, which is what the driver container looks for";
        return Err(flags::PID_FILE.refuse(&path.to_string_lossy(), remedy));
    }
    Ok(path)
}

fn config_keys(flags: &Flags, toolkit: &Toolkit) -> Result<KeyValues> {
    let mut all = KeyValues::new();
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
        let alone = with_keys("", &[(key.name.to_owned(), value.clone())].into())?;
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
            None => warn!("ignoring the unknown feature {feature:?}"),
        }
    }
    Ok(all)
}

/// `None` if CDI is off.
fn spec(flags: &Flags) -> Result<Option<ManagementSpec>> {
    let nodes = flags.list(flags::CREATE_DEVICE_NODES);
    if let Some(other) = nodes
        .iter()
        .find(|mode| *mode != "control" && *mode != "none")
    {
        return Err(flags::CREATE_DEVICE_NODES.refuse(other, "use control or none"));
    }
    let directory = flags.exact(flags::CDI_OUTPUT_DIR);
    if !flags.switch(flags::CDI_ENABLED)? || directory.is_empty() {
        return Ok(None);
    }
    let kind = flags.text(flags::CDI_KIND);
    let parts = kind.split_once('/');
    let parts = parts.filter(|(vendor, class)| !vendor.is_empty() && !class.contains('/'));
    let Some((vendor, class)) = parts else {
        return Err(flags::CDI_KIND.refuse(&kind, "write it as VENDOR/CLASS"));
    };
    let path = flags.path(flags::CDI_OUTPUT_DIR).unwrap_or_default();
    let path = path.join(format!("{vendor}-{class}.yaml"));

    let root_on_host = flags.path(flags::DRIVER_ROOT).unwrap_or_default();
    let dev_root_on_host = flags
        .path(flags::DEV_ROOT)
        .unwrap_or_else(|| root_on_host.clone());
    let root = flags
        .path(flags::DRIVER_ROOT_HERE)
        .unwrap_or_else(|| root_on_host.clone());
    let usual_dev_root = if dev_root_on_host == root_on_host {
        &root
    } else {
        &dev_root_on_host
    };
    let settings = DriverSettings {
        dev_root: flags
            .path(flags::DEV_ROOT_HERE)
            .or(Some(usual_dev_root.clone())),
        root: Some(root),
        // The driver container or the Operator's validator loads them.
        load_modules: false,
        ..Config::default().driver
    };
    Ok(Some(ManagementSpec {
        path,
        kind,
        search: Search {
            prepare: nodes.iter().any(|mode| mode == "control"),
            use_nvml: false,
            ..Search::new(settings)
        },
        root_on_host,
        dev_root_on_host,
        is_optional: flags.switch(flags::IGNORE_ERRORS)?,
    }))
}

fn route(flags: &Flags, toolkit: &Toolkit, host: &Host, cdi: bool) -> Result<Option<Route>> {
    if flags.switch(flags::NO_RUNTIME_CONFIG)? || flags.switch(flags::NRI)? {
        return Ok(None);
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
        (Some(file), "hook") => return Ok(Some(Route::HookFile(file.clone()))),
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
        ..toolkit.request(&flags.text(flags::RUNTIME_NAME), as_default)
    };
    Ok(Some(Route::Handlers {
        target: Box::new(target(flags, kind, host)?),
        request,
        obsolete_hook: hook,
    }))
}

fn target(flags: &Flags, kind: Kind, host: &Host) -> Result<Target> {
    let mut target = Target::usual(kind);
    let (engine, service) = (&mut target.engine, &mut target.service);
    engine.host = host.clone();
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
        None if !service.socket.exists() => service.socket = host.seen(&service.socket),
        None => {}
    }
    target.identified()
}
