//! The readers of ELF files, ld.so.cache and ld.so.conf, against real files and damaged ones.
#![cfg(test)]

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpukit_linux::elf::{self, Library};
use gpukit_linux::ldcache::{self, Entry};
use gpukit_linux::{Root, ldconf};
use proptest::prelude::*;
use proptest::sample::Index;
use rustix::fs::{CWD, FileType, Mode, mknodat};

/// The C library that this test runs on.
fn libc() -> PathBuf {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mut paths = maps.lines().filter_map(|line| line.split(' ').next_back());
    paths.find(|p| p.ends_with("/libc.so.6")).unwrap().into()
}

fn root_with(files: &[(&str, &[u8])]) -> (tempfile::TempDir, Root) {
    let dir = tempfile::tempdir().unwrap();
    for (path, content) in files {
        let path = dir.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let root = Root::open(dir.path()).unwrap();
    (dir, root)
}

#[test]
fn reads_the_soname_and_a_note_of_a_real_library() {
    let file = File::open(libc()).unwrap();
    let library = Library::read(&file).unwrap();
    assert_eq!(library.soname.as_deref(), Some("libc.so.6"));
    assert!(library.is_native());
    assert_eq!(ldcache::flags(&library), Some(ldcache::NATIVE_FLAGS));

    let note = |section, owner| elf::note(&file, section, owner).unwrap();
    assert!(note(".note.gnu.build-id", "GNU").is_some());
    assert_eq!(note(".note.gnu.build-id", "Another"), None);
    assert_eq!(note(".note.absent", "GNU"), None);
}

#[test]
fn reads_each_cache_format_that_ldconfig_writes() {
    let (dir, _) = root_with(&[("etc/ld.so.conf", b"/opt/lib\n"), ("opt/lib/other", b"")]);
    fs::copy(libc(), dir.path().join("opt/lib/libc.so.6")).unwrap();
    for format in ["old", "compat", "new"] {
        let mut ldconfig = Command::new("/sbin/ldconfig");
        let ldconfig = ldconfig.args(["-c", format, "-r"]).arg(dir.path());
        assert!(ldconfig.status().unwrap().success());

        let bytes = fs::read(dir.path().join("etc/ld.so.cache")).unwrap();
        let entries = ldcache::parse(&bytes).unwrap();
        let entries: Vec<_> = entries.iter().map(|e| (e.name, e.path, e.flags)).collect();
        let libc: (&[u8], &[u8], _) = (b"libc.so.6", b"/opt/lib/libc.so.6", ldcache::NATIVE_FLAGS);
        assert_eq!(entries, [libc], "{format}");
        assert_eq!(ldcache::directories(&bytes), [Path::new("/opt/lib")]);
    }
}

#[test]
fn our_order_is_ldconfigs_in_each_format_that_has_subdirectories() {
    let (dir, _) = root_with(&[("etc/ld.so.conf", b"/opt\n")]);
    let mut library = fs::read(libc()).unwrap();
    let soname = library
        .windows(11)
        .position(|text| text == b"\0libc.so.6\0")
        .unwrap()
        + 1;
    let names = [
        "libé.so", "liba.so", "lib9.so", "lib10.so", "lib-.so", "lib.so", "lib.so.1",
    ];
    let in_subdirectories = ["glibc-hwcaps/b/liba.so", "glibc-hwcaps/a/liba.so"];
    for path in names.into_iter().chain(in_subdirectories) {
        let name = path.rsplit('/').next().unwrap();
        library[soname..][..9].fill(0);
        library[soname..][..name.len()].copy_from_slice(name.as_bytes());
        let path = dir.path().join("opt").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, &library).unwrap();
    }
    for format in ["compat", "new"] {
        let mut ldconfig = Command::new("/sbin/ldconfig");
        let ldconfig = ldconfig.args(["-c", format, "-r"]).arg(dir.path());
        assert!(ldconfig.status().unwrap().success());
        let bytes = fs::read(dir.path().join("etc/ld.so.cache")).unwrap();
        let theirs = ldcache::parse(&bytes).unwrap();
        let subdirectories: Vec<_> = theirs
            .iter()
            .filter_map(|entry| entry.subdirectory)
            .collect();
        assert_eq!(
            (theirs.len(), &subdirectories[..]),
            (9, &[&b"a"[..], b"b"][..]),
            "{format}"
        );
        let mut ours: Vec<_> = theirs.iter().rev().copied().collect();
        ldcache::sort(&mut ours);
        assert_eq!(ours, theirs, "{format}");
    }
}

