//! What to tell the user about a plan: the values that change, and what may come as a surprise.

use gpukit_config::keys::{
    ACCEPT_UNPRIVILEGED_ENV, ACCEPT_VOLUME_MOUNTS, LIST_STRATEGY, MIG_PROFILES, NRI,
    NRI_MANAGEMENT, NRI_NAMESPACES, PARTITIONING, SHARING_STRATEGY,
};
use gpukit_config::plugin::SHARINGS;
use gpukit_config::{Config, Key};
use gpukit_edit::change::FileChange;
use serde_json::Value;

use crate::names::{self, PLUGIN_GROUP, full};
use crate::plan::Plan;
use crate::render::config::{self, ACCEPT_KEYS};
use crate::{Edit, Settings};

impl Plan {
    /// A line for each value that changes, and one if a default closes Docker's usual routes.
    pub(crate) fn notes(&self) -> Vec<String> {
        let note = |key| {
            let (before, after) = (shown(&self.before, key), shown(&self.after, key));
            (before != after && (self.lacking_for(key).is_none() || self.changes(key)))
                .then(|| format!("{}: {before} -> {after}", full(key)))
        };
        let key = ACCEPT_UNPRIVILEGED_ENV;
        let closes = self.after.get(key).is_none()
            && self.after.has(key, false)
            && !self.before.has(key, false);
        let consequence = closes.then(|| {
            format!(
                "`docker run --gpus` and NVIDIA_VISIBLE_DEVICES now give GPUs only to privileged \
                 containers. Outside Kubernetes, ask for a CDI device; to go back: gpukit unset {}",
                PLUGIN_GROUP.trim_end_matches('.')
            )
        });
        names::all().filter_map(note).chain(consequence).collect()
    }

    pub(crate) fn warnings(&self, edit: &Edit) -> Vec<String> {
        let mut warnings = Vec::new();
        for (key, _) in self.after.iter() {
            if let Some((strategy, word)) = self.lacking_for(key).filter(|_| self.changes(key)) {
                let (key, strategy) = (full(key), full(strategy));
                warnings.push(format!(
                    "{key} has no effect yet. To fix: gpukit set {strategy}={word}"
                ));
            }
        }
        if self.after.partitioning().is_some()
            && self.after.partitioning() != self.before.partitioning()
        {
            warnings.push("the agent applies this MIG layout, and `gpukit mig` shows whether it has; without an agent, run `gpukit mig apply`".to_owned());
        }
        let is_for_nri = |key| [NRI, NRI_NAMESPACES, NRI_MANAGEMENT].contains(&key);
        if edit.is_empty() || !edit.keys().all(is_for_nri) {
            warnings.extend(self.kept_off.iter().copied().map(full).map(|key| {
                format!(
                    "config.toml has {key} switched off by an edit, which stays, since the setting's \
                     value widens access. To fix: gpukit set {key}=false, or =true to switch it on"
                )
            }));
        }
        warnings.extend(self.after.unapplied().map(|problem| problem.to_string()));
        warnings.extend(pods_get_no_driver(&self.after));
        let about_nri = nri_namespaces(&self.after);
        warnings.extend(about_nri.filter(|now| Some(now) != nri_namespaces(&self.before).as_ref()));
        for key in ACCEPT_KEYS {
            let was_asked_for = edit.names(key) && self.after.get(key).is_some();
            if !was_asked_for && self.rendered().any(|change| switches_on(change, key)) {
                let (meaning, key) = (key.meaning, full(key));
                warnings.push(format!(
                    "this widens access to GPUs, as config.toml had it switched off: {meaning} To \
                     fix: gpukit set {key}=false"
                ));
            }
        }
        warnings
    }

    fn changes(&self, key: Key) -> bool {
        self.before.get(key) != self.after.get(key)
    }

    /// The strategy that `key` is for, if that is not in force.
    fn lacking_for(&self, key: Key) -> Option<(Key, &'static str)> {
        let sharing = SHARINGS
            .iter()
            .find(|(_, table)| key.name.starts_with(table));
        let needed = sharing.map(|(word, _)| (SHARING_STRATEGY, *word));
        let needed = needed.or((key == MIG_PROFILES).then_some((PARTITIONING, "mig")));
        needed.filter(|(strategy, word)| !self.after.has(*strategy, *word))
    }
}

fn shown(settings: &Settings, key: Key) -> String {
    let text = |value: &Value| (value.as_str()).map_or_else(|| value.to_string(), str::to_owned);
    match (settings.get(key), settings.in_force(key)) {
        (Some(value), _) => text(value),
        (None, Some(default)) => format!("{} (default)", text(&default)),
        (None, None) => "unset".to_owned(),
    }
}

/// Whether a config that said `false` for an `accept-…` key now accepts such requests. A default,
/// an `unset` or an overwritten edit can each do that.
fn switches_on(change: &FileChange, key: Key) -> bool {
    let [old, new] = [&change.old, &change.new].map(|text| text.as_deref().unwrap_or_default());
    let rules = Config::salvage(new).requests;
    let accepts = match key == ACCEPT_VOLUME_MOUNTS {
        true => rules.accept_volume_mounts,
        false => !rules.unprivileged_env.is_ignored(),
    };
    config::is_one(&change.path) && accepts && config::is_false(old, key)
}

/// Warns if annotations count in every namespace, or in none.
fn nri_namespaces(settings: &Settings) -> Option<String> {
    let (agent, lists) = (settings.agent(), [NRI_NAMESPACES, NRI_MANAGEMENT]);
    if !agent.nri {
        return None;
    }
    if let Some(key) = lists.into_iter().find(|key| settings.has(*key, "*")) {
        return Some(format!(
            "this widens access to GPUs: any pod may take one by annotation. To fix: gpukit set \
             {}=NAME,…",
            full(key)
        ));
    }
    (agent.nri_namespaces.is_empty() && agent.nri_management_namespaces.is_empty()).then(|| {
        format!(
            "no pod may ask for devices by annotation, as no namespace is listed. To fix: gpukit \
             set {}=NAME,…",
            full(NRI_NAMESPACES)
        )
    })
}

/// Warns if the runtime would ignore what the plugin tells it.
fn pods_get_no_driver(settings: &Settings) -> Option<String> {
    // CDI needs nothing of the runtime. With mounts, the variable only names their directory.
    let uses = |strategy| settings.has(LIST_STRATEGY, strategy);
    let (strategy, needed) = match uses("volume-mounts") {
        true => ("volume-mounts", ACCEPT_VOLUME_MOUNTS),
        false => ("envvar", ACCEPT_UNPRIVILEGED_ENV),
    };
    if !settings.runs_plugin() || uses("cdi-cri") || !uses(strategy) || !settings.has(needed, false)
    {
        return None;
    }
    let mut without = settings.clone();
    without.values.remove(names::short(needed));
    let (list, key) = (full(LIST_STRATEGY), full(needed));
    let remedy = match without.has(needed, false) {
        false => format!("gpukit unset {key}"),
        true => format!(
            "gpukit set {list}=volume-mounts; or else gpukit set {key}=true, which lets any pod \
             take GPUs that it was not allocated"
        ),
    };
    Some(format!(
        "pods will get no driver: the device plugin uses {strategy}, which the runtime is set to \
         ignore. To fix: {remedy}"
    ))
}
