//! The hook on the host that the plugin's CDI specs name.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use gpukit_config::location::default_toolkit;
use gpukit_linux::host::Host;
use gpukit_linux::{Context, atomic, program};
use gpukit_model::programs::OUR_RUNTIME;
use gpukit_model::rootfs::HOOK_NAME;
use gpukit_model::{Problem, Remedy, Result};
use rustix::fs::{StatVfs, StatVfsMountFlags, statvfs};

use crate::stamp::Stamp;

const MOUNT_DIRECTORY: &str = "mount that directory from the host, writable";
/// Where a package puts the hook.
const PACKAGED_HOOKS: [&str; 2] = ["/usr/bin/nvidia-cdi-hook", "/usr/bin/nvidia-ctk"];

/// Who made a hook or a runtime.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Maker {
    Gpukit,
    /// It knows the subcommands of NVIDIA's hook.
    Nvidia,
    Unknown,
}

pub(super) struct Hook {
    /// On the host.
    pub(super) path: PathBuf,
    pub(super) maker: Maker,
}

/// Finds the hook, and reads each program only once.
#[derive(Default)]
pub(super) struct Hooks {
    examined: Vec<(Stamp, Maker)>,
    placed: BTreeMap<&'static str, Option<Stamp>>,
    is_rehearsed: bool,
}

impl Hooks {
    /// Prefers gpukit's to NVIDIA's. Where the host cannot be seen, nothing can be checked.
    pub(super) fn find(&mut self, named: Option<&Path>, host: Option<&Host>) -> Result<Hook> {
        let Some(host) = host else {
            return Ok(Hook {
                path: named.unwrap_or(Path::new(PACKAGED_HOOKS[1])).to_owned(),
                maker: Maker::Unknown,
            });
        };
        let candidates: Vec<PathBuf> = match named {
            Some(path) => vec![path.to_owned()],
            None => (host.is_here().then(gpukit_cdi::default_hook).into_iter())
                .chain(PACKAGED_HOOKS.map(PathBuf::from))
                .chain([default_toolkit().join(HOOK_NAME)])
                .collect(),
        };
        let (mut nvidias, mut foreign) = (None, None);
        for path in &candidates {
            let Some(maker) = self.maker(path, host)? else {
                continue;
            };
            let hook = Hook {
                path: path.clone(),
                maker,
            };
            match maker {
                Maker::Gpukit => return Ok(hook),
                Maker::Nvidia => nvidias = nvidias.or(Some(hook)),
                Maker::Unknown => foreign = foreign.or(Some(path)),
            }
        }
        let cause = match foreign {
            Some(path) => format!(
                "the host's {} is not gpukit's CDI hook, nor NVIDIA's",
                path.display()
            ),
            None => format!(
                "CDI specs need a hook on the host, which has no {}",
                candidates[0].display()
            ),
        };
        nvidias.ok_or_else(|| {
            Problem::new(
                cause,
                "install gpukit on the host, name its nvidia-cdi-hook in \
                 flags.plugin.nvidiaCTKPath, or run `gpukit agent` with --install-hook",
            )
        })
    }

    /// `None` if the host has no program at `path`.
    pub(super) fn maker(&mut self, path: &Path, host: &Host) -> Result<Option<Maker>> {
        let seen = host.find(path).filter(|seen| program::is_executable(seen));
        let Some((stamp, seen)) = seen.and_then(|seen| Some((Stamp::of(&seen)?, seen))) else {
            return Ok(None);
        };
        if let Some((_, maker)) = self.examined.iter().find(|(known, _)| *known == stamp) {
            return Ok(Some(*maker));
        }
        let has = |word: &[u8]| {
            contains(&seen, word)
                .cannot("read", &seen)
                .remedy("make that program readable")
        };
        let maker = if has(b"gpukit")? {
            Maker::Gpukit
        } else if has(b"update-ldcache")? {
            Maker::Nvidia
        } else {
            Maker::Unknown
        };
        self.examined.push((stamp, maker));
        Ok(Some(maker))
    }

    /// Copies the executable `name` that came with us to `path` on the host, unless we have already.
    pub(super) fn place(&mut self, name: &'static str, path: &Path, host: &Host) -> Result<()> {
        let stamp = || Stamp::of(&host.find(path)?);
        if self
            .placed
            .get(name)
            .is_some_and(|placed| placed.is_some() && *placed == stamp())
        {
            return Ok(());
        }
        install(name, path, host)?;
        self.placed.insert(name, stamp());
        Ok(())
    }

    /// Shows that [`Self::place`] would work, and leaves the hook that is there.
    pub(super) fn rehearse(&mut self, path: &Path, host: &Host) -> Result<()> {
        if !self.is_rehearsed {
            atomic::remove(install(OUR_RUNTIME, &path.with_extension("trial"), host)?)
                .remedy(MOUNT_DIRECTORY)?;
            self.is_rehearsed = true;
        }
        Ok(())
    }
}

/// Returns where this process sees the copy.
fn install(name: &str, path: &Path, host: &Host) -> Result<PathBuf> {
    let source = program::beside_this_one(name).ok_or_else(|| {
        Problem::new(
            format!("there is no {name} to install as the hook"),
            "put it in the same directory as gpukit",
        )
    })?;
    // A pod often has the host read-only, and this one directory writable at its own path.
    let directory = path.parent().unwrap_or(path);
    let on_host = host.find(directory).unwrap_or_else(|| host.seen(directory));
    let is_mounted_here = program::is_same(directory, &on_host);
    let target = if is_mounted_here {
        path.to_owned()
    } else {
        on_host.join(path.file_name().unwrap_or_default())
    };
    let is_noexec = |mount: StatVfs| mount.f_flag.contains(StatVfsMountFlags::NOEXEC);
    if statvfs(&on_host).is_ok_and(is_noexec) {
        let cause = format!("the host has {} mounted noexec", directory.display());
        return Err(Problem::new(cause, "name another directory for the hook"));
    }
    let copy = |temporary: &Path| {
        std::fs::copy(&source, temporary).and_then(|_| File::open(temporary)?.sync_all())
    };
    atomic::place(&target, copy)
        .cannot("install the hook as", &target)
        .remedy(MOUNT_DIRECTORY)?;
    Ok(target)
}

/// Reads in pieces, since reading a whole program would multiply the agent's memory use.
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