#[test]
fn a_byte_above_127_sorts_by_the_sign_of_this_machines_char() {
    let order = ldcache::compare_names("libé.so".as_bytes(), b"liba.so");
    assert_eq!(order.is_lt(), cfg!(target_arch = "x86_64"));
}

#[test]
fn ldconfig_reads_our_flags_as_the_right_machines() {
    for (machine, is_64_bit, flags, label) in [
        (3, false, 0, "libc6"),
        (62, true, 0, "libc6,x86-64"),
        (62, false, 0, "libc6,x32"),
        (183, true, 0, "libc6,AArch64"),
        (21, true, 0, "libc6,64bit"),
        (40, false, 0x500_0400, "libc6,hard-float"),
        (40, false, 0x500_0200, "libc6,soft-float"),
        (40, false, 0x400_0400, "libc6"),
    ] {
        let library = Library {
            soname: None,
            is_64_bit,
            machine,
            flags,
        };
        let entry = Entry {
            name: b"liba.so",
            path: b"/lib/liba.so",
            flags: ldcache::flags(&library).unwrap(),
            ..Entry::default()
        };
        let (dir, _) = root_with(&[("cache", &ldcache::encode(&[entry]).unwrap())]);
        let mut ldconfig = Command::new("/sbin/ldconfig");
        let ldconfig = ldconfig.args(["-p", "-C"]).arg(dir.path().join("cache"));
        let listed = String::from_utf8(ldconfig.output().unwrap().stdout).unwrap();
        assert!(
            listed.contains(&format!("liba.so ({label}) => /lib/liba.so")),
            "{listed}"
        );
    }
}

#[test]
fn a_cache_whose_rows_share_one_huge_string_is_refused() {
    let path = [b'x'; 4000];
    let entries = [Entry {
        name: b"x",
        path: b"/x",
        ..Entry::default()
    }; 100];
    let mut bytes = ldcache::encode(&entries).unwrap();
    let end = u32::try_from(bytes.len()).unwrap();
    for row in 0..100 {
        bytes[48 + 24 * row + 8..][..4].copy_from_slice(&end.to_ne_bytes());
    }
    bytes.extend(path.iter().chain(b"\0"));
    assert_eq!(ldcache::parse(&bytes), None);
}

#[test]
fn configuration_is_read_in_ldconfigs_order_whatever_its_dress() {
    let main = "\u{feff}/first/ # why\r\n\tinclude  ld.so.conf.d/*.conf /opt/[a-c]?/x\r\n\
                hwcap 1 nosegneg\n/typed=libc6\n\n/first\n/last";
    let (dir, root) = root_with(&[
        ("etc/ld.so.conf", main.as_bytes()),
        ("etc/ld.so.conf.d/b.conf", b"/b\ninclude /etc/ld.so.conf\n"),
        ("etc/ld.so.conf.d/00-a.conf", b"  /a  \n"),
        ("etc/ld.so.conf.d/.hidden.conf", b"/hidden\n"),
        ("etc/ld.so.conf.d/c.conf.bak", b"/backup\n"),
        ("etc/ld.so.conf.d/huge.conf", &b"/huge\n".repeat(50_000)),
        ("opt/b1/x", b"/b1\n"),
        ("opt/d1/x", b"/d1\n"),
    ]);
    let fifo = dir.path().join("etc/ld.so.conf.d/fifo.conf");
    mknodat(CWD, fifo, FileType::Fifo, Mode::RWXU, 0).unwrap();
    let expected = ["/first", "/a", "/b", "/b1", "/typed", "/last"];
    assert_eq!(ldconf::directories(&root), expected.map(PathBuf::from));
}

