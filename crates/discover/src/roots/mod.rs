//! The one driver-root resolver. A root counts only if its libraries match the loaded module.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use gpukit_grant::cache::Unavailable;
use gpukit_linux::Root;
use gpukit_linux::host::Host;
use gpukit_model::inventory::{FileKind, Roots};
use gpukit_model::{Problem, Version};
use gpukit_node::fingerprint::{Aspect, Fingerprint};
use gpukit_node::{kernel, lookup};
use gpukit_nvml::DriverLibrary;

use crate::search::Search;
use crate::tree::{Directory, Tree, library_kind};
use crate::{layout, modules};

mod attempts;
pub(crate) mod candidates;

pub use attempts::{Attempt, Verdict};
use attempts::{CUDA, NVML, explain};
use candidates::Candidate;
pub use candidates::{OPERATOR_ROOT, Origin};

/// A driver whose libraries match the loaded module.
#[derive(Debug)]
pub struct Located {
    pub version: Version,
    pub roots: Roots,
    pub host: Host,
    pub may_load_modules: bool,
    /// A root is accepted if it has NVML, even without `libcuda`.
    pub has_cuda: bool,
    pub(crate) root: Root,
    /// The directories that hold libraries of this version.
    pub(crate) directories: Vec<Directory>,
    pub(crate) warnings: Vec<String>,
    /// Beneath the root.
    pub(crate) nvml: PathBuf,
}

impl Located {
    pub fn nvml(&self) -> DriverLibrary {
        DriverLibrary::beneath(&self.roots.root, &self.nvml, &[])
    }
}

/// Tries each root in turn for an ordinary driver.
pub(crate) fn locate(
    search: &Search,
    fingerprint: &mut Fingerprint,
) -> (Vec<Attempt>, Result<Located, Unavailable>) {
    let mut attempts = Vec::new();
    let located = try_each(search, fingerprint, &mut attempts)
        .unwrap_or_else(|error| Err(lookup::problem(error).into()));
    (attempts, located)
}

/// A root that cannot be read ends the search, since it may be the one that should win.
fn try_each(
    search: &Search,
    fingerprint: &mut Fingerprint,
    attempts: &mut Vec<Attempt>,
) -> io::Result<Result<Located, Unavailable>> {
    let candidates = candidates::list(&search.settings, fingerprint)?;
    let may_load = search.prepare && search.settings.load_modules;
    let mut load_failure = None;
    if may_load
        && kernel::module_version()?.is_none()
        && let Some(host) = host_to_load_from(search, &candidates)?
    {
        load_failure = modules::load(host, "nvidia").err();
    }
    fingerprint.watch(Aspect::Content, kernel::SYS_VERSION);
    fingerprint.watch(Aspect::Content, kernel::PROC_VERSION);
    let module = kernel::module_version()?;

    for candidate in &candidates {
        let examined = examine(search, candidate, module.as_ref(), fingerprint)?;
        let verdict = match &examined {
            Ok(located) => Verdict::Matches(located.version.clone()),
            Err(verdict) => verdict.clone(),
        };
        attempts.push(Attempt {
            root: candidate.seen(),
            origin: candidate.origin,
            verdict,
        });
        if let Ok(located) = examined {
            return Ok(Ok(Located {
                may_load_modules: may_load && !candidate.is_driver_container,
                ..located
            }));
        }
    }

    let is_empty =
        |attempt: &Attempt| matches!(attempt.verdict, Verdict::Missing | Verdict::NoLibraries);
    let driver_container_down = search.settings.root.is_some()
        && candidates
            .iter()
            .any(|candidate| candidate.is_driver_container)
        && (module.is_none() || attempts.iter().all(is_empty));
    let problem = explain(attempts, module, load_failure, driver_container_down);
    Ok(Err(Unavailable {
        problem,
        driver_container_down,
    }))
}

/// The roots for device nodes that need no GPU driver: the driver's if there is one, otherwise the
/// first candidate's.
pub fn for_nodes(search: &Search) -> Result<Roots, Problem> {
    let search = Search {
        prepare: false,
        use_nvml: false,
        ..search.clone()
    };
    let fingerprint = &mut Fingerprint::default();
    let mut find = || {
        if let Ok(located) = try_each(&search, fingerprint, &mut Vec::new())? {
            return Ok(located.roots);
        }
        match candidates::list(&search.settings, fingerprint)?.first() {
            Some(first) => first.roots(),
            None => Ok(Roots::at(Path::new("/"), Path::new("/"))),
        }
    };
    find().map_err(lookup::problem)
}

