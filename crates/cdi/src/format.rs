//! CDI specs as JSON and YAML text.

use std::path::Path;

use gpukit_linux::file::MIB;
use gpukit_model::cdi::Spec;
use gpukit_model::{Problem, Remedy, Result};
use serde::{Deserialize, Deserializer};

use crate::ignore_case::ignore_case;

const REGENERATE: &str =
    "correct the file, or generate it again with the flags that it had, such as --device-id";
pub const MAX_SIZE: u64 = 16 * MIB;
/// With aliases expanded. A spec for 8 GPUs of 7 MIG instances each has under 10,000.
const MAX_YAML_NODES: usize = 1_000_000;

/// The first and last comment of a spec that gpukit has generated. They reveal a truncated file,
/// which is often still valid YAML.
pub(crate) const ORIGIN_MARK: &str = "# gpukit-origin: ";
pub(crate) const END_MARK: &str = "# gpukit-end";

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

/// Engines read either format under either extension, so the text decides. Errors name the line;
/// the caller adds the file.
pub fn parse(text: &str) -> Result<Spec> {
    if text.contains(ORIGIN_MARK) && !text.contains(END_MARK) {
        let cause = format!("it is cut short: its last line, {END_MARK:?}, is missing");
        return Err(Problem::invalid(cause, REGENERATE));
    }
    // Decoding has put this character in place of a stray byte, for which engines refuse the file.
    if let Some((before, _)) = text.split_once(char::REPLACEMENT_CHARACTER) {
        let cause = format!("line {} is not UTF-8", before.split('\n').count());
        return Err(Problem::invalid(cause, REGENERATE));
    }
    let parsed = if text.trim_start().starts_with('{') {
        // JSON is many times faster to read. What it refuses may still be YAML in flow style.
        serde_json::from_str(text).or_else(|error| parse_yaml(text).map_err(|_| error.to_string()))
    } else {
        parse_yaml(text)
    };
    let spec = parsed.map_err(|cause| Problem::invalid(cause, REGENERATE))?;
    spec.validate()?;
    Ok(spec)
}

