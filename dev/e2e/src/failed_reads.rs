//! Makes the product's `open` and `read` calls fail, from outside.
//!
//! A seccomp filter reports each such call of a thread, and of every process that it starts, to a
//! listener. So a hook under runc and the agent's NVML worker are reached too.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::{io, panic, thread};

use gpukit_dist::PROGRAMS;
use gpukit_sim::must;
pub use nix::errno::Errno;
use nix::libc::{self, seccomp_notif, seccomp_notif_resp, sock_filter};
use rustix::event::{PollFd, PollFlags, poll};

use crate::crash::Context;

#[derive(Clone, Copy)]
enum Target {
    /// The argument of this index is a path.
    Path(usize),
    /// The first argument is a descriptor.
    Descriptor,
}

const CALLS: &[(libc::c_long, Target)] = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, Target::Path(0)),
    (libc::SYS_openat, Target::Path(1)),
    (libc::SYS_read, Target::Descriptor),
    (libc::SYS_pread64, Target::Descriptor),
    (libc::SYS_getdents64, Target::Descriptor),
];

/// The loader opens these before a dynamically linked program runs its first line.
const SYSTEM_LIBRARIES: [&str; 3] = ["libc.so.6", "libgcc_s.so.1", "libm.so.6"];

/// A call by which the product is about to open or read a file or a directory.
#[derive(Debug, Clone)]
pub struct FileRead {
    /// `gpukit` or `gpukit-runtime`.
    pub program: &'static str,
    /// As the call gives it, so it may be relative.
    pub path: PathBuf,
    pub is_open: bool,
}

impl FileRead {
    fn errors(&self) -> &'static [Errno] {
        match self.is_open {
            true => &[Errno::EIO, Errno::EACCES, Errno::EMFILE],
            false => &[Errno::EIO],
        }
    }
}

/// Runs `body` once for each of the product's calls that `wanted` accepts and each error that the
/// call can give, with that one call failing. Returns the number of such runs.
///
/// `reset` comes before each run and `check` after it, both undisturbed. `check` gets a description
/// of the failure and the result of `body`. The result of a last, undisturbed run is returned too.
pub fn at_each_read<T: Send>(
    wanted: impl Fn(&FileRead) -> bool,
    mut reset: impl FnMut(),
    body: impl Fn() -> T + Sync,
    mut check: impl FnMut(&str, T),
) -> (usize, T) {
    let (mut call, mut error, mut runs) = (0, 0, 0);
    loop {
        reset();
        let (mut seen, mut failed) = (0, None);
        let fail = |read: &FileRead| {
            seen += usize::from(wanted(read));
            if seen != call + 1 || failed.is_some() {
                return None;
            }
            // Threads may make their calls in another order than in the run before.
            let errno = read.errors()[error.min(read.errors().len() - 1)];
            failed = Some((read.clone(), errno));
            Some(errno)
        };
        let result = with_failed_reads(fail, &body);
        let Some((read, errno)) = failed else {
            return (runs, result);
        };
        let point = format!("{errno} for call {}, {read:?}", call + 1);
        let _context = Context(&point);
        check(&point, result);
        runs += 1;
        error += 1;
        if error >= read.errors().len() {
            (call, error) = (call + 1, 0);
        }
    }
}

