//! Whether pods get the GPUs that they were allocated, and no others.

use gpukit_kube::config::{Config, ListStrategy};
use gpukit_model::request::VISIBLE_DEVICES;
use gpukit_settings::PLUGIN_CONFIG;
use gpukit_settings::keys::{UNPRIVILEGED_ENV, VOLUME_MOUNTS};

use super::{Findings, or_ok, set};
use crate::facts::Facts;
use crate::report::Finding;

/// Device plugins' sockets are beneath it, even where the kubelet's own root is elsewhere.
const KUBELET_FOLDER: &str = "/var/lib/kubelet";
const USE_CDI: &str = "give the device plugin the list strategy cdi-cri";

pub(super) fn device_plugin(facts: &Facts) -> Findings {
    let setup = facts.setup();
    let path = setup.host.reach(PLUGIN_CONFIG);
    if path.try_exists().is_ok_and(|exists| !exists) {
        return Err(Finding::skip("it has no config file on this node"));
    }
    let (plugin, warnings) = Config::load(&path).map_err(|problem| Finding::of(true, &problem))?;
    let remark = |warning| Finding::warn(warning, "correct that line");
    let mut faults: Vec<_> = warnings.into_iter().map(remark).collect();
    match setup
        .config
        .intact()
        .map(|runtime| plugin.ignored_by(&runtime.requests))
    {
        Err(_) => faults.push(Finding::skip("the runtime's config cannot be read")),
        Ok(Some((strategy, key))) => faults.push(Finding::fail(
            format!(
                "pods get no GPU: the plugin lists them by {strategy}, but the runtime has {} off",
                key.name
            ),
            match strategy {
                ListStrategy::VolumeMounts => set(VOLUME_MOUNTS, "true"),
                _ => format!(
                    "{USE_CDI}, or to let any pod take GPUs {}",
                    set(UNPRIVILEGED_ENV, "true")
                ),
            },
        )),
        Ok(None) => {}
    }
    or_ok(
        faults,
        format!("{} agrees with the runtime's config", path.display()),
    )
}

pub(super) fn isolation(facts: &Facts) -> Findings {
    let setup = facts.setup();
    if !setup.host.reach(KUBELET_FOLDER).is_dir() {
        return Err(Finding::skip("there is no kubelet"));
    }
    let config = setup
        .config
        .intact()
        .map_err(|_| Finding::skip("the config cannot be read"))?;
    let all_read = setup.engines.iter().all(|(_, state)| state.is_ok());
    Ok(vec![if config.requests.unprivileged_env.is_ignored() {
        Finding::ok(format!(
            "only privileged pods can take GPUs by {VISIBLE_DEVICES}"
        ))
    } else if !setup.engines.is_empty() && all_read && !setup.has_gpu_handler() {
        Finding::ok(format!(
            "no engine has a runtime that acts on {VISIBLE_DEVICES}"
        ))
    } else {
        Finding::warn(
            format!("any pod can take every GPU by setting {VISIBLE_DEVICES}, as CUDA images do"),
            format!("{USE_CDI}, then {}", set(UNPRIVILEGED_ENV, "false")),
        )
    }])
}
