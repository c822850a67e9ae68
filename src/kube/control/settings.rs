//! The control plane's settings, which the Helm chart writes from its values.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value as Json;

use crate::config::{Config, HumanDuration, PolicyHome};
use crate::kube::KubeError;
use crate::kube::inject::Injector;
use crate::route::Identity;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ControlSettings {
    pub sidecar: Injector,
    pub trust_domain: String,
    pub cluster_domain: String,
    pub keys: KeySettings,
    #[serde(default = "first_webhook_port")]
    pub webhook_port: u16,
    /// Leaves Gateway API's routes to another mesh.
    #[serde(default)]
    pub ignores_routes: bool,
    /// What every sidecar's config starts from.
    pub config: Json,
    #[serde(skip)]
    pub mesh_wide: Config,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeySettings {
    pub certificate_lifetime: HumanDuration,
    pub rotate_ca_every: HumanDuration,
    pub rotate_context_key_every: HumanDuration,
    /// How long a new root or key is distributed before it is used.
    pub overlap: HumanDuration,
    /// Directories with `tls.crt`, `tls.key` and `ca.crt`.
    pub ca: Option<PathBuf>,
    pub webhook: Option<PathBuf>,
}

/// Settings that name none are from a chart that has this one.
fn first_webhook_port() -> u16 {
    6475
}

impl ControlSettings {
    pub fn read(path: &Path) -> Result<Self, KubeError> {
        let placed = |error: &dyn std::fmt::Display| format!("{}: {error}", path.display());
        let bytes = std::fs::read(path).map_err(|error| placed(&error))?;
        let mut settings: Self = serde_json::from_slice(&bytes).map_err(|error| placed(&error))?;
        settings.mesh_wide = Config::mesh_wide(&settings.config, "pod")
            .map_err(|error| format!("config.{error}"))?;
        settings.sidecar.drain = settings.mesh_wide.drain.clone();
        settings.sidecar.check()?;
        settings.identity("default", "default").ok_or("`trustDomain` is not a domain")?;
        // A sidecar hears from the control plane every ten seconds, and renews after a third.
        if settings.keys.certificate_lifetime.0.as_secs() < 30 {
            return Err("`keys.certificateLifetime` is less than 30s".into());
        }
        Ok(settings)
    }

    pub(super) fn namespace(&self) -> &str {
        &self.sidecar.control_namespace
    }

    pub(super) fn home<'a>(&'a self, namespace: &'a str) -> PolicyHome<'a> {
        PolicyHome { trust_domain: &self.trust_domain, namespace }
    }

    pub(super) fn identity(&self, namespace: &str, account: &str) -> Option<Identity> {
        format!("spiffe://{}/ns/{namespace}/sa/{account}", self.trust_domain).parse().ok()
    }
}
