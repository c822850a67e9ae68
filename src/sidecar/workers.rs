//! The threads that serve requests. A connection stays on one, so the data path takes no locks
//! between tasks and wakes no other thread.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::sleep;

use crate::net::{Dialer, runtime, spawn_owned};
use crate::telemetry::{Gauge, METRICS};
use crate::upstream::Pools;

const TIDY_EVERY: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

pub struct Workers {
    /// Each job is a listener or a connection, so their caps bound these queues.
    queues: Vec<UnboundedSender<Job>>,
    turn: AtomicUsize,
}

impl Workers {
    /// The worker that accepts connections, and deals them out.
    pub const FIRST: usize = 0;

    pub fn start(count: usize, dialer: &Arc<Dialer>) -> io::Result<Self> {
        let queues = (0..count).map(|number| {
            let dialer = Arc::clone(dialer);
            start_thread(format!("worker-{number}"), move || {
                Pools::install(dialer);
                tidy(Some(METRICS.worker_tasks.series(&[("worker", &number.to_string())])))
            })
        });
        Ok(Self { queues: queues.collect::<io::Result<_>>()?, turn: AtomicUsize::new(0) })
    }

    /// One thread for the admin ports, so that a probe waits for neither requests nor a reload.
    pub fn start_for_admin() -> io::Result<Self> {
        let queue = start_thread("admin".into(), || tidy(None))?;
        Ok(Self { queues: vec![queue], turn: AtomicUsize::new(0) })
    }

    pub fn count(&self) -> usize {
        self.queues.len()
    }

    pub fn next_in_turn(&self) -> usize {
        self.turn.fetch_add(1, Ordering::Relaxed) % self.count()
    }

    pub fn run_on(&self, worker: usize, job: impl FnOnce() + Send + 'static) {
        // A worker lives as long as its queue.
        let _ = self.queues[worker].send(Box::new(job));
    }
}

/// `begin` runs first, and gives the thread's background work.
fn start_thread<F: Future<Output = ()> + 'static>(
    name: String,
    begin: impl FnOnce() -> F + Send + 'static,
) -> io::Result<UnboundedSender<Job>> {
    let (queue, mut jobs) = unbounded_channel::<Job>();
    let (report, started) = std::sync::mpsc::channel();
    std::thread::Builder::new().name(name).spawn(move || {
        let runtime = match runtime() {
            Ok(runtime) => runtime,
            Err(error) => return drop(report.send(error)),
        };
        drop(report);
        runtime.block_on(async move {
            let _background = spawn_owned(begin());
            while let Some(job) = jobs.recv().await {
                job();
            }
        });
        // Only when the process is ending, which must not wait for tasks to be dropped in turn.
        std::mem::forget(runtime);
    })?;
    started.recv().map_or(Ok(queue), Err)
}

/// The allocator returns freed pages only in the course of its work, and an idle thread has none.
async fn tidy(tasks: Option<Arc<Gauge>>) {
    loop {
        sleep(TIDY_EVERY).await;
        mimalloc::collect(true);
        if let Some(tasks) = &tasks {
            tasks.set(Handle::current().metrics().num_alive_tasks().try_into().unwrap_or(i64::MAX));
        }
    }
}
