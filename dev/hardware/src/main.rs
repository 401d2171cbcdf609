//! The program in the archive of `cargo xtask hardware`. It asks the GPUs and computes on one, and
//! changes none of their settings.

mod checks;
mod containers;
mod cuda;
mod isolation;
mod record;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use self::record::Record;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "Usage, as root: gpukit-hardware [DIRECTORY]
Tries gpukit on this machine's GPUs, prints a table, and fills DIRECTORY (default: ./gpukit-record).";
/// Long enough for `gpukit ps` to see a process that has its CUDA context.
const LINGER: Duration = Duration::from_secs(3);

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let done = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        // The program calls itself with these five.
        ["--inside", directory] => run(directory.as_ref()),
        ["--kernel"] => return cuda::main(),
        ["--linger"] => {
            let status = cuda::main();
            std::thread::sleep(LINGER);
            return status;
        }
        ["--nothing"] => Ok(()),
        ["--configure", device, rootfs] => containers::configure(device, rootfs),
        [] => isolation::enter("gpukit-record".as_ref()),
        [directory] if !directory.starts_with('-') => isolation::enter(directory.as_ref()),
        _ => Err(USAGE.into()),
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run(directory: &Path) -> Result {
    let programs = PathBuf::from(std::env::current_exe()?.parent().ok_or("no directory")?);
    let mut record = Record::new(directory)?;
    isolation::hide_the_machines_set_up(&programs)?;
    let (mut table, mut failures) = ("| Run | Result |\n|---|---|\n".to_owned(), 0);
    for (name, check) in checks::ALL {
        eprintln!("{name}...");
        let result = check(&mut record).unwrap_or_else(|error| {
            failures += 1;
            format!("**Failed:** {error}")
        });
        table += &format!("| {name} | {} |\n", result.replace(['\n', '|'], " "));
    }
    record.machine()?;
    print!("{}", record.add("table.md", &table)?);
    eprintln!("The record is in {}.", directory.display());
    match failures {
        0 => Ok(()),
        _ => Err(format!("{failures} of the runs failed").into()),
    }
}
