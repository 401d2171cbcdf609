//! A stand-in for `nvidia-cuda-mps-control`. Its sockets, its commands and their answers are those
//! of driver 550's. Its server is a state and an idle process, and one command is its own:
//!
//! ```text
//! nvidia-cuda-mps-control --client    acts as a CUDA program: prints the limits that it gets, and
//!                                     stays a client until its standard input ends
//! ```

mod daemon;

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs, hint};

/// The simulator overwrites this in each copy.
static VERSION: &[u8; 30] = b"VERSION-OF-THIS-COPY-GOES-HERE";
/// The server makes this file, and a client must see it.
const SHARED_MEMORY: &str = "/dev/shm/cuda.shm";

fn pipe(name: &str) -> PathBuf {
    let directory = env::var_os("CUDA_MPS_PIPE_DIRECTORY");
    PathBuf::from(directory.unwrap_or("/tmp/nvidia-mps".into())).join(name)
}

pub fn main() -> ExitCode {
    let arguments = Vec::from_iter(env::args().skip(1));
    let knows_users = hint::black_box(VERSION)[..3] >= b"570"[..];
    let result = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["-f"] => daemon::run(false),
        ["-f", "-M"] if knows_users => daemon::run(true),
        ["--server"] => loop {
            std::thread::park();
        },
        ["--client"] => client(),
        // Like the real one, it takes any other arguments for none.
        _ => front_end(),
    };
    result.map_or_else(
        |error| {
            println!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn front_end() -> io::Result<()> {
    let socket = UnixStream::connect(pipe("control_privileged"))
        .or_else(|_| UnixStream::connect(pipe("control")))
        .map_err(|_| io::Error::other("Cannot find MPS control daemon process"))?;
    io::copy(&mut io::stdin(), &mut &socket)?;
    socket.shutdown(std::net::Shutdown::Write)?;
    io::copy(&mut &socket, &mut io::stdout()).map(drop)
}

fn client() -> io::Result<()> {
    let Ok(socket) = UnixStream::connect(pipe("control")) else {
        println!("without MPS");
        return Ok(());
    };
    let own = |name| env::var(name).unwrap_or("none".into());
    writeln!(
        &socket,
        "client {} {}",
        fs::metadata("/proc/self")?.uid(),
        std::process::id()
    )?;
    let mut limits = String::new();
    BufReader::new(&socket).read_line(&mut limits)?;
    if limits.is_empty() || !Path::new(SHARED_MEMORY).exists() {
        return Err(io::Error::other(
            "error 805: cannot connect to the MPS server",
        ));
    }
    let [threads, memory] = [
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
    ]
    .map(own);
    println!("server: {}; client: {threads} {memory}", limits.trim_end());
    std::thread::spawn(move || {
        let _ = io::copy(&mut &socket, &mut io::sink());
        println!("error 806: the MPS server has ended");
        std::process::exit(1);
    });
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
