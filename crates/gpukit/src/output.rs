//! Printing that survives a closed pipe, which `println!` does not.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use gpukit_model::{Problem, Result};

/// Writes a command's result to standard output, as it is.
pub(crate) fn print(text: impl Display) -> Result<()> {
    print_while_read(text).map(drop)
}

/// Like [`print`]. False once the reader has gone.
pub(crate) fn print_while_read(text: impl Display) -> Result<bool> {
    let mut stdout = std::io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Problem::new(
            format!("cannot write to standard output: {error}"),
            "free space where the output goes",
        )),
        written => Ok(written.is_ok()),
    }
}

pub(crate) fn progress(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub(crate) fn error(problem: &Problem) {
    let Problem { cause, remedy, .. } = problem;
    let _ = writeln!(std::io::stderr(), "error: {cause}\nTo fix: {remedy}");
}

/// Lines up `rows` under `header`.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = std::iter::once(header.map(str::to_owned))
        .chain(rows)
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}
