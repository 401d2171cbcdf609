//! Prometheus's text format. The crates for it append `_total` to a counter, which DCGM's names lack.

use std::fmt::{Display, Write};

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// As they stand between the braces.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Labels(String);

impl Labels {
    /// To Prometheus an empty value is the same as none, so it is left out.
    #[must_use]
    pub(super) fn with(mut self, name: &str, value: impl Display) -> Self {
        let value = value.to_string();
        if !value.is_empty() {
            let comma = if self.0.is_empty() { "" } else { "," };
            let _ = write!(
                self.0,
                "{comma}{name}=\"{}\"",
                escaped(&value).replace('"', "\\\"")
            );
        }
        self
    }

    #[must_use]
    pub(super) fn with_some(self, name: &str, value: &Option<String>) -> Self {
        self.with(name, value.as_deref().unwrap_or_default())
    }
}

fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('\n', r"\n")
}

#[derive(Default)]
pub(super) struct Text(pub(super) String);

impl Text {
    pub(super) fn family(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let _ = writeln!(
            self.0,
            "# HELP {name} {}\n# TYPE {name} {kind}",
            escaped(help)
        );
        for (Labels(labels), value) in samples {
            let _ = match labels.as_str() {
                "" => writeln!(self.0, "{name} {value}"),
                labels => writeln!(self.0, "{name}{{{labels}}} {value}"),
            };
        }
    }

    /// One of our own, whose name says whether it is a counter.
    pub(super) fn ours(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        self.family(&format!("gpukit_{name}"), kind, help, samples);
    }
}
