//! `nvidia-cdi-hook` and `nvidia-ctk hook`: our one hook, and NVIDIA's as parts of it.

mod args;
mod memory;
mod out_of_use;
mod record;
mod state;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use gpukit_model::version::TOOLKIT_VERSION;
use gpukit_model::{Remedy, Result};

use self::args::{Hook, HookFlags, Request};
use self::record::Recorder;
pub use self::record::record_by_hook;
use self::state::Invocation;
pub use self::state::State;
use crate::log::Log;
use crate::rootfs::{self, Container, Driver, compat, devices, links, loader};

/// `args` are those after the program's name.
pub fn main(args: Vec<OsString>) -> ExitCode {
    let mut log = Log::default();
    let outcome = args::parse(args, &mut log).and_then(|request| match request {
        Request::Help => print(include_str!("help.txt")),
        Request::Version => print(&format!("NVIDIA CDI Hook version {TOOLKIT_VERSION}\n")),
        Request::Unknown(name) => {
            // A spec may be newer than we are, and that must not stop its containers.
            let cause = name.map_or("no hook was named".into(), |n| {
                format!("no hook is called {n:?}")
            });
            log.warn(format_args!(
                "{cause}, so nothing was done; --help lists the hooks"
            ));
            Ok(())
        }
        Request::Run(hook, flags) => run(hook, *flags, &log),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            log.error(problem);
            ExitCode::FAILURE
        }
    }
}

pub fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.remedy("send the output somewhere writable"),
    }
}

fn run(hook: Hook, mut flags: HookFlags, log: &Log) -> Result<()> {
    let state_file = flags.state_file.take();
    let invocation = Invocation::new(state_file.as_deref());
    let recorder = Recorder::new(&invocation, log);
    // Every spec of ours calls the first hook, and every spec of NVIDIA's the second.
    let comes_with_every_device = matches!(hook, Hook::PrepareRootfs | Hook::Ldcache);
    match hook {
        Hook::Noop => return Ok(()),
        Hook::Claim => return recorder.take_over_claim(),
        Hook::KeepFaultyGpus => return recorder.record_all(),
        Hook::LeaveOutFaultyGpus => {
            out_of_use::leave_out(&invocation, log)?;
            return recorder.record_all();
        }
        Hook::MemoryLimits => return memory::apply(&invocation, flags),
        _ if comes_with_every_device => {
            out_of_use::refuse_named(&invocation)?;
            memory::refuse_without_hook(&invocation)?;
        }
        _ => {}
    }
    // config.toml may have switched cuda-compat off since the spec was generated.
    (flags.edits.cuda_compat).take_if(|_| !invocation.effective().config.cuda_compat);
    let edits = &flags.edits;
    let version = edits.driver_version.as_ref();
    let compat = edits.cuda_compat.as_ref();
    let cuda = compat.and_then(|compat| compat.host_cuda_version.as_ref());
    if hook == Hook::CudaCompat && version.or(cuda).is_none() {
        return Ok(());
    }
    let root = invocation.open_root()?;
    if comes_with_every_device {
        recorder.record_from_inside(&root, hook == Hook::PrepareRootfs)?;
    }
    let container = &Container::new(&root, log)?;
    match hook {
        Hook::PrepareRootfs => return rootfs::apply(container, edits),
        Hook::Symlinks => drop(links::make(container, &edits.links)),
        Hook::CudaCompat => {
            let directory = compat.map(|compat| compat.directory.as_path());
            let is_better = |path: &&Path| compat::is_better(container, path, version, cuda);
            compat::record(container, directory.filter(is_better));
        }
        Hook::Ldcache => {
            let compat_directory = compat::recorded(container);
            let driver = Driver {
                directories: &edits.library_directories,
                version: None,
                compat_directory: compat_directory.as_deref(),
                links: &[],
            };
            loader::update(container, &driver);
        }
        Hook::FreezeNodes => devices::freeze_nodes(container),
        Hook::Profile => devices::write_profile(container),
        Hook::Chmod => chmod(container, &flags)?,
        Hook::Noop
        | Hook::Claim
        | Hook::MemoryLimits
        | Hook::LeaveOutFaultyGpus
        | Hook::KeepFaultyGpus => {}
    }
    container.check_reads()
}

/// Specs use it on directories in /dev, which may be absent, or the host's.
fn chmod(container: &Container<'_>, flags: &HookFlags) -> Result<()> {
    let Some(mode) = flags.mode else {
        return Ok(());
    };
    for path in &flags.paths {
        match container.writer.set_mode(path, mode) {
            Err(error) if error.kind() == ErrorKind::NotFound => container.log.debug(error),
            Err(error)
                if [ErrorKind::PermissionDenied, ErrorKind::ReadOnlyFilesystem]
                    .contains(&error.kind()) =>
            {
                container.log.warn(error);
            }
            changed => changed.remedy("correct --path in the CDI spec")?,
        }
    }
    Ok(())
}
