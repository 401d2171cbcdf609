//! What the driver's files are for. Libraries are found by their version and need no list; the
//! names here only tell the legacy routes which capability each file belongs to.

use gpukit_model::capability::Capabilities;

const UTILITY: Capabilities = Capabilities::UTILITY;
/// The video libraries load the compute ones.
const COMPUTE: Capabilities = Capabilities::COMPUTE.with(Capabilities::VIDEO);
const RENDERING: Capabilities = Capabilities::RENDERING;

pub(crate) const PROGRAMS: [(&str, Capabilities); 9] = [
    ("nvidia-smi", UTILITY),
    ("nvidia-debugdump", UTILITY),
    ("nvidia-persistenced", UTILITY),
    ("nv-fabricmanager", UTILITY),
    ("nvidia-imex", UTILITY),
    ("nvidia-imex-ctl", UTILITY),
    ("nvidia-cuda-mps-control", Capabilities::COMPUTE),
    ("nvidia-cuda-mps-server", Capabilities::COMPUTE),
    ("nvidia-xconfig", RENDERING),
];

/// Each is followed by `.so.` and a version that is not the driver's.
pub(crate) const PLATFORM_LIBRARIES: [&str; 5] = [
    "libnvidia-egl-gbm",
    "libnvidia-egl-wayland",
    "libnvidia-egl-wayland2",
    "libnvidia-egl-xcb",
    "libnvidia-egl-xlib",
];

/// Where each goes in the container, and its path beneath any config directory.
pub(crate) fn configs() -> Vec<(&'static str, String, Capabilities)> {
    let shared = [
        "glvnd/egl_vendor.d/10_nvidia.json",
        "egl/egl_external_platform.d/09_nvidia_wayland2.json",
        "egl/egl_external_platform.d/10_nvidia_wayland.json",
        "egl/egl_external_platform.d/15_nvidia_gbm.json",
        "egl/egl_external_platform.d/20_nvidia_xcb.json",
        "egl/egl_external_platform.d/20_nvidia_xlib.json",
        "nvidia/nvoptix.bin",
        "X11/xorg.conf.d/10-nvidia.conf",
        "X11/xorg.conf.d/nvidia-drm-outputclass.conf",
    ];
    let vulkan = [
        "vulkan/icd.d/nvidia_icd.json",
        "vulkan/icd.d/nvidia_layers.json",
        &format!("vulkan/icd.d/nvidia_icd.{}.json", std::env::consts::ARCH),
        "vulkan/implicit_layer.d/nvidia_layers.json",
    ];
    let mut configs = vec![(
        "/etc",
        "OpenCL/vendors/nvidia.icd".to_owned(),
        Capabilities::COMPUTE,
    )];
    configs.extend(shared.map(|path| ("/usr/share", path.to_owned(), RENDERING)));
    configs.extend(vulkan.map(|path| ("/etc", path.to_owned(), RENDERING)));
    configs
}

/// `stem` is a file name up to `.so`.
pub(crate) fn library_capabilities(stem: &str) -> Capabilities {
    let name = stem.trim_start_matches("lib").trim_start_matches("nvidia-");
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    match name {
        "ml" | "cfg" | "nscq" | "sandboxutils" => UTILITY,
        "ngx" => Capabilities::NGX,
        "vdpau_nvidia" | "nvcuvid" | "encode" | "opticalflow" => Capabilities::VIDEO,
        "opencl" | "ptxjitcompiler" | "fatbinaryloader" | "compiler" | "tileiras" => COMPUTE,
        _ if starts(&["cuda", "nvvm", "pkcs11"]) => COMPUTE,
        "tls" | "fbc" | "ifr" | "rtcore" | "cbl" | "nvoptix" | "present" => RENDERING,
        _ if starts(&["gl", "GL", "egl", "EGL", "vulkan", "vksc", "wayland", "gtk"]) => RENDERING,
        // Compute and graphics both load gpucomp and allocator, and may load any library that a
        // later driver adds.
        _ => COMPUTE.with(RENDERING),
    }
}

/// Links that programs rely on, whether or not the host has them: their path from the library's
/// directory, and their target if it is not the library's own file.
pub(crate) fn extra_link(stem: &str) -> Option<(&'static str, Option<&'static str>)> {
    Some(match stem {
        "libcuda" => ("libcuda.so", Some("libcuda.so.1")),
        "libnvidia-ml" => ("libnvidia-ml.so", Some("libnvidia-ml.so.1")),
        "libnvcuvid" => ("libnvcuvid.so", Some("libnvcuvid.so.1")),
        "libnvidia-encode" => ("libnvidia-encode.so", Some("libnvidia-encode.so.1")),
        "libnvidia-opticalflow" => (
            "libnvidia-opticalflow.so",
            Some("libnvidia-opticalflow.so.1"),
        ),
        "libnvidia-allocator" => ("gbm/nvidia-drm_gbm.so", Some("../libnvidia-allocator.so.1")),
        "libGLX_nvidia" => ("libGLX_indirect.so.0", None),
        "libnvidia-vulkan-producer" => ("libnvidia-vulkan-producer.so", None),
        "libglxserver_nvidia" => ("libglxserver_nvidia.so", None),
        _ => return None,
    })
}
