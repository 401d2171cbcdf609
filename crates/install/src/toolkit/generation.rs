//! One numbered directory with both executables, their other names and their config.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use gpukit_config::Config;
use gpukit_config::KeyValues;
use gpukit_config::location::{
    INSTALLED_PATH, MANIFEST, MANIFEST_LIMIT, REINSTALL, SYSTEM_CONFIG, SYSTEM_LINK,
};
use gpukit_config::record::{self, Record};
use gpukit_edit::config_file::with_keys;
use gpukit_linux::host::Host;
use gpukit_linux::store::{self, Format};
use gpukit_linux::{Context, atomic, file};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::storage;
use serde::{Deserialize, Serialize, Serializer};

use crate::NOT_WRITABLE;

const FORMAT: Format = Format::new(MANIFEST_LIMIT, 0o644).with_quoted_version();
pub(super) const GPUKIT: &str = "gpukit";
pub(super) const RUNTIME: &str = gpukit_model::programs::OUR_RUNTIME;

/// The `.real` names are for a wrapper script of NVIDIA's that is running during a takeover.
const NAMES: [(&str, &str); 14] = [
    ("nvidia-cdi-hook", RUNTIME),
    ("nvidia-container-cli", GPUKIT),
    ("nvidia-container-cli.real", GPUKIT),
    ("nvidia-container-runtime", RUNTIME),
    ("nvidia-container-runtime.real", RUNTIME),
    ("nvidia-container-runtime.cdi", RUNTIME),
    ("nvidia-container-runtime.cdi.real", RUNTIME),
    ("nvidia-container-runtime.legacy", RUNTIME),
    ("nvidia-container-runtime.legacy.real", RUNTIME),
    ("nvidia-container-runtime-hook", RUNTIME),
    ("nvidia-container-runtime-hook.real", RUNTIME),
    ("nvidia-container-toolkit", RUNTIME),
    ("nvidia-ctk", GPUKIT),
    ("nvidia-ctk.real", GPUKIT),
];

/// What to install.
#[derive(Debug, Clone)]
pub struct Wanted {
    /// The directory that holds both executables.
    pub source: PathBuf,
    /// The text of config.toml.
    pub config: String,
    /// The programs read the config in /etc, and `config` only gives the default for `runtimes`.
    pub follows_system: bool,
    pub host: Host,
}

/// One way in which a toolkit is not as it was installed. It is shown and serialized as its cause.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    /// The name in the toolkit's directory that it is about, if any.
    pub file: Option<String>,
    pub problem: Problem,
}

/// All that a generation should hold. Everything but the executables can be made again from it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub version: String,
    pub programs: BTreeMap<String, Checksum>,
    links: BTreeMap<String, String>,
    /// The toolkit's own config, before the overrides. If `links` has the link to /etc, this
    /// only holds the default for `runtimes`.
    pub config: String,
}

/// It finds damage, not tampering: whoever can write the file can write the manifest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Checksum {
    size: u64,
    crc32: u32,
}

#[derive(Debug, Clone)]
pub(super) struct Generation {
    pub number: u64,
    pub directory: PathBuf,
    pub manifest: Manifest,
}

/// What one name in a generation should be.
enum Part<'a> {
    Program(Checksum),
    Link(&'a str),
    Text(String),
}

impl Fault {
    pub(crate) fn damage(cause: impl Display) -> Problem {
        Problem::new(cause, REINSTALL).with_kind(ErrorKind::Damaged)
    }

    pub(super) fn of_file(name: &str, how: &str) -> Self {
        Self {
            file: Some(name.to_owned()),
            problem: Self::damage(format_args!("{name} {how}")),
        }
    }
}

impl From<Problem> for Fault {
    fn from(problem: Problem) -> Self {
        Self {
            file: None,
            problem,
        }
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.problem.cause)
    }
}

