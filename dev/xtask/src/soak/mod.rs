//! `cargo xtask soak`. docs/reliability.md has the method and the results.

mod changes;
mod leaks;
mod starts;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use gpukit_e2e::{Image, Sandbox, in_sandbox};

use crate::{Result, enter};
use changes::{Change, State, World};
use leaks::{Agent, Usage};
use starts::{Seen, Start};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many containers to start
    #[arg(long, default_value_t = 2000)]
    starts: usize,
    /// Chooses the changes and the containers, though not how they interleave
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// So many start while each change is made, and as many again after it.
const AT_ONCE: usize = 4;
/// A change falls at any point up to this far into the starts.
const LONGEST_DELAY_MS: u64 = 150;

struct Soak {
    world: World,
    image: Image,
    rng: Rng,
    /// How often each thing has happened.
    counts: BTreeMap<String, usize>,
    started: usize,
    faults: usize,
}

impl Soak {
    fn count(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    fn fault(&mut self, what: &str) {
        println!("FAULT after {} starts: {what}", self.started);
        self.faults += 1;
    }

    /// Starts some containers at once, and makes `change` meanwhile.
    fn crowd(&mut self, change: Option<Change>) {
        let before = self.world.state();
        let starts = [(); AT_ONCE].map(|()| Start::choose(&mut self.rng));
        let (image, world, rng) = (&self.image, &mut self.world, &mut self.rng);
        let results = thread::scope(|scope| {
            let threads = (starts.each_ref()).map(|start| scope.spawn(|| start.run(image)));
            if let Some(change) = change {
                thread::sleep(Duration::from_millis(rng.u64(..LONGEST_DELAY_MS)));
                world.make(change, rng);
            }
            threads.map(|thread| thread.join())
        });
        let after = self.world.state();
        for (start, seen) in starts.iter().zip(results) {
            self.started += 1;
            match seen {
                Ok(seen) => self.judge(start, &seen, change, [&before, &after]),
                Err(_) => self.fault(&format!("{start:?} failed the check above")),
            }
        }
    }

    fn judge(&mut self, start: &Start, seen: &Seen, change: Option<Change>, states: [&State; 2]) {
        let when = change.map_or("after", |_| "during");
        self.count(format!("{}, {when} a change", start.summary(seen)));
        if let Err(why) = start.judge(seen, states, change.is_some_and(Change::is_the_drivers)) {
            let [before, after] = states;
            let earlier = change.map(|change| format!("\n  during {change:?} from {before}"));
            let earlier = earlier.unwrap_or_default();
            self.fault(&format!(
                "{why}\n  {start:?}\n  {seen:?}{earlier}\n  with {after}"
            ));
        }
    }

    fn round(&mut self, change: Change) {
        self.count(format!("Change: {change:?}"));
        self.crowd(Some(change));
        self.crowd(None);
    }

    /// Goes on until so many containers have been started, and brings the node to rest.
    fn go_on(&mut self, starts: usize) {
        while self.started < starts {
            let change = Change::choose(&self.world.state(), &mut self.rng);
            self.round(change);
        }
        self.world.rest();
    }
}

fn soak(options: &Options) -> Result {
    let began = Instant::now();
    let mut soak = Soak {
        world: World::new(),
        image: Image::debian(),
        rng: Rng::with_seed(options.seed),
        counts: BTreeMap::new(),
        started: 0,
        faults: 0,
    };
    let mut agent = Agent::start()?;
    // What is made once and then kept is no leak, nor is the filling of the agent's list of events.
    // So each change comes once, and half the starts, before the first count.
    for change in Change::ALL {
        soak.round(change);
    }
    soak.go_on(options.starts / 2);
    let (first, measured_at) = (Usage::at_rest(&mut agent)?, soak.started);
    soak.go_on(options.starts);
    let last = Usage::at_rest(&mut agent)?;
    for leak in last.leaks_since(&first) {
        soak.fault(&leak);
    }

    for (what, count) in &soak.counts {
        println!("{count:6}  {what}");
    }
    println!("After {measured_at} starts: {first}");
    println!("After {} starts: {last}", soak.started);
    let (seed, seconds) = (options.seed, began.elapsed().as_secs());
    println!("Seed {seed}, {seconds} s, {} faults", soak.faults);
    if soak.faults > 0 {
        return Err("the soak found faults".into());
    }
    Ok(())
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    if in_sandbox() {
        soak(options).map(|()| ExitCode::SUCCESS)
    } else {
        enter(&Sandbox::plain())
    }
}
