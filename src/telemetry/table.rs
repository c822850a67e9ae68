//! A metric with labels, whose series last as long as something holds them.
//!
//! The data path keeps its series and never looks one up, and a series goes when the config that
//! needed it does. So the config caps their number.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Index;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::{MetricType, TypedMetric};

use super::Counter;

pub type Labels = Arc<[(&'static str, String)]>;

pub fn owned(labels: &[(&'static str, &str)]) -> Labels {
    labels.iter().map(|&(name, value)| (name, value.to_owned())).collect()
}

/// A counter that appears with its first event.
pub type Series = OnceLock<Arc<Counter>>;

/// One for each value of a label. They take no room on a route that is never called.
#[derive(Default)]
pub struct SeriesSet<const COUNT: usize>(OnceLock<Box<[Series; COUNT]>>);

impl<const COUNT: usize> Index<usize> for SeriesSet<COUNT> {
    type Output = Series;

    fn index(&self, at: usize) -> &Series {
        &self.0.get_or_init(|| Box::new([const { OnceLock::new() }; COUNT]))[at]
    }
}

#[derive(Debug)]
pub struct MetricFamily<M>(Arc<Mutex<BTreeMap<Labels, Weak<M>>>>);

impl<M> MetricFamily<M> {
    pub fn series(&self, labels: &[(&'static str, &str)]) -> Arc<M>
    where
        M: Default,
    {
        self.series_or(owned(labels), M::default)
    }

    pub(super) fn series_or(&self, labels: Labels, create: impl FnOnce() -> M) -> Arc<M> {
        let mut rows = self.0.lock();
        // Not for a series that is there, or a reload would sweep the table for each of them.
        if rows.len().is_power_of_two() && !rows.contains_key(&labels) {
            rows.retain(|_, series| series.strong_count() > 0);
        }
        let row = rows.entry(labels).or_default();
        row.upgrade().unwrap_or_else(|| {
            let series = Arc::new(create());
            *row = Arc::downgrade(&series);
            series
        })
    }
}

impl<M> Default for MetricFamily<M> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<M> Clone for MetricFamily<M> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<M: EncodeMetric + TypedMetric> EncodeMetric for MetricFamily<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        // Copied out, so that a request that adds a series does not wait for a scrape.
        let live =
            |(labels, series): (&Labels, &Weak<M>)| Some((labels.clone(), series.upgrade()?));
        let rows: Vec<_> = self.0.lock().iter().filter_map(live).collect();
        rows.iter()
            .try_for_each(|(labels, series)| series.encode(encoder.encode_family(&&**labels)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }
}
