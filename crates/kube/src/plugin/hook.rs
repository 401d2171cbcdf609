//! The hook on the host that the plugin's CDI specs name.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use gpukit_discover::cdi;
use gpukit_discover::host::Host;
use gpukit_linux::{Context, atomic, program};
use gpukit_model::programs::OUR_RUNTIME;
use gpukit_model::rootfs::HOOK_NAME;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::config::default_toolkit;

use super::stamp::Stamp;

/// Where a package puts the hook.
const PACKAGED_HOOKS: [&str; 2] = ["/usr/bin/nvidia-cdi-hook", "/usr/bin/nvidia-ctk"];

/// Finds the hook, and reads each program only once.
#[derive(Default)]
pub(super) struct Hooks {
    examined: Vec<(Stamp, bool)>,
    placed: Option<Stamp>,
}

impl Hooks {
    /// Where the host cannot be seen, nothing can be checked.
    pub(super) fn find(&mut self, named: Option<&Path>, host: Option<&Host>) -> Result<PathBuf> {
        let Some(host) = host else {
            return Ok(named.unwrap_or(Path::new(PACKAGED_HOOKS[1])).to_owned());
        };
        let candidates: Vec<PathBuf> = match named {
            Some(path) => vec![path.to_owned()],
            None => (host.is_here().then(cdi::default_hook).into_iter())
                .chain(PACKAGED_HOOKS.map(PathBuf::from))
                .chain([default_toolkit().join(HOOK_NAME)])
                .collect(),
        };
        let mut foreign = None;
        for path in &candidates {
            match host.find(path).filter(|seen| program::is_executable(seen)) {
                Some(seen) if self.is_ours(&seen) => return Ok(path.clone()),
                Some(_) => foreign = foreign.or(Some(path)),
                None => {}
            }
        }
        let cause = match foreign {
            Some(path) => format!(
                "the host's {} is not gpukit's, and would skip our CDI hook",
                path.display()
            ),
            None => format!(
                "CDI specs need a hook on the host, which has no {}",
                candidates[0].display()
            ),
        };
        Err(Problem::new(
            cause,
            "install gpukit on the host, name its nvidia-cdi-hook in flags.plugin.nvidiaCTKPath, \
             or run `gpukit agent` with --install-hook",
        ))
    }

    fn is_ours(&mut self, program: &Path) -> bool {
        let Some(stamp) = Stamp::of(program) else {
            return false;
        };
        if let Some((_, verdict)) = self.examined.iter().find(|(known, _)| *known == stamp) {
            return *verdict;
        }
        let verdict = contains(program, b"gpukit").unwrap_or(false);
        self.examined.push((stamp, verdict));
        verdict
    }

    /// Copies the `gpukit-runtime` that came with us to `path` on the host, unless we have already.
    pub(super) fn place(&mut self, path: &Path, host: &Host) -> Result<()> {
        let stamp = || Stamp::of(&host.find(path)?);
        if self.placed.is_some() && self.placed == stamp() {
            return Ok(());
        }
        let source = program::beside_this_one(OUR_RUNTIME).ok_or_else(|| {
            Problem::new(
                "there is no gpukit-runtime to install as the hook",
                "put it in the same folder as gpukit",
            )
        })?;
        // A pod often has the host read-only, and this one folder writable at its own path.
        let folder = path.parent().unwrap_or(path);
        let on_host = host.find(folder).unwrap_or_else(|| host.seen(folder));
        let is_mounted_here = program::is_same(folder, &on_host);
        let target = if is_mounted_here {
            path.to_owned()
        } else {
            on_host.join(path.file_name().unwrap_or_default())
        };
        let copy = |temporary: &Path| {
            std::fs::copy(&source, temporary).and_then(|_| File::open(temporary)?.sync_all())
        };
        atomic::place(&target, copy)
            .cannot("install the hook as", &target)
            .remedy("mount that folder from the host, writable")?;
        self.placed = stamp();
        Ok(())
    }
}

/// Reads in pieces, since programs are larger than the agent's whole memory.
fn contains(path: &Path, word: &[u8]) -> io::Result<bool> {
    let (mut file, mut piece) = (File::open(path)?, Vec::new());
    while (&mut file).take(64 << 10).read_to_end(&mut piece)? > 0 {
        if piece.windows(word.len()).any(|window| window == word) {
            return Ok(true);
        }
        piece.drain(..piece.len().saturating_sub(word.len()));
    }
    Ok(false)
}
