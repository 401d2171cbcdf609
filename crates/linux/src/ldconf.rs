//! Reads `ld.so.conf` and its includes as glibc's ldconfig does.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::Root;
use crate::file::KIB;

pub const PATH: &str = "/etc/ld.so.conf";
/// A larger file is skipped.
pub const MAX_SIZE: u64 = 256 * KIB;
/// The most directories that are taken from all files together.
pub const MAX_DIRECTORIES: usize = 4096;
/// The most files and directories that includes may have us open.
const MAX_OPENS: usize = 2048;
/// The most names that include patterns are tried on.
const MAX_MATCHES: usize = 65_536;
/// The most comparisons of a pattern's bytes, in all.
const MAX_COMPARISONS: usize = 4 << 20;
const MAX_NESTING: usize = 16;
/// The most that is read of all files together.
const MAX_TEXT: u64 = 4 * MAX_SIZE;
/// The longest include, as a pattern or as a path that it matches.
const MAX_INCLUDE: usize = 1024;

/// The directories that the root's configuration names, in order, each once. What cannot be read is
/// skipped, as ldconfig skips it.
pub fn directories(root: &Root) -> Vec<PathBuf> {
    directories_in(root, Path::new(PATH))
}

/// Like [`directories`], starting from another file.
pub fn directories_in(root: &Root, file: &Path) -> Vec<PathBuf> {
    directories_and_errors(root, file).0
}

/// Like [`directories_in`], and tells why each skipped file or directory was skipped.
pub fn directories_and_errors(root: &Root, file: &Path) -> (Vec<PathBuf>, Vec<io::Error>) {
    let mut reader = Reader {
        root,
        directories: Vec::new(),
        errors: Vec::new(),
        seen_directories: HashSet::new(),
        seen_files: HashSet::new(),
        opens_left: MAX_OPENS,
        matches_left: MAX_MATCHES,
        comparisons_left: MAX_COMPARISONS,
        text_left: MAX_TEXT,
    };
    reader.read(file, 0);
    (reader.directories, reader.errors)
}

/// Drops a byte order mark. These files are not decoded as text, since a directory's name must keep
/// its bytes.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)
}

struct Reader<'a> {
    root: &'a Root,
    directories: Vec<PathBuf>,
    errors: Vec<io::Error>,
    seen_directories: HashSet<PathBuf>,
    seen_files: HashSet<PathBuf>,
    opens_left: usize,
    matches_left: usize,
    comparisons_left: usize,
    text_left: u64,
}

impl Reader<'_> {
    fn find(&mut self, path: &Path) -> Option<crate::root::Entry> {
        self.opens_left = self.opens_left.checked_sub(1)?;
        self.noting_error(self.root.find(path))
    }

    fn noting_error<T>(&mut self, result: io::Result<T>) -> Option<T> {
        result.map_err(|error| self.errors.push(error)).ok()
    }

    fn read(&mut self, path: &Path, nesting: usize) {
        let Some(file) = self.find(path) else { return };
        if nesting > MAX_NESTING || !self.seen_files.insert(file.path.clone()) {
            return;
        }
        let text = file.read(MAX_SIZE.min(self.text_left));
        let text = self.noting_error(text).unwrap_or_default();
        self.text_left -= text.len() as u64;
        let text = without_bom(&text);
        for line in text.split(|byte| *byte == b'\n') {
            let line = before(line, b"#\0").trim_ascii();
            if let Some(patterns) = after_keyword(line, b"include") {
                let patterns = patterns.split(u8::is_ascii_whitespace);
                for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
                    let pattern = path.with_file_name(OsStr::from_bytes(pattern));
                    for included in self.expand(&pattern) {
                        self.read(&included, nesting + 1);
                    }
                }
            } else if after_keyword(line, b"hwcap").is_none() {
                // `directory=libc6` once gave the type of a directory's libraries.
                self.add(before(line, b"=").trim_ascii());
            }
        }
    }

    fn add(&mut self, directory: &[u8]) {
        if directory.is_empty() || self.directories.len() == MAX_DIRECTORIES {
            return;
        }
        let directory = Path::new("/").join(OsStr::from_bytes(directory));
        let directory: PathBuf = directory.components().collect();
        if self.seen_directories.insert(directory.clone()) {
            self.directories.push(directory);
        }
    }

    /// The names in a directory, for as long as patterns may be tried on more.
    fn list(&mut self, directory: &Path) -> Vec<OsString> {
        let directory = (self.matches_left > 0).then(|| self.find(directory));
        let names = match directory.flatten().map(|directory| directory.list()) {
            Some(Err(error)) if error.kind() == ErrorKind::FileTooLarge => {
                self.matches_left = 0;
                return Vec::new();
            }
            Some(listed) => self.noting_error(listed).unwrap_or_default(),
            None => return Vec::new(),
        };
        let allowed = names.len().min(self.matches_left);
        self.matches_left -= allowed;
        names
            .into_iter()
            .take(allowed)
            .map(|(name, _)| name)
            .collect()
    }

    /// The paths that a shell pattern matches, sorted.
    fn expand(&mut self, pattern: &Path) -> Vec<PathBuf> {
        let fits = |path: &Path| path.as_os_str().len() <= MAX_INCLUDE;
        if !fits(pattern) || self.opens_left == 0 {
            return Vec::new();
        }
        let mut paths = vec![PathBuf::from("/")];
        for part in pattern.components().filter(|c| *c != Component::RootDir) {
            let part = part.as_os_str();
            if !part.as_bytes().iter().any(|byte| b"*?[\\".contains(byte)) {
                paths.iter_mut().for_each(|path| path.push(part));
                continue;
            }
            for directory in std::mem::take(&mut paths) {
                let mut names = self.list(&directory);
                let left = &mut self.comparisons_left;
                names.retain(|name| matches(part.as_bytes(), name.as_bytes(), left));
                let found = names.iter().map(|name| directory.join(name));
                paths.extend(found.filter(|path| fits(path)));
            }
            paths.truncate(MAX_OPENS);
        }
        paths
    }
}

