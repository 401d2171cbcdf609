//! The notices that the code of others asks to be passed on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use serde_json::Value;

use crate::tools::{list, read_utf8, run, run_for_text, template};
use crate::{Arch, PROGRAMS, VERSION, repository};

pub const FILE: &str = "THIRD-PARTY-LICENSES.txt";
/// In its place, in what is made for a test or for the maker's own use.
pub const LEFT_OUT: &str = "This build is not for handing on. `cargo xtask dist` makes one with all notices and sources.\n";
const NOTICE_NAMES: [&str; 5] = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];

pub(crate) struct Crate {
    pub name: String,
    pub version: String,
    pub directory: PathBuf,
    licence: String,
    repository: String,
    authors: Vec<String>,
}

impl Crate {
    /// Some projects publish their notice with only one of their crates.
    fn notices(&self, all: &[Self]) -> io::Result<Vec<PathBuf>> {
        let is_sibling = |other: &&Self| {
            !self.repository.is_empty()
                && (&other.repository, &other.licence) == (&self.repository, &self.licence)
        };
        for one in [self].into_iter().chain(all.iter().filter(is_sibling)) {
            let notices = Vec::from_iter(
                list(&one.directory)?
                    .into_iter()
                    .filter(|path| is_notice(path)),
            );
            if !notices.is_empty() {
                return Ok(notices);
            }
        }
        Ok(Vec::new())
    }
}

fn is_notice(path: &Path) -> bool {
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_uppercase();
    path.is_file() && NOTICE_NAMES.iter().any(|start| name.starts_with(start))
}

fn cargo(line: &str, target_flag: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(line.split(' ')).current_dir(repository());
    command.args(Arch::ALL.map(|arch| format!("{target_flag}={}", arch.rust_target())));
    command
}

/// Others' crates whose code is in the executables.
pub(crate) fn crates() -> io::Result<Vec<Crate>> {
    let mut tree = cargo(
        "tree --locked --edges=normal,no-proc-macro --prefix=none",
        "--target",
    );
    let tree = run_for_text(tree.args(PROGRAMS.map(|(name, _)| format!("--package={name}"))))?;
    let linked: BTreeSet<_> = (tree.lines().map(|line| line.trim_end_matches(" (*)"))).collect();
    let metadata = run(&mut cargo(
        "metadata --locked --format-version=1",
        "--filter-platform",
    ))?;
    let metadata: Value = serde_json::from_slice(&metadata)?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let all = metadata["packages"].as_array().into_iter().flatten();
    let all = all.map(|package| Crate {
        name: text(&package["name"]),
        version: text(&package["version"]),
        directory: PathBuf::from(text(&package["manifest_path"])).with_file_name(""),
        licence: text(&package["license"]),
        repository: text(&package["repository"]),
        authors: (package["authors"]
            .as_array()
            .into_iter()
            .flatten()
            .map(text))
        .collect(),
    });
    // Our own have their directory after the version.
    let is_linked = |one: &Crate| linked.contains(&*format!("{} v{}", one.name, one.version));
    Ok(all.filter(is_linked).collect())
}

/// `debian` is a root with the libc6 that is linked in, and `versions` lists its source packages.
pub fn third_party(debian: &Path, versions: &str) -> io::Result<String> {
    let values = [("VERSION", VERSION), ("DEBIAN", versions.trim_end())];
    let mut text = template("licences.txt", &values)?;
    let mut users: BTreeMap<String, Vec<String>> = BTreeMap::new();
    let crates = crates()?;
    for one in &crates {
        let label = format!("{} {}", one.name, one.version);
        let notices = one.notices(&crates)?;
        text += &format!("{label}: {}", one.licence);
        if notices.is_empty() {
            // The Apache licence's text is in LICENSE, and asks for no notice that the crate lacks.
            if !one.licence.contains("Apache-2.0") || one.licence.contains("AND") {
                return Err(io::Error::other(format!(
                    "{label} comes without the text of its licence, {}; use another crate",
                    one.licence
                )));
            }
            text += &format!("; used under Apache-2.0; by {}", one.authors.join(", "));
        }
        text.push('\n');
        for notice in notices {
            let notice = read_utf8(notice)?.replace('\r', "").trim_end().to_owned();
            users.entry(notice).or_default().push(label.clone());
        }
    }
    let of_glibc = [
        debian.join("usr/share/doc/libc6/copyright"),
        "/usr/share/common-licenses/LGPL-2.1".into(),
    ];
    let mut sections: Vec<_> = users
        .into_iter()
        .map(|(notice, of)| (of.join(", "), notice))
        .collect();
    sections.sort();
    for path in of_glibc {
        sections.push(("glibc".to_owned(), read_utf8(path)?));
    }
    for (of, notice) in sections {
        text += &format!("\n{}\nOf {of}:\n\n{notice}\n", "=".repeat(80));
    }
    Ok(text)
}
