//! `gpukit ps`, a scrape, the agent and the record of a grant, with many containers running.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpukit_e2e::{
    Bundle, GpuProcess, Image, Outcome, Simulation, Value, eventually, read, run, sh,
};
use gpukit_grant::Holding;
use gpukit_grant::claim::{Owner, Start};
use gpukit_node::gpu_nodes::GpuNodes;
use gpukit_node::grants::{Record, Scope};

use super::race::{contender, race, report, time};
use super::resources::resident_megabytes;

const ADDRESS: &str = "127.0.0.1:9400";
/// The agent's default, and a usual one for Prometheus.
const INTERVAL: Duration = Duration::from_secs(15);
const SCRAPES: u32 = 6;

pub(super) fn report_all(rounds: usize, node: &mut Simulation) {
    let bundles =
        Vec::from_iter((0..8).map(|gpu| Bundle::new(&Image::debian()).gpus(&gpu.to_string())));
    let mut running = 0;
    for count in [100, 1000] {
        let started =
            Vec::from_iter((running..count).map(|number| start(&bundles[number % 8], number)));
        node.change(|node| {
            for (number, pid) in (running..).zip(started) {
                node.gpus[number % 8]
                    .processes
                    .push(GpuProcess::new(pid, 100, 1));
            }
        });
        running = count;
        measure(rounds, count);
    }
    sh("runc list -q | xargs -r -P16 -n1 runc delete --force").ok();
}

/// Returns its pid.
fn start(bundle: &Bundle, number: usize) -> u32 {
    bundle.save(&["/bin/sleep", "3600"]);
    let mut command = bundle.command();
    command.args(["run", "--detach", "--pid-file=/run/holder.pid", "--bundle"]);
    Outcome::of(
        command
            .arg(bundle.directory())
            .arg(format!("holder-{number}")),
    )
    .ok();
    read("/run/holder.pid").parse().unwrap_or_default()
}

fn scrape() -> Option<String> {
    let (mut stream, mut reply) = (TcpStream::connect(ADDRESS).ok()?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").ok()?;
    stream.read_to_string(&mut reply).ok().map(|_| reply)
}

fn measure(rounds: usize, count: usize) {
    let gpus = run("gpukit", &["ps", "--json"]).json()["gpus"].take();
    let holders = gpus
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|gpu| gpu["holders"].as_array());
    assert_eq!(
        holders
            .flatten()
            .filter(|holder: &&Value| holder["memory_mib"] == 100)
            .count(),
        count
    );
    let mut agent = Command::new("gpukit");
    agent
        .args(["agent", "--metrics-address", ADDRESS])
        .stderr(Stdio::null());
    let Ok(mut agent) = agent.spawn() else { return };
    let is_whole = |text: Option<String>| {
        text.is_some_and(|text| text.matches("} 104857600\n").count() == count)
    };
    eventually("every container has its series", || is_whole(scrape()));

    let pids = sh(&format!("echo {0} $(pgrep -P {0})", agent.id())).ok();
    let (before, since) = (cpu_time(&pids), Instant::now());
    for _ in 0..SCRAPES {
        sleep(INTERVAL);
        assert!(is_whole(scrape()));
    }
    let share = (cpu_time(&pids) - before).div_duration_f64(since.elapsed());

    let timed_scrape = || {
        let start = Instant::now();
        let text = scrape();
        let elapsed = start.elapsed();
        assert!(is_whole(text));
        elapsed.as_secs_f64() * 1000.0
    };
    let contenders = [
        contender("gpukit ps", || time(Command::new("gpukit").arg("ps"))),
        contender("a scrape", timed_scrape),
        contender("recording a grant", time_record),
    ];
    report(
        &format!("With {count} GPU containers"),
        &race(rounds, &contenders),
        &[],
    );
    let megabytes = resident_megabytes(&pids);
    println!(
        "\nThe agent and its child: {megabytes:.1} MB, {:.2}% of a core",
        100.0 * share
    );
    let _ = agent.kill().and_then(|()| agent.wait());
}

/// Of all their threads, also those that have ended.
fn cpu_time(pids: &str) -> Duration {
    let ticks = |pid| {
        let stat = read(format!("/proc/{pid}/stat"));
        let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
        fields
            .skip(11)
            .take(2)
            .filter_map(|field| field.parse::<u64>().ok())
            .sum::<u64>()
    };
    Duration::from_millis(10 * pids.split(' ').map(ticks).sum::<u64>())
}

/// A start's noise is many times this, so the hook's own function is timed.
fn time_record() -> f64 {
    let Ok(mut process) = Command::new("sleep").arg("60").spawn() else {
        return f64::NAN;
    };
    let nodes = GpuNodes {
        gpus: [255].into(),
        ..GpuNodes::default()
    };
    let holding = Holding {
        record: Record::new(Scope::Named, nodes, None),
        is_claimed: false,
    };
    let start = Instant::now();
    let recorded = Start::new(Owner::Pid(process.id()), None).record(Some(&holding));
    let elapsed = start.elapsed();
    let _ = process.kill().and_then(|()| process.wait());
    assert_eq!(recorded, Ok(()));
    elapsed.as_secs_f64() * 1000.0
}
