//! Turns the rows of the CSV files into the files and links that the board really has.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use glob::Pattern;
use gpukit_linux::Context;
use gpukit_linux::root::MAX_LINKS;
use gpukit_model::beneath;
use gpukit_model::inventory::{DriverFile, FileKind};
use gpukit_model::rootfs::Link;
use gpukit_node::lookup;

use super::csv::{Kind, Row};
use crate::tree::Tree;
use crate::{joint, layout};

/// JetPack lists about 300 files.
const MAX_FILES: usize = 10_000;

/// A row for something that the board lacks gives nothing. Nor does a link to a directory, which
/// would take the place of the image's own. `prefixes` are tried before `/`.
pub(super) fn collect(
    tree: &mut Tree<'_>,
    rows: &[Row],
    prefixes: &[PathBuf],
) -> io::Result<Vec<DriverFile>> {
    let mut files = BTreeMap::<PathBuf, DriverFile>::new();
    for row in rows.iter().filter(|row| row.kind != Kind::Device) {
        let prefixes = prefixes
            .iter()
            .map(PathBuf::as_path)
            .chain([Path::new("/")]);
        for prefix in prefixes {
            for path in expand(tree, &beneath(prefix, &row.path))? {
                let Some(file) = file_at(tree, row.kind, &path)? else {
                    continue;
                };
                let file = files.entry(file.path.clone()).or_insert(file);
                if row.kind == Kind::Link {
                    file.links.extend(links_from(tree, path)?);
                }
            }
        }
        check_count(files.len())?;
    }
    let mut files = Vec::from_iter(files.into_values());
    add_cuda_link(&mut files);
    Ok(files)
}

fn file_at(tree: &mut Tree<'_>, kind: Kind, path: &Path) -> io::Result<Option<DriverFile>> {
    if kind == Kind::Directory {
        // The host's root would take the place of the image.
        let directory = tree
            .directory(path)?
            .filter(|it| it.path.parent().is_some());
        return Ok(directory.map(|it| joint::file(FileKind::Directory, it.path)));
    }
    Ok(tree.file(path)?.map(|entry| {
        let name = entry.path.file_name().unwrap_or_default().to_string_lossy();
        let is_in = |directory| entry.path.parent() == Some(Path::new(directory));
        let kind = if name.starts_with("lib") && (name.ends_with(".so") || name.contains(".so.")) {
            FileKind::Library
        } else if layout::STANDARD_PROGRAM_DIRECTORIES.into_iter().any(is_in) {
            FileKind::Program
        } else {
            FileKind::Config
        };
        joint::file(kind, entry.path)
    }))
}

/// Each link on the way from `path` to its file, with the host's target.
fn links_from(tree: &mut Tree<'_>, mut path: PathBuf) -> io::Result<Vec<Link>> {
    let mut links = Vec::new();
    while links.len() < MAX_LINKS
        && let Some((parent, name)) = path.parent().zip(path.file_name())
        && let Some(directory) = lookup::found(tree.root.find(parent))?
    {
        tree.watch(&directory.path);
        let link = directory.path.join(name);
        let seen = beneath(tree.root.path(), &link);
        let target = match seen.read_link() {
            Err(error) if error.kind() == ErrorKind::InvalidInput => break,
            target => target.cannot("read the link", &seen)?,
        };
        path = directory.path.join(&target);
        links.push(Link { path: link, target });
    }
    Ok(links)
}

/// Programs are linked against `libcuda.so`, whether or not a row names it.
fn add_cuda_link(files: &mut [DriverFile]) {
    for file in files.iter_mut().filter(|file| file.is_libcuda()) {
        let path = file.path.with_file_name("libcuda.so");
        if file.links.iter().all(|link| link.path != path) {
            let target = "libcuda.so.1".into();
            file.links.push(Link { path, target });
        }
    }
}

/// The paths beneath the root that `pattern` may mean. Those without a wildcard need not exist.
pub(super) fn expand(tree: &mut Tree<'_>, pattern: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::from("/")];
    for name in pattern.iter().filter_map(|name| name.to_str()) {
        let wildcard = Pattern::new(name)
            .ok()
            .filter(|_| name.contains(['*', '?', '[']));
        let Some(wildcard) = wildcard else {
            paths.iter_mut().for_each(|path| path.push(name));
            continue;
        };
        for parent in std::mem::take(&mut paths) {
            let names = tree.directory(&parent)?.into_iter().flat_map(|it| it.names);
            paths.extend(
                names
                    .filter(|it| wildcard.matches(it))
                    .map(|it| parent.join(it)),
            );
            check_count(paths.len())?;
        }
    }
    Ok(paths)
}

fn check_count(count: usize) -> io::Result<()> {
    match count > MAX_FILES {
        true => Err(io::Error::new(
            ErrorKind::InvalidData,
            format!("they name more than {MAX_FILES} files"),
        )),
        false => Ok(()),
    }
}
