//! Stops a program, from outside, before each system call that changes a file.

use std::collections::HashSet;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::{fs, io};

use gpukit_sim::must;
use nix::libc;
use nix::sys::ptrace::{self, Options};
pub use nix::sys::signal::Signal;
use nix::sys::signal::kill;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::Outcome;

/// When a call counts as changing a file.
#[derive(Clone, Copy)]
enum When {
    Always,
    /// The argument of this index is a descriptor of a file or directory, other than an output.
    File(usize),
    /// The argument of this index has flags that create or truncate.
    Creates(usize),
}

/// `O_TMPFILE` includes the bit of `O_DIRECTORY`, which by itself creates nothing.
const CREATING: i32 = libc::O_CREAT | libc::O_TRUNC | (libc::O_TMPFILE & !libc::O_DIRECTORY);

const CALLS: &[(libc::c_long, &str, When)] = &[
    (libc::SYS_openat, "open", When::Creates(2)),
    (libc::SYS_write, "write", When::File(0)),
    (libc::SYS_writev, "write", When::File(0)),
    (libc::SYS_pwrite64, "write", When::File(0)),
    (libc::SYS_copy_file_range, "copy", When::File(2)),
    (libc::SYS_splice, "copy", When::File(2)),
    (libc::SYS_ftruncate, "truncate", When::File(0)),
    (libc::SYS_fallocate, "allocate", When::File(0)),
    (libc::SYS_fchmod, "chmod", When::File(0)),
    (libc::SYS_fchown, "chown", When::File(0)),
    (libc::SYS_fsetxattr, "setxattr", When::File(0)),
    (libc::SYS_fsync, "fsync", When::File(0)),
    (libc::SYS_fdatasync, "fsync", When::File(0)),
    (libc::SYS_syncfs, "syncfs", When::File(0)),
    (libc::SYS_fchmodat, "chmod", When::Always),
    (libc::SYS_fchownat, "chown", When::Always),
    (libc::SYS_linkat, "link", When::Always),
    (libc::SYS_mkdirat, "mkdir", When::Always),
    (libc::SYS_mknodat, "mknod", When::Always),
    (libc::SYS_renameat2, "rename", When::Always),
    (libc::SYS_symlinkat, "symlink", When::Always),
    (libc::SYS_truncate, "truncate", When::Always),
    (libc::SYS_unlinkat, "unlink", When::Always),
];

#[cfg(target_arch = "x86_64")]
const CALLS_OF_THIS_MACHINE: &[(libc::c_long, &str, When)] = &[
    (libc::SYS_open, "open", When::Creates(1)),
    (libc::SYS_creat, "open", When::Always),
    (libc::SYS_sendfile, "copy", When::File(0)),
    (libc::SYS_chmod, "chmod", When::Always),
    (libc::SYS_chown, "chown", When::Always),
    (libc::SYS_lchown, "chown", When::Always),
    (libc::SYS_link, "link", When::Always),
    (libc::SYS_mkdir, "mkdir", When::Always),
    (libc::SYS_rename, "rename", When::Always),
    (libc::SYS_renameat, "rename", When::Always),
    (libc::SYS_rmdir, "rmdir", When::Always),
    (libc::SYS_symlink, "symlink", When::Always),
    (libc::SYS_unlink, "unlink", When::Always),
];

/// aarch64's numbers, which the libc crate does not name on every target.
#[cfg(not(target_arch = "x86_64"))]
const CALLS_OF_THIS_MACHINE: &[(libc::c_long, &str, When)] =
    &[(38, "rename", When::Always), (71, "copy", When::File(0))];

/// A file-changing call that a program is about to make.
#[derive(Debug)]
pub struct Call {
    /// Counts from 1.
    pub number: usize,
    /// That of its family, such as `rename` for `renameat2`.
    pub name: &'static str,
    /// A path that opens the file, if the call takes a descriptor.
    pub file: Option<PathBuf>,
}

impl Call {
    fn describe(&self, signal: Signal) -> String {
        let file = self.file.as_ref().and_then(|file| file.read_link().ok());
        let (number, name, file) = (self.number, self.name, file.unwrap_or_default());
        format!("{signal} before call {number}, {name} {}", file.display())
    }
}

/// Runs `command` once for each file-changing call that it makes, sending `signal` just before that
/// call, and returns how many there were. With `SIGKILL` the call is not made.
///
/// `start` resets the node and gives the command. `check` gets a description of the point, and how
/// the run ended. The last run, which meets no further call, must succeed.
pub fn at_each_call(
    signal: Signal,
    mut start: impl FnMut() -> Command,
    mut check: impl FnMut(&str, &Outcome),
) -> usize {
    let mut points = 0;
    loop {
        let mut point = None;
        let outcome = traced(&mut start(), |call| {
            (call.number == points + 1).then(|| {
                point = Some(call.describe(signal));
                signal
            })
        });
        let Some(point) = point else {
            outcome.ok();
            return points;
        };
        let _context = Context(&point);
        check(&point, &outcome);
        points += 1;
    }
}

