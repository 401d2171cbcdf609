//! What a test has found, as `--json` prints it.

use gpukit_health::Flaw;
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Pass,
    Fail,
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub gpus: Vec<Tested>,
}

/// A GPU or a MIG device.
#[derive(Debug, Serialize)]
pub struct Tested {
    pub index: Option<String>,
    pub uuid: String,
    pub status: Status,
    pub checks: Vec<Check>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gigabytes_per_second: Option<f64>,
    /// What the health state is to keep of a failure that no monitor would see.
    #[serde(skip)]
    pub(crate) flaw: Option<Flaw>,
}

impl Check {
    pub(crate) fn new(name: &'static str, status: Status, detail: String) -> Self {
        Self {
            name,
            status,
            detail,
            gigabytes_per_second: None,
            flaw: None,
        }
    }
}

impl Report {
    pub fn has_failure(&self) -> bool {
        self.gpus.iter().any(|gpu| gpu.status == Status::Fail)
    }
}

impl Status {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Fail => "fail",
            Self::Skipped => "skipped",
        }
    }
}
