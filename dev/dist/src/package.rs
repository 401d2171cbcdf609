//! What the deb, the rpm and the plain archive hold.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::files::{Entry, Files};
use crate::tools::{gzip, read, run, template, write};
use crate::{Arch, PROGRAMS, licences, repository};

pub struct Package<'a> {
    pub arch: Arch,
    pub version: &'a str,
    /// The directory that holds both executables.
    pub programs: &'a Path,
    /// A `gpukit` that runs on this machine, to write the man pages and completions.
    pub describer: &'a Path,
    /// The text of [`licences::third_party`].
    pub licences: &'a str,
    /// From 1 to 9. Every dpkg and rpm reads gzip.
    pub gzip_level: u8,
}

/// These are enabled by links of our own. Links in /etc would be undone by the scripts of NVIDIA's
/// package, whose units have the same names, whenever that is removed or purged.
const ENABLED_UNITS: [&str; 2] = ["nvidia-cdi-refresh.path", "nvidia-cdi-refresh.service"];

impl Package<'_> {
    /// Writes it into `directory`, and returns its path.
    pub fn archive(&self, directory: &Path) -> io::Result<PathBuf> {
        let mut files = Files::default();
        files.add_product("bin", self.programs)?;
        files.graft("share", self.manuals()?);
        files.graft("lib", units()?);
        files.copy("LICENSE", &repository().join("LICENSE"))?;
        files.add_data(licences::FILE, self.licences);
        let name = format!("gpukit-{}-linux-{}", self.version, self.arch.name());
        let path = directory.join(format!("{name}.tar.gz"));
        write(&path, gzip(&files.beneath(name).tar()?, self.gzip_level)?)?;
        Ok(path)
    }

    /// `lib` is the directory above `systemd` and `udev`.
    pub(crate) fn files(&self, lib: &str) -> io::Result<Files> {
        let mut files = Files::default();
        files.add_product("usr/bin", self.programs)?;
        // NVIDIA's package deletes this name as it goes, if it is a symbolic link.
        let to = "gpukit-runtime";
        files.add("usr/bin/nvidia-container-toolkit", Entry::HardLink { to });
        files.add_data("usr/lib/gpukit/package", format!("{}\n", self.version));
        files.graft("usr/share", self.manuals()?);
        files.graft(lib, units()?);
        for unit in ENABLED_UNITS {
            let link = format!("{lib}/systemd/system/multi-user.target.wants/{unit}");
            files.add_link(link, format!("../{unit}"));
        }
        Ok(files)
    }

    /// A script of the package: the shared functions, and then `call`.
    pub(crate) fn script(call: &str) -> io::Result<String> {
        Ok(format!("{}\n{call}\n", template("scripts.sh", &[])?))
    }

    /// Man pages and completions, by their paths beneath `share`.
    fn manuals(&self) -> io::Result<Files> {
        let share = tempfile::tempdir()?;
        run(Command::new(self.describer)
            .arg("write-manuals")
            .arg(share.path()))?;
        let page = |name: &str| format!("man/man1/{name}.1");
        let runtime = template("man/gpukit-runtime.1", &[("VERSION", self.version)])?;
        write(&share.path().join(page("gpukit-runtime")), runtime)?;
        let mut files = Files::default();
        for (path, entry) in Files::of(share.path())?.iter() {
            match entry {
                Entry::File { bytes, .. } if path.starts_with("man") => {
                    files.add_data(format!("{}.gz", path.display()), gzip(bytes, 9)?);
                }
                _ => files.add(path, entry.clone()),
            }
        }
        let [_, (runtime, aliases)] = PROGRAMS;
        let aliases = aliases.iter().map(|alias| (*alias, runtime));
        for (alias, name) in aliases.chain([("nvidia-toolkit", "nvidia-ctk-installer")]) {
            files.add_link(format!("{}.gz", page(alias)), format!("{name}.1.gz"));
        }
        Ok(files)
    }

    pub(crate) fn licence() -> io::Result<Vec<u8>> {
        read(repository().join("LICENSE"))
    }
}

fn units() -> io::Result<Files> {
    let packaging = repository().join("packaging");
    let mut files = Files::of(&packaging.join("systemd"))?.beneath("systemd/system");
    files.graft("udev/rules.d", Files::of(&packaging.join("udev"))?);
    Ok(files)
}
