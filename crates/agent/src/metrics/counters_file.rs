//! dcgm-exporter's counters file, which chooses the fields to serve. Each line is `NAME, TYPE, HELP`.

use std::path::Path;

use gpukit_linux::file::{self, MIB};
use gpukit_model::problem::closest;
use gpukit_model::{Problem, Remedy, Result};

use super::fields::{DRIVER_VERSION, FIELDS, Field};

/// A file with every field of DCGM has about 100 KB.
const MAX_SIZE: u64 = 4 * MIB;
const FORM: &str = "write it like `DCGM_FI_DEV_GPU_TEMP, gauge, Temperature of the GPU`";

/// The fields to serve.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Selection {
    pub(super) lines: Vec<Line>,
    pub(super) labels_driver_version: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Line {
    /// A place in [`FIELDS`].
    field: usize,
    pub(super) kind: Kind,
    pub(super) help: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Gauge,
    Counter,
    /// The value becomes a label of the other series.
    Label,
}

impl Line {
    pub(super) fn field(&self) -> &'static Field {
        &FIELDS[self.field]
    }
}

/// dcgm-exporter's default fields.
impl Default for Selection {
    fn default() -> Self {
        let fields = FIELDS
            .iter()
            .enumerate()
            .filter(|(_, field)| field.is_default);
        let lines = fields.map(|(place, field)| Line {
            field: place,
            kind: if field.is_counter {
                Kind::Counter
            } else {
                Kind::Gauge
            },
            help: field.help.to_owned(),
        });
        Self {
            lines: lines.collect(),
            labels_driver_version: true,
        }
    }
}

impl Selection {
    /// A field of DCGM that gpukit lacks gets a warning, so that an existing file works.
    pub fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Self> {
        let text =
            file::read_text(path, MAX_SIZE).remedy("name a counters file that can be read")?;
        let mut found = Vec::new();
        let selection =
            Self::parse(&text, &mut found).map_err(|problem| problem.within(path.display()));
        warnings.extend(
            found
                .iter()
                .map(|warning| format!("{}: {warning}", path.display())),
        );
        selection
    }

    pub fn parse(text: &str, warnings: &mut Vec<String>) -> Result<Self> {
        let mut selection = Self {
            lines: Vec::new(),
            labels_driver_version: false,
        };
        let text = text.replace("\r\n", "\n");
        for (number, line) in (1..).zip(text.split(['\n', '\r']).map(str::trim)) {
            // A spreadsheet fills an empty row with commas, and quotes a comment that has one.
            let content = line.trim_start_matches(['"', ',', ' ', '\t']);
            if !content.is_empty() && !content.starts_with('#') {
                let warning = selection
                    .add(line)
                    .map_err(|problem| problem.within(format_args!("line {number}")))?;
                warnings.extend(warning.map(|warning| format!("line {number}: {warning}")));
            }
        }
        if selection.lines.iter().all(|line| line.kind == Kind::Label) {
            return Err(Problem::invalid(
                "it names no metric that gpukit serves",
                format!("add one, and {FORM}"),
            ));
        }
        Ok(selection)
    }

    /// Returns a warning if the line is left out.
    fn add(&mut self, line: &str) -> Result<Option<String>> {
        // Only the help can hold a comma, and it comes last.
        let cells = Vec::from_iter(line.splitn(3, ',').map(unquoted));
        let (name, kind, help) = match &cells[..] {
            [name, ..] if name.contains([';', '\t']) => {
                return Err(Problem::invalid(
                    "its fields are not separated by commas",
                    FORM,
                ));
            }
            [name, kind, help] => (name.as_str(), kind, help),
            _ => {
                return Err(Problem::invalid(
                    format!("it has {} of 3 fields", cells.len()),
                    FORM,
                ));
            }
        };
        let field = FIELDS.iter().position(|field| field.name == name);
        if field.is_none() && name != DRIVER_VERSION {
            return unknown(name).map(Some);
        }
        let kind = match kind.to_ascii_lowercase().as_str() {
            "gauge" => Kind::Gauge,
            "counter" => Kind::Counter,
            "label" => Kind::Label,
            _ => {
                return Err(Problem::invalid(
                    format!("{kind:?} is not a type"),
                    "write gauge, counter or label",
                ));
            }
        };
        match (
            field,
            self.lines.iter().find(|line| Some(line.field) == field),
        ) {
            (None, _) if kind == Kind::Label => self.labels_driver_version = true,
            (None, _) => {
                return Err(Problem::invalid(
                    format!("{name} is no number"),
                    "give it the type label",
                ));
            }
            (_, Some(earlier)) if earlier.kind == kind => {
                return Ok(Some(format!("{name} is repeated")));
            }
            (_, Some(_)) => {
                return Err(Problem::invalid(
                    format!("{name} has another type on an earlier line"),
                    "remove one",
                ));
            }
            (Some(field), None) => self.lines.push(Line {
                field,
                kind,
                help: help.clone(),
            }),
        }
        Ok(None)
    }
}

