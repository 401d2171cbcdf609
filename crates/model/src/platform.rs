//! The kinds of node, which differ in what their driver can do.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::{ErrorKind, Problem, Result};

/// The device node behind which WSL2 has every GPU, of every vendor.
pub const WSL2_NODE: &str = "/dev/dxg";
/// The device node without which no program on Jetson can use the GPU.
pub const TEGRA_NODE: &str = "/dev/nvmap";
/// The UUID of a GPU under Jetson's `nvgpu` driver, and the device plugin's id on any Jetson.
pub const TEGRA_ID: &str = "tegra";
/// Stands for the PCI address of a GPU that is part of the processor.
pub const INTEGRATED: &str = "integrated";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Platform {
    /// The `nvidia` kernel module, with libraries of its version and a device node for each GPU.
    #[default]
    Linux,
    Wsl2,
    /// Jetson and other boards with NVIDIA's own processor.
    Tegra,
}

impl Platform {
    /// On the other platforms all GPUs are behind the same device nodes, and the driver's files
    /// and NVML are only in part those of a server.
    pub fn is_ordinary(self) -> bool {
        self == Self::Linux
    }

    /// The one id by which the kubelet knows all GPUs together, where they cannot be given apart.
    pub fn joint_id(self) -> Option<&'static str> {
        match self {
            Self::Linux => None,
            Self::Wsl2 => Some("all"),
            Self::Tegra => Some(TEGRA_ID),
        }
    }

    /// Refuses a `feature` that only an ordinary node has.
    pub fn require_ordinary(self, feature: &str) -> Result<()> {
        if self.is_ordinary() {
            return Ok(());
        }
        let cause = format!("{feature} is not available on {self}");
        Err(Problem::new(cause, "do without it on this node").with_kind(ErrorKind::Unsupported))
    }
}

impl Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Linux => "Linux",
            Self::Wsl2 => "WSL2",
            Self::Tegra => "Jetson",
        })
    }
}
