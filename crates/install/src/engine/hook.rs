//! The OCI hook file through which CRI-O and podman run a prestart hook for every container.

use std::path::Path;

use gpukit_linux::program::SYSTEM_DIRECTORIES;
use gpukit_model::{Problem, Result};
use serde_json::json;

use super::Plan;
use gpukit_edit::change::FileChange;

/// The text of a hook file that runs `program`, which is a path as the engine sees it.
pub fn text(program: &str) -> Result<String> {
    let Some((directory, name)) = program
        .rsplit_once('/')
        .filter(|_| program.starts_with('/'))
    else {
        return Err(Problem::new(
            format!("the hook's path {program:?} is not absolute"),
            "give the full path, such as /usr/bin/nvidia-container-runtime-hook",
        ));
    };
    let mut directories = SYSTEM_DIRECTORIES.to_vec();
    directories.extend(
        Some(directory)
            .filter(|directory| !directory.is_empty() && !SYSTEM_DIRECTORIES.contains(directory)),
    );
    let hook = json!({
        "version": "1.0.0",
        "hook": { "path": program, "args": [name, "prestart"], "env": [format!("PATH={}", directories.join(":"))] },
        "when": { "always": true, "commands": [".*"] },
        "stages": ["prestart"],
    });
    Ok(format!("{hook:#}\n"))
}

/// Engines watch their hook directories, so this needs no restart.
pub fn configure(file: &Path, program: &str) -> Result<Plan> {
    Ok(Plan {
        changes: Vec::from_iter(FileChange::to(file, Some(text(program)?))?),
        ..Plan::default()
    })
}
