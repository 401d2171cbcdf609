//! Threads on the cores that this process may use but is not running on.

use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};

use crate::file::{self, KIB};

const ISOLATED: &str = "/sys/devices/system/cpu/isolated";

/// The standard library's count also reads the cgroup's files, which takes too long.
pub fn count_others() -> usize {
    sched_getaffinity(None).map_or(0, |cores| cores.count() as usize - 1)
}

/// Starts `count` threads if it can, and does not wait for them.
pub fn spawn_elsewhere(count: usize, work: impl FnOnce() + Clone + Send + 'static) {
    let moves = moves();
    // Asked to move a thread that has ended, glibc would move the caller.
    let are_moved = Arc::new(OnceLock::new());
    for work in std::iter::repeat_n(work, count) {
        let may_end = are_moved.clone();
        let run = move || {
            work();
            may_end.wait();
        };
        if let Ok(thread) = thread::Builder::new().spawn(run) {
            (moves.iter().flatten()).for_each(|cores| confine(&thread, cores));
        }
    }
    are_moved.get_or_init(|| ());
}

/// The kernel often queues a new thread behind its parent, and gives it an idle core only some
/// milliseconds later. The first set moves it away. The second leaves it where it is, but free to
/// leave a core that proves busy.
fn moves() -> Option<[CpuSet; 2]> {
    // It could land behind a real-time task there, and nothing would move it back.
    let isolated = file::read_utf8(ISOLATED, 64 * KIB).ok()?;
    let own = sched_getcpu();
    if !isolated.trim().is_empty() || own >= CpuSet::MAX_CPU {
        return None;
    }
    let all = sched_getaffinity(None).ok()?;
    let mut others = all;
    others.unset(own);
    Some([others, all])
}

fn confine(thread: &JoinHandle<()>, cores: &CpuSet) {
    #[expect(unsafe_code)]
    // SAFETY: the thread is neither joined nor detached, and `CpuSet` is a transparent `cpu_set_t`.
    unsafe {
        let mask = std::ptr::from_ref(cores).cast();
        libc::pthread_setaffinity_np(thread.as_pthread_t(), size_of_val(cores), mask);
    }
}
