//! What is the same for every architecture: the chart, the sources and the checksums.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::files::Files;
use crate::tools::{gzip, list, read, read_utf8, run_for_text, sha256, write};
use crate::{VERSION, repository};

pub const CHECKSUMS: &str = "SHA256SUMS";

/// As `helm package` would make it.
pub fn chart(directory: &Path) -> io::Result<PathBuf> {
    let source = repository().join("packaging/helm/gpukit");
    let description = read_utf8(source.join("Chart.yaml"))?;
    for key in ["version", "appVersion"] {
        let wanted = format!("{key}: {VERSION}");
        if !description.lines().any(|line| line == wanted) {
            return Err(io::Error::other(format!(
                "the chart is of another release; write `{wanted}` in {}/Chart.yaml",
                source.display()
            )));
        }
    }
    let path = directory.join(format!("gpukit-{VERSION}.tgz"));
    write(
        &path,
        gzip(&Files::of(&source)?.beneath("gpukit").tar()?, 9)?,
    )?;
    Ok(path)
}

/// The project's files as they are now, without those that git ignores.
pub fn source_files() -> io::Result<Vec<String>> {
    let listing = match repository().join(".git").exists() {
        true => "git -c safe.directory='*' ls-files --cached --others --exclude-standard",
        false => "find . -name target -prune -o -type f -printf '%P\\n'",
    };
    let names = run_for_text(
        Command::new("sh")
            .args(["-c", listing])
            .current_dir(repository()),
    )?;
    let names = names
        .lines()
        .filter(|name| repository().join(name).is_file());
    Ok(names.map(str::to_owned).collect())
}

/// What the LGPL and the GPL ask to be offered beside the programs: `debian` holds the source
/// packages of what is shipped, and the rest is all that it takes to link again.
pub fn sources(debian: &Path, directory: &Path) -> io::Result<PathBuf> {
    let mut own = Files::default();
    for name in source_files()? {
        own.copy(&name, &repository().join(&name))?;
    }
    let mut files = Files::of(debian)?.beneath("debian");
    files.graft("gpukit", own);
    for shipped in crate::licences::crates()? {
        let name = format!("crates/{}-{}", shipped.name, shipped.version);
        files.graft(name, Files::of(&shipped.directory)?);
    }
    let name = format!("gpukit-{VERSION}-sources");
    let path = directory.join(format!("{name}.tar.gz"));
    // Most of it is compressed already.
    write(&path, gzip(&files.beneath(name).tar()?, 1)?)?;
    Ok(path)
}

/// Of every file in `directory`, for `sha256sum --check`.
pub fn checksums(directory: &Path) -> io::Result<PathBuf> {
    let (path, mut text) = (directory.join(CHECKSUMS), String::new());
    for file in list(directory)?.iter().filter(|file| **file != path) {
        let name = file.file_name().unwrap_or_default().display();
        text += &format!("{}  {name}\n", sha256(&read(file)?));
    }
    write(&path, text)?;
    Ok(path)
}
