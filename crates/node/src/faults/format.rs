//! Reads the ledger's file. An error's kind is `Damaged` or `NewerRelease` if the content is at
//! fault. With any other kind, the next attempt may succeed.

use std::fmt::Display;
use std::io;
use std::path::Path;

use gpukit_linux::file::{self, MIB};
use gpukit_linux::store::{self, Format};
use gpukit_model::text::quoted;
use gpukit_model::{ErrorKind, Problem, Result};
use serde::de::DeserializeOwned;

/// A ledger that is full in every respect has about 400 KB.
const MAX_SIZE: u64 = 16 * MIB;
pub const FORMAT: Format = Format::new(MAX_SIZE, 0o644).compact();

/// The file's bytes, if it exists.
pub fn read(ledger: &Path) -> Result<Option<Vec<u8>>> {
    use io::ErrorKind::{FileTooLarge, InvalidInput, IsADirectory, NotADirectory, NotFound};
    file::read(ledger, MAX_SIZE)
        .map(Some)
        .or_else(|error| match error.kind() {
            NotFound if ledger.is_symlink() => Err(damaged(ledger, "it is a link to nothing")),
            NotFound | NotADirectory => Ok(None),
            FileTooLarge | IsADirectory | InvalidInput => Err(damaged(ledger, error)),
            _ => Err(unreadable(ledger, &error)),
        })
}

pub fn decode<T: DeserializeOwned>(ledger: &Path, bytes: &[u8]) -> Result<T> {
    let (path, word) = (ledger.display(), quoted(ledger));
    FORMAT.decode(ledger, bytes).map_err(|error| match error {
        store::Error::Io(error) => unreadable(ledger, &error),
        store::Error::Damaged { cause, .. } => damaged(ledger, cause),
        store::Error::Newer { found, known, .. } => Problem::new(
            format!("the record of GPU faults, {path}, has format {found}, and this release reads {known}"),
            format!("install the release that wrote it, or forget its faults with `mv {word} {word}.newer`"),
        )
        .with_kind(ErrorKind::NewerRelease),
    })
}

fn damaged(ledger: &Path, why: impl Display) -> Problem {
    let path = ledger.display();
    Problem::new(
        format!("the record of GPU faults, {path}, is damaged: {why}"),
        "restore it, or run `gpukit health clear` as root, which looks for faults again but \
         forgets those of earlier boots, so check the GPUs first",
    )
    .with_kind(ErrorKind::Damaged)
}

fn unreadable(ledger: &Path, error: &io::Error) -> Problem {
    let remedy = format!(
        "check the disk and the limit on open files, and let every user read the file and enter \
         its directories: see `namei -l {}`",
        quoted(ledger)
    );
    Problem::io(error, remedy)
}
