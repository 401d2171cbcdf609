//! Driver capabilities, by which the legacy routes choose the files that a container gets.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::{Problem, Result, comma_list};

/// A set of the words in `NVIDIA_DRIVER_CAPABILITIES`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Capabilities(u8);

const NAMES: [(&str, Capabilities); 7] = [
    ("compat32", Capabilities::COMPAT32),
    ("compute", Capabilities::COMPUTE),
    ("display", Capabilities::DISPLAY),
    ("graphics", Capabilities::GRAPHICS),
    ("ngx", Capabilities::NGX),
    ("utility", Capabilities::UTILITY),
    ("video", Capabilities::VIDEO),
];

impl Capabilities {
    pub const NONE: Self = Self(0);
    pub const COMPAT32: Self = Self(1);
    pub const COMPUTE: Self = Self(1 << 1);
    pub const DISPLAY: Self = Self(1 << 2);
    pub const GRAPHICS: Self = Self(1 << 3);
    pub const NGX: Self = Self(1 << 4);
    pub const UTILITY: Self = Self(1 << 5);
    pub const VIDEO: Self = Self(1 << 6);
    pub const ALL: Self = Self((1 << 7) - 1);
    /// What the default mode and CDI specs give.
    pub const WHOLE_DRIVER: Self = Self::ALL.without(Self::COMPAT32);
    /// Either word brings the graphics libraries and the DRM nodes.
    pub const RENDERING: Self = Self::GRAPHICS.with(Self::DISPLAY);

    #[must_use]
    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[must_use]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub const fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn parse(list: &str) -> Result<Self> {
        Self::parse_within(list, Self::ALL)
    }

    /// What a container's `NVIDIA_DRIVER_CAPABILITIES` asks for, out of `supported`.
    pub fn requested(variable: Option<&str>, legacy_image: bool, supported: Self) -> Result<Self> {
        match variable {
            None if legacy_image => Ok(supported),
            Some(list) if comma_list(list).next().is_some() => Self::parse_within(list, supported),
            _ => Ok(Self(Self::COMPUTE.with(Self::UTILITY).0 & supported.0)),
        }
    }

    fn parse_within(list: &str, supported: Self) -> Result<Self> {
        if comma_list(list).any(|word| word == "all") {
            return Ok(supported);
        }
        comma_list(list).try_fold(Self::NONE, |set, word| {
            match NAMES
                .iter()
                .find(|(name, one)| *name == word && supported.overlaps(*one))
            {
                Some((_, one)) => Ok(set.with(*one)),
                None => Err(Problem::invalid(
                    format!("unsupported driver capability {word:?}"),
                    format!("set NVIDIA_DRIVER_CAPABILITIES to all, or a part of {supported}"),
                )),
            }
        })
    }
}

impl Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = NAMES.iter().filter(|(_, one)| self.overlaps(*one));
        f.pad(&names.map(|(name, _)| *name).collect::<Vec<_>>().join(","))
    }
}

impl TryFrom<String> for Capabilities {
    type Error = Problem;

    fn try_from(list: String) -> Result<Self> {
        Self::parse(&list)
    }
}

impl From<Capabilities> for String {
    fn from(set: Capabilities) -> Self {
        set.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_stays_within_the_supported_set() {
        let supported = Capabilities::parse("compute,utility,video").unwrap();
        for (variable, legacy_image, expected) in [
            (None, false, Some("compute,utility")),
            (None, true, Some("compute,utility,video")),
            (Some(""), true, Some("compute,utility")),
            (Some(" video , compute"), false, Some("compute,video")),
            (Some("all"), false, Some("compute,utility,video")),
            (Some("graphics"), false, None),
            (Some("none"), false, None),
        ] {
            let found = Capabilities::requested(variable, legacy_image, supported).ok();
            assert_eq!(found.map(String::from).as_deref(), expected, "{variable:?}");
        }
    }
}
