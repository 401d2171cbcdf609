//! Writes tiny shared libraries, without a compiler.

use std::fs;
use std::path::{Path, PathBuf};

use crate::must;

/// A shared library with one function, `gpukit_sim_identity`, which returns its identity.
#[derive(Clone, Debug)]
pub struct Library {
    file_name: String,
    soname: Option<String>,
    identity: String,
    needed: Vec<String>,
    note: Option<(String, Vec<u8>)>,
    wide: bool,
}

impl Library {
    /// The identity starts as the file name. The SONAME starts as the file name up to its first
    /// version number: `libz.so.1` for `libz.so.1.2.13`.
    pub fn new(file_name: impl Into<String>) -> Self {
        let file_name = file_name.into();
        let soname = match file_name.split_once(".so.") {
            Some((stem, version)) => {
                format!("{stem}.so.{}", version.split('.').next().unwrap_or(version))
            }
            None => file_name.clone(),
        };
        Self {
            identity: file_name.clone(),
            file_name,
            soname: Some(soname),
            needed: Vec::new(),
            note: None,
            wide: true,
        }
    }

    pub fn soname(self, soname: impl Into<String>) -> Self {
        Self {
            soname: Some(soname.into()),
            ..self
        }
    }

    pub fn without_soname(self) -> Self {
        Self {
            soname: None,
            ..self
        }
    }

    pub fn identity(self, identity: impl Into<String>) -> Self {
        Self {
            identity: identity.into(),
            ..self
        }
    }

    /// Adds a `DT_NEEDED` entry.
    pub fn needs(mut self, soname: impl Into<String>) -> Self {
        self.needed.push(soname.into());
        self
    }

    /// Gives the library a section that holds one ELF note.
    pub fn note(self, section: &str, owner: &str, kind: u32, description: &[u8]) -> Self {
        let mut note = Writer {
            bytes: Vec::new(),
            wide: false,
        };
        note.words(&[owner.len() + 1, description.len(), kind as usize]);
        note.append(format!("{owner}\0").as_bytes(), 4);
        note.append(description, 4);
        note.append(&[], 4);
        Self {
            note: Some((section.to_owned(), note.bytes)),
            ..self
        }
    }

    /// Makes it a 32-bit x86 library.
    pub fn i386(self) -> Self {
        Self {
            wide: false,
            ..self
        }
    }

    pub fn file_name(&self) -> &str {
        &self.file_name
    }

    /// The name of the link that ldconfig would make, if it would make one.
    pub fn soname_link(&self) -> Option<&str> {
        self.soname
            .as_deref()
            .filter(|&soname| soname != self.file_name)
    }

    /// Writes the library, and no link to it, into `directory`, which is made if need be.
    pub fn write_into(&self, directory: impl AsRef<Path>) -> PathBuf {
        let path = directory.as_ref().join(&self.file_name);
        must(
            &path,
            fs::create_dir_all(directory).and_then(|()| fs::write(&path, self.bytes())),
        );
        path
    }

