//! Removes the entries that an operator selects.

use std::collections::HashSet;
use std::sync::Arc;

use http::HeaderName;
use serde::{Deserialize, Serialize};

use super::Cache;
use super::entry::Entry;

const TAG_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("cache-tag"), HeaderName::from_static("surrogate-key")];

/// The default selects everything.
#[derive(Debug, Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    pub service: Option<String>,
    pub targets: Targets,
    pub tag: Option<String>,
}

/// By path and query, as they were sent.
#[derive(Debug, Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Targets {
    #[default]
    All,
    Exactly(String),
    StartingWith(String),
}

impl Cache {
    /// Says how many answers it removed. No fetch that is in flight will be stored.
    pub fn purge(&self, selection: &Selection) -> usize {
        if let Some(publisher) = &self.publisher {
            publisher.purge(selection.clone());
        }
        self.remove(selection)
    }

    pub(super) fn remove(&self, selection: &Selection) -> usize {
        self.generations.count_purge();
        let removed = self.store.remove_where(|entry| selection.selects(entry));
        // One answer can be in two slots.
        removed.iter().map(Arc::as_ptr).collect::<HashSet<_>>().len()
    }
}

impl Selection {
    fn selects(&self, entry: &Entry) -> bool {
        let is_target = match &self.targets {
            Targets::All => true,
            Targets::Exactly(target) => *entry.source.target == **target,
            Targets::StartingWith(prefix) => entry.source.target.starts_with(prefix),
        };
        is_target
            && self.service.as_deref().is_none_or(|service| *entry.source.service == *service)
            && self.tag.as_deref().is_none_or(|tag| has_tag(entry, tag))
    }
}

/// `Cache-Tag` separates with commas and `Surrogate-Key` with spaces. Either is taken in both.
fn has_tag(entry: &Entry, tag: &str) -> bool {
    let headers = entry.stored.headers();
    let lines = TAG_HEADERS.into_iter().flat_map(|name| headers.get_all(name));
    lines
        .flat_map(|line| line.as_bytes().split(|byte| b", \t".contains(byte)))
        .any(|own| own == tag.as_bytes())
}
