//! `cargo xtask bench`. docs/performance.md has the method and the results.

mod chart;
mod cluster;
mod dra;
mod engines;
mod holders;
mod race;
mod resources;
mod scale;
mod stage;
mod starts;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::{Args, ValueEnum};
use gpukit_e2e::{
    Node, PROGRAMS_VARIABLE, Part, Sandbox, in_sandbox, install_product, repository, sh, write,
};

use crate::steps::{build_release, built};
use crate::{Result, enter};
use stage::{Stage, Toolkit};

#[derive(Args)]
pub(crate) struct Options {
    /// Also measure the NVIDIA toolkit whose programs are in this directory
    #[arg(long, value_name = "DIR")]
    peer: Option<PathBuf>,
    /// Measure this static runtime, such as the one that `dist` built [default: build one]
    #[arg(long, value_name = "FILE")]
    static_runtime: Option<PathBuf>,
    /// How often each contender runs
    #[arg(long, default_value = "60", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Make only these measurements
    #[arg(long, value_delimiter = ',')]
    only: Vec<Measure>,
    /// Draw the times of GPU `create` into this SVG file, in the repository or in /tmp
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Measure {
    Create,
    Ordinary,
    Generate,
    Resources,
    Idle,
    Scale,
    Engines,
    Holders,
    /// The chart on a real cluster, in a sandbox of its own. It is made only if named, and alone
    Cluster,
    /// The DRA driver, likewise
    Dra,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let on_cluster: Option<fn()> = match options.only[..] {
        [Measure::Cluster, ..] => Some(cluster::report),
        [Measure::Dra, ..] => Some(dra::report),
        _ => None,
    };
    if in_sandbox() {
        match on_cluster {
            Some(report) => report(),
            None => measure(options),
        }
        return Ok(ExitCode::SUCCESS);
    }
    if std::env::var_os(PROGRAMS_VARIABLE).is_none() {
        build_release()?;
        let mut again = Command::new(std::env::current_exe()?);
        again
            .args(std::env::args_os().skip(1))
            .env(PROGRAMS_VARIABLE, built("release"));
        return Ok(if again.status()?.success() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        });
    }
    if on_cluster.is_some() {
        return enter(&Sandbox::plain().kubernetes(Part::Forky));
    }
    enter(
        &Sandbox::plain()
            .needs(Part::Driver)
            .needs(Part::Tools)
            .runc(Part::Bookworm)
            .suite(Part::Forky)
            .podman(),
    )
}

fn measure(options: &Options) {
    let wanted = |measure| options.only.is_empty() || options.only.contains(&measure);
    let rounds = options.rounds.into();
    // With it on, NVIDIA's hook fails on the container's /proc, which lacks the simulated files.
    let node = Node::default().with(|node| node.modify_device_files = false);
    let mut node = node.with_real_driver(Part::Driver.directory()).install();
    install_product("/usr/bin");
    let mut toolkits = vec![Toolkit::new("gpukit", "/usr/bin")];
    let named = options.static_runtime.as_ref();
    let static_shim = named.map_or(built("static").join("gpukit-runtime"), |file| {
        repository().join(file)
    });
    if named.is_some() || static_shim.exists() {
        install_product("/opt/static");
        sh(&format!(
            "cp '{}' /opt/static/gpukit-runtime",
            static_shim.display()
        ))
        .ok();
        toolkits.push(Toolkit::new("gpukit, static", "/opt/static"));
    }
    toolkits.extend(
        options
            .peer
            .iter()
            .map(|directory| Toolkit::new("peer", directory)),
    );
    let (ours, peer) = (&toolkits[0], options.peer.as_ref().and(toolkits.last()));
    let one_of_each: Vec<_> = [ours].into_iter().chain(peer).collect();
    let stage = Stage::new(500);
    println!(
        "\n8 simulated GPUs, driver {}, {}, {rounds} rounds",
        node.driver.version,
        stage::runc_version()
    );

    if wanted(Measure::Create) {
        let timings = starts::gpu_create(rounds, &stage, &toolkits);
        options
            .chart
            .iter()
            .for_each(|file| write(repository().join(file), chart::svg(&timings)));
    }
    if wanted(Measure::Ordinary) {
        starts::ordinary_create(rounds, &stage, &toolkits);
    }
    if wanted(Measure::Generate) {
        starts::cdi_generate(rounds, &one_of_each);
    }
    if wanted(Measure::Resources) {
        resources::report(&mut node, &stage, &toolkits);
    }
    if wanted(Measure::Idle) {
        resources::idle_plugins(peer);
    }
    if wanted(Measure::Scale) {
        scale::report_all(rounds, &mut node, &stage, ours);
    }
    if wanted(Measure::Engines) {
        engines::report_all(rounds, &stage, &toolkits);
    }
    if wanted(Measure::Holders) {
        holders::report_all(rounds, &mut node);
    }
}
