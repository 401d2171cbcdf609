//! Spaces requests, so that thousands of agents cannot overwhelm an API server that is struggling.

use std::time::{Duration, Instant};

use gpukit_model::Result;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// More writes than this in a row mean that another program keeps undoing them.
const FREE_WRITES: u32 = 20;
/// A row of writes ends after this long without one.
const QUIET: Duration = Duration::from_secs(120);

/// It is random, so that agents that failed together do not retry together.
pub(crate) fn backoff(failures: u32) -> Duration {
    let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(failures));
    pause.min(LONGEST_PAUSE).mul_f64(0.5 + fastrand::f64())
}

/// The writes of one kind.
#[derive(Default)]
pub struct Pace {
    /// When the next may be made, and how the last ended.
    last: Option<(Instant, Result<()>)>,
    writes: u32,
    failures: u32,
}

impl Pace {
    /// For a write that says something new, and so answers no other program. Failures still count.
    pub fn forget_writes(&mut self) {
        if self.failures == 0 {
            *self = Self::default();
        }
    }

    /// Makes the write if it is due. Otherwise the result is that of the last.
    pub async fn write(&mut self, write: impl Future<Output = Result<()>>) -> Result<()> {
        match &self.last {
            Some((due, result)) if Instant::now() < *due => return result.clone(),
            Some((due, _)) if due.elapsed() > QUIET => *self = Self::default(),
            _ => {}
        }
        let result = write.await;
        self.writes = self.writes.saturating_add(1);
        self.failures = result
            .as_ref()
            .map_or(self.failures.saturating_add(1), |()| 0);
        let pause = match self.failures.max(self.writes.saturating_sub(FREE_WRITES)) {
            0 => Duration::ZERO,
            steps => backoff(steps - 1),
        };
        self.last = Some((Instant::now() + pause, result.clone()));
        result
    }
}

#[cfg(test)]
mod tests {
    use gpukit_model::Problem;

    use super::*;

    #[tokio::test]
    async fn failures_and_endless_writes_are_spaced() {
        for (result, expected) in [(Ok(()), FREE_WRITES + 1), (Err(Problem::new("a", "b")), 1)] {
            let (mut pace, mut made) = (Pace::default(), 0);
            for _ in 0..100 {
                let write = async {
                    made += 1;
                    result.clone()
                };
                assert_eq!(pace.write(write).await, result);
            }
            assert_eq!(made, expected);
        }
        assert!((LONGEST_PAUSE / 2..=LONGEST_PAUSE * 3 / 2).contains(&backoff(u32::MAX)));
    }
}
