//! The one error type that reaches users. It cannot be made without a remedy.

use std::any::Any;
use std::fmt::{self, Display};
use std::io;

use serde::{Deserialize, Serialize};

/// The remedy for a failure that no input should cause.
pub const REPORT_BUG: &str = "report this as a bug";

pub type Result<T, E = Problem> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    #[serde(default)]
    pub kind: ErrorKind,
    /// What failed and why, in lower case with no full stop.
    pub cause: String,
    /// What to do about it, as an imperative.
    pub remedy: String,
}

/// What sort of failure a [`Problem`] is, for programs. Its cause is for people, and may be reworded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorKind {
    /// A flag, a request or a file that a user wrote is wrong.
    InvalidInput,
    /// A file that gpukit relies on has lost or garbled its content.
    Damaged,
    /// A file is from a newer release of gpukit.
    NewerRelease,
    NotFound,
    PermissionDenied,
    /// A file system is full or read-only.
    NotWritable,
    TimedOut,
    /// Running work or another process is in the way.
    Busy,
    /// The NVIDIA driver is missing, not loaded, or does not match its libraries.
    DriverUnavailable,
    FaultyGpu,
    /// A rule of the node forbids what was asked.
    Refused,
    Unsupported,
    /// Anything else, and any kind that a later release adds.
    #[default]
    #[serde(other)]
    Other,
}

impl From<io::ErrorKind> for ErrorKind {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind as Io;
        match kind {
            Io::InvalidInput | Io::InvalidData | Io::FileTooLarge => Self::InvalidInput,
            Io::NotFound => Self::NotFound,
            Io::PermissionDenied => Self::PermissionDenied,
            Io::StorageFull | Io::QuotaExceeded | Io::ReadOnlyFilesystem => Self::NotWritable,
            Io::TimedOut => Self::TimedOut,
            Io::ResourceBusy | Io::AddrInUse => Self::Busy,
            Io::Unsupported => Self::Unsupported,
            _ => Self::Other,
        }
    }
}

impl Problem {
    pub fn new(cause: impl Display, remedy: impl Display) -> Self {
        Self {
            kind: ErrorKind::Other,
            cause: cause.to_string(),
            remedy: remedy.to_string(),
        }
    }

    /// For a flag, a request or a file that a user got wrong.
    pub fn invalid(cause: impl Display, remedy: impl Display) -> Self {
        Self::new(cause, remedy).with_kind(ErrorKind::InvalidInput)
    }

    /// For something that a rule of the node forbids.
    pub fn refused(cause: impl Display, remedy: impl Display) -> Self {
        Self::new(cause, remedy).with_kind(ErrorKind::Refused)
    }

    /// For an I/O error that already names its subject. The kind follows the error's.
    pub fn io(error: &io::Error, remedy: impl Display) -> Self {
        Self::new(error, remedy).with_kind(error.kind().into())
    }

    #[must_use]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    #[must_use]
    pub fn with_remedy(self, remedy: impl Display) -> Self {
        let remedy = remedy.to_string();
        Self { remedy, ..self }
    }

    /// Puts the file or the step under way in front of the cause.
    #[must_use]
    pub fn within(self, context: impl Display) -> Self {
        let cause = format!("{context}: {}", self.cause);
        Self { cause, ..self }
    }
}

impl Display for Problem {
    // One line, because engines show only the last line of a runtime's log.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. To fix: {}", self.cause, self.remedy)
    }
}

impl std::error::Error for Problem {}

/// Turns an error that already names its subject, as those of `gpukit-linux` do, into a
/// [`Problem`]. An I/O error passes its kind on.
pub trait Remedy<T> {
    fn remedy(self, remedy: impl Display) -> Result<T>;
}

impl<T, E: Display + Any> Remedy<T> for Result<T, E> {
    fn remedy(self, remedy: impl Display) -> Result<T> {
        self.map_err(|error| match (&error as &dyn Any).downcast_ref() {
            Some(error) => Problem::io(error, remedy),
            None => Problem::new(error, remedy),
        })
    }
}

/// The candidate that `word` most likely misspells.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let tolerance = (word.len() / 4).clamp(1, 6);
    candidates
        .into_iter()
        .map(|candidate| (strsim::osa_distance(word, candidate), candidate))
        .filter(|(distance, _)| *distance <= tolerance)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}
