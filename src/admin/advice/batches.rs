//! Whether a shape's lookups should be merged.

use serde_json::json;

use super::lookups::Lookups;
use super::words::{count, share};
use super::{ConfigChange, Suggestion, is_worth_it};
use crate::survey::view::CallKind;

impl Lookups<'_> {
    /// `ttl` is the place of the one that is suggested for a cache.
    pub fn batch(&self, ttl: Option<usize>) -> Option<Suggestion> {
        let counts = self.counts;
        if !is_worth_it(counts.siblings, counts.calls)
            || !self.advice.policy(self.shape, "batch").is_null()
        {
            return None;
        }
        let (remedy, change) = if self.shape.kind == CallKind::Grpc {
            self.grpc_batch(ttl.map_or(counts.siblings, |ttl| counts.siblings_beyond_cache[ttl]))?
        } else {
            let collection =
                self.shape.pattern.strip_suffix("/{id}").filter(|own| own.starts_with("GET "))?;
            let example = format!("`batch: {{ request: \"{collection}?ids={{ids}}\" }}`");
            (
                format!("If the service has a bulk endpoint, add something like {example}."),
                ConfigChange::None,
            )
        };
        let bursts = format!(
            "{} of the calls came in {} bursts, of {} lookups on average.",
            share(counts.siblings + counts.bursts, counts.calls),
            count(counts.bursts),
            1 + counts.siblings / counts.bursts.max(1),
        );
        let title = format!("Batch {}", self.what);
        Some(Suggestion { saves: counts.siblings, title, evidence: vec![bursts, remedy], change })
    }

    /// `None` if the descriptors show that the service has no bulk form.
    fn grpc_batch(&self, saves: u64) -> Option<(String, ConfigChange)> {
        let confirmed = &self.advice.confirmed;
        if confirmed.descriptors.is_empty() {
            let remedy = "If the service has a BatchGet, ask again with `--descriptors FILE`.";
            return Some((remedy.to_owned(), ConfigChange::None));
        }
        let forms =
            confirmed.descriptors.bulk_forms(self.shape.pattern.trim_start_matches("POST "));
        // A BatchDelete may have the same messages.
        let Some((path, numbers)) = forms.iter().find(|(path, _)| confirmed.only_reads(path))
        else {
            let (path, _) = forms.first()?;
            let remedy = format!(
                "If {path} only reads, and stands for many of them, ask again with `--read-only '{path}'`."
            );
            return Some((remedy, ConfigChange::None));
        };
        // The survey takes lookups this far apart for one burst.
        let batch =
            json!({ "request": format!("POST {path}"), "protobuf": numbers, "window": "5ms" });
        let remedy = format!(
            "By its descriptors, {path} can stand for them. That saves {} calls besides any cache.",
            count(saves)
        );
        Some((remedy, ConfigChange::Route(self.sharing("batch", batch, saves))))
    }
}
