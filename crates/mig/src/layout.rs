//! A layout as it was declared, whatever GPUs the node has.

use std::collections::BTreeMap;

use gpukit_model::mig_name::ProfileName;
use gpukit_nvml::MigGpu;
use serde::{Deserialize, Serialize};

use crate::geometry::Instance;
use crate::parted::DeviceFilter;

/// Of the rules that name a GPU, the last counts. A GPU that none names is left alone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout(pub Vec<Rule>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// `None` is every GPU.
    pub indices: Option<Vec<u32>>,
    /// Unless it is empty, a GPU must match one of these too.
    pub filters: Vec<DeviceFilter>,
    pub form: Form,
}

/// What a GPU is to have.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    Off,
    /// MIG mode, with whatever instances there are.
    On,
    /// So many MIG devices of each profile, and no others.
    Devices(BTreeMap<ProfileName, u32>),
    /// Such as `all-balanced` or `all-1g.10gb`.
    Named(String),
    /// Bottlerocket's form: by a model such as `h100.80gb`, a profile or a number of instances.
    ByModel(BTreeMap<String, String>),
    /// These instances in these places.
    Placed(Vec<Instance>),
}

impl Form {
    /// `all-disabled`, `all-enabled`, `all-balanced` or `all-PROFILE`. `None` for any other name.
    pub fn named(name: &str) -> Option<Self> {
        match name.strip_prefix("all-")? {
            "disabled" => Some(Self::Off),
            "enabled" => Some(Self::Devices(BTreeMap::new())),
            rest => (rest == "balanced" || rest.starts_with(|c: char| c.is_ascii_digit()))
                .then(|| Self::Named(name.to_owned())),
        }
    }
}

impl Layout {
    pub fn everywhere(form: Form) -> Self {
        Self(vec![Rule {
            indices: None,
            filters: Vec::new(),
            form,
        }])
    }

    /// This layout, except on the GPUs with these indices.
    #[must_use]
    pub fn with(mut self, indices: Vec<u32>, form: Form) -> Self {
        for earlier in self.0.iter_mut().filter_map(|rule| rule.indices.as_mut()) {
            earlier.retain(|index| !indices.contains(index));
        }
        self.0.retain(|rule| rule.indices != Some(Vec::new()));
        self.0.push(Rule {
            indices: Some(indices),
            filters: Vec::new(),
            form,
        });
        self
    }

    /// The same modes, with whatever instances there are.
    #[must_use]
    pub fn modes_only(mut self) -> Self {
        for rule in self.0.iter_mut().filter(|rule| rule.form != Form::Off) {
            rule.form = Form::On;
        }
        self
    }

    pub fn rule_for(&self, gpu: &MigGpu) -> Option<&Rule> {
        self.0.iter().rfind(|rule| {
            (rule.indices.as_ref()).is_none_or(|indices| indices.contains(&gpu.index))
                && (rule.filters.is_empty() || rule.filters.iter().any(|it| it.admits(gpu)))
        })
    }
}
