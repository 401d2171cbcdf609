//! Times contenders in turns, so that a change in the machine's load falls on all alike.

use std::process::{Command, Stdio};
use std::time::Instant;

use gpukit_e2e::Outcome;

/// Rounds that only warm the caches.
const WARM_UP: usize = 2;

/// Each call gives the milliseconds of one run.
pub(super) type Contender<'a, T = f64> = (String, Box<dyn Fn() -> T + 'a>);

/// In milliseconds.
#[derive(Debug, Clone)]
pub(super) struct Timing {
    pub(super) name: String,
    pub(super) median: f64,
    pub(super) p95: f64,
    by_round: Vec<f64>,
}

pub(super) fn contender<'a, T>(
    name: impl Into<String>,
    run: impl Fn() -> T + 'a,
) -> Contender<'a, T> {
    (name.into(), Box::new(run))
}

pub(super) fn race(rounds: usize, contenders: &[Contender<'_>]) -> Vec<Timing> {
    timings(&take_turns(rounds, contenders), |time| *time)
}

/// Each contender's name, and its result in each round.
pub(super) fn take_turns<'a, T>(
    rounds: usize,
    contenders: &'a [Contender<'_, T>],
) -> Vec<(&'a str, Vec<T>)> {
    let mut results: Vec<_> = (contenders.iter())
        .map(|(name, _)| (name.as_str(), Vec::new()))
        .collect();
    let mut order: Vec<_> = (0..contenders.len()).collect();
    let mut seed = 195_usize;
    for round in 0..WARM_UP + rounds {
        // The kernel cleans up after one run during the next, so nobody keeps one predecessor.
        order.sort_by_cached_key(|_| {
            seed = seed.wrapping_mul(1_103_515_245).wrapping_add(12_345);
            (seed >> 16) & 0x7fff
        });
        for &index in &order {
            let result = contenders[index].1();
            results[index]
                .1
                .extend((round >= WARM_UP).then_some(result));
        }
    }
    results
}

/// Sums up the time that `pick` takes from each result.
pub(super) fn timings<T>(results: &[(&str, Vec<T>)], pick: fn(&T) -> f64) -> Vec<Timing> {
    let summary = |(name, results): &(&str, Vec<T>)| {
        let by_round: Vec<_> = results.iter().map(pick).collect();
        let times = sorted(by_round.iter().copied());
        Timing {
            name: (*name).to_owned(),
            median: times[times.len() / 2],
            p95: times[times.len() * 95 / 100],
            by_round,
        }
    };
    results.iter().map(summary).collect()
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

/// The median of the rounds' differences, and half the width of its 95% confidence interval.
fn difference(times: &[f64], bases: &[f64]) -> (f64, f64) {
    let values = sorted(times.iter().zip(bases).map(|(time, base)| time - base));
    // The count below the true median is binomial, with a deviation of half the root of all.
    let (middle, ranks) = (values.len() / 2, values.len().isqrt() + 1);
    let low = values[middle.saturating_sub(ranks)];
    let high = values[(middle + ranks).min(values.len() - 1)];
    (values[middle], (high - low) / 2.0)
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
    for timing in timings {
        let against = |&base: &usize| {
            let base = &timings[base];
            let (more, margin) = difference(&timing.by_round, &base.by_round);
            format!(
                " {:.3}× ({more:+.2} ± {margin:.2} ms) |",
                timing.median / base.median
            )
        };
        let against: String = bases.iter().map(against).collect();
        let Timing {
            name, median, p95, ..
        } = timing;
        println!("| {name} | {median:.2} | {p95:.2} |{against}");
    }
}

#[cfg(test)]
mod tests {
    use super::difference;

    #[test]
    fn a_load_that_falls_on_both_widens_no_margin() {
        let load: Vec<_> = (0..100).map(|round| f64::from(round * 37 % 100)).collect();
        let slower: Vec<_> = load.iter().map(|time| time + 5.0).collect();
        assert_eq!(difference(&slower, &load), (5.0, 0.0));
        assert_eq!(difference(&load, &[0.0; 100]), (50.0, 11.0));
        assert_eq!(difference(&[3.0], &[1.0]), (2.0, 0.0));
    }
}