impl Serialize for Fault {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Manifest {
    pub(super) fn new(wanted: &Wanted) -> Result<Self> {
        let source = &wanted.source;
        let system_link = wanted
            .follows_system
            .then_some((SYSTEM_LINK, SYSTEM_CONFIG));
        let links = NAMES.into_iter().chain(system_link);
        let program = |name: &str| Ok((name.to_owned(), Checksum::of(&source.join(name))?));
        let programs: io::Result<_> = [GPUKIT, RUNTIME].into_iter().map(program).collect();
        Ok(Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            programs: programs.remedy(
                "put gpukit and gpukit-runtime side by side; `cargo install` takes both names",
            )?,
            links: links.map(|(name, to)| (name.into(), to.into())).collect(),
            config: wanted.config.clone(),
        })
    }

    pub(super) fn follows_system(&self) -> bool {
        self.links.contains_key(SYSTEM_LINK)
    }

    /// The record, and the config if the toolkit has its own, by their names in a generation.
    pub(super) fn texts(&self, overrides: &KeyValues) -> Result<Vec<(&'static str, String)>> {
        let own = (!self.follows_system())
            .then(|| with_keys(&self.config, overrides))
            .transpose()?;
        let parsed = Config::parse(own.as_ref().unwrap_or(&self.config))
            .map_err(|problem| problem.within("the new config"))?;
        let record = Record::at_install(&parsed, own.is_none()).to_json();
        let record = String::from_utf8_lossy(&record).into_owned();
        let mut texts = vec![(record::INSTALLED_NAME, record)];
        texts.extend(own.map(|config| (INSTALLED_PATH, config)));
        Ok(texts)
    }
}

impl Checksum {
    fn of(path: &Path) -> io::Result<Self> {
        let sum = || {
            if !path.metadata()?.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            let (mut file, mut chunk) = (File::open(path)?, vec![0; 256 << 10]);
            let (mut size, mut hasher) = (0, crc32fast::Hasher::new());
            loop {
                let length = file.read(&mut chunk)?;
                if length == 0 {
                    let crc32 = hasher.finalize();
                    return Ok(Self { size, crc32 });
                }
                size += length as u64;
                hasher.update(&chunk[..length]);
            }
        };
        sum().cannot("read", path)
    }
}

impl Generation {
    /// `None` if its manifest cannot be read, as that of an unfinished one cannot.
    pub(super) fn open(number: u64, directory: PathBuf) -> Option<Self> {
        let manifest = FORMAT.load(directory.join(MANIFEST)).ok()??;
        Some(Self {
            number,
            directory,
            manifest,
        })
    }

    pub(super) fn check_format(directory: &Path) -> Result<()> {
        match FORMAT.load::<Manifest>(directory.join(MANIFEST)) {
            Err(error @ store::Error::Newer { .. }) => Err(problem(error)),
            _ => Ok(()),
        }
    }

    pub(super) fn faults(&self, overrides: &KeyValues) -> Result<Vec<Fault>> {
        let fault = |(name, part): (&str, Part<'_>)| {
            Some(Fault::of_file(
                name,
                part.fault(&self.directory.join(name))?,
            ))
        };
        Ok(self
            .parts(overrides)?
            .into_iter()
            .filter_map(fault)
            .collect())
    }

    /// Whether [`Self::repair`] needs no source.
    pub(super) fn has_its_programs(&self) -> bool {
        let mut programs = self.manifest.programs.iter();
        programs.all(|(name, sum)| {
            Part::Program(*sum)
                .fault(&self.directory.join(name))
                .is_none()
        })
    }

    /// Makes each name what it should be, durably and one whole file at a time.
    pub(super) fn repair(&self, source: &Path, overrides: &KeyValues) -> Result<()> {
        for (name, part) in self.parts(overrides)? {
            let path = self.directory.join(name);
            if part.fault(&path).is_some() {
                self.make_room(&path)
                    .and_then(|()| part.put(&path, &source.join(name)))
                    .remedy(NOT_WRITABLE)?;
            }
        }
        atomic::sync_directory(&self.directory).remedy(NOT_WRITABLE)
    }