    /// The ELF machine, and code that returns the address just past itself.
    fn code(&self) -> (usize, &'static [u8]) {
        if !self.wide {
            (3, &[0xe8, 0, 0, 0, 0, 0x58, 0x83, 0xc0, 5, 0xc3]) // call next; pop eax; add eax, 5; ret
        } else if cfg!(target_arch = "aarch64") {
            (183, &[0x40, 0, 0, 0x10, 0xc0, 0x03, 0x5f, 0xd6]) // adr x0, 8; ret
        } else {
            (62, &[0x48, 0x8d, 0x05, 1, 0, 0, 0, 0xc3]) // lea rax, [rip + 1]; ret
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let (header_size, segment_size, section_size, symbol_size, word) = if self.wide {
            (64, 56, 64, 24, 8)
        } else {
            (52, 32, 40, 16, 4)
        };
        let (machine, code) = self.code();
        let writer = || Writer {
            bytes: Vec::new(),
            wide: self.wide,
        };
        let mut file = writer();
        file.bytes.resize(header_size + SEGMENTS * segment_size, 0);

        // One table holds the names of the symbol, the libraries and the sections.
        let mut strings = vec![0];
        let mut string = |text: &str| {
            strings.extend(text.bytes().chain([0]));
            strings.len() - text.len() - 1
        };
        let function = string("gpukit_sim_identity");
        let mut tags: Vec<usize> = self
            .needed
            .iter()
            .flat_map(|name| [DT_NEEDED, string(name)])
            .collect();
        tags.extend(
            self.soname
                .iter()
                .flat_map(|name| [DT_SONAME, string(name)]),
        );
        let names = [".dynstr", ".text", ".dynsym", ".hash", ".dynamic"].map(&mut string);
        let note = self
            .note
            .as_ref()
            .map(|(name, bytes)| (string(name), file.append(bytes, 8)));

        let dynstr = file.append(&strings, 8);
        let text = file.append(&[code, self.identity.as_bytes(), &[0]].concat(), 8);
        let mut symbols = writer();
        symbols.bytes.resize(symbol_size, 0);
        symbols.function(function, text.offset, code.len());
        let dynsym = file.append(&symbols.bytes, 8);
        // One bucket, whose chain holds the one symbol.
        let hash = file.append(&[1u32, 2, 1, 0, 0].map(u32::to_le_bytes).concat(), 8);
        tags.extend([
            DT_HASH,
            hash.offset,
            DT_STRTAB,
            dynstr.offset,
            DT_SYMTAB,
            dynsym.offset,
        ]);
        tags.extend([DT_STRSZ, dynstr.size, DT_SYMENT, symbol_size, 0, 0]);
        let mut table = writer();
        table.words(&tags);
        let dynamic = file.append(&table.bytes, 8);

        let section_table = file.append(&vec![0; section_size], 8).offset;
        file.section(names[0], SHT_STRTAB, dynstr, 0);
        file.section(names[1], SHT_PROGBITS, text, 0);
        file.section(names[2], SHT_DYNSYM, dynsym, symbol_size);
        file.section(names[3], SHT_HASH, hash, 4);
        file.section(names[4], SHT_DYNAMIC, dynamic, 2 * word);
        if let Some((name, span)) = note {
            file.section(name, SHT_NOTE, span, 0);
        }
        let sections = (file.bytes.len() - section_table) / section_size;

        let mut head = writer();
        head.bytes
            .extend([0x7f, b'E', b'L', b'F', 1 + u8::from(self.wide), 1, 1]);
        head.bytes.resize(16, 0);
        head.numbers(2, &[ET_DYN, machine]);
        head.numbers(4, &[1]);
        head.words(&[0, header_size, section_table]);
        head.numbers(4, &[0]);
        head.numbers(
            2,
            &[
                header_size,
                segment_size,
                SEGMENTS,
                section_size,
                sections,
                DYNSTR_SECTION,
            ],
        );
        head.segment(
            PT_LOAD,
            READ | EXECUTE,
            Span {
                offset: 0,
                size: dynamic.offset,
            },
        );
        head.segment(PT_LOAD, READ | WRITE, dynamic);
        head.segment(PT_DYNAMIC, READ | WRITE, dynamic);
        head.segment(PT_GNU_STACK, READ | WRITE, Span { offset: 0, size: 0 });
        file.bytes[..head.bytes.len()].copy_from_slice(&head.bytes);
        file.bytes
    }
}

const ET_DYN: usize = 3;
const PT_LOAD: usize = 1;
const PT_DYNAMIC: usize = 2;
const PT_GNU_STACK: usize = 0x6474_e551;
const EXECUTE: usize = 1;
const WRITE: usize = 2;
const READ: usize = 4;
const SHT_PROGBITS: usize = 1;
const SHT_STRTAB: usize = 3;
const SHT_HASH: usize = 5;
const SHT_DYNAMIC: usize = 6;
const SHT_NOTE: usize = 7;
const SHT_DYNSYM: usize = 11;
const DT_NEEDED: usize = 1;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_STRSZ: usize = 10;
const DT_SYMENT: usize = 11;
const DT_SONAME: usize = 14;

const SEGMENTS: usize = 4;
const DYNSTR_SECTION: usize = 1;
const TEXT_SECTION: usize = 2;
const DYNSYM_SECTION: usize = 3;
/// The largest page size in use. Writable data is mapped this far above its place in the file.
const PAGE: usize = 0x1_0000;

#[derive(Clone, Copy)]
struct Span {
    offset: usize,
    size: usize,
}

/// Little-endian ELF structures of either class.
struct Writer {
    bytes: Vec<u8>,
    wide: bool,
}

impl Writer {
    fn append(&mut self, bytes: &[u8], alignment: usize) -> Span {
        let offset = self.bytes.len().next_multiple_of(alignment);
        self.bytes.resize(offset, 0);
        self.bytes.extend(bytes);
        Span {
            offset,
            size: bytes.len(),
        }
    }

    fn numbers(&mut self, width: usize, values: &[usize]) {
        for value in values {
            self.bytes.extend(&value.to_le_bytes()[..width]);
        }
    }

    fn words(&mut self, values: &[usize]) {
        self.numbers(if self.wide { 8 } else { 4 }, values);
    }

    fn function(&mut self, name: usize, address: usize, size: usize) {
        const GLOBAL_FUNCTION: usize = 0x12;
        self.numbers(4, &[name]);
        if self.wide {
            self.numbers(2, &[GLOBAL_FUNCTION, TEXT_SECTION]);
            self.words(&[address, size]);
        } else {
            self.words(&[address, size]);
            self.numbers(2, &[GLOBAL_FUNCTION, TEXT_SECTION]);
        }
    }

    fn segment(&mut self, kind: usize, flags: usize, Span { offset, size }: Span) {
        let address = if offset == 0 { 0 } else { offset + PAGE };
        let alignment = if kind == PT_LOAD { PAGE } else { 8 };
        if self.wide {
            self.numbers(4, &[kind, flags]);
            self.words(&[offset, address, address, size, size, alignment]);
        } else {
            self.words(&[kind, offset, address, address, size, size, flags, alignment]);
        }
    }

    fn section(
        &mut self,
        name: usize,
        kind: usize,
        Span { offset, size }: Span,
        entry_size: usize,
    ) {
        // The flags are: 1 writable, 2 mapped, 4 code.
        let (flags, address, link) = match kind {
            SHT_DYNAMIC => (1 | 2, offset + PAGE, DYNSTR_SECTION),
            SHT_DYNSYM => (2, offset, DYNSTR_SECTION),
            SHT_HASH => (2, offset, DYNSYM_SECTION),
            SHT_PROGBITS => (2 | 4, offset, 0),
            _ => (2, offset, 0),
        };
        self.numbers(4, &[name, kind]);
        self.words(&[flags, address, offset, size]);
        self.numbers(4, &[link, usize::from(kind == SHT_DYNSYM)]);
        self.words(&[4, entry_size]);
    }
}
