//! The CDI specs on disk, of any vendor, and CDI's rules for which one defines a device.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::file;
use gpukit_model::cdi::{Spec, SpecDevice, split_name};
use gpukit_model::text::abridged;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::kernel;

use crate::format::{Format, MAX_SIZE, parse};

#[derive(Debug)]
pub struct SpecFile {
    pub path: PathBuf,
    /// The position of its directory. The later directory wins.
    priority: usize,
    pub spec: Spec,
}

#[derive(Debug)]
pub struct BrokenFile {
    pub path: PathBuf,
    /// Its cause names the file.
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
    /// A file whose `kind` cannot be made out may have been of any kind.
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
            kinds.iter().any(|kind| mentions(text, kind)) || !declares_a_kind(text)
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
                Err(error) => {
                    let remedy = "make it a readable directory, or take it out of spec-dirs";
                    specs.add_broken(
                        directory,
                        Problem::io(&error, remedy),
                        priority,
                        String::new(),
                    );
                }
            }
        }
        specs
    }

    fn add(&mut self, path: PathBuf, priority: usize, wanted: impl Fn(&str) -> bool) {
        match file::read_text(&path, MAX_SIZE) {
            Ok(text) if !wanted(&text) => {}
            Ok(text) => match parse(&text) {
                Ok(spec) => self.files.push(SpecFile {
                    path,
                    priority,
                    spec,
                }),
                Err(problem) => {
                    self.add_broken(&path, problem.within(path.display()), priority, text)
                }
            },
            // DRA drivers make and delete a spec for each claim.
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {}
            Err(error) => {
                let remedy = "make it a readable file, or generate it again";
                self.add_broken(&path, Problem::io(&error, remedy), priority, String::new());
            }
        }
    }

    fn add_broken(&mut self, path: &Path, problem: Problem, priority: usize, text: String) {
        self.broken.push(BrokenFile {
            path: path.to_owned(),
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

    /// Whether any file, valid or broken, may be about `kind`.
    pub fn has_kind(&self, kind: &str) -> bool {
        self.of_kind(kind).next().is_some() || self.broken_of_kind(kind).is_some()
    }

    pub fn find(&self, qualified: &str) -> Result<(&SpecFile, &SpecDevice)> {
        let Some((kind, name)) = split_name(qualified) else {
            let cause = format!("{qualified:?} is not the name of a CDI device");
            return Err(Problem::invalid(cause, "write it as vendor.com/class=name"));
        };
        let offers = self.of_kind(kind).filter_map(|file| {
            let mut devices = file.spec.devices.iter();
            Some((file, devices.find(|device| device.name == name)?))
        });
        match offers.collect::<Vec<_>>()[..] {
            [] => Err(self.unknown(qualified, kind)),
            [.., (one, _), (other, _)] if one.priority == other.priority => {
                let (one, other) = (one.path.display(), other.path.display());
                let cause = format!("CDI device {qualified} is in both {one} and {other}");
                Err(Problem::invalid(cause, "remove one of the two files"))
            }
            [.., last] => {
                // A broken file in a later directory would override this one, perhaps to give less.
                let mut broken = self.broken.iter();
                match broken.find(|file| file.priority > last.0.priority && file.may_be_of(kind)) {
                    Some(broken) => Err(broken.problem.clone().within(unresolvable(qualified))),
                    None => Ok(last),
                }
            }
        }
    }

    pub(crate) fn broken_of_kind(&self, kind: &str) -> Option<&BrokenFile> {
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
        let problem = if names.is_empty() {
            let directories = join(self.directories.iter(), " or ");
            Problem::new(
                format!("no spec in {directories} has that kind"),
                "generate its spec; `nvidia-ctk cdi list` shows what there is",
            )
        } else {
            let files = abridged(self.of_kind(kind).map(|file| file.path.display()), 4);
            let cause = format!("{files} has {}", abridged(names, 20));
            Problem::new(cause, "ask for one of those, or generate the spec again")
        };
        problem.with_kind(ErrorKind::NotFound).within(unresolvable)
    }
}

fn join<'a>(paths: impl Iterator<Item = &'a PathBuf>, separator: &str) -> String {
    let paths: Vec<_> = paths.map(|path| path.to_string_lossy()).collect();
    paths.join(separator)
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