fn unquoted(cell: &str) -> String {
    let cell = cell.trim();
    match cell
        .strip_prefix('"')
        .and_then(|cell| cell.strip_suffix('"'))
    {
        Some(inner) => inner.trim().replace("\"\"", "\""),
        None => cell.to_owned(),
    }
}

/// The warning for a name that may be one of DCGM's several hundred, and the error for any other.
fn unknown(name: &str) -> Result<String> {
    let meant = closest(
        &name.to_ascii_uppercase(),
        FIELDS.iter().map(|field| field.name),
    );
    let is_word = name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if is_word && (name.starts_with("DCGM_FI_") || name.starts_with("DCGM_EXP_")) {
        let hint = meant.map(|meant| format!("; the most similar one is {meant}"));
        return Ok(format!(
            "leaving out {name}, which is not among gpukit's fields{}",
            hint.unwrap_or_default()
        ));
    }
    let remedy = meant.map_or(
        "start a comment with #, and a field with DCGM_FI_".to_owned(),
        |meant| format!("write {meant}"),
    );
    Err(Problem::invalid(
        format!("{name:?} is not a DCGM field"),
        remedy,
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_defaults_are_dcgm_exporters_25() {
        assert_eq!(Selection::default().lines.len(), 25);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (line, cause) in [
            ("DCGM_FI_DEV_FB_USED, gauge", "line 3: it has 2 of 3 fields"),
            (
                "DCGM_FI_DEV_FB_USED;gauge;a, b, c",
                "line 3: its fields are not separated by commas",
            ),
            (
                "DCGM_FI_DEV_FB_USED, gage, x",
                "line 3: \"gage\" is not a type",
            ),
            (
                "dcgm_fb_used, gauge, x",
                "line 3: \"dcgm_fb_used\" is not a DCGM field",
            ),
            (
                "DCGM_FI_DRIVER_VERSION, gauge, x",
                "line 3: DCGM_FI_DRIVER_VERSION is no number",
            ),
            (
                "DCGM_FI_DEV_GPU_TEMP, counter, x",
                "line 3: DCGM_FI_DEV_GPU_TEMP has another type on an earlier line",
            ),
        ] {
            let text = format!("# a, b\r\nDCGM_FI_DEV_GPU_TEMP, gauge, x\r\n{line}");
            assert_eq!(
                Selection::parse(&text, &mut Vec::new()).unwrap_err().cause,
                cause
            );
        }
        let problem = Selection::parse("# nothing\n", &mut Vec::new()).unwrap_err();
        assert_eq!(problem.cause, "it names no metric that gpukit serves");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn a_file_reads_the_same_however_it_is_laid_out(
            fields in prop::sample::subsequence(Vec::from_iter(0..FIELDS.len()), 1..8),
            help in "[a-z][a-z,#\" ]{0,8}[a-z]",
            pad in "[ \t]{0,2}",
            end in "\n|\r\n|\r|\n\n|\n,,\n|\n  # x, y\n",
            is_quoted: bool,
        ) {
            let cell = if is_quoted { format!("\"{}\"", help.replace('"', "\"\"")) } else { help.clone() };
            let line = |field: &usize| format!("{pad}{}{pad},{pad}gauge,{pad}{cell}{pad}{end}", FIELDS[*field].name);
            let read = Selection::parse(&String::from_iter(fields.iter().map(line)), &mut Vec::new());
            let lines = fields.into_iter().map(|field| Line { field, kind: Kind::Gauge, help: help.clone() });
            prop_assert_eq!(read.unwrap().lines, Vec::from_iter(lines));
        }
    }
}
