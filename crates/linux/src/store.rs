//! Versioned JSON files: the one way in which state is stored between runs.
//!
//! A file is an object whose field `format` gives its version. An earlier version is migrated as it
//! is read. A later one belongs to a newer release, and is never overwritten.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{atomic, file};

/// Rewrites the fields of one version as those of the next.
pub type Migration = fn(&mut Map<String, Value>) -> Result<(), String>;

/// One kind of stored file.
#[derive(Debug, Clone, Copy)]
pub struct Format {
    limit: u64,
    mode: u32,
    migrations: &'static [Migration],
    is_version_quoted: bool,
    is_compact: bool,
}

#[derive(Debug)]
pub enum Error {
    /// The file could not be read or written. What it holds may be good.
    Io(io::Error),
    Damaged {
        path: PathBuf,
        cause: String,
    },
    Newer {
        path: PathBuf,
        found: u64,
        known: u64,
    },
}

#[derive(Deserialize)]
struct Header {
    #[serde(default)]
    format: Value,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: Value,
    #[serde(flatten)]
    fields: &'a T,
}

impl Format {
    /// Version 1 of a file of at most `limit` bytes, which is written with `mode`.
    pub const fn new(limit: u64, mode: u32) -> Self {
        Self {
            limit,
            mode,
            migrations: &[],
            is_version_quoted: false,
            is_compact: false,
        }
    }

    /// The first migration leads from version 1 to 2, and so on. Each raises the version by one.
    #[must_use]
    pub const fn with_migrations(self, migrations: &'static [Migration]) -> Self {
        Self { migrations, ..self }
    }

    /// Writes the version as a string, for a file that a release to roll back to reads only so.
    #[must_use]
    pub const fn with_quoted_version(self) -> Self {
        Self {
            is_version_quoted: true,
            ..self
        }
    }

    /// Writes one line, for a file that is large or read often.
    #[must_use]
    pub const fn compact(self) -> Self {
        Self {
            is_compact: true,
            ..self
        }
    }

    pub const fn version(&self) -> u64 {
        self.migrations.len() as u64 + 1
    }

    /// `None` if there is no such file.
    pub fn load<T: DeserializeOwned>(&self, path: impl AsRef<Path>) -> Result<Option<T>, Error> {
        let bytes = file::optional(file::read(&path, self.limit))?;
        bytes.map(|bytes| self.decode(path, &bytes)).transpose()
    }

    /// `T` sees the field `format` too, so it must declare that if it denies unknown fields.
    pub fn decode<T: DeserializeOwned>(
        &self,
        path: impl AsRef<Path>,
        bytes: &[u8],
    ) -> Result<T, Error> {
        let path = path.as_ref();
        let damaged = |cause: &dyn fmt::Display| Error::Damaged {
            path: path.to_owned(),
            cause: cause.to_string(),
        };
        // Decoding must not be lossy: a garbled address would take a fault off its GPU.
        let text = str::from_utf8(bytes).map_err(|error| damaged(&error))?;
        let text = text.trim_start_matches('\u{feff}');
        let header: Header = serde_json::from_str(text).map_err(|error| damaged(&error))?;
        let found = (header.format.as_u64())
            .or_else(|| header.format.as_str()?.parse().ok())
            .filter(|version| *version > 0)
            .ok_or_else(|| damaged(&"it names no format"))?;
        let known = self.version();
        if found > known {
            let path = path.to_owned();
            return Err(Error::Newer { path, found, known });
        }
        if found == known {
            return serde_json::from_str(text).map_err(|error| damaged(&error));
        }
        let mut fields = serde_json::from_str(text).map_err(|error| damaged(&error))?;
        for (_, migrate) in (1..)
            .zip(self.migrations)
            .filter(|(from, _)| *from >= found)
        {
            migrate(&mut fields).map_err(|cause| damaged(&cause))?;
        }
        serde_json::from_value(fields.into()).map_err(|error| damaged(&error))
    }

