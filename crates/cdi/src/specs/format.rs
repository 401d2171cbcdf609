//! CDI specs as JSON and YAML text.

use std::path::Path;

use gpukit_linux::file::MIB;
use gpukit_model::cdi::Spec;
use gpukit_model::{Problem, Remedy, Result, without_bom};

use super::yaml;

const REGENERATE: &str =
    "correct the file, or generate it again with the flags that it had, such as --device-id";
pub const MAX_SIZE: u64 = 16 * MIB;

/// The comments around a spec that gpukit has generated. YAML that is cut short is often still valid.
pub const ORIGIN_MARK: &str = "# gpukit-origin: ";
pub const END_MARK: &str = "# gpukit-end";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Yaml,
}

impl Format {
    /// Engines read only files with these two extensions.
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()? {
            "json" => Some(Self::Json),
            "yaml" => Some(Self::Yaml),
            _ => None,
        }
    }

    /// Engines read either format under either extension, so the text decides.
    pub fn guess(text: &str) -> Self {
        if without_bom(text).trim_start().starts_with('{') {
            Self::Json
        } else {
            Self::Yaml
        }
    }

    pub fn render(self, spec: &Spec) -> Result<String> {
        spec.validate_for_writing()?;
        let remedy = "use paths that are UTF-8";
        match self {
            Self::Json => Ok(serde_json::to_string_pretty(spec).remedy(remedy)? + "\n"),
            Self::Yaml => Ok(format!(
                "---\n{}",
                serde_saphyr::to_string(spec).remedy(remedy)?
            )),
        }
    }
}

/// Errors name the line; the caller adds the file.
pub fn parse(text: &str) -> Result<Spec> {
    let text = without_bom(text);
    if text.contains(ORIGIN_MARK) && !text.contains(END_MARK) {
        let cause = format!("it is cut short: its last line, {END_MARK:?}, is missing");
        return Err(Problem::new(cause, REGENERATE));
    }
    let parsed = match Format::guess(text) {
        // JSON is many times faster to read. What it refuses may still be YAML in flow style.
        Format::Json => serde_json::from_str(text)
            .or_else(|error| parse_yaml(text).map_err(|_| error.to_string())),
        Format::Yaml => parse_yaml(text),
    };
    let spec = parsed.map_err(|cause| Problem::new(cause, REGENERATE))?;
    spec.validate()?;
    Ok(spec)
}

fn parse_yaml(text: &str) -> Result<Spec, String> {
    yaml::parse(text).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    const BY_HAND: &str = "# A comment\ncdiVersion: 0.5.0\nkind: a.com/nic\ndevices:\n- name: 0\n  \
        containerEdits:\n    env: ['A=on']\n    mounts:\n    \
        deviceNodes:\n    - {path: /dev/a, fileMode: 0660}\n";

    #[test]
    fn a_spec_reads_the_same_however_it_was_saved() {
        let spec = parse(BY_HAND).unwrap();
        assert_eq!(spec.devices[0].name, "0");
        assert_eq!(
            spec.devices[0].container_edits.device_nodes[0].file_mode,
            Some(0o660)
        );
        let json = Format::Json.render(&spec).unwrap();
        let commented = json.replacen('\n', " # A comment\n", 1);
        for text in [
            BY_HAND.to_owned(),
            json,
            commented,
            Format::Yaml.render(&spec).unwrap(),
        ] {
            assert_eq!(parse(&text).unwrap(), spec, "{text}");
            let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
            assert_eq!(parse(&from_windows).unwrap(), spec, "{text}");
        }
    }

    #[test]
    fn what_engines_overlook_is_no_fault() {
        let spec = parse(BY_HAND).unwrap();
        let json = Format::Json.render(&spec).unwrap();
        let comments = "# - {path: /dev/b}\n".repeat(2000);
        for text in [
            BY_HAND.replace("containerEdits", "containeredits"),
            json.replace("fileMode", "FileMode"),
            BY_HAND.replace("deviceNodes:\n", &format!("deviceNodes:\n{comments}")),
            format!("{BY_HAND}---\nkind: b.com/nic\n"),
        ] {
            assert_eq!(parse(&text).unwrap(), spec, "{text}");
        }
        let text = BY_HAND.replace("0.5.0", "0.6.0\nannotations:\n  a.com/empty:");
        assert_eq!(parse(&text).unwrap().annotations["a.com/empty"], "");
        let twice = parse(&format!("{BY_HAND}Kind: b.com/nic\n")).unwrap_err();
        assert!(twice.cause.contains("duplicate field `kind`"), "{twice:?}");
    }

    #[test]
    fn an_unknown_field_is_named_with_its_line() {
        let cause = parse(&BY_HAND.replace("env:", "evn:")).unwrap_err().cause;
        assert!(cause.contains("evn") && cause.contains("line 7"), "{cause}");
    }
}
