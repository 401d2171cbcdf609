//! Chooses the CSV files of a board, and reads them.

use std::io;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use gpukit_linux::file::{self, MIB, optional};
use gpukit_model::{Problem, Remedy, Result, beneath};
use gpukit_node::fingerprint::{Aspect, Fingerprint};
use gpukit_node::lookup;
use gpukit_node::platform::TEGRA_RELEASE;

use super::csv::{self, Kind, Row};
use crate::platform::Place;
use crate::search::Search;

/// The other files list such things as the host's CUDA toolkit.
const DRIVERS_FILES: [&str; 3] = ["devices.csv", "drivers.csv", "l4t.csv"];
/// JetPack's largest has 20 KB.
const MAX_SIZE: u64 = MIB;

#[derive(Default)]
pub(super) struct Lists {
    /// Where the files were looked for, for messages.
    pub(super) origin: String,
    pub(super) rows: Vec<Row>,
    pub(super) flaws: Vec<Problem>,
}

impl Lists {
    /// The paths of the `dev` rows, which may be relative to /dev.
    pub(super) fn node_patterns(&self) -> Vec<PathBuf> {
        let paths = self
            .rows
            .iter()
            .filter(|row| row.kind == Kind::Device)
            .map(|row| &*row.path);
        paths
            .map(|path| beneath("/dev", path.strip_prefix("/dev/").unwrap_or(path)))
            .collect()
    }
}

pub(super) fn read(search: &Search, place: &Place, fingerprint: &mut Fingerprint) -> Result<Lists> {
    let mut lists = Lists::default();
    let mut paths = search.csv_files.clone();
    if paths.is_empty() {
        let directory = directory(search, place).map_err(lookup::problem)?;
        fingerprint.watch(Aspect::Identity, &directory);
        let is_wanted = |path: &PathBuf| match search.settings.csv.every_file {
            true => path
                .extension()
                .is_some_and(|it| it.eq_ignore_ascii_case("csv")),
            false => DRIVERS_FILES.iter().any(|name| path.ends_with(name)),
        };
        paths = lookup::list(&directory).map_err(lookup::problem)?;
        paths.retain(is_wanted);
        lists.origin = format!("the CSV files in {}", directory.display());
    } else {
        "the files of --csv.file".clone_into(&mut lists.origin);
    }
    for path in paths {
        fingerprint.watch(Aspect::Identity, &path);
        let remedy = "make it a readable file of at most 1 MiB";
        let Some(bytes) = optional(file::read(&path, MAX_SIZE)).remedy(remedy)? else {
            // NVIDIA's default names all three files, of which each release has only some.
            if !DRIVERS_FILES.iter().any(|name| path.ends_with(name)) {
                let cause = format!("{} does not exist", path.display());
                lists
                    .flaws
                    .push(Problem::invalid(cause, "correct its name"));
            }
            continue;
        };
        let (rows, flaws) = csv::parse(&bytes);
        let is_ignored = |row: &Row| {
            row.kind == Kind::Link && search.csv_ignored.iter().any(|it| matches(it, &row.path))
        };
        lists
            .rows
            .extend(rows.into_iter().filter(|row| !is_ignored(row)));
        lists
            .flaws
            .extend(flaws.into_iter().map(|flaw| flaw.within(path.display())));
        if search.csv_files.is_empty() {
            let inside = path.strip_prefix(&place.roots.root);
            lists.rows.extend(inside.map(own_file));
        }
    }
    lists.rows.push(own_file(TEGRA_RELEASE.as_ref()));
    Ok(lists)
}

/// With the lists and the release file, a pod that is given the GPU can find the driver too, as a
/// device plugin must.
fn own_file(path: &Path) -> Row {
    Row {
        kind: Kind::File,
        path: path.to_string_lossy().into_owned(),
    }
}

/// A driver root may bring its own lists.
fn directory(search: &Search, place: &Place) -> io::Result<PathBuf> {
    let named = &search.settings.csv.directory;
    Ok(match lookup::found(place.root.find(named))? {
        Some(entry) => beneath(&place.roots.root, entry.path),
        None => place.host.reach(named),
    })
}

/// A pattern that starts with `**/` is for the last name of the path.
fn matches(pattern: &str, path: &str) -> bool {
    let (pattern, path) = match pattern.strip_prefix("**/") {
        Some(rest) => (rest, path.rsplit('/').next().unwrap_or(path)),
        None => (pattern, path),
    };
    let options = MatchOptions {
        require_literal_separator: true,
        ..MatchOptions::new()
    };
    Pattern::new(pattern).is_ok_and(|pattern| pattern.matches_with(path, options))
}