/// Reads YAML as the engines do: version 1.1, in which `0666` is octal, and only the first document.
fn parse_yaml(text: &str) -> Result<Spec, String> {
    #[derive(Deserialize)]
    struct Document(#[serde(deserialize_with = "with_any_case")] Spec);

    fn with_any_case<'de, D: Deserializer<'de>>(document: D) -> Result<Spec, D::Error> {
        Spec::deserialize(ignore_case(document))
    }

    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: MAX_YAML_NODES,
            max_events: 2 * MAX_YAML_NODES,
            // Hundreds of devices may share one anchor. The other limits still bound the work.
            enforce_alias_anchor_ratio: false,
        },
        emit_comments: false,
        legacy_octal_numbers: true,
        null_as_string: true,
        with_snippet: false,
    };
    match serde_saphyr::read_with_options(&mut text.as_bytes(), options).next() {
        Some(Ok(Document(spec))) => Ok(spec),
        Some(Err(error)) => Err(error.render_with_formatter(&serde_saphyr::UserMessageFormatter)),
        None => Err("there is no document".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use gpukit_linux::file::decode;
    use proptest::prelude::*;

    use super::*;

    const BY_HAND: &str = "# A comment\ncdiVersion: 0.5.0\nkind: a.com/nic\ndevices:\n- name: 0\n  \
        containerEdits:\n    env: ['A=on']\n    mounts:\n    \
        deviceNodes:\n    - {path: /dev/a, fileMode: 0660}\n";

    #[test]
    fn many_devices_may_share_an_anchor() {
        let first = "- {name: first, containerEdits: &edits {env: [A=1]}}\n";
        let rest = (1..500).map(|n| format!("- {{name: d{n}, containerEdits: *edits}}\n"));
        let rest = String::from_iter(rest);
        let spec = parse(&format!(
            "cdiVersion: 0.5.0\nkind: a.com/nic\ndevices:\n{first}{rest}"
        ));
        assert_eq!(spec.unwrap().devices[499].container_edits.env, ["A=1"]);
    }

    #[test]
    fn a_stray_byte_is_refused_as_by_the_engines() {
        let latin1 = [b"\n# Gr\xfc\xdfe\n", BY_HAND.as_bytes()].concat();
        assert_eq!(
            parse(&decode(&latin1)).unwrap_err().cause,
            "line 2 is not UTF-8"
        );
    }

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
            assert_eq!(
                parse(&decode(from_windows.as_bytes())).unwrap(),
                spec,
                "{text}"
            );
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
            format!("{BY_HAND}---\n[\n"),
        ] {
            assert_eq!(parse(&text).unwrap(), spec, "{text}");
        }
        let text = BY_HAND.replace("0.5.0", "0.6.0\nannotations:\n  a.com/empty:");
        assert_eq!(parse(&text).unwrap().annotations["a.com/empty"], "");
        let twice = parse(&format!("{BY_HAND}Kind: b.com/nic\n")).unwrap_err();
        assert!(twice.cause.contains("duplicate field `kind`"), "{twice:?}");
    }

    #[test]
    fn scalars_have_the_types_of_yaml_1_1() {
        let edits = |text: &str| {
            let spec = parse(&format!("{BY_HAND}containerEdits: {text}\n").replace("0.5", "1.1"));
            spec.unwrap().container_edits
        };
        let numbers = edits("{additionalGIDs: [0660, 0o17, 0x1F, 0b11, 1_000, +7]}");
        assert_eq!(numbers.additional_gids, [432, 15, 31, 3, 1000, 7]);
        let hook = edits("{hooks: [{hookName: poststop, path: /a, args: [0660, on, 1.10]}]}");
        assert_eq!(hook.hooks[0].args, ["0660", "on", "1.10"]);
        let rdt = edits("{intelRdt: {EnableMonitoring: on}}").intel_rdt;
        assert_eq!(rdt.unwrap().enable_monitoring, Some(true));
    }

    #[test]
    fn aliases_and_merges_are_followed() {
        let nodes = "    - &b {path: /b, major: 1, minor: 2}\n    - &c {path: /c, major: 3, uid: 4}\n    \
            - {minor: 5, <<: [*b, *c]}\n    - *b\n";
        let mut spec = parse(&format!("{BY_HAND}{nodes}")).unwrap();
        let nodes = spec.devices.remove(0).container_edits.device_nodes;
        let merged = (nodes[3].major, nodes[3].minor, nodes[3].uid);
        assert_eq!(merged, (Some(1), Some(5), Some(4)));
        assert_eq!(nodes[4], nodes[1]);
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        let doubling = |n| format!("    - &n{} {{<<: [*n{n}, *n{n}]}}\n", n + 1);
        let doubling: String = (0..40).map(doubling).collect();
        let (long, copies) = ("x".repeat(1 << 20), ", *a".repeat(100));
        for (text, words) in [
            (
                BY_HAND.replace("'A=on'", &format!("&a {long}{copies}")),
                ["too", "line 7"],
            ),
            (BY_HAND.replace("env:", "evn:"), ["evn", "line 7"]),
            (BY_HAND.replace("0660", "rw"), ["u32", "line 10"]),
            (BY_HAND.replace("'A=on'", "[A]"), ["string", "line 7"]),
            (format!("{BY_HAND}kind: a.com/nic\n"), ["kind", "line 11"]),
            (format!("{BY_HAND}<<: 2\n"), ["merge", "line 11"]),
            (format!("{BY_HAND}'open\n"), ["quote", "line 11"]),
            (
                format!("{BY_HAND}    - &n0 {{path: /a}}\n{doubling}"),
                ["too", "line"],
            ),
        ] {
            let cause = parse(&text).unwrap_err().cause;
            assert!(
                words.iter().all(|word| cause.contains(word)),
                "{words:?}: {cause}"
            );
        }
        assert_eq!(
            parse("# Nothing\n").unwrap_err().cause,
            "there is no document"
        );
    }

    proptest! {
        #[test]
        fn what_is_written_reads_back(
            annotations in prop::collection::btree_map(
                "[a-zA-Z0-9:# ]{0,4}|<<",
                "[ -~\n\té]{0,12}|0[0-9xob_.]{1,3}|on|n|null|~|<<",
                0..4,
            ),
        ) {
            let cdi_version = "0.6.0".to_owned();
            let spec = Spec { cdi_version, annotations, ..parse(BY_HAND).unwrap() };
            let text = Format::Yaml.render(&spec).unwrap();
            prop_assert_eq!(parse(&text).unwrap(), spec, "{}", text);
        }
    }
}
