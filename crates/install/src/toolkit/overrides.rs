//! The values that the settings lay over a toolkit's own config.
//!
//! The host keeps them for toolkits that are installed later. Each toolkit keeps a copy, and that is
//! the one that counts, because its installer may see nothing else of the host.

use std::path::{Path, PathBuf};

use gpukit_config::KeyValues;
use gpukit_edit::change::FileChange;
use gpukit_linux::file::MIB;
use gpukit_linux::host::Host;
use gpukit_linux::store::{self, Format};
use gpukit_model::{Problem, Result};
use gpukit_node::storage;
use serde::{Deserialize, Serialize};

use super::Toolkit;

const ON_HOST: &str = "/var/lib/gpukit/toolkit-overrides.json";
const FORMAT: Format = Format::new(4 * MIB, 0o644).with_quoted_version();

#[derive(Serialize, Deserialize)]
struct Stored {
    keys: KeyValues,
}

/// The changes that make every toolkit follow exactly these values, now and after any repair or
/// install. A key that is left out goes back to the installer's value. Apply them in order.
pub fn follow(values: &KeyValues) -> Result<Vec<FileChange>> {
    let mut changes = Vec::from_iter(change(ON_HOST.as_ref(), values)?);
    for toolkit in Toolkit::all(&Host::here()) {
        changes.extend(change(&toolkit.overrides_path(), values)?);
        if let Some(generation) = toolkit.current() {
            for (name, text) in generation.manifest.texts(values)? {
                changes.extend(FileChange::to(&toolkit.path().join(name), Some(text))?);
            }
        }
    }
    Ok(changes)
}

impl Toolkit {
    pub(super) fn overrides_path(&self) -> PathBuf {
        self.state().join("overrides.json")
    }

    pub(super) fn overrides(&self) -> Result<KeyValues> {
        Ok(read(&self.overrides_path())?.unwrap_or_default())
    }

    /// The overrides to install with. If the toolkit's copy is missing or damaged they are the
    /// host's, and come with the change that restores the copy.
    pub(super) fn adopt_overrides(&self, host: &Host) -> Result<(KeyValues, Option<FileChange>)> {
        let path = self.overrides_path();
        let own = read(&path);
        if let Ok(Some(own)) = own {
            return Ok((own, None));
        }
        match read(&host.seen(ON_HOST))? {
            Some(values) => Ok((values.clone(), change(&path, &values)?)),
            None => own.map(|_| Default::default()),
        }
    }
}

fn read(path: &Path) -> Result<Option<KeyValues>> {
    let stored: Option<Stored> = FORMAT.load(path).map_err(problem)?;
    Ok(stored.map(|stored| stored.keys))
}

/// The change that stores `values` at `path`. It replaces a damaged file, and never a newer one.
fn change(path: &Path, values: &KeyValues) -> Result<Option<FileChange>> {
    if let Err(newer @ store::Error::Newer { .. }) = FORMAT.load::<Stored>(path) {
        return Err(problem(newer));
    }
    let keys = values.clone();
    let text = (!keys.is_empty()).then(|| FORMAT.encode(&Stored { keys }));
    FileChange::to(path, text.transpose().map_err(problem)?)
}

fn problem(error: store::Error) -> Problem {
    storage::problem(error, "have `gpukit set` with any key write it again")
}
