//! What was found in each root, and the error when none has a usable driver.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::path::PathBuf;

use gpukit_model::platform::Platform;
use gpukit_model::{ErrorKind, Problem, Version};

use super::candidates::Origin;

pub(super) const NVML: &str = "libnvidia-ml.so";
pub(super) const CUDA: &str = "libcuda.so";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attempt {
    /// As this process sees it.
    pub root: PathBuf,
    pub origin: Origin,
    pub verdict: Verdict,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Matches(Version),
    Missing,
    NoLibraries,
    /// It has `libcuda` of the module's version, but not NVML.
    NoNvml(Version),
    /// The versions that it has, while the module is not loaded or has another.
    Mismatch {
        libraries: BTreeSet<Version>,
        module: Option<Version>,
    },
    /// It has the driver of a platform other than ordinary Linux.
    Serves(Platform),
    Unusable(Platform),
}

impl Verdict {
    pub fn is_chosen(&self) -> bool {
        matches!(self, Self::Matches(_) | Self::Serves(_))
    }

    pub fn platform(&self) -> Platform {
        match self {
            Self::Serves(platform) | Self::Unusable(platform) => *platform,
            _ => Platform::Linux,
        }
    }
}

pub(super) fn explain(
    attempts: &[Attempt],
    module: Option<Version>,
    load_failure: Option<Problem>,
    driver_container_down: bool,
) -> Problem {
    let tried: Vec<_> = attempts
        .iter()
        .map(|a| format!("{} {}", a.root.display(), a.verdict))
        .collect();
    let tried = tried.join("; ");
    let any = |test: fn(&Verdict) -> bool| attempts.iter().any(|attempt| test(&attempt.verdict));
    let has_libraries = any(|verdict| matches!(verdict, Verdict::Mismatch { .. }));
    let configured = attempts
        .iter()
        .any(|attempt| attempt.origin == Origin::Configured);
    let (cause, remedy) = match module {
        _ if driver_container_down => (
            "the driver container is not ready".to_owned(),
            "wait for the GPU Operator's driver pod, or read its log",
        ),
        None if has_libraries => (
            "the NVIDIA kernel module is not loaded".to_owned(),
            "run `modprobe nvidia` and read `dmesg`; with the GPU Operator, wait for its driver pod",
        ),
        None => (
            "no NVIDIA driver is installed or loaded".to_owned(),
            "install the NVIDIA driver",
        ),
        Some(module) if has_libraries => (
            format!("driver/library version mismatch: the kernel module is {module}"),
            "reboot or reload the NVIDIA modules, or install the libraries of the module's version",
        ),
        Some(module) => (
            format!("the libraries of the loaded driver {module} were not found"),
            if configured && !any(|verdict| matches!(verdict, Verdict::NoNvml(_))) {
                "correct the configured driver root, or remove it so that gpukit searches"
            } else {
                "install them (libnvidia-ml and libcuda), or set nvidia-container-cli.root in config.toml"
            },
        ),
    };
    let failure = load_failure
        .map(|problem| format!(", and {}", problem.cause))
        .unwrap_or_default();
    Problem::new(format!("{cause} ({tried}){failure}"), remedy)
        .with_kind(ErrorKind::DriverUnavailable)
}

impl Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Matches(version) => write!(f, "has libraries that match the module {version}"),
            Self::Serves(platform) => write!(f, "has the driver of {platform}"),
            Self::Unusable(platform) => {
                write!(f, "belongs to {platform}, and has no usable driver")
            }
            Self::Missing => write!(f, "does not exist"),
            Self::NoLibraries => write!(f, "has no driver libraries"),
            Self::NoNvml(version) => write!(f, "has {CUDA}.{version} but no {NVML}.{version}"),
            Self::Mismatch { libraries, module } => {
                let libraries: Vec<_> = libraries.iter().map(Version::as_str).collect();
                write!(f, "has libraries {}, but ", libraries.join(" and "))?;
                match module {
                    Some(module) => write!(f, "the module is {module}"),
                    None => write!(f, "no module is loaded"),
                }
            }
        }
    }
}
