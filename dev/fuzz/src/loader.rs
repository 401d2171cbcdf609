//! What the hook reads from an image.

use std::collections::HashSet;
use std::ffi::CString;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use gpukit_linux::ldcache::{self, Entry, NATIVE_FLAGS};
use gpukit_linux::{Root, elf, ldconf};
use gpukit_sim::Library;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{Scratch, Target, parts, texts, with_bom_and_crlf};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "ld_so_cache",
        check: cache,
        seeds: cache_seeds,
    },
    Target {
        name: "ld_so_conf",
        check: conf,
        seeds: || {
            texts(&[
                "include /etc/ld.so.conf.d/*.conf\n/opt/lib # ours\n\0/usr/local/lib\n\0lib64=libc6\n",
                "hwcap 0 nosegneg\ninclude\tld.so.conf.d/[ab].c?nf ../etc/ld.so.conf\n\0include b.conf\n\0/a//b/\n",
            ])
        },
    },
    Target {
        name: "include_pattern",
        check: include_pattern,
        seeds: || texts(&["*.conf", "[!a-c]?*", ".*", "[]a]*b*", "a\\-*"]),
    },
    Target {
        name: "elf",
        check: library,
        seeds: || {
            let library = Library::new("libcuda.so.575.57.08").soname("libcuda.so.1");
            let note = br#"{"CUDA Version": "12.9", "Driver": [535, 570]}"#;
            let noted = library.clone().note(NOTE, OWNER, 0, note);
            vec![noted.bytes(), library.i386().bytes()]
        },
    },
];

const NOTE: &str = ".note.cuda.fwd_compatibility";
const OWNER: &str = "NVIDIA Corporation";

fn cache_seeds() -> Vec<Vec<u8>> {
    let entry =
        |name: &'static str, path: &'static str, subdirectory: Option<&'static str>| Entry {
            name: name.as_bytes(),
            path: path.as_bytes(),
            flags: NATIVE_FLAGS,
            subdirectory: subdirectory.map(str::as_bytes),
            ..Entry::default()
        };
    let new = ldcache::encode(&[
        entry("libz.so.10", "/lib/glibc-hwcaps/v3/libz.so.10", Some("v3")),
        entry("libz.so.10", "/lib/libz.so.10", None),
        entry("libz.so.9", "/opt/libz.so.9.1", None),
    ]);
    let mut old = b"ld.so-1.7.0\0".to_vec();
    old.extend([1_u32, 3, 5, 0].into_iter().flat_map(u32::to_ne_bytes));
    old.extend(b"/lib/libc.so.6\0");
    let both = [b"ld.so-1.7.0\0\0\0\0\0", &new.as_ref().unwrap()[..]].concat();
    vec![new.unwrap(), old, both]
}

/// What is read can be sorted and written at a similar size, and reads back the same.
fn cache(input: &[u8]) -> bool {
    let Some(mut entries) = ldcache::parse(input) else {
        return false;
    };
    ldcache::sort(&mut entries);
    for (position, earlier) in entries.iter().enumerate() {
        for later in entries[position..].iter().take(4) {
            let order = ldcache::compare_names(earlier.name, later.name);
            assert!(order.is_ge(), "the loader's search would miss {later:?}");
            let reverse = ldcache::compare_names(later.name, earlier.name);
            assert_eq!(order, reverse.reverse());
        }
    }
    let written = ldcache::encode(&entries).unwrap();
    assert!(written.len() <= 16 * input.len() + 128, "it grows too much");
    assert_eq!(ldcache::parse(&written).unwrap(), entries);
    true
}

fn directories_of(files: &[String; 3]) -> Vec<PathBuf> {
    let scratch = Scratch::new();
    let names = ["ld.so.conf", "ld.so.conf.d/a.conf", "ld.so.conf.d/b.conf"];
    for (name, text) in names.iter().zip(files) {
        scratch.write(&format!("etc/{name}"), text);
    }
    ldconf::directories(&Root::open(scratch.path()).unwrap())
}

