//! The versioned JSON in which the health state is stored.

use std::path::Path;

use gpukit_linux::file::MIB;
use gpukit_model::{Problem, Remedy, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// A ledger that is full in every respect has about 400 KB.
pub const MAX_SIZE: u64 = 16 * MIB;

#[derive(Serialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Undecodable {
    Damaged(String),
    /// A newer release wrote it, in this format.
    Newer(u32),
}

impl Undecodable {
    pub fn problem(&self, ledger: &Path) -> Problem {
        let path = ledger.display();
        match self {
            Self::Damaged(why) => Problem::new(
                format!("the record of GPU faults, {path}, is damaged: {why}"),
                "restore it, or run `gpukit health clear` as root, which looks for faults again but \
                 forgets those of earlier boots, so check the GPUs first",
            ),
            Self::Newer(format) => Problem::new(
                format!(
                    "the record of GPU faults, {path}, has format {format}, and this release reads {FORMAT}"
                ),
                format!(
                    "install the release that wrote it, or forget its faults with `mv {path} {path}.newer`"
                ),
            ),
        }
    }
}

pub fn encode(content: &impl Serialize) -> Result<Vec<u8>> {
    let format = FORMAT;
    serde_json::to_vec(&Versioned { format, content }).remedy("report this as a bug")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Undecodable> {
    let damaged = |error: serde_json::Error| Undecodable::Damaged(error.to_string());
    match serde_json::from_slice::<Version>(bytes)
        .map_err(damaged)?
        .format
    {
        FORMAT => serde_json::from_slice(bytes).map_err(damaged),
        0 => Err(Undecodable::Damaged("there is no format 0".into())),
        newer => Err(Undecodable::Newer(newer)),
    }
}

/// The ledger's bytes, if it exists. The inner error is about the content, and the outer about the
/// attempt, which may succeed the next time.
pub fn read(ledger: &Path) -> Result<Option<Result<Vec<u8>, Undecodable>>> {
    use std::io::ErrorKind::{FileTooLarge, InvalidInput, IsADirectory, NotADirectory, NotFound};
    match gpukit_linux::file::read(ledger, MAX_SIZE) {
        Ok(bytes) => Ok(Some(Ok(bytes))),
        Err(error) => match error.kind() {
            NotFound if ledger.is_symlink() => Ok(Some(Err(Undecodable::Damaged(
                "it is a link to nothing".into(),
            )))),
            NotFound | NotADirectory => Ok(None),
            FileTooLarge | IsADirectory | InvalidInput => {
                Ok(Some(Err(Undecodable::Damaged(error.to_string()))))
            }
            _ => Err(Problem::new(
                error,
                format!(
                    "check the disk and the limit on open files, and let every user read the file \
                     and enter its directories: see `namei -l {}`",
                    ledger.display()
                ),
            )),
        },
    }
}
