//! The latest refusals and warnings of container starts, which engines mostly discard.
//!
//! Each line is a JSON object. Two files of 256 KiB bound the log, whatever the containers do.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpukit_linux::file::{self, KIB, MIB};
use rustix::fs::OFlags;
use serde_json::json;

use crate::storage::Directories;

const FORMAT: u32 = 1;
const NAME: &str = "recent.log";
const PREVIOUS: &str = "recent.log.1";
const MAX_FILE: u64 = 256 * KIB;
/// In characters. A message may quote a request, whose length a container chooses.
const MAX_MESSAGE: usize = 2000;

#[derive(Debug)]
pub struct Recent(File);

impl Recent {
    /// `None` if there is nowhere to write, which must not stop a container.
    pub fn open() -> Option<Self> {
        let path = Directories::logs().writable()?.join(NAME);
        if path.metadata().is_ok_and(|file| file.len() >= MAX_FILE) {
            fs::rename(&path, path.with_file_name(PREVIOUS)).ok()?;
        }
        let mut options = OpenOptions::new();
        // Only root should learn what other users' containers ask for.
        options.append(true).create(true).mode(0o600);
        options.custom_flags((OFlags::NONBLOCK | OFlags::NOFOLLOW).bits().cast_signed());
        options.open(path).ok().map(Self)
    }

    pub fn add(&self, level: &str, bundle: Option<&Path>, message: &str) {
        let entry = json!({
            "format": FORMAT,
            "time": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            "level": level,
            "bundle": bundle.map(Path::to_string_lossy),
            "message": String::from_iter(message.chars().take(MAX_MESSAGE)),
        });
        // One write, so that the lines of containers that start at once do not mix.
        let _ = (&self.0).write_all(format!("{entry}\n").as_bytes());
    }
}

/// The lines in `directory`, oldest first.
pub fn read(directory: PathBuf) -> io::Result<String> {
    let read = |name| file::optional(file::read_text(directory.join(name), 16 * MIB));
    Ok(read(PREVIOUS)?.into_iter().chain(read(NAME)?).collect())
}
