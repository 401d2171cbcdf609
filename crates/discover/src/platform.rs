//! Tells which kind of system the host is.

use gpukit_linux::host::Host;
use gpukit_model::Problem;
use gpukit_node::lookup;

/// Their drivers are laid out in another way, which would otherwise read as "no driver".
pub(crate) fn unsupported(host: &Host) -> Option<Problem> {
    // This only words an error, so a failed read costs no more than the better message.
    let family = lookup::text("/sys/devices/soc0/family").unwrap_or_default();
    let has = |path: &str| host.seen(path).exists();
    let platform = if has("/dev/dxg") || has("/usr/lib/wsl/lib/libdxcore.so") {
        "WSL2"
    } else if has("/etc/nv_tegra_release") || family.to_lowercase().starts_with("tegra") {
        "Tegra"
    } else {
        return None;
    };
    Some(Problem::new(
        format!("this is a {platform} system, which gpukit does not support yet"),
        "use NVIDIA's Container Toolkit here",
    ))
}
