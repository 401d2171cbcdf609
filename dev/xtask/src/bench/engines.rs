//! What a CDI device adds to a container under an engine.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpukit_e2e::{Engine, Outcome, write};
use gpukit_sim::must;

use super::race::{contender, report, take_turns, timings};
use super::stage::{Gets, Stage, Toolkit};

const SPEC: &str = "/etc/cdi/nvidia.yaml";
const FLAGS: [&str; 2] = ["--device", "nvidia.com/gpu=0"];
/// Both engines go on cleaning up after their client has ended. That is not the next one's cost.
const CLEAN_UP: Duration = Duration::from_millis(40);

/// Milliseconds from the launch of the engine's client.
struct Run {
    to_first_output: f64,
    to_client_exit: f64,
}

/// The floor here is our spec without its hook. Only the contender's own spec is on disk, so that
/// it pays for being parsed.
pub(super) fn report_all(rounds: usize, stage: &Stage, toolkits: &[Toolkit]) {
    // An agent that was measured earlier left its spec here, which would override theirs.
    let _ = std::fs::remove_dir_all("/var/run/cdi");
    let spec = |toolkit: &Toolkit, flags: &[&str]| Outcome::of(toolkit.generate().args(flags)).ok();
    let floor = spec(&toolkits[0], &["--disable-hook=all"]);
    let mut specs = vec![("the floor", floor, Gets::Devices)];
    specs.extend((toolkits.iter()).map(|toolkit| (toolkit.name, spec(toolkit, &[]), Gets::Driver)));

    let script = &format!("echo started; {}", Gets::SCRIPT);
    for engine in [Engine::Containerd, Engine::Podman] {
        let image = &engine.start().load(&stage.image, &[]);
        let mut contenders = Vec::new();
        for (name, spec, gets) in &specs {
            contenders.push(contender(*name, move || {
                write(SPEC, spec);
                let script = ["/bin/sh", "-c", script, "/"];
                let attempt = || {
                    std::thread::sleep(CLEAN_UP);
                    time_run(engine.run_command(&FLAGS, image, &script), *gets)
                };
                let run = attempt().or_else(attempt);
                must("a timed run", run.ok_or("its output was cut short twice"))
            }));
        }
        let runs = take_turns(rounds, &contenders);
        report(
            &format!("`run --device` under {engine:?}, to the container's first output"),
            &timings(&runs, |run| run.to_first_output),
            &[0],
        );
        report(
            "The same runs, until the client has removed the container",
            &timings(&runs, |run| run.to_client_exit),
            &[0],
        );
    }
    let _ = std::fs::remove_file(SPEC);
}

/// `None` if the end of the output is missing: once in thousands of runs, `ctr` ends without it.
fn time_run(mut client: Command, gets: Gets) -> Option<Run> {
    client.stdin(Stdio::null()).stdout(Stdio::piped());
    let start = Instant::now();
    let elapsed = || start.elapsed().as_secs_f64() * 1000.0;
    let mut run = || {
        let mut child = client.spawn()?;
        let stdout = child.stdout.take().ok_or(std::io::ErrorKind::BrokenPipe)?;
        let mut stdout = BufReader::new(stdout);
        let mut printed = String::new();
        stdout.read_line(&mut printed)?;
        let to_first_output = elapsed();
        let status = child.wait()?;
        let to_client_exit = elapsed();
        stdout.read_line(&mut printed)?;
        assert!(status.success(), "{client:?} failed");
        if printed.lines().count() < 2 {
            eprintln!("{client:?} printed only {printed:?}, so that run does not count");
            return Ok(None);
        }
        assert_eq!(printed, format!("started\n{gets:?}\n"));
        std::io::Result::Ok(Some(Run {
            to_first_output,
            to_client_exit,
        }))
    };
    must("the engine's client", run())
}

#[cfg(test)]
mod tests {
    use super::{Command, Gets, time_run};

    fn printing(text: &str) -> Command {
        let mut client = Command::new("printf");
        client.arg(text);
        client
    }

    #[test]
    fn only_a_run_with_all_its_output_counts() {
        assert!(time_run(printing("started\nDriver\n"), Gets::Driver).is_some());
        assert!(time_run(printing("started\n"), Gets::Driver).is_none());
        assert!(time_run(printing(""), Gets::Driver).is_none());
    }

    #[test]
    #[should_panic(expected = "Devices")]
    fn a_container_without_its_driver_ends_the_benchmark() {
        time_run(printing("started\nDevices\n"), Gets::Driver);
    }
}
