//! What the checks found, as text and as JSON.

use std::fmt::{self, Display};

use gpukit_model::text::abridged;
use gpukit_model::{ErrorKind, Problem};
use serde_json::{Value, json};

/// In rising order: a check has the highest status among its findings.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    /// It does not apply, or cannot be seen.
    Skip,
    Ok,
    /// A risk.
    Warn,
    /// A GPU container would not work.
    Fail,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    pub status: Status,
    pub detail: String,
    pub remedy: Option<String>,
}

#[derive(Debug)]
pub struct Outcome {
    pub name: &'static str,
    /// The worst first.
    pub findings: Vec<Finding>,
}

#[derive(Debug)]
pub struct Report {
    pub checks: Vec<Outcome>,
}

/// How to run gpukit on a node that does not have it in `PATH`. The text is quoted for a shell.
pub(crate) enum Gpukit {
    At(String),
    /// By this `kubectl` command.
    InThisPod(String),
}

impl Finding {
    fn new(status: Status, detail: impl Display) -> Self {
        // File names and other programs' words end up here, and must not drive the terminal.
        let detail = detail.to_string().replace(char::is_control, " ");
        Self {
            status,
            detail,
            remedy: None,
        }
    }

    pub(crate) fn ok(detail: impl Display) -> Self {
        Self::new(Status::Ok, detail)
    }

    pub(crate) fn skip(detail: impl Display) -> Self {
        Self::new(Status::Skip, detail)
    }

    pub(crate) fn warn(detail: impl Display, remedy: impl Display) -> Self {
        Self::new(Status::Warn, detail).remedy(remedy)
    }

    pub(crate) fn fail(detail: impl Display, remedy: impl Display) -> Self {
        Self::new(Status::Fail, detail).remedy(remedy)
    }

    /// A failure if it `breaks` GPU containers, and else a warning.
    pub(crate) fn fault(breaks: bool, detail: impl Display, remedy: impl Display) -> Self {
        let status = if breaks { Status::Fail } else { Status::Warn };
        Self::new(status, detail).remedy(remedy)
    }

    /// Like [`Self::fault`], but what only this user may not read is no fault of the node.
    pub(crate) fn of(breaks: bool, problem: &Problem) -> Self {
        if is_denial(problem.kind) {
            Self::skip(&problem.cause).remedy(AS_ROOT)
        } else {
            Self::fault(breaks, &problem.cause, &problem.remedy)
        }
    }

    fn to_json(&self) -> Value {
        json!({"status": self.status.to_string(), "detail": self.detail, "remedy": self.remedy})
    }

    /// Puts its subject in front.
    pub(crate) fn about(self, subject: &str) -> Self {
        let detail = format!("{subject}: {}", self.detail);
        Self { detail, ..self }
    }

    pub(crate) fn remedy(self, remedy: impl Display) -> Self {
        let remedy = Some(remedy.to_string().replace(char::is_control, " "));
        Self { remedy, ..self }
    }
}

pub(crate) const AS_ROOT: &str = "run `sudo gpukit doctor`";

/// Whether root might have got further.
pub(crate) fn is_denial(kind: ErrorKind) -> bool {
    kind == ErrorKind::PermissionDenied && !rustix::process::geteuid().is_root()
}

impl Outcome {
    pub(crate) fn new(name: &'static str, mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.status));
        Self { name, findings }
    }

    pub fn status(&self) -> Status {
        self.findings
            .first()
            .map_or(Status::Skip, |worst| worst.status)
    }

    fn details(&self) -> Vec<String> {
        let detail = |finding: &Finding| match finding.status {
            Status::Skip if self.status() != Status::Skip => format!("skipped: {}", finding.detail),
            _ => finding.detail.clone(),
        };
        self.findings.iter().map(detail).collect()
    }

    fn remedies(&self) -> Vec<&str> {
        let mut remedies = Vec::new();
        for remedy in self
            .findings
            .iter()
            .filter_map(|finding| finding.remedy.as_deref())
        {
            if !remedies.contains(&remedy) {
                remedies.push(remedy);
            }
        }
        remedies
    }
}

impl Report {
    /// Makes the commands in its remedies call gpukit by `command`.
    pub(crate) fn call_gpukit(&mut self, command: &Gpukit) {
        let (as_root, plain) = match command {
            Gpukit::At(path) => (format!("`sudo {path} "), format!("`{path} ")),
            Gpukit::InThisPod(exec) => (format!("`{exec} gpukit "), format!("`{exec} gpukit ")),
        };
        let findings = self.checks.iter_mut().flat_map(|check| &mut check.findings);
        for remedy in findings.filter_map(|finding| finding.remedy.as_mut()) {
            *remedy = (remedy.replace("`sudo gpukit ", &as_root)).replace("`gpukit ", &plain);
        }
    }

    pub fn count(&self, status: Status) -> usize {
        self.checks
            .iter()
            .filter(|check| check.status() == status)
            .count()
    }

    pub fn to_json(&self) -> Value {
        let checks = self.checks.iter().map(|check| {
            let remedy = Some(check.remedies().join("; ")).filter(|text| !text.is_empty());
            json!({
                "name": check.name,
                "status": check.status().to_string(),
                "detail": check.details().join("; "),
                "remedy": remedy,
                "findings": Vec::from_iter(check.findings.iter().map(Finding::to_json)),
            })
        });
        json!({"checks": checks.collect::<Vec<_>>()})
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Skip => "skip",
            Self::Ok => "ok",
            Self::Warn => "warn",
            Self::Fail => "fail",
        })
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self
            .checks
            .iter()
            .map(|check| check.name.len())
            .max()
            .unwrap_or(0);
        for check in &self.checks {
            let mut label = format!("{:4}  {:width$}", check.status(), check.name);
            let remedies = check.remedies().into_iter();
            let remedies = remedies.map(|remedy| format!("To fix: {remedy}"));
            for line in check.details().into_iter().chain(remedies) {
                writeln!(f, "{label}  {line}")?;
                label = " ".repeat(label.len());
            }
        }
        let counts = [Status::Ok, Status::Warn, Status::Fail, Status::Skip]
            .map(|status| format!("{} {status}", self.count(status)));
        writeln!(f, "\n{}", counts.join(", "))
    }
}

/// `1 GPU`, `2 GPUs`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Joins the first few, so that a fault on every device still fits on the screen.
pub(crate) fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    abridged(items, 8)
}