#[test]
fn a_backslash_or_an_open_bracket_in_an_include_means_what_it_does_to_glibc() {
    for (pattern, expected) in [
        (r"[\]a]*", &["/]b", "/a-b"][..]),
        (r"a\-b", &["/a-b"]),
        (r"\.*", &["/.c"]),
        (r"[]", &["/[]"]),
        (r"a[+\-z]b", &["/a-b"]),
        (r"*\", &[]),
    ] {
        let (_dir, root) = root_with(&[
            ("etc/ld.so.conf", format!("include /d/{pattern}").as_bytes()),
            ("d/.c", b"/.c"),
            ("d/[]", b"/[]"),
            ("d/]b", b"/]b"),
            ("d/a-b", b"/a-b"),
            ("d/e\\", b"/e"),
        ]);
        let expected: Vec<_> = expected.iter().map(PathBuf::from).collect();
        assert_eq!(ldconf::directories(&root), expected, "{pattern}");
    }
}

type Row = (String, String, u32, Option<String>);

fn rows() -> impl Strategy<Value = Vec<Row>> {
    let subdirectory = prop::option::of("x86-64-v[2-4]");
    let flags = prop::sample::select(&[0x3_u32, 0x303, 0xa03][..]);
    prop::collection::vec((name(), "/[a-c]{1,3}", flags, subdirectory), 0..20)
}

fn name() -> &'static str {
    "lib[ab01é]{0,3}\\.so(\\.[0-9]{1,11}){0,2}"
}

fn entries(rows: &[Row]) -> Vec<Entry<'_>> {
    let entries = rows.iter().map(|(name, path, flags, subdirectory)| Entry {
        name: name.as_bytes(),
        path: path.as_bytes(),
        flags: *flags,
        os_version: 0x3_0200,
        hwcap: if subdirectory.is_some() { 2 << 32 } else { 0 },
        subdirectory: subdirectory.as_deref().map(str::as_bytes),
    });
    entries.collect()
}

fn damage() -> impl Strategy<Value = Vec<(Index, u8)>> {
    prop::collection::vec((any::<Index>(), any::<u8>()), 1..8)
}

proptest! {
    #[test]
    fn a_written_cache_reads_back(rows in rows()) {
        let mut entries = entries(&rows);
        ldcache::sort(&mut entries);
        let bytes = ldcache::encode(&entries).unwrap();
        prop_assert_eq!(ldcache::parse(&bytes), Some(entries));
    }

    #[test]
    fn what_is_read_of_a_damaged_cache_can_be_written(
        rows in rows(), damage in damage(), cut: Index, is_cut: bool
    ) {
        let mut bytes = ldcache::encode(&entries(&rows)).unwrap();
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        if is_cut {
            bytes.truncate(cut.index(bytes.len()));
        }
        let mut read = ldcache::parse(&bytes).unwrap_or_default();
        ldcache::sort(&mut read);
        let written = ldcache::encode(&read).unwrap();
        prop_assert_eq!(ldcache::parse(&written), Some(read));
    }

    #[test]
    fn names_have_a_total_order(mut names in prop::collection::vec(name(), 3..12)) {
        let compare = |a: &String, b: &String| ldcache::compare_names(a.as_bytes(), b.as_bytes());
        names.sort_by(compare);
        for (at, a) in names.iter().enumerate() {
            for b in &names[at..] {
                prop_assert!(compare(a, b).is_le() && compare(b, a).is_ge(), "{a} {b}");
            }
        }
    }

    #[test]
    fn any_configuration_gives_distinct_absolute_directories(
        text in r"(include |hwcap |/etc/|ld.so.conf|[*?\[\]!\\#=/.a \t\r\n\x00-]){0,40}"
    ) {
        let (_dir, root) = root_with(&[("etc/ld.so.conf", text.as_bytes())]);
        let directories = ldconf::directories(&root);
        for (at, directory) in directories.iter().enumerate() {
            prop_assert!(directory.is_absolute() && !directories[..at].contains(directory));
        }
    }
}

#[test]
fn a_damaged_library_is_refused_or_read_but_never_trusted() {
    let whole = fs::read(libc()).unwrap();
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&whole).unwrap();
    // Each byte of the file header and of the program headers, at its extremes.
    for (at, old) in (0..).zip(&whole[..1024]) {
        for byte in [0x00, 0x7f, 0xff, *old] {
            file.write_all_at(&[byte], at).unwrap();
            let _ = elf::note(&file, ".note.gnu.build-id", "GNU");
            match Library::read(&file) {
                Ok(library) => assert!(library.soname.is_none_or(|name| name.len() <= 255)),
                Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::InvalidData, "{at}"),
            }
        }
    }
    for length in [4096, 100, 63, 15, 0] {
        file.set_len(length).unwrap();
        assert!(Library::read(&file).is_err(), "cut at {length}");
    }
}
