//! How our package stands to NVIDIA's.

use gpukit_model::version::TOOLKIT_VERSION;

/// Each comes before those that it needs, since dpkg gives them up in this order.
pub(crate) const REPLACED: [&str; 8] = [
    "nvidia-docker2",
    "nvidia-container-runtime",
    "nvidia-container-runtime-hook",
    "nvidia-container-toolkit-operator-extensions",
    "nvidia-container-toolkit",
    "nvidia-container-toolkit-base",
    "libnvidia-container-tools",
    "libnvidia-container1",
];

/// Names and versions, for other packages' dependencies. The library is not among them: we have none.
pub(crate) fn provided() -> Vec<(&'static str, String)> {
    let toolkit = TOOLKIT_VERSION.split('+').next().unwrap_or_default();
    let with_version = |name| {
        // The last releases of the two that became empty packages.
        let version = match name {
            "nvidia-docker2" => "2.14.0",
            "nvidia-container-runtime" => "3.14.0",
            _ => toolkit,
        };
        (name, format!("{version}-1"))
    };
    // NVIDIA's packages obsolete the hook's old package, so that name would be in the way of a return.
    let unprovided = ["libnvidia-container1", "nvidia-container-runtime-hook"];
    let names = REPLACED
        .into_iter()
        .filter(|name| !unprovided.contains(name));
    names.map(with_version).collect()
}