    /// Marks a staged generation as finished.
    pub(super) fn seal(&self) -> Result<()> {
        let saved = FORMAT.save(self.directory.join(MANIFEST), &self.manifest);
        saved.map(drop).map_err(problem)
    }

    /// Every path whose change may mean damage.
    pub(super) fn paths(&self) -> Vec<PathBuf> {
        let names = self.manifest.programs.keys().map(String::as_str);
        let names = names.chain(["", MANIFEST, INSTALLED_PATH, record::INSTALLED_NAME]);
        names.map(|name| self.directory.join(name)).collect()
    }

    fn parts(&self, overrides: &KeyValues) -> Result<Vec<(&str, Part<'_>)>> {
        let (programs, links) = (&self.manifest.programs, &self.manifest.links);
        let programs = programs
            .iter()
            .map(|(name, sum)| (&**name, Part::Program(*sum)));
        let links = links.iter().map(|(name, to)| (&**name, Part::Link(to)));
        let texts = self.manifest.texts(overrides)?;
        let texts = texts
            .into_iter()
            .map(|(name, text)| (name, Part::Text(text)));
        // In this order, a program or link never appears before the files that it needs.
        Ok(texts.chain(programs).chain(links).collect())
    }

    /// Removes what a rename to `path` would trip over.
    fn make_room(&self, path: &Path) -> io::Result<()> {
        let directories = path.ancestors().skip(1);
        for directory in directories.take_while(|directory| *directory != self.directory) {
            if !directory.is_dir() && directory.symlink_metadata().is_ok() {
                remove_tree(directory)?;
            }
        }
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => remove_tree(path),
            _ => Ok(()),
        }
    }
}

impl Part<'_> {
    fn fault(&self, path: &Path) -> Option<&'static str> {
        let Ok(found) = path.symlink_metadata() else {
            return Some("is missing");
        };
        let (right, mode) = match self {
            Self::Program(sum) => (Checksum::of(path).is_ok_and(|is| is == *sum), 0o755),
            Self::Link(to) => (path.read_link().is_ok_and(|is| is == Path::new(to)), 0o777),
            Self::Text(text) => {
                let is = file::read(path, text.len() as u64);
                (is.is_ok_and(|is| is == text.as_bytes()), 0o644)
            }
        };
        if !right {
            return Some("differs from what was installed");
        }
        (found.permissions().mode() & 0o7777 != mode).then_some("has the wrong mode")
    }

    /// Unlike `atomic::write`, this takes nothing from the file that it replaces, which is damaged.
    fn put(&self, path: &Path, source: &Path) -> io::Result<()> {
        let fill = |content: &mut dyn FnMut(&mut File) -> io::Result<u64>, mode| {
            atomic::place(path, |temporary| {
                let mut options = OpenOptions::new();
                options.write(true).create_new(true).mode(0o600);
                let mut file = options.open(temporary)?;
                content(&mut file)?;
                file.set_permissions(Permissions::from_mode(mode))?;
                file.sync_all()
            })
        };
        match self {
            Self::Link(to) if !path.exists() && !path.is_symlink() => symlink(to, path),
            Self::Link(to) => atomic::place(path, |temporary| symlink(to, temporary)),
            Self::Text(text) => fill(&mut |file| io::copy(&mut text.as_bytes(), file), 0o644)
                .and_then(|()| atomic::sync_directory(path.parent().unwrap_or(path))),
            Self::Program(sum) if Checksum::of(source)? != *sum => Err(io::Error::other(format!(
                "{} has changed meanwhile",
                source.display()
            ))),
            Self::Program(_) => fill(&mut |file| io::copy(&mut File::open(source)?, file), 0o755),
        }
        .cannot("write", path)
    }
}

fn problem(error: store::Error) -> Problem {
    storage::problem(error, "install this release over it")
}

/// Removes whatever is at `path`, following no link.
pub(super) fn remove_tree(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
    .cannot("remove", path)
}
