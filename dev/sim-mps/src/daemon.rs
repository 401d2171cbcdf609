//! The control daemon. While its pipe directory has a file `FAULT`, that is its server's status.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, fs, process, thread};

use crate::{SHARED_MEMORY, pipe};

struct Daemon {
    is_multi_user: bool,
    percent: f32,
    /// In MiB, by the ordinal of the device.
    memory: BTreeMap<u32, u64>,
    /// The user, and the limits that were in force when it started.
    server: Option<(String, String)>,
    /// It does nothing, but outlive a daemon that is killed.
    process: Option<Child>,
    clients: Vec<String>,
}

static DAEMON: Mutex<Daemon> = Mutex::new(Daemon {
    is_multi_user: false,
    percent: 100.0,
    memory: BTreeMap::new(),
    server: None,
    process: None,
    clients: Vec::new(),
});

fn daemon() -> MutexGuard<'static, Daemon> {
    DAEMON.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn run(is_multi_user: bool) -> io::Result<()> {
    let lock = fs::File::create(pipe("control_lock"))?;
    lock.try_lock()
        .map_err(|_| io::Error::other("An instance of this daemon is already running"))?;
    daemon().is_multi_user = is_multi_user;
    if let Ok(Ok(percent)) = env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").map(|it| it.parse()) {
        daemon().percent = percent;
    }
    let listen = |name, mode| {
        let _ = fs::remove_file(pipe(name));
        let listener = UnixListener::bind(pipe(name))?;
        fs::set_permissions(pipe(name), fs::Permissions::from_mode(mode)).map(|()| listener)
    };
    let accept = |listener: UnixListener, is_privileged| {
        for socket in listener.incoming().flatten() {
            thread::spawn(move || serve(&socket, is_privileged));
        }
    };
    let (privileged, public) = (
        listen("control_privileged", 0o755)?,
        listen("control", 0o666)?,
    );
    thread::spawn(move || accept(privileged, true));
    accept(public, false);
    Ok(())
}

fn serve(mut socket: &UnixStream, is_privileged: bool) -> io::Result<()> {
    for line in BufReader::new(socket).lines() {
        match Vec::from_iter(line?.split_whitespace())[..] {
            ["client", user, pid] => return serve_client(socket, user, pid),
            ref words => write!(socket, "{}", daemon().answer(words, is_privileged)?)?,
        }
    }
    Ok(())
}

/// Without `-M`, a client waits until the server has none of another user.
fn serve_client(mut socket: &UnixStream, user: &str, pid: &str) -> io::Result<()> {
    let limits = loop {
        let mut daemon = daemon();
        let user = if daemon.is_multi_user { "0" } else { user };
        if daemon.clients.is_empty() {
            daemon.server.take_if(|(owner, _)| owner != user);
        }
        let (owner, limits) = daemon.server(user)?.clone();
        if owner == user {
            daemon.clients.push(pid.to_owned());
            break limits;
        }
        drop(daemon);
        thread::sleep(Duration::from_millis(50));
    };
    let _ = writeln!(socket, "{limits}").and_then(|()| io::copy(&mut socket, &mut io::sink()));
    let clients = &mut daemon().clients;
    if let Some(place) = clients.iter().position(|other| other == pid) {
        clients.remove(place);
    }
    Ok(())
}

impl Daemon {
    fn server(&mut self, user: &str) -> io::Result<&(String, String)> {
        fs::write(SHARED_MEMORY, "")?;
        if self.process.is_none() {
            self.process = Some(Command::new("/proc/self/exe").arg("--server").spawn()?);
        }
        let devices = env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let limits = format!("{devices} {}% {:?}", self.percent, self.memory);
        Ok(self.server.get_or_insert((user.to_owned(), limits)))
    }

    fn answer(&mut self, words: &[&str], is_privileged: bool) -> io::Result<String> {
        let lines =
            |lines: &[String]| String::from_iter(lines.iter().flat_map(|line| [line, "\n"]));
        Ok(match *words {
            ["quit", ..] if !is_privileged => {
                "Not enough privilege to execute quit command\n".into()
            }
            [command, ..] if !is_privileged && !command.starts_with("get_") => {
                "Insufficient privileges for UID 0.\n".into()
            }
            ["quit", ..] => {
                self.process.as_mut().map_or(Ok(()), Child::kill)?;
                process::exit(0)
            }
            ["start_server", "-uid", user] => self.server(user).map(|_| String::new())?,
            ["get_server_list"] => self
                .server
                .iter()
                .map(|_| format!("{}\n", process::id()))
                .collect(),
            ["get_server_status", _] if pipe("FAULT").exists() => "FAULT\n".into(),
            ["get_server_status", _] => "ACTIVE\n".into(),
            ["get_client_list", _] => lines(&self.clients),
            ["get_default_active_thread_percentage"] => format!("{:.1}\n", self.percent),
            ["set_default_active_thread_percentage", percent] => {
                let percent = percent.parse().ok().filter(|it| *it > 0.0 && *it <= 100.0);
                self.percent = percent.unwrap_or(self.percent);
                format!("{:.1}\n", self.percent)
            }
            // A UUID is ignored without a word.
            ["set_default_device_pinned_mem_limit", device, limit] => {
                let mib = limit
                    .strip_suffix('M')
                    .and_then(|mib| mib.parse::<u64>().ok());
                self.memory.extend(device.parse::<u32>().ok().zip(mib));
                String::new()
            }
            ["get_default_device_pinned_mem_limit", device] => {
                match device
                    .parse()
                    .ok()
                    .and_then(|device| self.memory.get(&device))
                {
                    Some(mib @ ..1024) => format!("{mib}M\n"),
                    Some(mib) => format!("{}G\n", mib / 1024),
                    None => String::new(),
                }
            }
            _ => format!("Unknown command \"{}\"\n", words.join(" ")),
        })
    }
}
