//! Keeps the running config equal to the one on disk.
//!
//! It looks at the files on every pass instead of waiting for events, so no way of replacing them
//! is missed, and a config that failed for a passing reason is tried again.

use std::path::PathBuf;
use std::sync::Arc;

use super::StartError;
use super::state::SidecarState;
use crate::config::{self, FilesVersion, Sources};
use crate::telemetry::{Counter, METRICS};

pub struct Reloader {
    path: PathBuf,
    sources: Sources,
    /// A change seen on the last pass. It must hold still, since half a file can be a valid config.
    settling: Option<FilesVersion>,
    rejection: Option<String>,
    awaits_port: bool,
    applied: Arc<Counter>,
    rejected: Arc<Counter>,
}

impl Reloader {
    pub fn new(path: PathBuf, sources: Sources) -> Self {
        let count = |result| METRICS.config_reloads.series(&[("result", result)]);
        Self {
            path,
            sources,
            settling: None,
            rejection: None,
            awaits_port: false,
            applied: count("applied"),
            rejected: count("rejected"),
        }
    }

    pub(super) fn follow(&mut self, state: &mut SidecarState) {
        match self.sources.changes() {
            None if self.awaits_port => self.converge(state),
            Some(version) if self.settling.as_ref() == Some(&version) => self.reload(state),
            change => self.settling = change,
        }
    }

    pub(super) fn reload(&mut self, state: &mut SidecarState) {
        self.settling = None;
        self.rejection = None;
        self.converge(state);
    }

    fn converge(&mut self, state: &mut SidecarState) {
        let (loaded, sources) = config::load(&self.path);
        // Files that changed while they were read may be half old and half new.
        if sources.changes().is_some() {
            return;
        }
        self.sources = sources;
        self.awaits_port = false;
        let result = match loaded {
            Ok(config) if config == *state.status.config() => {
                state.status.set_reload_error(None);
                return tracing::info!(file = %self.path.display(), "config unchanged");
            }
            Ok(config) => state.apply(config).map_err(|error| {
                let StartError::Bind(error) = error else { return error.to_string() };
                self.awaits_port = true;
                error.to_string()
            }),
            Err(error) => Err(error.to_string()),
        };
        state.status.set_reload_error(result.clone().err());
        match result {
            Ok(()) => {
                self.applied.inc();
                tracing::info!(file = %self.path.display(), "config applied");
            }
            Err(error) if self.rejection.as_ref() == Some(&error) => {}
            Err(error) => {
                self.rejected.inc();
                tracing::error!(error, "config rejected; the last good one stays in force");
                self.rejection = Some(error);
            }
        }
    }
}