/// Runs `body`, and asks `fail` about each call of the product's programs that it starts, directly
/// or not. Whatever `body` starts must end with it, since later calls would fail with `ENOSYS`.
pub fn with_failed_reads<T: Send>(
    mut fail: impl FnMut(&FileRead) -> Option<Errno>,
    body: impl FnOnce() -> T + Send,
) -> T {
    let (sender, receiver) = mpsc::channel();
    let (finished, running) = must("a pipe", io::pipe());
    thread::scope(|scope| {
        let worker = scope.spawn(move || {
            let _running = running;
            let _ = sender.send(must("seccomp", filter_this_thread()));
            body()
        });
        if let Ok(listener) = receiver.recv() {
            while has_call(&listener, &finished) {
                answer(&listener, &mut fail);
            }
        }
        worker
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

fn has_call(listener: &OwnedFd, finished: &impl AsFd) -> bool {
    loop {
        let mut fds = [
            PollFd::new(listener, PollFlags::IN),
            PollFd::new(finished, PollFlags::IN),
        ];
        if poll(&mut fds, None).is_ok() {
            return fds[0].revents().contains(PollFlags::IN) && fds[1].revents().is_empty();
        }
    }
}

#[allow(unsafe_code)]
#[allow(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "small constants"
)]
fn filter_this_thread() -> io::Result<OwnedFd> {
    let instruction = |code: u32, k: u32, jt: usize| sock_filter {
        code: code as u16,
        jt: jt as u8,
        jf: 0,
        k,
    };
    // The call's number is the first field of `seccomp_data`.
    let mut code = vec![instruction(
        libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
        0,
        0,
    )];
    code.extend(CALLS.iter().enumerate().map(|(at, (number, _))| {
        instruction(
            libc::BPF_JMP | libc::BPF_JEQ,
            *number as u32,
            CALLS.len() - at,
        )
    }));
    code.push(instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    code.push(instruction(libc::BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0));
    let program = libc::sock_fprog {
        len: code.len() as u16,
        filter: code.as_mut_ptr(),
    };
    let (mode, flags) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
    );
    // SAFETY: `program` and `code` outlive the call, and the kernel copies both.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) })?;
    // SAFETY: with that flag the call returns a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Both requests fail if the caller has been killed meanwhile, and it then needs no answer.
#[allow(unsafe_code)]
#[allow(clippy::cast_possible_truncation, reason = "a small constant")]
fn answer(listener: &OwnedFd, fail: &mut impl FnMut(&FileRead) -> Option<Errno>) {
    let fd = listener.as_raw_fd();
    // SAFETY: the structure holds only integers, and the kernel demands that they are zero.
    let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: this request writes one `seccomp_notif`.
    if unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } != 0 {
        return;
    }
    let errno = describe(&call).and_then(|read| fail(&read));
    let reply = seccomp_notif_resp {
        id: call.id,
        val: 0,
        error: errno.map_or(0, |errno| -(errno as i32)),
        flags: errno.map_or(libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32, |_| 0),
    };
    // SAFETY: this request reads one `seccomp_notif_resp`.
    unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &reply) };
}

/// `None` for another program's call, and for a read of a pipe, a socket or a device.
fn describe(call: &seccomp_notif) -> Option<FileRead> {
    let process = PathBuf::from(format!("/proc/{}", call.pid));
    let executable = fs::read_link(process.join("exe")).ok()?;
    let mut programs = PROGRAMS.iter().map(|(name, _)| *name);
    let program = programs.find(|name| executable.ends_with(name))?;
    let (_, target) =
        (CALLS.iter()).find(|(number, _)| *number == libc::c_long::from(call.data.nr))?;
    let path = match *target {
        Target::Path(index) => path_at(&process, call.data.args[index])?,
        Target::Descriptor => {
            let link = process.join(format!("fd/{}", call.data.args[0]));
            let is_file = link.is_file() || link.is_dir();
            fs::read_link(link).ok().filter(|_| is_file)?
        }
    };
    let is_open = matches!(target, Target::Path(_));
    (!SYSTEM_LIBRARIES.iter().any(|name| path.ends_with(name))).then_some(FileRead {
        program,
        path,
        is_open,
    })
}

fn path_at(process: &Path, address: u64) -> Option<PathBuf> {
    let mut bytes = [0; 4096];
    let memory = File::open(process.join("mem")).ok()?;
    memory.read_at(&mut bytes, address).ok()?;
    let text = CStr::from_bytes_until_nul(&bytes).ok()?;
    Some(OsStr::from_bytes(text.to_bytes()).into())
}
