//! What the loader and ldconfig learn from a shared library's headers.
//!
//! Only headers are read, each read is bounded, and nothing is mapped: the file may be hostile,
//! and `libcuda` has tens of megabytes.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use elf::abi;
use elf::dynamic::DynamicTable;
use elf::endian::AnyEndian;
use elf::file::{Class, FileHeader, parse_ident};
use elf::section::SectionHeaderTable;
use elf::segment::SegmentTable;

/// The most that is read of one table, section or note.
const MAX_TABLE: u64 = 256 << 10;
/// The limit for the segment table and the dynamic table, which are read for every library. It has
/// room for 2,000 dependencies.
const MAX_LOADER_TABLE: u64 = 32 << 10;
/// A SONAME must be a valid file name, so this is the kernel's limit for those.
const MAX_SONAME: u64 = 255;
/// Holds the program headers of any usual library, so that they cost no second read.
const FIRST_READ: u64 = 1024;

/// The ELF machine of this build.
pub const NATIVE_MACHINE: u16 = if cfg!(target_arch = "aarch64") {
    abi::EM_AARCH64
} else if cfg!(target_arch = "powerpc64") {
    abi::EM_PPC64
} else {
    abi::EM_X86_64
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Library {
    pub soname: Option<String>,
    pub is_64_bit: bool,
    pub machine: u16,
    /// `e_flags`, which on ARM tell the calling convention.
    pub flags: u32,
}

impl Library {
    /// Fails with [`ErrorKind::InvalidData`] for anything but an ELF shared object.
    pub fn read(file: &File) -> io::Result<Self> {
        let elf = Headers::read(file)?;
        if elf.header.e_type != abi::ET_DYN {
            return Err(invalid("it is not a shared library"));
        }
        Ok(Self {
            soname: elf.soname()?,
            is_64_bit: elf.header.class == Class::ELF64,
            machine: elf.header.e_machine,
            flags: elf.header.e_flags,
        })
    }

    /// Whether a 64-bit program of this machine can load it.
    pub fn is_native(&self) -> bool {
        self.is_64_bit && self.machine == NATIVE_MACHINE
    }
}

/// The loader that an executable names. A static one has none.
pub fn interpreter(file: &File) -> io::Result<Option<PathBuf>> {
    let elf = Headers::read(file)?;
    let table = elf.segment_table()?;
    let segments = SegmentTable::new(elf.header.endianness, elf.header.class, &table);
    let Some(found) = segments.iter().find(|found| found.p_type == abi::PT_INTERP) else {
        return Ok(None);
    };
    let bytes = elf.bytes(found.p_offset, found.p_filesz)?;
    Ok(Some(OsStr::from_bytes(trim_nuls(&bytes)).into()))
}

/// The description of the first note in the section called `section`, if `owner` wrote it.
pub fn note(file: &File, section: &str, owner: &str) -> io::Result<Option<Vec<u8>>> {
    let elf = Headers::read(file)?;
    let header = &elf.header;
    let size = u64::from(header.e_shnum) * u64::from(header.e_shentsize);
    let table = elf.bytes(header.e_shoff, size)?;
    let sections = SectionHeaderTable::new(header.endianness, header.class, &table);
    let Ok(names) = sections.get(header.e_shstrndx.into()) else {
        return Ok(None);
    };
    let names = elf.bytes(names.sh_offset, names.sh_size)?;
    let Some(found) = sections.iter().find(|found| {
        let name = names.get(found.sh_name as usize..).and_then(until_nul);
        found.sh_type == abi::SHT_NOTE && name == Some(section.as_bytes())
    }) else {
        return Ok(None);
    };
    let bytes = elf.bytes(found.sh_offset, found.sh_size)?;
    let (name, description) = split_note(&bytes, header.endianness)
        .ok_or_else(|| invalid(format!("its note {section} is cut short")))?;
    Ok((trim_nuls(name) == owner.as_bytes()).then(|| trim_nuls(description).to_vec()))
}

/// A note's name and description. Tools disagree on the padding after the name, so zero bytes are
/// skipped there.
fn split_note(bytes: &[u8], endian: AnyEndian) -> Option<(&[u8], &[u8])> {
    use elf::endian::EndianParse;
    let mut at = 0;
    let name_size = endian.parse_u32_at(&mut at, bytes).ok()? as usize;
    let description_size = endian.parse_u32_at(&mut at, bytes).ok()? as usize;
    let (name, rest) = bytes.get(12..)?.split_at_checked(name_size)?;
    let padding = rest.iter().take(8).take_while(|byte| **byte == 0).count();
    let rest = &rest[padding..];
    Some((name, &rest[..description_size.min(rest.len())]))
}

fn trim_nuls(bytes: &[u8]) -> &[u8] {
    until_nul(bytes).unwrap_or(bytes)
}

pub(crate) fn until_nul(bytes: &[u8]) -> Option<&[u8]> {
    Some(std::ffi::CStr::from_bytes_until_nul(bytes).ok()?.to_bytes())
}

struct Headers<'a> {
    file: &'a File,
    start: Vec<u8>,
    header: FileHeader<AnyEndian>,
}

