//! What a thread and a process need before they can serve sockets.

use std::io;

use tokio::runtime::{Builder, LocalOptions, LocalRuntime};

use super::resolve::MAX_LOOKUPS;

/// tokio's default of 61 asks for new events in the middle of a round of work, which costs system
/// calls and mixes the rounds' code in the processor's caches.
const TASKS_BETWEEN_POLLS: u32 = 512;

pub fn runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread()
        .enable_all()
        .event_interval(TASKS_BETWEEN_POLLS)
        .max_blocking_threads(MAX_LOOKUPS)
        .build_local(LocalOptions::default())
}

/// The usual soft limit of 1024 files is 500 requests. If it cannot be raised, it has to do.
pub fn allow_many_sockets() {
    let _ = rlimit::increase_nofile_limit(u64::MAX);
}