/// Each directory is absolute, comes once and is from the files, whatever their line ends.
fn conf(input: &[u8]) -> bool {
    let files = parts(input);
    let directories = directories_of(&files);
    assert_eq!(
        HashSet::<&PathBuf>::from_iter(&directories).len(),
        directories.len()
    );
    for directory in &directories {
        assert!(directory.is_absolute());
        let bytes = directory.as_os_str().as_bytes();
        assert!(!bytes.iter().any(|byte| b"\0\n#=".contains(byte)));
        let name = directory.file_name().unwrap_or_default().to_string_lossy();
        assert!(files.iter().any(|text| text.contains(&*name)));
    }
    let saved = files.map(|text| with_bom_and_crlf(&text).unwrap_or(text));
    assert_eq!(directories_of(&saved), directories);
    !directories.is_empty()
}

#[allow(unsafe_code, reason = "the C library is the reference")]
fn glibc_matches(pattern: &str, name: &str) -> bool {
    let [pattern, name] = [pattern, name].map(|text| CString::new(text).unwrap());
    // SAFETY: both strings end in NUL, and outlive the call.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), libc::FNM_PERIOD) == 0 }
}

/// An include takes the files that glibc's own matcher would.
fn include_pattern(input: &[u8]) -> bool {
    const NAMES: [&str; 8] = ["!", ".a", "0.conf", "[a", "]b", "a-b", "a.conf", "ab\\"];
    let is_one_name = |byte: &u8| byte.is_ascii_graphic() && !b"/#".contains(byte);
    if input.len() > 255 || !input.iter().all(is_one_name) {
        return false;
    }
    let [pattern] = parts(input);
    // docs/hook.md says that the locale's classes are not read.
    if ["[:", "[.", "[="].iter().any(|open| pattern.contains(open)) {
        return false;
    }
    // After a leading `*?`, glibc wrongly takes a later dot for the name's first character.
    if pattern.starts_with('*') && pattern.contains('?') && pattern.contains('[') {
        return false;
    }
    let scratch = Scratch::new();
    scratch.write("etc/ld.so.conf", format!("include /d/{pattern}\n"));
    for name in NAMES {
        scratch.write(&format!("d/{name}"), format!("/{name}\n"));
    }
    let matching = NAMES.iter().filter(|name| glibc_matches(&pattern, name));
    let expected: Vec<_> = matching.map(|name| PathBuf::from("/").join(name)).collect();
    let root = Root::open(scratch.path()).unwrap();
    assert_eq!(ldconf::directories(&root), expected, "{pattern}");
    !expected.is_empty()
}

/// What is returned is in the file, a refusal blames the file, and bytes after its end change nothing.
fn library(input: &[u8]) -> bool {
    let mut file = File::from(memfd_create("library", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(input).unwrap();
    let read = |file: &File| {
        let blames_the_file = |error: &std::io::Error| {
            assert_eq!(error.kind(), ErrorKind::InvalidData, "{error}");
        };
        (
            elf::Library::read(file).inspect_err(blames_the_file).ok(),
            (elf::note(file, NOTE, OWNER).inspect_err(blames_the_file)).ok(),
            elf::interpreter(file).inspect_err(blames_the_file).ok(),
        )
    };
    let (library, note, loader) = read(&file);
    let soname = library.as_ref().and_then(|found| found.soname.as_ref());
    assert!(soname.is_none_or(|name| name.len() <= 255));
    let path = loader.iter().flatten().next();
    let found = [
        soname.map(String::as_bytes),
        note.as_ref().and_then(Option::as_deref),
        path.map(|path| path.as_os_str().as_bytes()),
    ];
    for text in found.into_iter().flatten().filter(|text| !text.is_empty()) {
        assert!(!text.contains(&0) && input.windows(text.len()).any(|there| there == text));
    }

    file.write_all(&[0xa5; 64]).unwrap();
    let longer = read(&file);
    assert!(library.is_none() || longer.0 == library);
    assert!(note.is_none() || longer.1 == note);
    assert!(loader.is_none() || longer.2 == loader);
    library.is_some()
}
