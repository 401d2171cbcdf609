//! Whether the image's forward-compatible CUDA driver should be used in place of the host's.

use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::cover::SCRATCH_DIRECTORY;
use gpukit_linux::file::optional;
use gpukit_linux::{elf, ldconf};
use gpukit_model::Version;
use rustix::fs::FileType;
use serde::Deserialize;

use super::container::Container;
use super::loader_config::{COMPAT_FILE, set_directories};

/// The ELF note in which a compat `libcuda` says what it supports.
#[derive(Debug, Deserialize)]
struct Note {
    #[serde(rename = "cuda version")]
    cuda_version: Option<String>,
    /// The major versions of the kernel modules that it works with.
    #[serde(rename = "driver", default)]
    drivers: Vec<u32>,
}

impl Note {
    /// NVIDIA's hook ignores the case of the keys, so a release may spell them either way. The
    /// note of CUDA 13.2 for Orin has a comma too many.
    fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok()?.to_ascii_lowercase();
        serde_json::from_str(&text.replace(",}", "}")).ok()
    }
}

pub(crate) fn is_better(
    container: &Container<'_>,
    directory: &Path,
    host_driver: Option<&Version>,
    host_cuda: Option<&Version>,
) -> bool {
    match inspect(container, directory) {
        Ok(Some((version, note))) => {
            let better = decide(version.as_ref(), note.as_ref(), host_driver, host_cuda);
            let verb = if better { "uses" } else { "skips" };
            (container.log).debug(format_args!("the container {verb} {}", directory.display()));
            better
        }
        Ok(None) => false,
        Err(error) => {
            let remedy = "install one cuda-compat package in the image";
            container.warn_if_failed(Err(error), "the host's libcuda is used", remedy);
            false
        }
    }
}

/// The version and the note of the directory's one `libcuda`.
fn inspect(
    container: &Container<'_>,
    directory: &Path,
) -> io::Result<Option<(Option<Version>, Option<Note>)>> {
    let Some(directory) = optional(container.writer.directory(directory))? else {
        return Ok(None);
    };
    let names = directory.list()?;
    let mut libraries = names.iter().filter_map(|(name, kind)| {
        let version = name.to_str()?.strip_prefix("libcuda.so.")?;
        (*kind == FileType::RegularFile && version.contains('.')).then_some((name, version))
    });
    let Some((name, version)) = libraries.next() else {
        return Ok(None);
    };
    if libraries.next().is_some() {
        let cause = format!("{} has more than one libcuda", directory.path().display());
        return Err(io::Error::other(cause));
    }
    let (file, _) = directory.open(name)?;
    let note = elf::note(&file, ".note.cuda.fwd_compatibility", "NVIDIA Corporation");
    let note = note.ok().flatten().and_then(|text| Note::parse(&text));
    Ok(Some((version.parse().ok(), note)))
}

fn decide(
    compat: Option<&Version>,
    note: Option<&Note>,
    host_driver: Option<&Version>,
    host_cuda: Option<&Version>,
) -> bool {
    match (note, compat.zip(host_driver), host_cuda) {
        (Some(note), Some((compat, host)), _) => {
            note.drivers.contains(&host.major()) && compat > host
        }
        (Some(note), None, Some(host)) => {
            let cuda = note.cuda_version.as_deref().map(str::parse::<Version>);
            matches!(cuda, Some(Ok(cuda)) if cuda > *host)
        }
        (None, Some((compat, host)), None) => compat.major() > host.major(),
        _ => false,
    }
}

/// Leaves the choice for `update-ldcache`, which NVIDIA's specs run as a later process.
pub(crate) fn record(container: &Container<'_>, directory: Option<&Path>) {
    let record = set_directories(container, &record_file(container), directory.as_slice());
    let remedy = "keep /etc writable, or give the container a /dev of its own";
    container.warn_if_failed(record, "the host's libcuda is used", remedy);
    if let Err(error) = set_directories(container, Path::new(COMPAT_FILE), directory.as_slice()) {
        container.log.debug(error);
    }
}

pub(crate) fn recorded(container: &Container<'_>) -> Option<PathBuf> {
    ldconf::directories_in(container.root, &record_file(container)).pop()
}

/// /dev is best, since it is writable and holds nothing from the image or an earlier start.
fn record_file(container: &Container<'_>) -> PathBuf {
    if container.writer.has_own_dev() {
        Path::new(SCRATCH_DIRECTORY).join("cuda-compat.conf")
    } else {
        COMPAT_FILE.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compat_is_used_only_if_newer_and_supported() {
        let note = br#"{"format":1,"CUDA version":"12.9","driver":[535,550,575],"device":[1,2]}"#;
        let note = Note::parse(note).unwrap();
        let compat: Version = "575.57.08".parse().unwrap();
        for (has_note, host_driver, host_cuda, expected) in [
            (true, "550.54.15", "", true),
            (true, "575.51.03", "", true),
            (true, "575.57.08", "", false),
            (true, "560.35.03", "12.6", false),
            (true, "580.65.06", "", false),
            (true, "", "12.8", true),
            (true, "", "12.9", false),
            (true, "", "", false),
            (false, "560.35.03", "", true),
            (false, "575.51.03", "", false),
            (false, "560.35.03", "12.6", false),
            (false, "", "12.6", false),
        ] {
            let (driver, cuda) = (host_driver.parse().ok(), host_cuda.parse().ok());
            let note = has_note.then_some(&note);
            assert_eq!(
                decide(Some(&compat), note, driver.as_ref(), cuda.as_ref()),
                expected,
                "note {has_note}, driver {host_driver}, CUDA {host_cuda}"
            );
        }
    }
}