    /// The text of a file that holds `fields`, which must be a struct or a map.
    pub fn encode(&self, fields: &impl Serialize) -> Result<String, Error> {
        let format = match self.is_version_quoted {
            true => self.version().to_string().into(),
            false => self.version().into(),
        };
        let json = match self.is_compact {
            true => serde_json::to_string(&Versioned { format, fields }),
            false => serde_json::to_string_pretty(&Versioned { format, fields }),
        };
        Ok(json.map_err(io::Error::from)? + "\n")
    }

    /// Tells whether the file changed. It replaces a damaged file, but neither a newer release's nor
    /// one that cannot be read, which may be a newer release's.
    pub fn save(&self, path: impl AsRef<Path>, fields: &impl Serialize) -> Result<bool, Error> {
        match self.load::<Header>(&path) {
            Ok(_) | Err(Error::Damaged { .. }) => {}
            Err(error) => return Err(error),
        }
        let text = self.encode(fields)?;
        Ok(atomic::write(path, text.as_bytes(), self.mode)?)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Damaged { path, cause } => write!(f, "{} is damaged: {cause}", path.display()),
            Self::Newer { path, found, known } => write!(
                f,
                "{} is from a newer release of gpukit: it has format {found}, not {known}",
                path.display()
            ),
        }
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const FIRST: Format = Format::new(file::KIB, 0o600);
    const THIRD: Format = FIRST.with_migrations(&[
        |fields| {
            let count = fields.remove("n").ok_or("it has no n")?;
            fields.insert("count".into(), count);
            Ok(())
        },
        |fields| {
            fields.insert("unit".into(), "GPUs".into());
            Ok(())
        },
    ]);

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Amount {
        count: u32,
        unit: String,
    }

    #[test]
    fn each_earlier_version_is_migrated() {
        for text in [
            r#"{"format": 1, "n": 8}"#,
            r#"{"format": "1", "n": 8}"#,
            r#"{"format": 2, "count": 8}"#,
            "\u{feff}{\"format\": 3,\r\n\"count\": 8, \"unit\": \"GPUs\"}",
        ] {
            let amount: Amount = THIRD.decode("f", text.as_bytes()).unwrap();
            assert_eq!((amount.count, &*amount.unit), (8, "GPUs"), "{text}");
        }
    }

    #[test]
    fn damage_is_named() {
        for (text, cause) in [
            ("", "EOF while parsing a value at line 1 column 0"),
            (r#"{"count": 8}"#, "it names no format"),
            (r#"{"format": 0}"#, "it names no format"),
            (r#"{"format": 1}"#, "it has no n"),
        ] {
            let error = THIRD.decode::<Amount>("f", text.as_bytes()).unwrap_err();
            assert_eq!(error.to_string(), format!("f is damaged: {cause}"));
        }
        let garbled = FIRST.decode::<Value>("f", b"{\"format\": 1, \"gpu\": \"0000:\xb7\"}");
        assert!(matches!(garbled, Err(Error::Damaged { .. })), "{garbled:?}");
    }

    #[test]
    fn a_newer_file_is_kept_and_a_damaged_one_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state.json");
        assert!(FIRST.load::<Value>(&path).unwrap().is_none());
        assert!(THIRD.save(&path, &json!({"count": 8})).unwrap());
        let newer = std::fs::read(&path).unwrap();
        let refusal = FIRST.save(&path, &json!({"n": 1}));
        assert!(matches!(refusal, Err(Error::Newer { found: 3, .. })));
        assert_eq!(std::fs::read(&path).unwrap(), newer);

        std::fs::write(&path, "{").unwrap();
        let quoted = FIRST.with_quoted_version();
        assert!(quoted.save(&path, &json!({"n": 1})).unwrap());
        assert!(!quoted.save(&path, &json!({"n": 1})).unwrap());
        let stored: Option<Value> = FIRST.load(&path).unwrap();
        assert_eq!(stored, Some(json!({"format": "1", "n": 1})));
    }
}
