//! Finds a container that runc or crun started without an engine, in their state directories.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use gpukit_linux::file;
use gpukit_linux::process::Proc;
use gpukit_model::beneath;
use serde::Deserialize;

use super::read_json;

#[derive(Clone)]
pub(super) struct State {
    pub(super) id: String,
    pub(super) bundle: PathBuf,
}

/// runc's `state.json`.
#[derive(Deserialize)]
struct Runc {
    init_process_pid: u32,
    config: RuncConfig,
}

#[derive(Deserialize)]
struct RuncConfig {
    labels: Vec<String>,
}

/// crun's `status`.
#[derive(Deserialize)]
struct Crun {
    pid: u32,
    bundle: PathBuf,
}

/// By the pid of the container's first process. They are read at most once.
#[derive(Default)]
pub(super) struct States(Option<HashMap<u32, State>>);

impl States {
    pub(super) fn of(&mut self, proc: &Proc, pid: u32) -> Option<State> {
        let states = self
            .0
            .get_or_insert_with(|| read_all(&proc.path(1, "root")));
        states.get(&pid).cloned()
    }
}

fn read_all(root: &Path) -> HashMap<u32, State> {
    let runc = |directory: &Path| {
        let Runc {
            init_process_pid,
            config,
        } = read_json(&directory.join("state.json"))?;
        let bundle = config
            .labels
            .iter()
            .rev()
            .find_map(|label| label.strip_prefix("bundle="))?;
        Some((init_process_pid, bundle.into()))
    };
    let crun = |directory: &Path| {
        read_json(&directory.join("status")).map(|Crun { pid, bundle }| (pid, bundle))
    };
    let directories =
        ["run/runc", "run/crun"].map(|path| file::list(root.join(path)).unwrap_or_default());
    let states = directories.iter().flatten().filter_map(|directory| {
        let (pid, bundle): (u32, PathBuf) = runc(directory).or_else(|| crun(directory))?;
        let id = directory.file_name()?.to_str()?.to_owned();
        Some((
            pid,
            State {
                id,
                bundle: beneath(root, bundle),
            },
        ))
    });
    states.collect()
}
