//! The types of the values that are more than a flag, a number or text.

use std::fmt::{self, Display};
use std::str::FromStr;

use gpukit_model::select::is_uuid;
use gpukit_model::{ErrorKind, Problem, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::schema::{Kind, whole_number};

/// An enum whose values are written as words. The first is the default.
macro_rules! words {
    ($name:ident { $first:ident = $first_word:literal, $($variant:ident = $word:literal),+ }) => {
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub enum $name {
            #[default]
            #[serde(rename = $first_word)]
            $first,
            $(#[serde(rename = $word)] $variant),+
        }

        impl $name {
            pub const WORDS: &[&str] = &[$first_word, $($word),+];
        }

        impl FromStr for $name {
            type Err = Problem;

            fn from_str(word: &str) -> Result<Self> {
                match word.trim() {
                    $first_word => Ok(Self::$first),
                    $($word => Ok(Self::$variant),)+
                    _ => Err(not_allowed(&word.into(), Kind::Choice(Self::WORDS))),
                }
            }
        }

        impl Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(Self::WORDS[*self as usize])
            }
        }
    };
}

impl Mode {
    /// Whether the hook behind `docker run --gpus` serves requests. An administrator who chose
    /// another mode, such as `cdi`, may rely on it to limit what is given.
    pub fn allows_hook(self) -> bool {
        matches!(self, Self::Auto | Self::Legacy | Self::Csv)
    }
}

words!(Mode { Auto = "auto", JitCdi = "jit-cdi", Cdi = "cdi", Legacy = "legacy", Csv = "csv" });
words!(OnGpuFailure { Refuse = "refuse", StartWithoutGpu = "start-without-gpu" });
words!(MigStrategy { None = "none", Single = "single", Mixed = "mixed" });
words!(IdStrategy { Uuid = "uuid", Index = "index" });
words!(Policy { Distributed = "distributed", Packed = "packed" });
words!(DiscoveryStrategy { Auto = "auto", Nvml = "nvml", Tegra = "tegra" });
words!(ListStrategy {
    Envvar = "envvar",
    VolumeMounts = "volume-mounts",
    CdiAnnotations = "cdi-annotations",
    CdiCri = "cdi-cri"
});

pub(crate) fn not_allowed(value: &Value, expected: impl Display) -> Problem {
    let shown: String = value.to_string().chars().take(80).collect();
    let (cause, remedy) = (
        format!("{shown} is not allowed"),
        format!("give {expected}"),
    );
    Problem::new(cause, remedy).with_kind(ErrorKind::InvalidInput)
}

/// Which devices of a resource are shared.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Selection {
    All,
    First(u32),
    /// UUIDs, and indices such as `0` or `0:1`.
    Listed(Vec<String>),
}

impl Selection {
    pub(crate) const FORM: &str =
        "all, a count, or a list of UUIDs and indices such as 0 or \"0:1\"";

    /// One that names no MIG device.
    pub(crate) fn read_gpus(value: &Value) -> Option<Self> {
        let is_mig = |id: &String| id.contains(':') || id.starts_with("MIG-");
        Self::read(value).filter(|it| !matches!(it, Self::Listed(ids) if ids.iter().any(is_mig)))
    }

    pub(crate) fn read(value: &Value) -> Option<Self> {
        let is_index = |text: &str| text.splitn(2, ':').all(|part| part.parse::<u32>().is_ok());
        let id = |item: &Value| match item {
            Value::String(text) => (is_index(text) || is_uuid(text)).then(|| text.clone()),
            number => Some(whole_number(number)?.to_string()),
        };
        match value {
            Value::String(word) if word == "all" => Some(Self::All),
            Value::Array(items) if !items.is_empty() => {
                Some(Self::Listed(items.iter().map(id).collect::<Option<_>>()?))
            }
            count => whole_number(count).filter(|n| *n > 0).map(Self::First),
        }
    }
}

/// An extended resource under `nvidia.com/`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceName(String);

impl ResourceName {
    const PREFIX: &str = "nvidia.com/";
    /// Kubernetes allows 63 characters, the prefix included.
    const MAX_LENGTH: usize = 63 - Self::PREFIX.len();
    pub(crate) const FORM: &str = "nvidia.com/NAME, with up to 52 letters, digits, dots and dashes";

    pub fn gpu() -> Self {
        Self("gpu".to_owned())
    }

    /// Stands for the devices that DRA offers. No real resource can have this name.
    pub fn claims() -> Self {
        Self("@claims".to_owned())
    }

    /// What follows the slash.
    pub fn short(&self) -> &str {
        &self.0
    }
}

impl FromStr for ResourceName {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let short = text.strip_prefix(Self::PREFIX).unwrap_or(text);
        let plain = |c: char| c.is_ascii_alphanumeric();
        let is_valid = short.len() <= Self::MAX_LENGTH
            && short.starts_with(plain)
            && short.ends_with(plain)
            && short.chars().all(|c| plain(c) || "-_.".contains(c));
        if !is_valid {
            let cause = format!("{text:?} is not a resource name");
            let problem = Problem::new(cause, format!("give {}", Self::FORM));
            return Err(problem.with_kind(ErrorKind::InvalidInput));
        }
        Ok(Self(short.to_owned()))
    }
}

impl Display for ResourceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", Self::PREFIX, self.0)
    }
}
