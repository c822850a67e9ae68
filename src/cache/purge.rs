//! Removes the entries that an operator selects.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Cache;
use super::history::AnswerFate;
use crate::http::target::canonical;
use crate::http::{Change, Reason, Subject};
use crate::route::Extent;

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
    /// Says how many answers it removed. No fetch of them that is in flight will be stored.
    /// `provider` is the `name` of the selected service's own sidecars.
    pub fn purge(&self, selection: &Selection, provider: Option<&str>) -> usize {
        if let Some(outlets) = &self.outlets {
            outlets.publisher.purge(selection.clone());
            if let Some(provider) = provider.map(Arc::from) {
                let change = selection.change();
                self.index.change_here(&provider, &change, Instant::now());
                outlets.announcer.announce(&provider, change);
            }
        }
        self.remove(selection)
    }

    pub(super) fn remove(&self, selection: &Selection) -> usize {
        // Nobody knows every service, so each provider announces such a purge for its own.
        if let Some(outlets) = self.outlets.as_ref().filter(|_| selection.service.is_none()) {
            outlets.announcer.announce_own(selection.change());
        }
        let (mut removed, purged) = (0, self.index.purge(selection, Instant::now()));
        // moka miscounts its size for good if a slot is removed before its last update is applied.
        self.store.tidy();
        for validity in purged {
            let slots = self.store.remove(&validity);
            removed += usize::from(!slots.is_empty());
            for slot in slots {
                self.history.note(slot, AnswerFate::Dropped(Reason::Invalidated));
            }
        }
        removed
    }
}

impl Selection {
    /// What it means for the answers that were built from those that it selects.
    fn change(&self) -> Change {
        let path = |target: &str| target.split('?').next().unwrap_or_default().to_owned();
        let extent = match (&self.tag, &self.targets) {
            (Some(tag), _) => return Change::to(&[], &[Subject::group(tag.as_bytes())]),
            (None, Targets::All) => return Change::Everything,
            (None, Targets::Exactly(target)) => Extent::Path(path(target)),
            (None, Targets::StartingWith(prefix)) => {
                Extent::Tree(path(prefix).rsplit_once('/').unwrap_or_default().0.to_owned())
            }
        };
        Change::to(&[extent], &[])
    }
}

impl Targets {
    pub(super) fn canonical(&self) -> Self {
        match self {
            Self::All => Self::All,
            Self::Exactly(own) => Self::Exactly(canonical(own).into()),
            Self::StartingWith(own) => Self::StartingWith(canonical(own).into()),
        }
    }

    pub(super) fn include(&self, target: &str) -> bool {
        match self {
            Self::All => true,
            Self::Exactly(own) => own == target,
            Self::StartingWith(prefix) => target.starts_with(prefix),
        }
    }
}