impl<'a> Headers<'a> {
    fn read(file: &'a File) -> io::Result<Self> {
        let start = read_up_to(file, 0, FIRST_READ)?;
        let parse = || {
            let (ident, tail) = start.split_at_checked(abi::EI_NIDENT)?;
            FileHeader::parse_tail(parse_ident(ident).ok()?, tail).ok()
        };
        let header = parse().ok_or_else(|| invalid("it is not an ELF file"))?;
        Ok(Self {
            file,
            start,
            header,
        })
    }

    fn bytes(&self, offset: u64, size: u64) -> io::Result<Vec<u8>> {
        if size > MAX_TABLE {
            return Err(invalid("one of its ELF tables is larger than 256 KiB"));
        }
        let bytes = self.up_to(offset, size)?;
        if bytes.len() as u64 != size {
            return Err(invalid("it is cut short"));
        }
        Ok(bytes)
    }

    fn up_to(&self, offset: u64, size: u64) -> io::Result<Vec<u8>> {
        let held = || {
            let rest = self.start.get(usize::try_from(offset).ok()?..)?;
            rest.get(..usize::try_from(size).ok()?)
        };
        held().map_or_else(
            || read_up_to(self.file, offset, size),
            |held| Ok(held.into()),
        )
    }

    fn segment_table(&self) -> io::Result<Vec<u8>> {
        let size = u64::from(self.header.e_phnum) * u64::from(self.header.e_phentsize);
        self.loader_table(self.header.e_phoff, size)
    }

    fn loader_table(&self, offset: u64, size: u64) -> io::Result<Vec<u8>> {
        if size > MAX_LOADER_TABLE {
            return Err(invalid("one of its ELF tables is larger than 32 KiB"));
        }
        self.bytes(offset, size)
    }

    /// Goes by segments, as the loader does: a library needs no sections.
    fn soname(&self) -> io::Result<Option<String>> {
        let header = &self.header;
        let table = self.segment_table()?;
        let segments = SegmentTable::new(header.endianness, header.class, &table);
        let dynamic = segments
            .iter()
            .find(|segment| segment.p_type == abi::PT_DYNAMIC && segment.p_filesz > 0)
            .ok_or_else(|| invalid("it has no dynamic segment"))?;
        let table = self.loader_table(dynamic.p_offset, dynamic.p_filesz)?;
        let value = |tag| {
            DynamicTable::new(header.endianness, header.class, &table)
                .iter()
                .take_while(|entry| entry.d_tag != abi::DT_NULL)
                .find(|entry| entry.d_tag == tag)
                .map(|entry| entry.d_val())
        };
        let Some(name) = value(abi::DT_SONAME) else {
            return Ok(None);
        };
        let offset = value(abi::DT_STRTAB).and_then(|strings| {
            let mut loaded = segments.iter().filter(|load| load.p_type == abi::PT_LOAD);
            loaded.find_map(|load| {
                let within = strings.checked_sub(load.p_vaddr)?;
                (within < load.p_filesz).then_some(())?;
                load.p_offset.checked_add(within)?.checked_add(name)
            })
        });
        let offset = offset.ok_or_else(|| invalid("its SONAME lies outside the file"))?;
        let bytes = self.up_to(offset, MAX_SONAME + 1)?;
        let name = until_nul(&bytes).and_then(|name| str::from_utf8(name).ok());
        let name = name.ok_or_else(|| invalid("its SONAME is too long or not text"))?;
        Ok(Some(name.to_owned()))
    }
}

/// One `pread`: a regular file gives a short answer only at its end.
fn read_up_to(file: &File, offset: u64, size: u64) -> io::Result<Vec<u8>> {
    if offset > i64::MAX.cast_unsigned() - MAX_TABLE {
        return Err(invalid("it is cut short"));
    }
    let mut bytes = vec![0; usize::try_from(size).unwrap_or(0)];
    let length = file.read_at(&mut bytes, offset)?;
    bytes.truncate(length);
    Ok(bytes)
}

fn invalid(cause: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause.into())
}
