//! What NVML's return codes mean to a user.

use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings as sys;

/// Whether the fault is with this process's rights, and not with the driver or a GPU.
pub fn is_forbidden(error: &NvmlError) -> bool {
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

/// For a fact that a GPU or a driver may not have.
pub(crate) fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Err(error) if ends_session(&error) => Err(error),
        answer => Ok(answer.ok()),
    }
}

/// nvml-wrapper has no words for the newer codes.
pub(super) fn cause(error: &NvmlError) -> String {
    match *error {
        NvmlError::GpuLost => "it has fallen off the bus".to_owned(),
        NvmlError::UnexpectedVariant(code) => match code {
            sys::nvmlReturn_enum_NVML_ERROR_NOT_READY => "the driver is not ready".to_owned(),
            sys::nvmlReturn_enum_NVML_ERROR_GPU_NOT_FOUND => "the driver has no GPU".to_owned(),
            _ => format!("NVML's error {code}"),
        },
        _ => std::error::Error::source(error).map_or(error.to_string(), ToString::to_string),
    }
}

pub(super) fn remedy_for_start(error: &NvmlError) -> &'static str {
    match error {
        NvmlError::LibRmVersionMismatch => "reboot, or reload the NVIDIA modules",
        NvmlError::LibloadingError(_) | NvmlError::FailedToLoadSymbol(_) => "reinstall the driver",
        _ if is_forbidden(error) => "run as a user, and in a cgroup, that may open /dev/nvidiactl",
        _ => "see `dmesg | grep NVRM`; the GPUs may need a reset or a reboot",
    }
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
