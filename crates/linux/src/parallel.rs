//! Spreads many small system calls over a few threads, for a process that lives for milliseconds.

use std::sync::Mutex;
use std::thread;

use rustix::thread::sched_getaffinity;

/// More would only contend for the kernel's locks.
const MAX_THREADS: usize = 4;
/// Starting a thread costs about as much as a few dozen calls.
const ITEMS_PER_THREAD: usize = 128;
/// Small, so that nobody waits long for a thread that started late.
const BATCH: usize = 16;

/// Runs `work` once on each item. Where no thread can be started, the caller's does it all.
pub fn for_each<T: Send>(items: &mut [T], work: impl Fn(&mut T) + Sync) {
    let wanted = (items.len() / ITEMS_PER_THREAD).min(MAX_THREADS);
    let batches = Mutex::new(items.chunks_mut(BATCH));
    let next = || batches.lock().ok()?.next();
    let drain = || std::iter::from_fn(next).flatten().for_each(&work);
    thread::scope(|scope| {
        if wanted > 1 {
            for _ in 1..wanted.min(cores()) {
                let _ = thread::Builder::new().spawn_scoped(scope, drain);
            }
        }
        drain();
    });
}

/// The standard library's count also reads the cgroup's files, which takes longer than it saves.
fn cores() -> usize {
    sched_getaffinity(None).map_or(1, |set| set.count() as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_is_worked_on_once() {
        for length in [0, 1, BATCH + 1, 2 * ITEMS_PER_THREAD, 10_001] {
            let mut items = vec![0; length];
            for_each(&mut items, |item| *item += 1);
            assert_eq!(items, vec![1; length]);
        }
    }
}
