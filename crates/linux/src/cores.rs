//! Threads on the cores that this process may use but is not running on.

use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, OnceLock};
use std::thread;

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};

/// The standard library's count also reads the cgroup's files, which takes too long.
pub fn others() -> CpuSet {
    let mut cores = sched_getaffinity(None).unwrap_or_default();
    let own = sched_getcpu();
    if own < CpuSet::MAX_CPU {
        cores.unset(own);
    }
    cores
}

/// Starts a thread if it can, and does not wait for it.
///
/// The kernel often queues a new thread behind its parent, and gives it an idle core only some
/// milliseconds later. If it refuses `cores`, the thread runs anywhere.
pub fn spawn_on(cores: &CpuSet, work: impl FnOnce() + Send + 'static) {
    // Given a thread that has ended, glibc would move the caller.
    let placed = Arc::new(OnceLock::new());
    let may_end = placed.clone();
    let run = move || {
        work();
        may_end.wait();
    };
    let Ok(thread) = thread::Builder::new().spawn(run) else {
        return;
    };
    #[expect(unsafe_code)]
    // SAFETY: the thread is neither joined nor detached, and `CpuSet` is a transparent `cpu_set_t`.
    unsafe {
        let mask = std::ptr::from_ref(cores).cast();
        libc::pthread_setaffinity_np(thread.as_pthread_t(), size_of_val(cores), mask);
    }
    placed.get_or_init(|| ());
}
