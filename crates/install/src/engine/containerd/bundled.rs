//! The config version of a containerd that a distribution brings along, for a file that states none.

use std::path::PathBuf;

use gpukit_linux::program;
use gpukit_model::Result;

use super::schema::Version;
use crate::engine::file::EngineFile;
use crate::engine::{Engine, Replaced};
use crate::socket;

const K0S_CONFIG: &str = "/etc/k0s/containerd.toml";
const K0S_IMPORTS: &str = "/etc/k0s/containerd.d";
const K0S_PROGRAM: &str = "/var/lib/k0s/bin/containerd";
/// Later releases of containerd load this version too, and k0s accepts no later one.
const NEWEST_WRITTEN: Version = Version(3);

/// Whether the config is one of the files that k0s imports into its own.
pub(super) fn is_k0s_import(engine: &Engine) -> bool {
    let imports = engine.host.seen(K0S_IMPORTS);
    let directory = engine.config.parent();
    directory.is_some_and(|directory| directory == imports || program::is_same(directory, &imports))
}

/// The version that the engine expects of the config, if it can be asked.
pub(super) fn version(engine: &Engine) -> Result<Option<Version>> {
    let is_k0s = is_k0s_import(engine);
    if is_k0s {
        let path = engine.host.seen(K0S_CONFIG);
        if let Some(version) = Version::of(&EngineFile::open(engine, &path, &Replaced::default())?)?
        {
            return Ok(Some(version.min(NEWEST_WRITTEN)));
        }
    }
    let of_k0s = [K0S_PROGRAM, "containerd"].map(PathBuf::from);
    let programs = (engine.executable.clone().into_iter())
        .chain(running_program(engine))
        .chain(of_k0s.into_iter().filter(|_| is_k0s));
    let mut answers = programs.map(|program| engine.ask_program(&program, &["config", "default"]));
    let defaults = answers.find_map(Result::ok);
    Ok(defaults.map(|defaults| Version::of_dump(&defaults).clamp(Version(2), NEWEST_WRITTEN)))
}

/// The host's path of the containerd that answers on the socket.
fn running_program(engine: &Engine) -> Option<PathBuf> {
    let pid = socket::answering_pid(engine.socket.as_ref()?, true).ok()?;
    let program = std::fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    // A program of another name, such as k3s, would take the arguments for its own.
    program.ends_with("containerd").then_some(program)
}
