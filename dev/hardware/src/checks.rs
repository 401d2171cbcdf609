//! The runs, each of which becomes one row of the table. A new one is an entry in [`ALL`].

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpukit_linux::{file, program};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::containers::{self, Route};
use crate::record::Record;
use crate::{Result, cuda};

type Check = fn(&mut Record) -> Result<String>;

pub(crate) const ALL: [(&str, Check); 12] = [
    ("Discovery", discovery),
    ("`gpukit cdi generate`", spec),
    ("`gpukit doctor --smoke`", doctor),
    ("`gpukit agent`", agent),
    ("A CUDA kernel, by the shim", |_| kernel(Route::Shim)),
    ("The same in the legacy mode", |_| kernel(Route::Legacy)),
    ("The same by the prestart hook", |_| kernel(Route::Hook)),
    ("The same from the CDI spec", |_| kernel(Route::Cdi)),
    ("The same by `nvidia-container-cli`", |_| kernel(Route::Cli)),
    ("`gpukit ps`", holders),
    ("`gpukit test --burn 10s`", test),
    ("A container's whole run", start_time),
];

pub(crate) const TIMEOUT: Duration = Duration::from_secs(180);
const ROUNDS: usize = 21;

fn gpukit(line: &str) -> Result<String> {
    let output = program::run(Command::new("gpukit").args(line.split(' ')), TIMEOUT)?;
    Ok(file::decode(&output).into_owned())
}

/// The output of a command whose status tells of the GPUs, and not of its own failure.
fn findings(line: &str) -> Result<(String, Value)> {
    let output = program::output(Command::new("gpukit").args(line.split(' ')), TIMEOUT)?;
    let text = file::decode(&output.stdout).into_owned();
    let value =
        serde_json::from_str(&text).map_err(|_| file::decode(&output.stderr).into_owned())?;
    Ok((text, value))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("unknown")
}

fn discovery(record: &mut Record) -> Result<String> {
    let answer = gpukit("info --json")?;
    record.add("inventory.json", &answer)?;
    let info: Value = serde_json::from_str(&answer)?;
    let (driver, gpus) = (&info["driver"], &info["gpus"]);
    Ok(format!(
        "{} × {}, driver {} in {}, Linux {}",
        items(gpus).count(),
        text(&gpus[0]["name"]),
        text(&driver["version"]),
        text(&driver["root"]),
        rustix::system::uname().release().to_string_lossy()
    ))
}

fn spec(record: &mut Record) -> Result<String> {
    const SPEC: &str = "/var/run/cdi/nvidia.yaml";
    gpukit(&format!("cdi generate --output={SPEC}"))?;
    record.add("nvidia.yaml", &std::fs::read_to_string(SPEC)?)?;
    Ok(format!(
        "{} device names",
        gpukit("cdi list")?.lines().count()
    ))
}

fn doctor(record: &mut Record) -> Result<String> {
    let (answer, report) = findings("doctor --smoke --json")?;
    record.add("doctor.json", &answer)?;
    let with = |status: &str| {
        let checks = items(&report["checks"]).filter(|check| check["status"] == status);
        let checks =
            checks.map(|check| format!("{}: {}", text(&check["name"]), text(&check["detail"])));
        Vec::from_iter(checks).join("; ")
    };
    match (with("fail"), with("warn")) {
        (failures, _) if !failures.is_empty() => Err(failures.into()),
        (_, warnings) if warnings.is_empty() => Ok("No warning or failure".to_owned()),
        (_, warnings) => Ok(format!("No failure. It warns: {warnings}")),
    }
}

fn agent(record: &mut Record) -> Result<String> {
    let mut agent = Command::new("gpukit")
        .arg("agent")
        .stderr(Stdio::null())
        .spawn()?;
    let asked = ask_agent(record);
    kill_process(Pid::from_child(&agent), Signal::TERM)?;
    match agent.wait()? {
        status if status.success() => asked,
        status => asked.and(Err(format!("it ended with {status}").into())),
    }
}

