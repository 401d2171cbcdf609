//! Whether the driver, the runtime and the engine would do what the plugin's config counts on.

use std::path::Path;

use gpukit_config::keys;
use gpukit_config::location::Location;
use gpukit_linux::host::Host;
use gpukit_model::Result;
use gpukit_model::inventory::Inventory;
use gpukit_model::request::UnprivilegedEnv;

use super::hook::{Hooks, Maker};
use crate::cri::Engine;
use gpukit_config::plugin::{Config, DEFAULT_ANNOTATION_PREFIX, ListStrategy};

/// The health monitor chooses the driver, for all services of the process, so the config cannot.
pub(super) fn check_driver_root(
    host: Option<&Host>,
    config: &Config,
    inventory: &Inventory,
    warnings: &mut Vec<String>,
) {
    let used = &inventory.driver.roots.root_on_host;
    let resolve = |root| host?.resolve(root);
    if let Some(root) = &config.driver_root
        && root != used
        && root != Path::new("/")
        && resolve(root).as_ref() != Some(used)
    {
        warnings.push(format!(
            "nvidiaDriverRoot is {}, but the driver in use is at {}; restart nvidia-device-plugin, \
                 or for `gpukit agent` name the root in config.toml",
            root.display(),
            used.display()
        ));
    }
}

/// Pods start without their GPUs if the runtime ignores our list strategy. They get other pods'
/// GPUs if it trusts the `NVIDIA_VISIBLE_DEVICES` of their images.
pub(super) fn check_runtime(
    host: Option<&Host>,
    config: &Config,
    engine: Option<&Engine>,
    hooks: &mut Hooks,
    warnings: &mut Vec<String>,
) {
    let default_runtime = engine.and_then(|engine| engine.default_gpu_runtime.as_ref());
    let matters = default_runtime.is_some() || !config.uses_cdi();
    let Some(host) = host.filter(|_| matters) else {
        return;
    };
    let loaded = Location::of_node(host).load();
    let rules = match loaded.intact() {
        Ok(runtime) => &runtime.requests,
        Err(problem) => {
            return warnings.push(format!("the runtime will grant no GPU: {problem}"));
        }
    };
    let (key, path) = (keys::ACCEPT_UNPRIVILEGED_ENV.name, loaded.path.display());
    if let Some(runtime) = default_runtime {
        // A bare name is searched for in the engine's PATH, which packages install into.
        let maker = hooks.maker(&Path::new("/usr/bin").join(runtime), host);
        let is_foreign = matches!(maker, Ok(Some(Maker::Nvidia | Maker::Unknown)));
        let remedy = match rules.unprivileged_env {
            UnprivilegedEnv::Ignored => None,
            _ if is_foreign => Some(format!(
                "replace that runtime with gpukit's, or use the list strategy cdi-cri and set {key} = false in {path}"
            )),
            UnprivilegedEnv::Accepted => Some(format!("remove {key} = true from {path}")),
            UnprivilegedEnv::AcceptedOutsidePods => None,
        };
        warnings.extend(remedy.map(|remedy| {
            format!(
                "a pod that asks for no GPU gets those that its image names, since the engine's \
                 default runtime trusts NVIDIA_VISIBLE_DEVICES; {remedy}"
            )
        }));
    }
    if let Some((strategy, key)) = config.ignored_by(rules) {
        let remedy = match strategy {
            // With `true`, any pod could take any GPU.
            ListStrategy::Envvar => format!("remove {} = false from {path}", key.name),
            _ => format!("set {} = true in {path}", key.name),
        };
        warnings.push(format!(
            "the runtime will not give pods the GPUs that are listed by {strategy}; {remedy}, or \
             use the list strategy cdi-cri"
        ));
    }
}

pub(super) fn check_engine(
    config: &Config,
    engine: Option<&Engine>,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let by_annotation = config.lists_by(ListStrategy::CdiAnnotations);
    if by_annotation && config.annotation_prefix != DEFAULT_ANNOTATION_PREFIX {
        // Such annotations are for the runtime, not for the engine.
        return Ok(());
    }
    let Some(engine) = engine else {
        let warning = "no engine answers on a CRI socket, so it is not known whether it acts on \
                       CDI devices; name the socket with --cri-socket";
        warnings.push(warning.to_owned());
        return Ok(());
    };
    match engine.check_cdi(by_annotation) {
        Err(problem) if config.uses_only_cdi() => {
            return Err(problem.within("pods would start without their GPUs"));
        }
        Err(problem) => warnings.push(problem.to_string()),
        Ok(()) => {}
    }
    Ok(())
}
