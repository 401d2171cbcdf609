//! Whether pods get the GPUs that they were allocated, and no others.

use gpukit_config::keys::ACCEPT_UNPRIVILEGED_ENV;
use gpukit_config::plugin::{Config, ListStrategy};
use gpukit_grant::kubelet::{Checkpoint, DEVICE_PLUGINS};
use gpukit_model::request::UnprivilegedEnv;
use gpukit_model::request::VISIBLE_DEVICES;
use gpukit_settings::PLUGIN_CONFIG;

use super::{Findings, or_ok};
use crate::facts::Facts;
use crate::report::Finding;
use crate::setup::set;

/// Only a kubelet makes these, whereas the agent makes their directory too. The socket is there
/// even where the kubelet's own root is elsewhere.
const SIGNS_OF_A_KUBELET: [&str; 2] = [
    "/var/lib/kubelet/pods",
    "/var/lib/kubelet/device-plugins/kubelet.sock",
];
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
                ListStrategy::VolumeMounts => set(key, "true"),
                _ => format!(
                    "{USE_CDI}, or unless a setting holds it, remove that key from {}",
                    setup.config.path.display()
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
    let checkpoint = Checkpoint::of_gpus(&setup.host.reach(DEVICE_PLUGINS));
    let is_absent = |path| matches!(setup.host.reach(path).try_exists(), Ok(false));
    if matches!(checkpoint, Ok(None)) && SIGNS_OF_A_KUBELET.into_iter().all(is_absent) {
        return Err(Finding::skip("there is no kubelet"));
    }
    let config = setup
        .config
        .intact()
        .map_err(|_| Finding::skip("the config cannot be read"))?;
    let all_read = setup.engines.iter().all(|(_, state)| state.is_ok());
    let (key, file) = (ACCEPT_UNPRIVILEGED_ENV.name, setup.config.path.display());
    let rule = config.requests.unprivileged_env;
    if rule.is_ignored() {
        return Ok(vec![Finding::ok(format!(
            "only privileged pods can take GPUs by {VISIBLE_DEVICES}"
        ))]);
    }
    if !setup.engines.is_empty() && all_read && !setup.has_gpu_handler() {
        return Ok(vec![Finding::ok(format!(
            "no engine has a runtime that acts on {VISIBLE_DEVICES}"
        ))]);
    }
    let is_open =
        format!("any pod can take every GPU by setting {VISIBLE_DEVICES}, as CUDA images do");
    if rule == UnprivilegedEnv::Accepted {
        return Ok(vec![Finding::warn(
            is_open,
            format!("remove {key} from {file}"),
        )]);
    }
    Ok(vec![match checkpoint {
        Ok(Some(_)) => {
            Finding::ok("unprivileged pods get only the GPUs that the kubelet allocates")
        }
        Ok(_) => Finding::warn(
            format!("the kubelet manages no GPUs, so {is_open}"),
            format!(
                "start a device plugin, or {}",
                set(ACCEPT_UNPRIVILEGED_ENV, "false")
            ),
        ),
        Err(_) if !rustix::process::geteuid().is_root() => {
            Finding::skip("only root can read the kubelet's allocations")
        }
        Err(problem) => Finding::of(true, &problem),
    }])
}
