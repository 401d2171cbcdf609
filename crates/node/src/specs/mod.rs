//! The CDI specs on disk, of any vendor, with CDI's rules on which one names a device.

mod format;
mod yaml;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use format::{Format, MAX_SIZE, parse};
use gpukit_linux::file;
use gpukit_model::cdi::{Spec, SpecDevice, split_name};
use gpukit_model::{Problem, Result};

use crate::kernel;

#[derive(Debug)]
pub struct SpecFile {
    pub path: PathBuf,
    /// The position of its folder. The later folder wins.
    priority: usize,
    pub spec: Spec,
}

#[derive(Debug)]
pub struct BrokenFile {
    /// Names the file.
    pub problem: Problem,
    text: String,
}

#[derive(Debug, Default)]
pub struct Specs {
    folders: Vec<PathBuf>,
    pub files: Vec<SpecFile>,
    pub broken: Vec<BrokenFile>,
}

impl BrokenFile {
    pub fn mentions(&self, kind: &str) -> bool {
        mentions(&self.text, kind)
    }
}

impl Specs {
    pub fn load_all(folders: &[PathBuf]) -> Self {
        Self::load_if(folders, |_| true)
    }

    /// Parses only files that mention one of `kinds`, so that other vendors' specs cost little.
    pub fn load(folders: &[PathBuf], kinds: &[&str]) -> Self {
        Self::load_if(folders, |text| {
            kinds.iter().any(|kind| mentions(text, kind))
        })
    }

    fn load_if(folders: &[PathBuf], wanted: impl Fn(&str) -> bool) -> Self {
        let mut specs = Self {
            folders: folders.to_vec(),
            ..Self::default()
        };
        for (priority, folder) in folders.iter().enumerate() {
            for path in kernel::list(folder)
                .into_iter()
                .filter(|path| Format::of(path).is_some())
            {
                specs.add(path, priority, &wanted);
            }
        }
        specs
    }

    fn add(&mut self, path: PathBuf, priority: usize, wanted: impl Fn(&str) -> bool) {
        let (text, problem) = match file::read(&path, MAX_SIZE) {
            Ok(bytes) => {
                let text = String::from_utf8_lossy(&bytes).into_owned();
                if !wanted(&text) {
                    return;
                }
                let checked =
                    file::text(bytes).map_err(|error| Problem::new(error, "save it as UTF-8"));
                match checked.and_then(|text| parse(&text)) {
                    Ok(spec) => {
                        return self.files.push(SpecFile {
                            path,
                            priority,
                            spec,
                        });
                    }
                    Err(problem) => (text, problem.within(path.display())),
                }
            }
            Err(error) => (String::new(), Problem::new(error, "repair or remove it")),
        };
        self.broken.push(BrokenFile { problem, text });
    }

    /// Every qualified name, sorted. [`Specs::find`] tells whether one is in conflict.
    pub fn names(&self) -> BTreeSet<String> {
        let names = self.files.iter().flat_map(|SpecFile { spec, .. }| {
            spec.devices
                .iter()
                .map(|device| format!("{}={}", spec.kind, device.name))
        });
        names.collect()
    }

    pub fn of_kind(&self, kind: &str) -> impl Iterator<Item = &SpecFile> {
        self.files.iter().filter(move |file| file.spec.kind == kind)
    }

    /// Whether any file, sound or broken, is about `kind`.
    pub fn has_kind(&self, kind: &str) -> bool {
        self.of_kind(kind).next().is_some() || self.broken_of_kind(kind).is_some()
    }

    pub fn find(&self, qualified: &str) -> Result<(&SpecFile, &SpecDevice)> {
        let Some((kind, name)) = split_name(qualified) else {
            let cause = format!("{qualified:?} is not the name of a CDI device");
            return Err(Problem::new(cause, "write it as vendor.com/class=name"));
        };
        let offers = self.of_kind(kind).filter_map(|file| {
            Some((
                file,
                file.spec
                    .devices
                    .iter()
                    .find(|device| device.name == name)?,
            ))
        });
        match offers.collect::<Vec<_>>()[..] {
            [] => Err(self.unknown(qualified, kind)),
            [.., (one, _), (other, _)] if one.priority == other.priority => {
                let (one, other) = (one.path.display(), other.path.display());
                let cause = format!("CDI device {qualified} is in both {one} and {other}");
                Err(Problem::new(cause, "remove one of the two files"))
            }
            [.., last] => Ok(last),
        }
    }

    fn broken_of_kind(&self, kind: &str) -> Option<&BrokenFile> {
        self.broken.iter().find(|file| file.mentions(kind))
    }

    fn unknown(&self, qualified: &str, kind: &str) -> Problem {
        let unresolvable = format!("unresolvable CDI device {qualified}");
        if let Some(broken) = self.broken_of_kind(kind) {
            return broken.problem.clone().within(unresolvable);
        }
        let devices = self.of_kind(kind).flat_map(|file| &file.spec.devices);
        let names: Vec<_> = devices.map(|device| device.name.as_str()).collect();
        if names.is_empty() {
            let folders: Vec<_> = self
                .folders
                .iter()
                .map(|path| path.to_string_lossy())
                .collect();
            let cause = format!(
                "{unresolvable}: no spec in {} has that kind",
                folders.join(" or ")
            );
            return Problem::new(
                cause,
                "generate its spec; `nvidia-ctk cdi list` shows what there is",
            );
        }
        let files: Vec<_> = self
            .of_kind(kind)
            .map(|file| Path::to_string_lossy(&file.path))
            .collect();
        let cause = format!(
            "{unresolvable}: {} has {}",
            files.join(" with "),
            names.join(", ")
        );
        Problem::new(cause, "ask for one of those, or generate the spec again")
    }
}

/// Whether `text` has `kind` as a word of its own. JSON may escape the slash.
fn mentions(text: &str, kind: &str) -> bool {
    let in_name = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
    [kind.to_owned(), kind.replace('/', "\\/")]
        .iter()
        .any(|kind| {
            text.match_indices(kind).any(|(start, _)| {
                !text[..start].ends_with(in_name)
                    && !text[start + kind.len()..].starts_with(in_name)
            })
        })
}