/// Runs `command`, and while it is stopped before each file-changing call asks `before` for a signal
/// to send it. Only its main thread is traced, also through `exec`; its children run freely.
#[track_caller]
pub fn traced(command: &mut Command, mut before: impl FnMut(&Call) -> Option<Signal>) -> Outcome {
    #[allow(unsafe_code)]
    // SAFETY: between fork and exec the closure makes one system call, and allocates nothing.
    unsafe {
        command.pre_exec(|| Ok(ptrace::traceme()?));
    }
    Outcome::by(command, "", |command| {
        let pid = Pid::from_raw(command.spawn()?.id().cast_signed());
        follow(pid, &mut before)
    })
}

fn follow(pid: Pid, before: &mut impl FnMut(&Call) -> Option<Signal>) -> io::Result<ExitStatus> {
    waitpid(pid, None)?;
    let options = Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACEEXEC;
    ptrace::setoptions(pid, options | Options::PTRACE_O_EXITKILL)?;
    let (mut deliver, mut entering, mut number) = (None, false, 1);
    loop {
        // This fails once it has been killed, and the wait then tells.
        let _ = ptrace::syscall(pid, deliver.take());
        match waitpid(pid, Some(WaitPidFlag::__WALL))? {
            WaitStatus::Exited(_, code) => return Ok(ExitStatus::from_raw(code << 8)),
            WaitStatus::Signaled(_, signal, _) => return Ok(ExitStatus::from_raw(signal as i32)),
            WaitStatus::Stopped(_, signal) => deliver = Some(signal),
            WaitStatus::PtraceSyscall(_) => {
                entering = !entering;
                if let Some(call) = entering.then(|| changing_call(pid, number)).flatten() {
                    number += 1;
                    before(&call).map_or(Ok(()), |signal| kill(pid, signal))?;
                }
            }
            _ => {}
        }
    }
}

/// Kills a running daemon before the file-changing call of this `number` that any of its threads makes
/// during `work`, or else after `work`. Returns a description of that call.
pub fn kill_daemon_at(pid: i32, number: usize, work: impl FnOnce() + Send) -> Option<String> {
    let (daemon, tasks) = (Pid::from_raw(pid), format!("/proc/{pid}/task"));
    for task in must(&tasks, fs::read_dir(&tasks)).flatten() {
        let thread = Pid::from_raw(must(&tasks, task.file_name().to_string_lossy().parse()));
        let options = Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACECLONE;
        // An idle thread may have ended meanwhile.
        let _ = ptrace::seize(thread, options).and_then(|()| ptrace::interrupt(thread));
    }
    std::thread::scope(|scope| {
        scope.spawn(|| {
            work();
            kill(daemon, Signal::SIGKILL)
        });
        let (mut inside, mut next, mut point) = (HashSet::new(), 1, None);
        loop {
            let (thread, signal) =
                match waitpid(None, Some(WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD)) {
                    Ok(WaitStatus::Signaled(thread, ..)) if thread == daemon => return point,
                    Ok(WaitStatus::Stopped(thread, signal)) => (thread, Some(signal)),
                    Ok(WaitStatus::PtraceEvent(thread, ..)) => (thread, None),
                    Ok(WaitStatus::PtraceSyscall(thread)) => {
                        let is_entering = !inside.remove(&thread) && inside.insert(thread);
                        if let Some(call) =
                            is_entering.then(|| changing_call(thread, next)).flatten()
                        {
                            next += 1;
                            if call.number == number {
                                point = Some(call.describe(Signal::SIGKILL));
                                let _ = kill(daemon, Signal::SIGKILL);
                            }
                        }
                        (thread, None)
                    }
                    status => {
                        must(&tasks, status);
                        continue;
                    }
                };
            let _ = ptrace::syscall(thread, signal);
        }
    })
}

fn changing_call(pid: Pid, number: usize) -> Option<Call> {
    // It is gone if another thread has killed it.
    let line = fs::read_to_string(format!("/proc/{pid}/syscall")).ok()?;
    let words: Vec<_> = line.split(' ').collect();
    let argument = |index: usize| i64::from_str_radix(words.get(index + 1)?.get(2..)?, 16).ok();
    let called: libc::c_long = words.first()?.parse().ok()?;
    let mut calls = CALLS.iter().chain(CALLS_OF_THIS_MACHINE);
    let &(_, name, when) = calls.find(|(known, ..)| *known == called)?;
    let file = match when {
        When::Always => None,
        When::Creates(index) if argument(index)? & i64::from(CREATING) != 0 => None,
        When::Creates(_) => return None,
        When::File(index) => {
            let fd = argument(index).filter(|fd| *fd > 2)?;
            let path = PathBuf::from(format!("/proc/{pid}/fd/{fd}"));
            Some(Some(path).filter(|path| path.is_file() || path.is_dir())?)
        }
    };
    Some(Call { number, name, file })
}

/// Says at which point a check has failed.
pub(crate) struct Context<'a>(pub &'a str);

impl Drop for Context<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("That was after: {}", self.0);
        }
    }
}