fn before<'a>(line: &'a [u8], ends: &[u8]) -> &'a [u8] {
    let mut parts = line.split(|byte| ends.contains(byte));
    parts.next().unwrap_or(line)
}

fn after_keyword<'a>(line: &'a [u8], keyword: &[u8]) -> Option<&'a [u8]> {
    let rest = line.strip_prefix(keyword)?;
    matches!(rest.first(), Some(b' ' | b'\t')).then_some(rest)
}

/// `*`, `?` and `[a-z]` in one file name, with one point to go back to, so never exponential.
fn matches(mut pattern: &[u8], mut name: &[u8], comparisons_left: &mut usize) -> bool {
    let names_the_dot = matches!(pattern, [b'.', ..] | [b'\\', b'.', ..]);
    if pattern.len() > 255 || (name.starts_with(b".") && !names_the_dot) {
        return false;
    }
    let mut retry: Option<(&[u8], &[u8])> = None;
    loop {
        let is_set = pattern.starts_with(b"[");
        *comparisons_left = comparisons_left.saturating_sub(if is_set { pattern.len() } else { 1 });
        if *comparisons_left == 0 {
            return false;
        }
        if let [b'*', rest @ ..] = pattern {
            pattern = rest;
            retry = Some((rest, name));
            continue;
        }
        let Some((byte, name_rest)) = name.split_first() else {
            return pattern.is_empty();
        };
        match (match_one(pattern, *byte), retry) {
            (Some(rest), _) => (pattern, name) = (rest, name_rest),
            (None, Some((after_star, [_, later @ ..]))) => {
                (pattern, name) = (after_star, later);
                retry = Some((after_star, later));
            }
            (None, _) => return false,
        }
    }
}

/// What is left of `pattern` if its first item matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (is_match, rest) = match pattern {
        [b'?', rest @ ..] => (true, rest),
        // A bracket that is never closed stands for itself.
        [b'[', set @ ..] => match_set(set, byte).unwrap_or((byte == b'[', set)),
        _ => literal(pattern).map(|(wanted, rest)| (wanted == byte, rest))?,
    };
    is_match.then_some(rest)
}

/// Whether the set has `byte`, and what follows its closing bracket.
fn match_set(set: &[u8], byte: u8) -> Option<(bool, &[u8])> {
    let negated = matches!(set.first(), Some(b'!' | b'^'));
    let (mut items, mut found) = (&set[usize::from(negated)..], false);
    loop {
        let (low, rest) = literal(items)?;
        let (high, rest) = match rest {
            [b'-', high @ ..] if !high.starts_with(b"]") => literal(high)?,
            _ => (low, rest),
        };
        found |= (low..=high).contains(&byte);
        match rest {
            [b']', rest @ ..] => return Some((found != negated, rest)),
            _ => items = rest,
        }
    }
}

fn literal(pattern: &[u8]) -> Option<(u8, &[u8])> {
    let pattern = pattern.strip_prefix(b"\\").unwrap_or(pattern);
    pattern.split_first().map(|(byte, rest)| (*byte, rest))
}
