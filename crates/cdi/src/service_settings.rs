//! What the administrator has told nvidia-cdi-refresh.service.
//!
//! systemd silently skips a settings file that it cannot read or parse, and the service would then
//! describe every GPU. So the file is checked here too.

use std::path::Path;

use gpukit_linux::file::{self, MIB};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::{kernel, lookup};

const PATH: &str = "/etc/nvidia-container-toolkit/nvidia-cdi-refresh.env";
const DROP_INS: &str = "systemd/system/nvidia-cdi-refresh.service.d";
const PREFIX: &str = "NVIDIA_CTK_";
const REPAIR: &str = "restore the file, or remove it to have a spec of every GPU";

/// Whether the service may generate another spec than the default one.
pub fn exist() -> Result<bool> {
    for top in ["/etc", "/run"] {
        for path in kernel::list(Path::new(top).join(DROP_INS)).map_err(lookup::problem)? {
            let text = lookup::text(path).map_err(lookup::problem)?;
            let mut lines = text.lines().filter(|line| !is_comment(line));
            let words = [PREFIX, "ExecStart=", "EnvironmentFile="];
            if lines.any(|line| words.iter().any(|word| line.contains(word))) {
                return Ok(true);
            }
        }
    }
    Ok(!read()?.is_empty())
}

/// Fails unless this process has each variable that the file sets.
pub fn check_applied() -> Result<()> {
    match read()?.iter().find(|name| std::env::var_os(name).is_none()) {
        Some(name) => Err(Problem::invalid(
            format!("{PATH} sets {name}, but this process did not get it"),
            "save the file as UTF-8 without a byte order mark; outside the service, give --output",
        )),
        None => Ok(()),
    }
}

fn read() -> Result<Vec<String>> {
    // A link that leads nowhere is damage, not absence.
    if !lookup::has_name(PATH).map_err(lookup::problem)? {
        return Ok(Vec::new());
    }
    variables(&file::read_text(PATH, MIB).remedy(REPAIR)?).map_err(|problem| problem.within(PATH))
}

/// The names of the `NVIDIA_CTK_*` variables that `text` sets.
pub fn variables(text: &str) -> Result<Vec<String>> {
    if text.is_empty() || text.contains('\0') {
        return Err(Problem::new("its content is lost", REPAIR).with_kind(ErrorKind::Damaged));
    }
    let (mut names, mut is_continued) = (Vec::new(), false);
    for (number, line) in (1..).zip(text.lines()) {
        if !is_continued && (is_comment(line) || line.trim().is_empty()) {
            continue;
        }
        if std::mem::replace(&mut is_continued, line.ends_with('\\')) {
            continue;
        }
        let name = line.split_once('=').map_or("", |(name, _)| name.trim());
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            let cause = format!("line {number} is neither a comment nor an assignment");
            return Err(Problem::invalid(cause, "write it as NAME=value"));
        }
        if name.starts_with(PREFIX) {
            names.push(name.to_owned());
        }
    }
    Ok(names)
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with(['#', ';'])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_setting_is_found_among_other_lines_and_one_cut_short_is_damage(
            before in "(([#;]\\PC{0,12}|OTHER=[a-z]{0,4}(\\\\\n[a-z ]{1,4})?| )\r?\n){0,3}",
            name in "NVIDIA_CTK_[A-Z_]{1,8}",
            rest in " ?=[a-z0-9,\"]{0,6}(\r?\n)?",
        ) {
            prop_assert_eq!(variables(&format!("{before}{name}{rest}")).unwrap(), [&*name]);
            let cut = format!("{before}{name}");
            prop_assert!(variables(&cut).is_err());
        }
    }
}
