//! What the control plane has said, kept where it outlasts a restart of the container.

use std::collections::BTreeSet;
use std::io::Write;

use serde::{Deserialize, Serialize};

use crate::kube::KubeError;
use crate::kube::pod::STATE_DIRECTORY;
use crate::kube::wire::{Certificate, DesiredState};

#[derive(Deserialize, Serialize)]
pub struct KnownServices {
    /// With its catalog.
    pub state: DesiredState,
    pub certificate: Certificate,
    pub key: String,
    /// The services that the app has called.
    pub wanted: BTreeSet<String>,
}

impl KnownServices {
    pub fn recall() -> Option<Self> {
        serde_json::from_slice(&std::fs::read(path()).ok()?).ok()
    }

    pub fn save(&self) -> Result<(), KubeError> {
        let mut file = tempfile::NamedTempFile::new_in(STATE_DIRECTORY)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.persist(path())?;
        Ok(())
    }
}

fn path() -> String {
    format!("{STATE_DIRECTORY}/v1.json")
}
