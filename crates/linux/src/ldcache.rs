//! The format of glibc's `ld.so.cache`.
//!
//! We read the old format, the new one and the two combined, and write the new one, which every
//! loader since glibc 2.2 reads.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use elf::abi;

use crate::elf::{Library, NATIVE_MACHINE, until_nul};
use crate::file::MIB;

pub const PATH: &str = "/etc/ld.so.cache";
/// Enough for some 150,000 libraries.
pub const MAX_SIZE: u64 = 16 * MIB;
/// No name or path in a cache can be longer and still be opened.
const MAX_STRING: usize = 4096;
const MAX_ENTRIES: usize = 200_000;
/// The limit for all names and paths together. Rows may share a string, so a small file could
/// otherwise stand for gigabytes.
const MAX_TEXT: usize = 32 << 20;
/// Directories beneath `glibc-hwcaps`, of which no loader knows more than a few, and their names.
const MAX_SUBDIRECTORIES: usize = 256;
const MAX_SUBDIRECTORY_NAME: usize = 255;

const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_HEADER: usize = 16;
const OLD_ENTRY: usize = 12;
const NEW_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const NEW_HEADER: usize = 48;
const NEW_ENTRY: usize = 24;
const BYTE_ORDER: u8 = if cfg!(target_endian = "little") { 2 } else { 3 };
const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
const TAG_HWCAPS: u32 = 1;
/// Says that the low half of `hwcap` is an index into the names of `glibc-hwcaps` directories.
const HWCAP_EXTENSION: u64 = 1 << 62;
/// Where such an entry keeps the x86 ISA level that the library needs.
const ISA_LEVEL: u64 = 0x3ff << 32;

/// One line of `ldconfig -p`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Entry<'a> {
    /// What programs ask for.
    pub name: &'a [u8],
    pub path: &'a [u8],
    /// The ABI; see [`flags`].
    pub flags: u32,
    /// The oldest kernel it runs on, or 0. Only glibc before 2.36 looks at it.
    pub os_version: u32,
    /// The ISA level where `subdirectory` is set, else the CPU features of glibc before 2.37.
    pub hwcap: u64,
    /// The directory beneath `glibc-hwcaps` that holds it, such as `x86-64-v3`.
    pub subdirectory: Option<&'a [u8]>,
}

impl<'a> Entry<'a> {
    /// The path's directory and last name.
    pub fn split_path(&self) -> (&'a [u8], &'a [u8]) {
        let slash = self.path.iter().rposition(|byte| *byte == b'/');
        slash.map_or((b"", self.path), |slash| {
            (&self.path[..slash.max(1)], &self.path[slash + 1..])
        })
    }
}

/// The flags of this machine's 64-bit libraries.
pub const NATIVE_FLAGS: u32 = match flags_for(NATIVE_MACHINE, true, 0) {
    Some(flags) => flags,
    None => 0,
};

/// The flags under which a loader looks for `library`, where its machine has a known loader.
pub fn flags(library: &Library) -> Option<u32> {
    flags_for(library.machine, library.is_64_bit, library.flags)
}

const fn flags_for(machine: u16, is_64_bit: bool, elf_flags: u32) -> Option<u32> {
    const GLIBC: u32 = 0x0003;
    let abi = match (machine, is_64_bit) {
        (abi::EM_386, false) => 0,
        (abi::EM_X86_64, true) => 0x0300,
        (abi::EM_X86_64, false) => 0x0800,
        (abi::EM_PPC64, true) => 0x0500,
        (abi::EM_AARCH64, true) => 0x0a00,
        // Before version 5 of the ABI, the bits for floats meant something else.
        (abi::EM_ARM, false) if elf_flags & abi::EF_ARM_EABIMASK != abi::EF_ARM_EABI_VER5 => 0,
        (abi::EM_ARM, false) if elf_flags & abi::EF_ARM_ABI_FLOAT_HARD != 0 => 0x0900,
        (abi::EM_ARM, false) if elf_flags & abi::EF_ARM_ABI_FLOAT_SOFT != 0 => 0x0b00,
        (abi::EM_ARM, false) => 0,
        _ => return None,
    };
    Some(abi | GLIBC)
}

/// The distinct directories that a cache names. None, if it is damaged.
pub fn directories(cache: &[u8]) -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    let entries = parse(cache).unwrap_or_default().into_iter();
    entries
        .map(|entry| entry.split_path().0)
        .filter(|directory| directory.starts_with(b"/") && seen.insert(*directory))
        .map(|directory| Path::new(OsStr::from_bytes(directory)).to_owned())
        .collect()
}

