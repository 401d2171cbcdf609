//! The CSV files in which JetPack lists its driver: one `type, path` on each line.

use gpukit_linux::file;
use gpukit_model::Problem;
use gpukit_model::problem::closest;

/// NVIDIA's files have commas. A spreadsheet may save either of the others.
const SEPARATORS: [char; 3] = [',', ';', '\t'];
const KINDS: [(&str, Kind); 4] = [
    ("dev", Kind::Device),
    ("dir", Kind::Directory),
    ("lib", Kind::File),
    ("sym", Kind::Link),
];
/// The kernel's `PATH_MAX`.
const MAX_PATH: usize = 4096;
/// More would say nothing new about a file that is no list at all.
const MAX_FLAWS: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    Directory,
    /// Any file, although the type is `lib`.
    File,
    /// A file together with the links that lead to it.
    Link,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    pub kind: Kind,
    /// It may hold wildcards.
    pub path: String,
}

/// The rows, and what is wrong with the lines that are none. Such a line costs only its own file,
/// as with NVIDIA's toolkit.
pub fn parse(bytes: &[u8]) -> (Vec<Row>, Vec<Problem>) {
    let text = file::decode(bytes).replace("\r\n", "\n");
    let (mut rows, mut flaws) = (Vec::new(), Vec::new());
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        match row(line) {
            Ok(row) => rows.extend(row),
            Err(problem) if flaws.len() < MAX_FLAWS => {
                flaws.push(problem.within(format!("line {number} is skipped")));
            }
            Err(_) => {}
        }
    }
    (rows, flaws)
}

/// `None` for an empty line, a comment or a header.
fn row(line: &str) -> Result<Option<Row>, Problem> {
    // Files that were joined have a byte order mark in the middle.
    let is_padding = |it: char| it.is_whitespace() || it == '\u{feff}' || SEPARATORS.contains(&it);
    let line = line.split(" #").next().unwrap_or(line);
    let line = line.trim_matches(is_padding);
    if line.is_empty() || line.trim_start_matches('"').starts_with('#') {
        return Ok(None);
    }
    let form = "write a type and a path, as in `lib, /usr/lib/libfoo.so`";
    let Some((kind, path)) = line.split_once(SEPARATORS) else {
        return Err(Problem::invalid("it has no comma and path", form));
    };
    let is_quoted =
        path.trim().starts_with('"') && path.matches('"').count() == 2 && path.ends_with('"');
    let has_more_columns = path.trim().contains(SEPARATORS) && !is_quoted;
    let (kind, path) = (unquoted(kind).to_lowercase(), unquoted(path));
    let Some((_, kind)) = KINDS.into_iter().find(|(name, _)| *name == kind) else {
        if kind == "type" {
            return Ok(None);
        }
        let remedy = match closest(&kind, KINDS.map(|(name, _)| name)) {
            Some(meant) => format!("write {meant}"),
            None => "write dev, dir, lib or sym".to_owned(),
        };
        return Err(Problem::invalid(
            format!("{:?} is not a type", &kind[..kind.floor_char_boundary(40)]),
            remedy,
        ));
    };
    if has_more_columns {
        let remedy = "remove the others, or if this is one path, put it in double quotes";
        return Err(Problem::invalid("it has more than two columns", remedy));
    }
    if path.is_empty() || path.len() > MAX_PATH {
        return Err(Problem::invalid("its path is empty or too long", form));
    }
    if path.contains(|it: char| it.is_control() || it == char::REPLACEMENT_CHARACTER) {
        return Err(Problem::invalid(
            "its path is not plain text",
            "save the file as UTF-8",
        ));
    }
    let path = path.to_owned();
    Ok(Some(Row { kind, path }))
}

fn unquoted(field: &str) -> &str {
    field.trim().trim_matches('"').trim()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_line_that_is_no_row_is_named_and_costs_no_other() {
        let text =
            b"type,path\n# a note\nlibb, /a\ndir\n\nlib, \"/a,b\"\nsym, /caf\xe9\n,\nDEV;nvmap;\nlib,/c,note";
        let (rows, flaws) = parse(text);
        let rows = Vec::from_iter(rows.iter().map(|row| (row.kind, &*row.path)));
        assert_eq!(rows, [(Kind::File, "/a,b"), (Kind::Device, "nvmap")]);
        assert_eq!(
            Vec::from_iter(flaws.iter().map(|flaw| &flaw.cause)),
            [
                "line 3 is skipped: \"libb\" is not a type",
                "line 4 is skipped: it has no comma and path",
                "line 7 is skipped: its path is not plain text",
                "line 10 is skipped: it has more than two columns",
            ]
        );
        assert_eq!(flaws[0].remedy, "write lib");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn rows_are_read_however_the_file_was_saved(
            rows in prop::collection::vec((0..KINDS.len(), "(/[a-zé*._-]{1,6}){1,3}"), 0..5),
            separator in " ?[,;\t] {0,2}",
            quote in "\"?",
            line_end in ",?( # note)?(\n|\r\n|\r){1,2}",
            encoding in 0..3,
        ) {
            let line = |(kind, path): &(usize, String)| {
                format!("{quote}{}{quote}{separator}{quote}{path}{quote}{line_end}", KINDS[*kind].0)
            };
            let text = String::from_iter(rows.iter().map(line));
            let marked = format!("\u{feff}{text}");
            let bytes = match encoding {
                0 => text.into_bytes(),
                1 => marked.into_bytes(),
                _ => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            };
            let expected = rows.into_iter().map(|(kind, path)| Row { kind: KINDS[kind].1, path });
            prop_assert_eq!(parse(&bytes), (expected.collect(), Vec::new()));
        }
    }
}