/// The host on which a container's start would run `modprobe` for a missing module, if any.
pub fn would_load_from(search: &Search) -> io::Result<Option<Host>> {
    let candidates = candidates::list(&search.settings, &mut Fingerprint::default())?;
    Ok(host_to_load_from(search, &candidates)?.cloned())
}

/// Loading a host's leftover module while a driver container is in charge would race with it.
fn host_to_load_from<'a>(
    search: &Search,
    candidates: &'a [Candidate],
) -> io::Result<Option<&'a Host>> {
    let mut host = None;
    for candidate in candidates {
        let examined = examine(search, candidate, None, &mut Fingerprint::default())?;
        let has_libraries = matches!(examined, Err(Verdict::Mismatch { .. }));
        if candidate.is_driver_container && (candidate.origin != Origin::Operator || has_libraries)
        {
            return Ok(None);
        }
        host = host.or(has_libraries.then_some(&candidate.host));
    }
    Ok(host)
}

fn examine(
    search: &Search,
    candidate: &Candidate,
    module: Option<&Version>,
    fingerprint: &mut Fingerprint,
) -> io::Result<Result<Located, Verdict>> {
    let Some(root) = lookup::found(Root::open(candidate.seen()))? else {
        return Ok(Err(Verdict::Missing));
    };
    let mut tree = Tree {
        root: &root,
        fingerprint,
    };
    let mut warnings = Vec::new();
    let paths = match &search.library_directories[..] {
        [] => layout::library_directories(&root, module, &mut warnings)?,
        given => crate::search::inside(root.path(), given),
    };
    let (mut directories, mut seen) = (Vec::new(), HashSet::new());
    for path in &paths {
        let directory = tree.directory(path)?;
        directories.extend(directory.filter(|directory| seen.insert(directory.path.clone())));
    }

    let nvml_files = native_versions(&mut tree, &directories, NVML)?;
    let cuda_files = native_versions(&mut tree, &directories, CUDA)?;
    let of_module = |files: &[(Version, PathBuf)]| {
        files
            .iter()
            .find(|(version, _)| Some(version) == module)
            .cloned()
    };
    let (nvml, cuda) = (of_module(&nvml_files), of_module(&cuda_files));
    // Each of the two that is there must match the module, or an upgrade is only half done.
    let behind = [(&nvml, &nvml_files), (&cuda, &cuda_files)]
        .into_iter()
        .filter(|(found, _)| found.is_none());
    let libraries: BTreeSet<_> = behind
        .flat_map(|(_, files)| files)
        .map(|(v, _)| v.clone())
        .collect();
    if !libraries.is_empty() {
        return Ok(Err(Verdict::Mismatch {
            libraries,
            module: module.cloned(),
        }));
    }
    let has_cuda = cuda.is_some();
    let (version, nvml) = match (nvml, cuda) {
        (None, None) => return Ok(Err(Verdict::NoLibraries)),
        (None, Some((version, _))) if search.use_nvml => return Ok(Err(Verdict::NoNvml(version))),
        (None, Some((version, cuda))) => (
            version.clone(),
            cuda.with_file_name(format!("{NVML}.{version}")),
        ),
        (Some(nvml), _) => nvml,
    };
    let suffix = format!(".so.{version}");
    directories.retain(|directory| directory.names.iter().any(|name| name.ends_with(&suffix)));
    let (roots, host) = (candidate.roots()?, candidate.host.clone());
    Ok(Ok(Located {
        version,
        roots,
        host,
        may_load_modules: false,
        has_cuda,
        root,
        directories,
        warnings,
        nvml,
    }))
}

/// The copies of `library` that this architecture can load. A dangling link is none.
fn native_versions(
    tree: &mut Tree<'_>,
    directories: &[Directory],
    library: &str,
) -> io::Result<Vec<(Version, PathBuf)>> {
    let mut found = Vec::new();
    for directory in directories {
        for name in &directory.names {
            let suffix = name
                .strip_prefix(library)
                .and_then(|rest| rest.strip_prefix('.'));
            if let Some(Ok(version)) = suffix.filter(|suffix| suffix.contains('.')).map(str::parse)
                && let Some(entry) = tree.file(&directory.path.join(name))?
                && library_kind(&entry)?.is_some_and(|(kind, _)| kind == FileKind::Library)
            {
                found.push((version, entry.path));
            }
        }
    }
    Ok(found)
}
