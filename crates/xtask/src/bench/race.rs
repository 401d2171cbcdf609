//! Times contenders in turns, so that a change in the machine's load falls on all alike.

use std::process::{Command, Stdio};
use std::time::Instant;

use gpukit_e2e::Outcome;

/// Rounds that only warm the caches.
const WARM_UP: usize = 2;

/// Each call gives the milliseconds of one run.
pub(super) type Contender<'a> = (String, Box<dyn Fn() -> f64 + 'a>);

/// In milliseconds.
#[derive(Debug, Clone)]
pub(super) struct Timing {
    pub(super) name: String,
    pub(super) median: f64,
    /// Half the width of the median's 95% confidence interval.
    pub(super) margin: f64,
    pub(super) p95: f64,
}

pub(super) fn contender<'a>(name: impl Into<String>, run: impl Fn() -> f64 + 'a) -> Contender<'a> {
    (name.into(), Box::new(run))
}

pub(super) fn race(rounds: usize, contenders: &[Contender<'_>]) -> Vec<Timing> {
    let mut samples = vec![Vec::new(); contenders.len()];
    let mut order: Vec<_> = (0..contenders.len()).collect();
    let mut seed = 195_usize;
    for round in 0..WARM_UP + rounds {
        // The kernel cleans up after one run during the next, so nobody keeps one predecessor.
        order.sort_by_cached_key(|_| {
            seed = seed.wrapping_mul(1_103_515_245).wrapping_add(12_345);
            (seed >> 16) & 0x7fff
        });
        for &index in &order {
            let time = contenders[index].1();
            samples[index].extend((round >= WARM_UP).then_some(time));
        }
    }
    let summary = |((name, _), mut times): (&Contender<'_>, Vec<f64>)| {
        times.sort_by(f64::total_cmp);
        // The runs below the true median are binomial, with a deviation of half the count's root.
        let (middle, ranks) = (rounds / 2, rounds.isqrt());
        let (low, high) = (
            middle.saturating_sub(ranks),
            (middle + ranks).min(rounds - 1),
        );
        Timing {
            name: name.clone(),
            median: times[middle],
            margin: (times[high] - times[low]) / 2.0,
            p95: times[rounds * 95 / 100],
        }
    };
    contenders.iter().zip(samples).map(summary).collect()
}

/// The milliseconds that a command takes. It must succeed.
pub(super) fn time(command: &mut Command) -> f64 {
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let start = Instant::now();
    let status = command.status();
    let elapsed = start.elapsed();
    let succeeded = status.is_ok_and(|status| status.success());
    if !succeeded {
        // Again, to show what it says.
        Outcome::of(command).ok();
    }
    assert!(succeeded, "{command:?} failed only while it was timed");
    elapsed.as_secs_f64() * 1000.0
}

/// Prints each timing beside those at the positions `bases`.
pub(super) fn report(title: &str, timings: &[Timing], bases: &[usize]) {
    let heads: String = bases
        .iter()
        .map(|&base| format!(" Against {} |", timings[base].name))
        .collect();
    println!(
        "\n### {title}\n\n| | Median, ms | 95th, ms |{heads}\n|---|---|---|{}",
        "---|".repeat(bases.len())
    );
    for Timing {
        name,
        median,
        margin,
        p95,
    } in timings
    {
        let against = |&base: &usize| {
            let base = timings[base].median;
            format!(" {:.2}× ({:+.1} ms) |", median / base, median - base)
        };
        println!(
            "| {name} | {median:.2} ± {margin:.2} | {p95:.2} |{}",
            bases.iter().map(against).collect::<String>()
        );
    }
}
