//! A bounded queue of spans, sent in batches. Every span is counted once: as exported, or as lost.
//!
//! The SDK's `BatchSpanProcessor` is not used, since it does not tell its owner how many spans it lost.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use opentelemetry_sdk::trace::SpanData;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use super::otlp::Collector;
use super::transport::Rejection;
use crate::config::Telemetry;
use crate::telemetry::log::Throttle;
use crate::telemetry::{Counter, METRICS};

const DELAY: Duration = Duration::from_secs(1);
const MAX_QUEUE: u32 = 4096;
const MAX_BATCH: u32 = 512;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// Outlives every config.
#[derive(Default)]
pub struct Exporter {
    queue: Mutex<VecDeque<SpanData>>,
    max_queue: AtomicUsize,
    max_batch: AtomicUsize,
    is_flushing: AtomicBool,
    /// The queue has its first span, or a whole batch.
    has_work: Notify,
    /// Tells whenever spans have been exported or lost.
    settlements: watch::Sender<()>,
    fates: OnceLock<[Arc<Counter>; 4]>,
}

#[derive(Clone, Copy)]
enum Fate {
    Exported,
    QueueFull,
    Failed,
    Rejected,
}

/// Counts as lost unless it is settled, so that a reload in the middle of an export hides nothing.
struct Underway<'a>(&'a Exporter, usize);

impl Exporter {
    pub(in crate::telemetry) fn add(&self, build: impl FnOnce() -> SpanData) {
        let has_room = |queue: &VecDeque<SpanData>| queue.len() < self.max_queue.load(Relaxed);
        let has_room_now = has_room(&self.queue.lock());
        let span = has_room_now.then(build);
        let mut queue = self.queue.lock();
        let Some(span) = span.filter(|_| has_room(&queue)) else {
            return self.count(Fate::QueueFull, 1);
        };
        queue.push_back(span);
        METRICS.spans_queued.inc();
        if queue.len() == 1 || queue.len() == self.max_batch.load(Relaxed) {
            self.has_work.notify_one();
        }
    }

    /// Takes spans from now on, and sends them for as long as the result is polled.
    pub fn start(self: &Arc<Self>, config: &Telemetry) -> Option<impl Future<Output = ()> + use<>> {
        let (this, otlp) = (Arc::clone(self), config.otlp.as_ref()?);
        let mut collector = Collector::new(otlp, &config.resource)?;
        let max_queue = otlp.max_queue.map_or(MAX_QUEUE, Into::into) as usize;
        let max_batch = max_queue.min(otlp.max_batch.map_or(MAX_BATCH, Into::into) as usize);
        self.max_queue.store(max_queue, Relaxed);
        self.max_batch.store(max_batch, Relaxed);
        self.count(Fate::Exported, 0);
        let delay = otlp.delay.map_or(DELAY, |delay| delay.0);
        Some(async move {
            loop {
                let batch = this.next_batch(max_batch, delay).await;
                this.send(batch, &mut collector).await;
            }
        })
    }

    pub async fn flush(&self) {
        self.is_flushing.store(true, Relaxed);
        self.has_work.notify_one();
        let mut settled = self.settlements.subscribe();
        let flushed = settled.wait_for(|()| METRICS.spans_queued.get() == 0);
        if timeout(FLUSH_TIMEOUT, flushed).await.is_err() {
            tracing::warn!(
                lost = METRICS.spans_queued.get(),
                "the collector did not take the last spans"
            );
        }
    }

    async fn next_batch(&self, max_batch: usize, delay: Duration) -> Vec<SpanData> {
        while self.queue.lock().is_empty() {
            self.has_work.notified().await;
        }
        let filled = async {
            while self.queue.lock().len() < max_batch && !self.is_flushing.load(Relaxed) {
                self.has_work.notified().await;
            }
        };
        let _ = timeout(delay, filled).await;
        let mut queue = self.queue.lock();
        let count = queue.len().min(max_batch);
        queue.drain(..count).collect()
    }

    async fn send(&self, batch: Vec<SpanData>, collector: &mut Collector) {
        static THROTTLE: Throttle = Throttle::new();
        let mut underway = Underway(self, batch.len());
        let (lost, error) = match collector.export(batch).await {
            Ok(None) => return underway.settle(Fate::Exported, usize::MAX),
            Ok(Some(Rejection { spans, reason })) => {
                underway.settle(Fate::Rejected, spans);
                underway.settle(Fate::Exported, usize::MAX);
                (spans, reason)
            }
            Err(error) => (underway.1, error),
        };
        if let Some(left_out) = THROTTLE.admit(Instant::now()) {
            tracing::warn!(collector = %collector.url(), lost, error, left_out, "cannot export spans");
        }
    }

    fn count(&self, fate: Fate, spans: usize) {
        let series = |result| METRICS.spans.series(&[("result", result)]);
        let all = || ["exported", "queue_full", "export_failed", "rejected"].map(series);
        self.fates.get_or_init(all)[fate as usize].inc_by(spans as u64);
    }
}

impl Underway<'_> {
    fn settle(&mut self, fate: Fate, at_most: usize) {
        let spans = at_most.min(self.1);
        self.1 -= spans;
        self.0.count(fate, spans);
        METRICS.spans_queued.dec_by(spans.try_into().unwrap_or_default());
        self.0.settlements.send_replace(());
    }
}

impl Drop for Underway<'_> {
    fn drop(&mut self) {
        self.settle(Fate::Failed, usize::MAX);
    }
}
