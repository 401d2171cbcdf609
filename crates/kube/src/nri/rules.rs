//! Which devices a container gets for its pod's annotations.

use std::collections::HashSet;

use gpukit_model::cdi::MANAGEMENT_KIND;
use gpukit_model::comma_list;

use crate::proto::nri::PodSandbox;

pub(super) const ANNOTATION: &str = "nvidia.cdi.k8s.io";

/// Whose annotations count. In either list, `*` stands for every namespace.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Rules {
    /// Only pods here get `management.nvidia.com/gpu`.
    pub management_namespaces: Vec<String>,
    /// Only pods here, or in the namespaces above, get anything.
    pub namespaces: Vec<String>,
}

impl Rules {
    /// The error is for the log: the container starts all the same, without the devices.
    pub(super) fn devices<'a>(
        &self,
        pod: &'a PodSandbox,
        container: &str,
    ) -> Result<Vec<&'a str>, &'static str> {
        let keys = [
            format!("{ANNOTATION}/container.{container}"),
            format!("{ANNOTATION}/pod"),
            ANNOTATION.to_owned(),
        ];
        let value = keys.iter().find_map(|key| pod.annotations.get(key));
        // The engine fails a container if a plugin names one device twice.
        let mut seen = HashSet::new();
        let names: Vec<_> = value
            .into_iter()
            .flat_map(|value| comma_list(value))
            .filter(|name| seen.insert(*name))
            .collect();
        let is_in = |list: &[String]| {
            list.iter()
                .any(|name| name == "*" || *name == pod.namespace)
        };
        if names.is_empty() || is_in(&self.management_namespaces) {
            Ok(names)
        } else if names.iter().any(|name| name.contains(MANAGEMENT_KIND)) {
            Err("its namespace may not have management devices")
        } else if !is_in(&self.namespaces) {
            Err(
                "its namespace may not ask for devices by annotation; to allow it, add it to the \
                 NRI plugin's allowed namespaces",
            )
        } else {
            Ok(names)
        }
    }
}
