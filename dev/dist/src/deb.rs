//! The Debian package.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::files::{DATE, Entry};
use crate::tools::{run, template};
use crate::{Package, licences, limits, relations};

impl Package<'_> {
    /// Writes it into `directory`, and returns its path.
    pub fn deb(&self, directory: &Path) -> io::Result<PathBuf> {
        // As NVIDIA's package spells it. dpkg takes /usr/lib for another directory, and would delete
        // our units along with theirs.
        let mut files = self.files("lib")?;
        // Debian's zsh does not look in the usual directory.
        files.rename(
            "usr/share/zsh/site-functions",
            "usr/share/zsh/vendor-completions",
        );
        files.add_data("usr/share/doc/gpukit/copyright", Self::licence()?);
        files.add_data(
            format!("usr/share/doc/gpukit/{}", licences::FILE),
            self.licences,
        );

        let size = |(_, entry): (_, &Entry)| match entry {
            Entry::File { bytes, .. } => bytes.len().div_ceil(1024),
            _ => 1,
        };
        let provided = relations::provided().into_iter();
        let provided: Vec<_> =
            (provided.map(|(name, version)| format!("{name} (= {version})"))).collect();
        let control = template(
            "deb/control",
            &[
                ("VERSION", self.version),
                ("ARCH", self.arch.name()),
                ("SIZE", &files.iter().map(size).sum::<usize>().to_string()),
                ("GLIBC", limits::GLIBC),
                ("REPLACED", &relations::REPLACED.join(", ")),
                ("PROVIDED", &provided.join(", ")),
            ],
        )?;
        files.add_data("DEBIAN/control", control);
        for name in ["preinst", "postinst", "prerm", "postrm"] {
            let call = format!("{}\n{name} \"$@\"", template("deb/scripts.sh", &[])?);
            let script = format!("#!/bin/sh\n{}", Self::script(&call)?);
            files.add_program(format!("DEBIAN/{name}"), script);
        }

        let scratch = tempfile::tempdir()?;
        let root = scratch.path().join("root");
        files.write(&root)?;
        // For `dpkg --verify`.
        let sums = "find lib usr -type f | LC_ALL=C sort | xargs md5sum >DEBIAN/md5sums; chmod 644 DEBIAN/md5sums";
        run(Command::new("sh").args(["-ec", sums]).current_dir(&root))?;
        let path = directory.join(format!(
            "gpukit_{}-1_{}.deb",
            self.version,
            self.arch.name()
        ));
        run(Command::new("dpkg-deb")
            .env("SOURCE_DATE_EPOCH", DATE.to_string())
            .args(["--root-owner-group", "-Zgzip"])
            .args([&format!("-z{}", self.gzip_level), "--build"])
            .args([&root, &path]))?;
        Ok(path)
    }
}
