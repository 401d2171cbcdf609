//! Dotted numbers: driver versions, CUDA versions and compute capabilities.

use std::cmp::Ordering;
use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What `--version` prints under NVIDIA's command names. Scripts compare the first part to
/// decide which features exist, so it is the release of NVIDIA's toolkit that we match.
pub const TOOLKIT_VERSION: &str = concat!("1.20.0+gpukit.", env!("CARGO_PKG_VERSION"));

/// A lower number in a library's name is its own version and not the driver's, as in the
/// `libcuda.so.1.1` of WSL2 and Jetson.
pub const LOWEST_DRIVER_MAJOR: u32 = 100;

/// Compares by number, so `12` equals `12.0`. It prints as it was written, because file names
/// keep leading zeros (`libcuda.so.535.54.03`).
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version {
    text: String,
    /// Without trailing zeros.
    numbers: Vec<u32>,
}

impl Version {
    pub fn major_minor(major: u32, minor: u32) -> Self {
        Self::from_parts(format!("{major}.{minor}"), vec![major, minor])
    }

    fn from_parts(text: String, mut numbers: Vec<u32>) -> Self {
        while numbers.last() == Some(&0) {
            numbers.pop();
        }
        Self { text, numbers }
    }

    pub fn major(&self) -> u32 {
        self.numbers.first().copied().unwrap_or(0)
    }

    pub fn minor(&self) -> u32 {
        self.numbers.get(1).copied().unwrap_or(0)
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

/// Reads plain decimal digits; `str::parse` would also take a sign.
pub fn parse_number(text: &str) -> Option<u32> {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    digits.then(|| text.parse().ok())?
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers: Option<Vec<u32>> = text.split('.').map(parse_number).collect();
        let numbers = numbers.ok_or_else(|| format!("{text:?} is not a version such as 12.4"))?;
        Ok(Self::from_parts(text.to_owned(), numbers))
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.text
    }
}

impl Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.numbers == other.numbers
    }
}

impl Eq for Version {}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        self.numbers.cmp(&other.numbers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(text: &str) -> Version {
        text.parse().unwrap()
    }

    #[test]
    fn compares_by_number_and_prints_as_written() {
        assert_eq!(version("12"), version("12.0"));
        assert!(version("12.10") > version("12.9"));
        assert!(version("535.54.03") < version("535.104.05"));
        assert_eq!(version("535.54.03").to_string(), "535.54.03");
    }

    #[test]
    fn refuses_what_is_not_dotted_numbers() {
        for text in ["", "12.", ".4", "12.x", "+1", "1 ", "99999999999"] {
            assert!(text.parse::<Version>().is_err(), "{text:?}");
        }
    }
}