/// The directories in which a cache knows a library whose name starts with one of `prefixes`.
pub fn directories_with(cache: &[u8], prefixes: &[&str]) -> HashSet<PathBuf> {
    let entries = parse(cache).unwrap_or_default().into_iter();
    entries
        .filter(|entry| {
            prefixes
                .iter()
                .any(|start| entry.name.starts_with(start.as_bytes()))
        })
        .map(|entry| Path::new(OsStr::from_bytes(entry.split_path().0)).to_owned())
        .collect()
}

/// The entries of a cache, in its order. `None` if it is no cache; an entry that points outside
/// the file is left out.
pub fn parse(bytes: &[u8]) -> Option<Vec<Entry<'_>>> {
    let entries = if bytes.starts_with(OLD_MAGIC) {
        let size = entry_count(bytes, 12)? * OLD_ENTRY;
        let (table, strings) = bytes.get(OLD_HEADER..)?.split_at_checked(size)?;
        let new_start = (OLD_HEADER + size).next_multiple_of(8);
        parse_new(bytes, new_start).unwrap_or_else(|| {
            let rows = table.chunks_exact(OLD_ENTRY);
            rows.filter_map(|row| parse_row(row, strings)).collect()
        })
    } else {
        parse_new(bytes, 0)?
    };
    let text: usize = entries.iter().map(|e| e.name.len() + e.path.len()).sum();
    (text <= MAX_TEXT.min(4 * bytes.len())).then_some(entries)
}

fn entry_count(header: &[u8], at: usize) -> Option<usize> {
    number(header, at).filter(|count| *count <= MAX_ENTRIES)
}

fn parse_new(file: &[u8], start: usize) -> Option<Vec<Entry<'_>>> {
    let bytes = file.get(start..).filter(|new| new.starts_with(NEW_MAGIC))?;
    if ![0, BYTE_ORDER].contains(&(bytes.get(28)? & 3)) {
        return None;
    }
    let size = entry_count(bytes, 20)? * NEW_ENTRY;
    let table = bytes.get(NEW_HEADER..)?.get(..size)?;
    let subdirectories = subdirectory_table(file, number(bytes, 32)?).unwrap_or_default();
    let parse = |row: &[u8]| {
        let mut entry = parse_row(row, bytes)?;
        entry.os_version = word(row, 12)?;
        entry.hwcap = u64::from_ne_bytes(*row.last_chunk()?);
        if entry.hwcap & !ISA_LEVEL & !0xffff_ffff == HWCAP_EXTENSION {
            let index = usize::try_from(entry.hwcap & 0xffff_ffff).ok()?;
            let name = string(bytes, number(subdirectories, index.checked_mul(4)?)?)?;
            if index >= MAX_SUBDIRECTORIES || name.len() > MAX_SUBDIRECTORY_NAME {
                return None;
            }
            entry.subdirectory = Some(name);
            entry.hwcap &= ISA_LEVEL;
        }
        Some(entry)
    };
    Some(table.chunks_exact(NEW_ENTRY).filter_map(parse).collect())
}

/// The three fields that both formats begin a row with.
fn parse_row<'a>(row: &[u8], strings: &'a [u8]) -> Option<Entry<'a>> {
    Some(Entry {
        flags: word(row, 0)?,
        name: string(strings, number(row, 4)?)?,
        path: string(strings, number(row, 8)?)?,
        ..Entry::default()
    })
}

fn subdirectory_table(file: &[u8], offset: usize) -> Option<&[u8]> {
    let extension = file.get(offset..)?;
    if word(extension, 0)? != EXTENSION_MAGIC {
        return None;
    }
    let sections = extension.get(8..)?.chunks_exact(16);
    let mut sections = sections.take(number(extension, 4)?);
    let section = sections.find(|section| word(section, 0) == Some(TAG_HWCAPS))?;
    file.get(number(section, 8)?..)?.get(..number(section, 12)?)
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    usize::try_from(word(bytes, at)?).ok()
}

fn string(bytes: &[u8], at: usize) -> Option<&[u8]> {
    let rest = bytes.get(at..)?;
    until_nul(&rest[..rest.len().min(MAX_STRING)]).filter(|text| !text.is_empty())
}