fn ask_agent(record: &mut Record) -> Result<String> {
    let deadline = Instant::now() + TIMEOUT;
    while let Err(error) = gpukit("raw --uri /readyz") {
        if Instant::now() > deadline {
            return Err(error);
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    let (answer, health) = findings("health --json")?;
    record.add("health.json", &answer)?;
    let metrics = record.add("metrics.txt", &gpukit("raw --uri /metrics")?)?;
    let devices = || items(&health["devices"]);
    Ok(format!(
        "Ready, with {} of {} devices healthy and {} metrics",
        devices()
            .filter(|device| device["state"] == "healthy")
            .count(),
        devices().count(),
        metrics
            .lines()
            .filter(|line| line.starts_with("# TYPE"))
            .count()
    ))
}

/// The index of the first device that can run a workload.
fn first_device() -> Result<String> {
    let info: Value = serde_json::from_str(&gpukit("info --json")?)?;
    let usable = |gpu: &Value| match items(&gpu["mig_devices"]).next() {
        Some(mig) => Some(format!("{}:{}", gpu["index"], mig["index"])),
        None => (gpu["mig_enabled"] != true).then(|| gpu["index"].to_string()),
    };
    Ok(items(&info["gpus"])
        .find_map(usable)
        .ok_or("no GPU can run a workload")?)
}

fn kernel(route: Route) -> Result<String> {
    let output = containers::run(route, &first_device()?, "--kernel")?;
    let said = [output.stdout, output.stderr].concat();
    let said = file::decode(&said).trim().to_owned();
    match output.status.code() {
        Some(0) => Ok(said),
        Some(code) if code == i32::from(cuda::NO_GPU) => Ok(format!("Could not run: {said}")),
        _ => Err(said.into()),
    }
}

/// Whether the pids that NVML reports lead to the container that runs a kernel.
fn holders(record: &mut Record) -> Result<String> {
    let device = first_device()?;
    let run =
        move || containers::run(Route::Shim, &device, "--linger").map_err(|why| why.to_string());
    let (container, mut seen) = (std::thread::spawn(run), None);
    while !container.is_finished() {
        let (answer, report) = findings("ps --json")?;
        let holder = (items(&report["gpus"]).flat_map(|gpu| items(&gpu["holders"])))
            .find(|holder| text(&holder["container_id"]).starts_with("gpukit-hardware"));
        if let Some(holder) = holder.cloned() {
            let has_process = items(&holder["pids"]).next().is_some();
            if has_process || !matches!(seen, Some((_, _, true))) {
                seen = Some((answer, holder, has_process));
            }
        }
    }
    let output = container.join().map_err(|_| "the thread has panicked")??;
    let (answer, holder, has_process) = seen.ok_or("it does not show the container")?;
    record.add("ps.json", &answer)?;
    match (has_process, output.status.success()) {
        (true, _) => Ok(format!(
            "Shows the container's process, with {} MiB",
            holder["memory_mib"]
        )),
        (false, true) => Err("it shows the container, but not its process".into()),
        (false, false) => Ok("Shows the container, whose kernel could not run".into()),
    }
}

fn test(record: &mut Record) -> Result<String> {
    let (answer, report) = findings("test --burn 10s --json")?;
    record.add("test.json", &answer)?;
    let checks = || items(&report["gpus"]).flat_map(|gpu| items(&gpu["checks"]));
    let describe = |check: &Value| format!("{}: {}", text(&check["name"]), text(&check["detail"]));
    match checks()
        .find(|check| check["status"] == "fail")
        .map(describe)
    {
        Some(failure) if failure.contains("libcuda has no cuInit") => {
            Ok(format!("Could not run: {failure}"))
        }
        Some(failure) => Err(failure.into()),
        None => Ok(Vec::from_iter(items(&report["gpus"][0]["checks"]).map(describe)).join("; ")),
    }
}

fn start_time(_: &mut Record) -> Result<String> {
    let (device, mut times) = (first_device()?, [Vec::new(), Vec::new()]);
    for _ in 0..ROUNDS {
        for (route, times) in [Route::None, Route::Shim].into_iter().zip(&mut times) {
            let start = Instant::now();
            let output = containers::run(route, &device, "--nothing")?;
            times.push(start.elapsed());
            if !output.status.success() {
                return Err(file::decode(&output.stderr).into());
            }
        }
    }
    let [without, with] = times.map(|mut times| {
        times.sort();
        times[ROUNDS / 2].as_millis()
    });
    Ok(format!(
        "{with} ms with a GPU by the shim, and {without} ms under runc alone with none (medians of {ROUNDS})"
    ))
}
