//! What NVML's return codes mean to a user.

use std::path::Path;

use gpukit_model::{ErrorKind, Problem};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings as sys;

pub(crate) const RAISE_LIMITS: &str = "raise the limits on processes and open files";

/// Whether this driver is too old or too new to have the function.
pub(crate) fn is_missing(error: &NvmlError) -> bool {
    matches!(
        error,
        NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound
            | NvmlError::UnexpectedVariant(sys::nvmlReturn_enum_NVML_ERROR_DEPRECATED)
    )
}

/// Whether this process lacks a permission, which says nothing about the driver or a GPU.
pub(crate) fn is_forbidden(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NoPermission | NvmlError::OperatingSystem)
}

/// Whether the session with the driver has failed, so that the error says nothing about a GPU.
pub(crate) fn ends_session(error: &NvmlError) -> bool {
    matches!(
        error,
        NvmlError::DriverNotLoaded
            | NvmlError::Uninitialized
            | NvmlError::InsufficientMemory
            | NvmlError::UnexpectedVariant(sys::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_RESOURCES)
    )
}

/// For a value that a GPU or a driver may not report. Only a failed session is an error.
pub(crate) fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(error) if ends_session(&error) => Err(error),
        answer => Ok(answer.ok()),
    }
}

/// The error as text. nvml-wrapper has none for the newer codes.
pub(crate) fn cause(error: &NvmlError) -> String {
    match *error {
        NvmlError::GpuLost => "it has fallen off the bus".to_owned(),
        NvmlError::UnexpectedVariant(code) => match code {
            sys::nvmlReturn_enum_NVML_ERROR_NOT_READY => "the driver is not ready".to_owned(),
            sys::nvmlReturn_enum_NVML_ERROR_GPU_NOT_FOUND => "the driver has no GPU".to_owned(),
            sys::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_RESOURCES => "there is no room".to_owned(),
            _ => format!("NVML's error {code}"),
        },
        _ => std::error::Error::source(error).map_or(error.to_string(), ToString::to_string),
    }
}

pub(crate) fn cannot_start(library: &Path, error: &NvmlError) -> Problem {
    use ErrorKind::{DriverUnavailable, NotFound, PermissionDenied};
    let (kind, remedy) = match error {
        NvmlError::LibRmVersionMismatch => {
            (DriverUnavailable, "reboot, or reload the NVIDIA modules")
        }
        NvmlError::LibloadingError(_) => (NotFound, "reinstall the driver"),
        NvmlError::FailedToLoadSymbol(_) => (DriverUnavailable, "reinstall the driver"),
        _ if is_forbidden(error) => (
            PermissionDenied,
            "run as a user, and in a cgroup, that may open /dev/nvidiactl",
        ),
        _ => (
            DriverUnavailable,
            "see `dmesg | grep NVRM`; the GPUs may need a reset or a reboot",
        ),
    };
    let (library, cause) = (library.display(), cause(error));
    Problem::new(format!("cannot start NVML from {library}: {cause}"), remedy).with_kind(kind)
}

/// For an error that leaves a list of the GPUs incomplete.
pub(crate) fn cannot_describe(error: NvmlError) -> Problem {
    let cause = format!("NVML failed while it described the GPUs: {}", cause(&error));
    Problem::new(cause, "see `dmesg | grep NVRM`, and try again")
        .with_kind(ErrorKind::DriverUnavailable)
}

/// `action` completes "the driver does not".
pub(crate) fn refusal(action: &str, error: &NvmlError) -> Problem {
    let (kind, remedy) = match error {
        NvmlError::InUse => (ErrorKind::Busy, "stop what uses the GPU"),
        NvmlError::GpuLost => (ErrorKind::FaultyGpu, "see `gpukit health`"),
        NvmlError::NotSupported => (ErrorKind::Unsupported, "use a GPU that supports it"),
        _ if is_missing(error) => (ErrorKind::Unsupported, "install a newer driver"),
        _ if is_forbidden(error) => (
            ErrorKind::PermissionDenied,
            "run this as root, or in a privileged container",
        ),
        _ => (ErrorKind::Other, "see `dmesg | grep NVRM`, and try again"),
    };
    Problem::new(
        format!("the driver does not {action}: {}", cause(error)),
        remedy,
    )
    .with_kind(kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_that_are_newer_than_the_wrapper_have_words() {
        let causes = [27, 28, 29].map(|code| cause(&NvmlError::from(code)));
        assert_eq!(
            causes,
            [
                "the driver is not ready",
                "the driver has no GPU",
                "NVML's error 29"
            ]
        );
    }
}
