//! The kinds of system, which differ in how their driver is laid out.

use gpukit_grant::cache::Unavailable;
use gpukit_linux::host::Host;
use gpukit_model::{ErrorKind, Problem};
use gpukit_node::lookup;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Platform {
    /// The `nvidia` kernel module, with libraries of its version.
    Linux,
    Wsl2,
    /// Jetson and other boards with NVIDIA's own processor.
    Tegra,
}

impl Platform {
    /// Only for a node on which no ordinary driver was found: some Tegra boards have one.
    pub(crate) fn detect() -> Self {
        // The result only chooses between errors, so a failed read does no harm.
        let family = lookup::text("/sys/devices/soc0/family").unwrap_or_default();
        let hosts = Host::candidates();
        let has = |path: &str| hosts.iter().any(|host| host.seen(path).exists());
        if has("/dev/dxg") || has("/usr/lib/wsl/lib/libdxcore.so") {
            Self::Wsl2
        } else if has("/etc/nv_tegra_release") || family.to_lowercase().starts_with("tegra") {
            Self::Tegra
        } else {
            Self::Linux
        }
    }

    /// Names a platform that has no support yet, which would otherwise read as "no driver".
    pub(crate) fn refuse(self, mut unavailable: Unavailable) -> Unavailable {
        let name = match self {
            Self::Linux => return unavailable,
            Self::Wsl2 => "WSL2",
            Self::Tegra => "Tegra",
        };
        // After a failed read there may yet be an ordinary driver.
        if unavailable.problem.kind == ErrorKind::DriverUnavailable {
            let cause = format!("this is a {name} system, which gpukit does not support yet");
            unavailable.problem = Problem::new(cause, "use NVIDIA's Container Toolkit here")
                .with_kind(ErrorKind::Unsupported);
        }
        unavailable
    }
}
