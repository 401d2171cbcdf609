//! Reading with a size limit, and without blocking on a FIFO or a device.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::Context;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

pub(crate) const READ_FLAGS: OFlags = OFlags::RDONLY
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY)
    .union(OFlags::CLOEXEC);

/// Reads a regular file of at most `limit` bytes.
pub fn read(path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
    let path = path.as_ref();
    let read = || {
        let file = File::from(rustix::fs::open(path, READ_FLAGS, Mode::empty())?);
        let size = regular_size(&file)?;
        read_sized(file, size, limit)
    };
    read().cannot("read", path)
}

/// Like [`read`], for text that is only read. See [`decode`].
pub fn read_text(path: impl AsRef<Path>, limit: u64) -> io::Result<String> {
    Ok(decode(&read(path, limit)?).into_owned())
}

/// Text as editors save it: UTF-8, or UTF-16 with a byte order mark. The mark is dropped, and a
/// stray byte becomes U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Like [`read`], for text that is edited and written back, and so must keep every byte.
pub fn read_utf8(path: impl AsRef<Path>, limit: u64) -> io::Result<String> {
    utf8(read(&path, limit)?).cannot("read", path)
}

/// The paths in a directory, sorted.
pub fn list(directory: impl AsRef<Path>) -> io::Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(&directory).cannot("list", &directory)?;
    let paths: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.cannot("list", &directory)?;
    paths.sort_unstable();
    Ok(paths)
}

/// Reads a pipe or an open file to its end.
pub fn read_stream(reader: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    read_sized(reader, 0, limit)
}

/// Checks that `bytes` are UTF-8, naming the line that is not.
fn utf8(bytes: Vec<u8>) -> io::Result<String> {
    String::from_utf8(bytes).map_err(|error| {
        let valid = error
            .as_bytes()
            .iter()
            .take(error.utf8_error().valid_up_to());
        let line = 1 + valid.filter(|byte| **byte == b'\n').count();
        io::Error::new(ErrorKind::InvalidData, format!("line {line} is not UTF-8"))
    })
}

/// Turns "no such file" into `None`.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

pub(crate) fn regular_size(file: &File) -> io::Result<u64> {
    let metadata = file.metadata()?;
    if metadata.is_file() {
        Ok(metadata.len())
    } else {
        Err(not_regular(metadata.is_dir()))
    }
}

pub(crate) fn not_regular(is_directory: bool) -> io::Error {
    if is_directory {
        io::Error::new(ErrorKind::IsADirectory, "it is a directory")
    } else {
        io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")
    }
}

/// `size` is only a hint: files in /proc claim to be empty.
pub(crate) fn read_sized(reader: impl Read, size: u64, limit: u64) -> io::Result<Vec<u8>> {
    let too_large = || {
        let cause = format!("it is larger than the limit of {} KiB", limit / KIB);
        io::Error::new(ErrorKind::FileTooLarge, cause)
    };
    if size > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(usize::try_from(size.max(KIB) + 1).unwrap_or(0));
    reader.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(too_large());
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use rustix::fs::{CWD, FileType, mknodat};

    use super::*;

    #[test]
    fn refuses_large_special_and_binary_files_by_name() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name| dir.path().join(name);
        std::fs::write(path("large"), [b'x'; 1025]).unwrap();
        std::fs::write(path("binary"), b"one\ntwo\xff").unwrap();
        std::fs::create_dir(path("directory")).unwrap();
        mknodat(CWD, path("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
        for (name, cause) in [
            ("large", "it is larger than the limit of 1 KiB"),
            ("binary", "line 2 is not UTF-8"),
            ("directory", "it is a directory"),
            ("fifo", "it is not a regular file"),
        ] {
            let error = read_utf8(path(name), KIB).unwrap_err().to_string();
            assert_eq!(
                error,
                format!("cannot read {}: {cause}", path(name).display())
            );
        }
        assert_eq!(optional(read(path("absent"), KIB)).unwrap(), None);
    }
}
