use std::sync::Arc;

use super::Gauge;

/// Adds one to a gauge for as long as it is kept.
pub struct Counted(Arc<Gauge>);

impl Counted {
    pub fn new(gauge: &Arc<Gauge>) -> Self {
        gauge.inc();
        Self(Arc::clone(gauge))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}
