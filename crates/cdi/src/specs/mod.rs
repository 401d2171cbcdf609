//! The CDI specs on disk, of any vendor, with CDI's rules on which one names a device.

mod format;
mod yaml;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub use format::{END_MARK, Format, MAX_SIZE, ORIGIN_MARK, parse};
use gpukit_linux::file;
use gpukit_model::cdi::{Spec, SpecDevice, split_name};
use gpukit_model::{Problem, Result};

use gpukit_node::kernel;

#[derive(Debug)]
pub struct SpecFile {
    pub path: PathBuf,
    /// The position of its directory. The later directory wins.
    priority: usize,
    pub spec: Spec,
}

#[derive(Debug)]
pub struct BrokenFile {
    /// Names the file.
    pub problem: Problem,
    /// The position of its directory.
    priority: usize,
    text: String,
}

#[derive(Debug, Default)]
pub struct Specs {
    directories: Vec<PathBuf>,
    pub files: Vec<SpecFile>,
    pub broken: Vec<BrokenFile>,
}

impl BrokenFile {
    /// A file that no longer tells its kind may have been of any.
    pub fn may_be_of(&self, kind: &str) -> bool {
        may_be_of(&self.text, kind)
    }
}

impl Specs {
    pub fn load_all(directories: &[PathBuf]) -> Self {
        Self::load_if(directories, |_| true)
    }

    /// Parses only files that may be of one of `kinds`, so that other vendors' specs cost little.
    pub fn load(directories: &[PathBuf], kinds: &[&str]) -> Self {
        Self::load_if(directories, |text| {
            kinds.iter().any(|kind| may_be_of(text, kind))
        })
    }

    fn load_if(directories: &[PathBuf], wanted: impl Fn(&str) -> bool) -> Self {
        let mut specs = Self {
            directories: directories.to_vec(),
            ..Self::default()
        };
        for (priority, directory) in directories.iter().enumerate() {
            match kernel::list(directory) {
                Ok(paths) => (paths.into_iter().filter(|path| Format::of(path).is_some()))
                    .for_each(|path| specs.add(path, priority, &wanted)),
                Err(error) => specs.broken.push(BrokenFile {
                    problem: Problem::new(
                        error,
                        "make it a readable directory, or take it out of spec-dirs",
                    ),
                    priority,
                    text: String::new(),
                }),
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
                    file::utf8(bytes).map_err(|error| Problem::new(error, "save it as UTF-8"));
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
            // DRA drivers make and delete a spec for each claim.
            Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => return,
            Err(error) => (
                String::new(),
                Problem::new(error, "make it a readable file, or generate it again"),
            ),
        };
        self.broken.push(BrokenFile {
            problem,
            priority,
            text,
        });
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

    /// Whether any file, sound or broken, may be about `kind`.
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
            [.., last] => {
                // Had it been sound it would have won, and it may have given less.
                let mut later = self
                    .broken
                    .iter()
                    .filter(|file| file.priority > last.0.priority);
                match later.find(|file| file.may_be_of(kind)) {
                    Some(broken) => Err(broken.problem.clone().within(unresolvable(qualified))),
                    None => Ok(last),
                }
            }
        }
    }

    fn broken_of_kind(&self, kind: &str) -> Option<&BrokenFile> {
        let suspects = self.broken.iter().filter(|file| file.may_be_of(kind));
        // One that names the kind is the likelier cause.
        suspects.min_by_key(|file| !mentions(&file.text, kind))
    }

    fn unknown(&self, qualified: &str, kind: &str) -> Problem {
        let unresolvable = unresolvable(qualified);
        if let Some(broken) = self.broken_of_kind(kind) {
            return broken.problem.clone().within(unresolvable);
        }
        let devices = self.of_kind(kind).flat_map(|file| &file.spec.devices);
        let names: Vec<_> = devices.map(|device| device.name.as_str()).collect();
        if names.is_empty() {
            let directories: Vec<_> = self
                .directories
                .iter()
                .map(|path| path.to_string_lossy())
                .collect();
            let cause = format!(
                "{unresolvable}: no spec in {} has that kind",
                directories.join(" or ")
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

fn unresolvable(qualified: &str) -> String {
    format!("unresolvable CDI device {qualified}")
}

fn may_be_of(text: &str, kind: &str) -> bool {
    mentions(text, kind) || !declares_a_kind(text)
}

/// Whether `text` has the field `kind` with a whole value, in YAML or JSON, whatever else is wrong.
fn declares_a_kind(text: &str) -> bool {
    const QUOTES_AND_BLANKS: [char; 4] = ['"', '\'', ' ', '\t'];
    let value = |(start, key): (usize, &str)| {
        let rest = text[start + key.len()..].trim_start_matches(QUOTES_AND_BLANKS);
        let rest = rest
            .strip_prefix(':')?
            .trim_start_matches(QUOTES_AND_BLANKS);
        // A file that was cut inside the value has none of these after it.
        let (value, _) = rest.split_once(['"', '\'', ' ', ',', '}', '\r', '\n'])?;
        Some(value)
    };
    let keys = ["kind", "Kind"]
        .into_iter()
        .flat_map(|key| text.match_indices(key));
    keys.filter_map(value).any(|value| value.contains('/'))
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
