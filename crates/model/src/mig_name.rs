//! The names of MIG profiles, such as `3g.40gb`, `1g.10gb+me` and `1c.3g.40gb`.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::version::parse_number;
use crate::{Problem, Result};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ProfileName {
    /// Of the GPU instance.
    pub slices: u32,
    pub gigabytes: u32,
    /// Empty, or such as `+me` and `-me`.
    pub suffix: String,
    /// The slices of the compute instance.
    pub compute: u32,
}

impl FromStr for ProfileName {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (base, suffix) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
            let mut fields = base.rsplit('.');
            let number = |field: &str, unit| parse_number(field.strip_suffix(unit)?);
            let (gigabytes, slices) = (number(fields.next()?, "gb")?, number(fields.next()?, "g")?);
            let compute = fields
                .next()
                .map_or(Some(slices), |field| number(field, "c"))?;
            let is_word = |word: &str| {
                !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '.')
            };
            let is_valid = fields.next().is_none()
                && (suffix.is_empty() || suffix[1..].split(',').all(is_word));
            let suffix = suffix.to_owned();
            is_valid.then_some(Self {
                slices,
                gigabytes,
                suffix,
                compute,
            })
        };
        parse().ok_or_else(|| {
            let shown = String::from_iter(text.chars().take(40));
            Problem::invalid(
                format!("{shown:?} is not a MIG profile"),
                "write one like 1g.10gb, as `gpukit mig` lists them",
            )
        })
    }
}

impl Display for ProfileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.compute != self.slices {
            write!(f, "{}c.", self.compute)?;
        }
        write!(f, "{}g.{}gb{}", self.slices, self.gigabytes, self.suffix)
    }
}

impl TryFrom<String> for ProfileName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
            .map_err(|problem: Problem| format!("{}, such as 1g.10gb", problem.cause))
    }
}

impl From<ProfileName> for String {
    fn from(name: ProfileName) -> Self {
        name.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_name_is_written_as_it_was_read(text in "(1c[.])?[2-7]g[.][1-9][0-9]?gb([+]me|-me|[+]me[.]all|[+]me,gfx)?") {
            prop_assert_eq!(text.parse::<ProfileName>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in [
            "",
            "1g",
            "1g.10GB",
            "1g.10gb+",
            "1g.10gb+é",
            "1c.1c.1g.5gb",
            "+1g.5gb",
            "1g.5gb ",
        ] {
            assert!(text.parse::<ProfileName>().is_err(), "{text}");
        }
    }
}