/// Orders names as the loader's binary search does: runs of digits count as numbers, and sort
/// after any other character.
pub fn compare_names(a: &[u8], b: &[u8]) -> Ordering {
    // Equal text compares equal, so start at the number or character where they first differ.
    let same = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let digits = a[..same].iter().rev().take_while(|c| c.is_ascii_digit());
    let start = same - digits.count();
    let (mut a, mut b) = (&a[start..], &b[start..]);
    while !a.is_empty() || !b.is_empty() {
        let order = next_token(&mut a).cmp(&next_token(&mut b));
        if order.is_ne() {
            return order;
        }
    }
    Ordering::Equal
}

/// Whether it is a number, and its value. The loader uses C's `int` and `char`, so a number wraps
/// and a byte is signed on x86.
fn next_token(text: &mut &[u8]) -> (bool, i32) {
    let first = text.split_off_first().copied().unwrap_or(0);
    if !first.is_ascii_digit() {
        return (false, c_char::from_ne_bytes([first]).into());
    }
    let mut number = i32::from(first - b'0');
    while let [digit @ b'0'..=b'9', rest @ ..] = text {
        number = number.wrapping_mul(10).wrapping_add((*digit - b'0').into());
        *text = rest;
    }
    (true, number)
}

/// Sorts as the loader needs. Of entries that tie, it takes the first, and their order is kept.
pub fn sort(entries: &mut [Entry<'_>]) {
    entries.sort_by(|a, b| {
        compare_names(b.name, a.name).then_with(|| {
            let rank = |entry: &Entry<'_>| {
                let features = entry.subdirectory.map_or(entry.hwcap, |_| 0);
                (features.count_ones(), features, entry.os_version)
            };
            (b.flags.cmp(&a.flags))
                .then(b.subdirectory.is_some().cmp(&a.subdirectory.is_some()))
                .then(a.subdirectory.cmp(&b.subdirectory))
                .then(rank(b).cmp(&rank(a)))
        })
    });
}

/// A cache of `entries`, which must be sorted. `None` if its offsets would not fit 32 bits.
pub fn encode(entries: &[Entry<'_>]) -> Option<Vec<u8>> {
    fn put(bytes: &mut Vec<u8>, number: usize) -> Option<()> {
        bytes.extend(u32::try_from(number).ok()?.to_ne_bytes());
        Some(())
    }
    let mut subdirectories: Vec<&[u8]> = entries.iter().filter_map(|e| e.subdirectory).collect();
    subdirectories.sort_unstable();
    subdirectories.dedup();
    let strings_start = NEW_HEADER + NEW_ENTRY * entries.len();
    let paths: usize = entries.iter().map(|entry| entry.path.len() + 1).sum();
    let mut strings = Vec::with_capacity(paths);
    let mut store = |text: &[u8]| {
        let offset = strings_start + strings.len();
        strings.extend_from_slice(text);
        strings.push(0);
        offset
    };

    let mut bytes = Vec::with_capacity(strings_start + paths + 256);
    bytes.resize(NEW_HEADER, 0);
    for entry in entries {
        let path = store(entry.path);
        let name = match entry.path.strip_suffix(entry.name) {
            Some(directory) => path + directory.len(),
            None => store(entry.name),
        };
        let hwcap = match entry.subdirectory {
            Some(name) => HWCAP_EXTENSION | subdirectories.binary_search(&name).ok()? as u64,
            None => 0,
        };
        bytes.extend(entry.flags.to_ne_bytes());
        put(&mut bytes, name)?;
        put(&mut bytes, path)?;
        bytes.extend(entry.os_version.to_ne_bytes());
        bytes.extend((hwcap | entry.hwcap).to_ne_bytes());
    }
    let subdirectories: Vec<usize> = subdirectories.into_iter().map(store).collect();
    bytes.extend_from_slice(&strings);

    let mut extension = 0;
    if !subdirectories.is_empty() {
        extension = bytes.len().next_multiple_of(4);
        bytes.resize(extension, 0);
        // One section: its tag, flags, offset and size. Its content follows at once.
        for word in [EXTENSION_MAGIC, 1, TAG_HWCAPS, 0] {
            bytes.extend(word.to_ne_bytes());
        }
        put(&mut bytes, extension + 24)?;
        put(&mut bytes, 4 * subdirectories.len())?;
        for offset in subdirectories {
            put(&mut bytes, offset)?;
        }
    }

    let mut header = NEW_MAGIC.to_vec();
    put(&mut header, entries.len())?;
    put(&mut header, strings.len())?;
    header.extend([BYTE_ORDER, 0, 0, 0]);
    put(&mut header, extension)?;
    bytes[..header.len()].copy_from_slice(&header);
    Some(bytes)
}
