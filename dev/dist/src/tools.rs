//! Reading files and running programs, with errors that name them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use sha2::{Digest, Sha256};

/// For `map_err`.
pub(crate) fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> io::Error + use<> {
    let what = format!("cannot {verb} {}", path.display());
    move |error| io::Error::other(format!("{what}: {error}"))
}

pub(crate) fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    fs::read(&path).map_err(cannot("read", path.as_ref()))
}

pub(crate) fn read_utf8(path: impl AsRef<Path>) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&read(path)?).into_owned())
}

pub(crate) fn write(path: &Path, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    fs::write(path, bytes).map_err(cannot("write", path))
}

/// What is in a directory, in order.
pub(crate) fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = directory.read_dir().map_err(cannot("list", directory))?;
    let mut paths = (entries.map(|entry| Ok(entry?.path()))).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// Returns its standard output.
pub(crate) fn run(command: &mut Command) -> io::Result<Vec<u8>> {
    let program = PathBuf::from(command.get_program());
    let output = command.output().map_err(cannot("run", &program))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("{command:?} failed: {said}")));
    }
    Ok(output.stdout)
}

pub(crate) fn run_for_text(command: &mut Command) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&run(command)?).into_owned())
}

pub(crate) fn gzip(bytes: &[u8], level: u8) -> io::Result<Vec<u8>> {
    let file = tempfile::NamedTempFile::new()?;
    write(file.path(), bytes)?;
    run(Command::new("gzip")
        .args(["--no-name", "--stdout", &format!("-{level}")])
        .arg(file.path()))
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    let hash = Sha256::digest(bytes);
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A file of `packaging/`, with each `@NAME@` filled in.
pub(crate) fn template(name: &str, values: &[(&str, &str)]) -> io::Result<String> {
    let text = read_utf8(crate::repository().join("packaging").join(name))?;
    let fill =
        |text: String, (name, value): &(&str, &str)| text.replace(&format!("@{name}@"), value);
    Ok(values.iter().fold(text, fill))
}
