//! The rpm package.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use crate::files::{DATE, Entry};
use crate::tools::{cannot, run, template, write};
use crate::{Package, licences, limits, relations};

const LICENCES: &str = "usr/share/licenses/gpukit";

impl Package<'_> {
    /// Writes it into `directory`, and returns its path.
    pub fn rpm(&self, directory: &Path) -> io::Result<PathBuf> {
        let mut files = self.files("usr/lib")?;
        files.add_data(format!("{LICENCES}/LICENSE"), Self::licence()?);
        files.add_data(format!("{LICENCES}/{}", licences::FILE), self.licences);
        let line = |(path, entry): (&PathBuf, &Entry)| {
            let mark = match entry {
                Entry::Directory { .. } if path.ends_with("gpukit") => "%dir ",
                Entry::Directory { .. } => return None,
                _ if path.starts_with(LICENCES) => "%license ",
                _ => "",
            };
            Some(format!("{mark}/{}\n", path.display()))
        };
        let provided = relations::provided().into_iter();
        let provided: Vec<_> =
            (provided.map(|(name, version)| format!("{name} = {version}"))).collect();
        let functions = Self::script(&template("rpm/scripts.sh", &[])?)?;
        let spec = template(
            "rpm/gpukit.spec",
            &[
                ("VERSION", self.version),
                ("GLIBC", limits::GLIBC),
                ("GZIP_LEVEL", &self.gzip_level.to_string()),
                ("REPLACED", &relations::REPLACED.join(", ")),
                ("PROVIDED", &provided.join(", ")),
                ("FUNCTIONS", &functions.replace('%', "%%")),
                ("FILES", &files.iter().filter_map(line).collect::<String>()),
            ],
        )?;

        let scratch = tempfile::tempdir()?;
        let top = scratch.path();
        files.write(&top.join("root"))?;
        write(&top.join("gpukit.spec"), spec)?;
        let machine = self.arch.machine();
        run(Command::new("rpmbuild")
            .env("SOURCE_DATE_EPOCH", DATE.to_string())
            // Debian's rpm would make a database in the user's home.
            .env("HOME", top)
            .args(["-bb", "--quiet", "--target", &format!("{machine}-linux")])
            .args(["--define", &format!("_topdir {}", top.display())])
            .arg("--buildroot")
            .args([top.join("root"), top.join("gpukit.spec")]))?;
        let name = format!("gpukit-{}-1.{machine}.rpm", self.version);
        let path = directory.join(&name);
        fs::copy(top.join("RPMS").join(machine).join(name), &path)
            .map_err(cannot("write", &path))?;
        Ok(path)
    }
}
