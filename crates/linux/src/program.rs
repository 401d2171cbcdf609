//! Finding other programs, and running them with a deadline.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::{Context, installed};

/// Searched after `PATH`, which engines often leave empty.
pub const SYSTEM_DIRECTORIES: [&str; 6] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
];

const MAX_OUTPUT: usize = 16 << 20;

/// Every executable that `name` can mean, best first. A name with a `/` is taken as given.
pub fn find_all(name: &str) -> impl Iterator<Item = PathBuf> {
    let directories: Vec<PathBuf> = if name.contains('/') {
        vec![PathBuf::new()]
    } else {
        // A relative entry would search the working directory, which is the container's bundle.
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .filter(|directory| directory.is_absolute())
            .chain(SYSTEM_DIRECTORIES.map(PathBuf::from))
            .collect()
    };
    let paths = directories
        .into_iter()
        .map(move |directory| directory.join(name));
    paths.filter(|path| is_executable(path))
}

pub fn find(name: &str) -> Option<PathBuf> {
    find_all(name).next()
}

/// The running executable, by a path that outlives an upgrade: with links resolved, except for that
/// of an [installed](crate::installed) toolkit.
pub fn this_one() -> io::Result<PathBuf> {
    let path = std::env::current_exe().cannot("read", "/proc/self/exe")?;
    // After an upgrade has replaced the file, its successor is at the same path.
    let replaced = path
        .to_str()
        .and_then(|path| path.strip_suffix(" (deleted)"));
    let path = replaced.map_or_else(|| path.clone(), PathBuf::from);
    Ok(match (installed::toolkit_of(&path), path.file_name()) {
        (Some(toolkit), Some(name)) => toolkit.join(name),
        _ => path,
    })
}

/// The executable `name` in the directory of the running one.
pub fn beside_this_one(name: &str) -> Option<PathBuf> {
    Some(this_one().ok()?.with_file_name(name)).filter(|path| is_executable(path))
}

/// Whether two paths lead to one file.
pub fn is_same(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

pub fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// Call it first in `main`. A parent that ignores SIGCHLD passes that on, and the kernel would then
/// discard the exit status of every program that we run.
#[expect(unsafe_code, reason = "rustix has no call that sets a signal's action")]
pub fn keep_exit_statuses() {
    // SAFETY: the default action runs none of our code, and nothing has set a handler yet.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// Runs `command` and returns its standard output. A failure brings its standard error along.
pub fn run(command: &mut Command, timeout: Duration) -> io::Result<Vec<u8>> {
    let output = output(command, timeout)?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    let said = String::from_utf8_lossy(&output.stderr)
        .trim()
        .replace('\n', "; ");
    let said = if said.is_empty() {
        said
    } else {
        format!(": {said}")
    };
    let (words, status) = (words.join(" "), output.status);
    Err(io::Error::other(format!(
        "`{words}` failed ({status}){said}"
    )))
}

/// Collects up to 16 MiB of each output. After `timeout` the child's process group is killed and
/// the error is [`ErrorKind::TimedOut`].
pub fn output(command: &mut Command, timeout: Duration) -> io::Result<Output> {
    spawn_and_collect(command.stdin(Stdio::null()), timeout)
}

/// Like [`output`]. `input` must fit into a pipe, which holds at least 4 KiB.
pub fn output_for(input: &str, command: &mut Command, timeout: Duration) -> io::Result<Output> {
    let (reader, mut writer) = io::pipe()?;
    writer.write_all(input.as_bytes())?;
    drop(writer);
    spawn_and_collect(command.stdin(reader), timeout)
}

fn spawn_and_collect(command: &mut Command, timeout: Duration) -> io::Result<Output> {
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command
        .process_group(0)
        .spawn()
        .cannot("run", command.get_program())?;
    collect(&mut child, timeout)
        .inspect_err(|_| {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            // A process that is stuck in a driver cannot die, so the wait must end without it.
            let _ = wait(&mut child, Instant::now() + Duration::from_millis(200));
        })
        .cannot("run", command.get_program())
}

fn collect(child: &mut Child, timeout: Duration) -> io::Result<Output> {
    let deadline = Instant::now() + timeout;
    let timed_out = || {
        let cause = format!("no answer within {} s", timeout.as_secs_f32().ceil());
        io::Error::new(ErrorKind::TimedOut, cause)
    };
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let pipes = [
        (child.stdout.take().map(OwnedFd::from), &mut stdout),
        (child.stderr.take().map(OwnedFd::from), &mut stderr),
    ];
    let mut pipes: Vec<_> = pipes
        .into_iter()
        .filter_map(|(pipe, bytes)| Some((std::fs::File::from(pipe?), bytes)))
        .collect();
    while !pipes.is_empty() {
        let left = deadline
            .checked_duration_since(Instant::now())
            .ok_or_else(timed_out)?;
        let mut watched: Vec<_> = pipes
            .iter()
            .map(|(pipe, _)| PollFd::new(pipe, PollFlags::IN))
            .collect();
        match poll(&mut watched, Timespec::try_from(left).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let Some(ready) = watched.iter().position(|pipe| !pipe.revents().is_empty()) else {
            continue;
        };
        let (pipe, bytes) = &mut pipes[ready];
        let mut chunk = [0; 16 << 10];
        match pipe.read(&mut chunk)? {
            0 => drop(pipes.remove(ready)),
            _ if bytes.len() > MAX_OUTPUT => {
                return Err(io::Error::other("it printed more than 16 MiB"));
            }
            length => bytes.extend_from_slice(&chunk[..length]),
        }
    }
    let status = wait(child, deadline)?.ok_or_else(timed_out)?;
    Ok(Output {
        status,
        stdout,
        stderr,
    })
}

fn wait(child: &mut Child, deadline: Instant) -> io::Result<Option<std::process::ExitStatus>> {
    loop {
        let status = child.try_wait()?;
        if status.is_some() || Instant::now() >= deadline {
            return Ok(status);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, timeout: Duration) -> io::Result<Vec<u8>> {
        run(Command::new("sh").args(["-c", script]), timeout)
    }

    #[test]
    fn returns_more_output_than_a_pipe_holds() {
        let script = "head -c 200000 /dev/zero >&2; head -c 300000 /dev/zero";
        assert_eq!(
            shell(script, Duration::from_secs(60)).unwrap().len(),
            300_000
        );
    }

    #[test]
    fn a_failure_quotes_the_child() {
        let error = shell("echo why >&2; exit 3", Duration::from_secs(60)).unwrap_err();
        assert!(error.to_string().ends_with("failed (exit status: 3): why"));
    }

    #[test]
    fn gives_up_at_the_deadline() {
        let error = shell("sleep 600", Duration::from_millis(50)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }
}
