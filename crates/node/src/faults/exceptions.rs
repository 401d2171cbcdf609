//! The administrator's exceptions to the catalogue of XIDs.

use serde::{Deserialize, Serialize};

use super::State;

/// The filter of one monitor. It is stored, because no other process has that monitor's variables.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exceptions {
    /// The name of its program: `gpukit` or `nvidia-device-plugin`.
    pub monitor: String,
    /// The boot in which the monitor last ran.
    pub boot: String,
    pub filter: XidFilter,
}

/// Which XIDs to ignore, and which make a device unhealthy whatever their class.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct XidFilter {
    disabled: XidList,
    enabled: XidList,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct XidList {
    all: bool,
    codes: Vec<u32>,
}

impl XidFilter {
    /// From the values of `DP_DISABLE_HEALTHCHECKS` and `DP_ENABLE_HEALTHCHECKS`.
    pub fn parse(disabled: &str, enabled: &str) -> Self {
        let list = |text: &str| {
            let mut list = XidList::default();
            for item in text.to_lowercase().split(',').map(str::trim) {
                list.all |= matches!(item, "all" | "xids");
                list.codes.extend(item.parse::<u32>());
            }
            list
        };
        Self {
            disabled: list(disabled),
            enabled: list(enabled),
        }
    }

    /// If monitors have different filters, the mildest result counts: a container must not be
    /// refused a GPU that one of them offers.
    pub fn mildest(filters: &[Self], xid: Option<u32>, state: State) -> State {
        let states = filters.iter().map(|filter| filter.apply(xid, state));
        states.min().unwrap_or(state)
    }

    /// The state that a fault gives here. Only some faults have an XID.
    fn apply(&self, xid: Option<u32>, state: State) -> State {
        let names = |list: &XidList| xid.is_some_and(|xid| list.codes.contains(&xid));
        if names(&self.enabled) || (self.enabled.all && xid.is_some()) {
            State::Unhealthy
        } else if names(&self.disabled) || self.disabled.all {
            State::Healthy
        } else {
            state
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use State::*;

    #[test]
    fn the_two_variables_overrule_the_catalogue() {
        for (disabled, enabled, xid, by_catalogue, expected) in [
            ("", "", Some(48), Unhealthy, Unhealthy),
            (" 79 ,x,, 48\r", "", Some(48), Unhealthy, Healthy),
            ("79,-48,4 8", "", Some(48), Unhealthy, Unhealthy),
            ("48", "", None, Degraded, Degraded),
            ("ALL", "", None, Unhealthy, Healthy),
            ("13, Xids", "", Some(79), Unhealthy, Healthy),
            ("all", "31", Some(31), Healthy, Unhealthy),
            ("31", "all", Some(31), Healthy, Unhealthy),
            ("", "all", None, Degraded, Degraded),
        ] {
            let state = XidFilter::parse(disabled, enabled).apply(xid, by_catalogue);
            assert_eq!(state, expected, "{disabled:?} {enabled:?} {xid:?}");
        }
    }
}
