//! What the admin port shows of the running sidecar, and what it can ask of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, SetOnce};
use tokio::time::timeout;

use crate::cache::{Cache, Selection};
use crate::config::Config;
use crate::kube::Probes;

/// The kubelet starts the hooks of the app and of the sidecar at about the same time.
const DRAIN_BEGINS_WITHIN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Status {
    config: ArcSwap<Config>,
    cache: ArcSwapOption<Cache>,
    is_draining: AtomicBool,
    drain_wanted: Notify,
    drained: SetOnce<Drained>,
    /// Set in a pod.
    pub(super) probes: Option<Arc<Probes>>,
}

/// How the drain of the inbound side ended.
#[derive(Debug, Clone, Copy, Deserialize, Serialize)]
pub struct Drained {
    /// Connections that were still open when the time ran out.
    pub cut: usize,
}

#[derive(Debug, Clone, Copy, Deserialize, Serialize)]
pub struct Purged {
    /// Stored answers that were removed.
    pub purged: usize,
    /// With `cluster` set: whether Redis has taken the purge for the other sidecars.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared: Option<bool>,
}

impl Status {
    pub fn new(probes: Option<Arc<Probes>>) -> Self {
        Self { probes, ..Self::default() }
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.load_full()
    }

    pub fn set_current(&self, config: Arc<Config>, cache: Arc<Cache>) {
        self.config.store(config);
        self.cache.store(Some(cache));
    }

    pub(super) async fn purge(&self, selection: &Selection) -> Purged {
        let cache = self.cache.load_full();
        let purged = cache.as_ref().map_or(0, |cache| cache.purge(selection));
        match cache.as_deref().and_then(Cache::announcer) {
            Some(announcer) => Purged { purged, shared: Some(announcer.flush().await) },
            None => Purged { purged, shared: None },
        }
    }

    pub fn is_ready(&self) -> bool {
        !self.is_draining.load(Ordering::Acquire)
    }

    pub fn set_draining(&self) {
        self.is_draining.store(true, Ordering::Release);
    }

    /// Starts a drain, or joins the one under way, and waits for its end.
    pub(super) async fn drain(&self) -> Drained {
        self.set_draining();
        self.drain_wanted.notify_one();
        *self.drained.wait().await
    }

    /// Returns once the app may stop. A container that is only being restarted has no drain.
    pub(super) async fn release(&self) {
        if timeout(DRAIN_BEGINS_WITHIN, self.drained.wait()).await.is_err() && !self.is_ready() {
            self.drained.wait().await;
        }
    }

    pub async fn drain_wanted(&self) {
        self.drain_wanted.notified().await;
    }

    pub fn set_drained(&self, drained: Drained) {
        // A sidecar drains once.
        let _ = self.drained.set(drained);
    }
}
