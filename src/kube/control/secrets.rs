//! The mesh's CA and context keys, which all replicas share through one Secret.

use std::rc::Rc;
use std::sync::Arc;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::{Patch, PatchParams};
use rcgen::{KeyPair, SanType};
use serde::{Deserialize, Serialize};

use super::authority::{Authority, Credential};
use super::keyring::{ContextKeys, RotationSchedule};
use super::watch::KEYS_SECRET;
use super::{Control, ControlSettings, lost_race, publish};
use crate::config::File;
use crate::kube::pod::control_host;
use crate::kube::{KubeError, unix_time};
use crate::net::tls::Server;
use crate::telemetry::{Gauge, METRICS};

/// A later format gets a key of its own, so that two versions can run side by side.
const FIELD: &str = "v1.json";

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
struct StoredKeys {
    authorities: ContextKeys<Credential>,
    context_keys: ContextKeys<String>,
}

pub struct Secrets {
    stored: StoredKeys,
    serving_since: u64,
    renew_at: u64,
    users_webhook: Option<Credential>,
    pub authority: Authority,
    pub for_sidecars: Server,
    pub for_webhook: Server,
    _expiries: Vec<Arc<Gauge>>,
}

impl Secrets {
    pub async fn reconcile(control: &Control) -> Result<(), KubeError> {
        let (settings, known, now) = (&control.settings, control.secrets(), unix_time());
        let secret = control.watched.keys.state().pop();
        let secret =
            secret.ok_or_else(|| format!("the chart's Secret `{KEYS_SECRET}` is missing"))?;
        let bytes = secret.data.as_ref().and_then(|data| data.get(FIELD));
        let stored: Option<StoredKeys> =
            bytes.map(|bytes| serde_json::from_slice(&bytes.0)).transpose()?;

        // Only what the Secret holds is used, since another replica's write may win.
        let mut adopted = Ok(());
        if let Some(stored) = &stored {
            adopted = Self::adopt(control, stored, now).await;
        }
        // A Secret that has been emptied gets back what the mesh is running on.
        let mut next =
            stored.clone().or(known.as_ref().map(|own| own.stored.clone())).unwrap_or_default();
        next.advance(settings, known.map_or(now, |own| own.serving_since), now)?;
        if stored.as_ref() != Some(&next) {
            let api = Api::<Secret>::namespaced(control.client.clone(), settings.namespace());
            let patch = serde_json::json!({
                "metadata": { "resourceVersion": secret.metadata.resource_version },
                "data": { FIELD: ByteString(serde_json::to_vec(&next)?) },
            });
            lost_race(api.patch(KEYS_SECRET, &PatchParams::default(), &Patch::Merge(patch)).await)?;
        }
        adopted
    }

    async fn adopt(control: &Control, stored: &StoredKeys, now: u64) -> Result<(), KubeError> {
        let (settings, known) = (&control.settings, control.secrets());
        let users_webhook = settings.keys.webhook.as_deref().map(Credential::read).transpose();
        // A bad replacement must not stop the mesh's own certificates from being renewed.
        let (users_webhook, was_read) = match (users_webhook, &known) {
            (Ok(read), _) => (read, Ok(())),
            (Err(error), Some(known)) => (known.users_webhook.clone(), Err(error)),
            (Err(error), None) => return Err(error),
        };
        // First, or the API server would refuse the new certificate.
        let published =
            publish::to_webhooks(control, &stored.roots(), users_webhook.as_ref()).await;
        let is_current = |own: &Rc<Self>| {
            own.stored == *stored && own.users_webhook == users_webhook && now < own.renew_at
        };
        if !known.as_ref().is_some_and(is_current) {
            let serving_since = known.map_or(now, |own| own.serving_since);
            let secrets = Self::new(stored.clone(), users_webhook, settings, serving_since)?;
            control.secrets.replace(Some(Rc::new(secrets)));
            control.watched.changes.send_replace(());
        }
        control.is_published.set(control.is_published.get() || published.is_ok());
        was_read.and(published)
    }

    fn new(
        stored: StoredKeys,
        users_webhook: Option<Credential>,
        settings: &ControlSettings,
        serving_since: u64,
    ) -> Result<Self, KubeError> {
        let in_use = stored.authorities.in_use().ok_or("the Secret has no CA")?;
        let authority = Authority::new(in_use, settings.keys.certificate_lifetime.0)?;
        let key = KeyPair::generate()?;
        let own = authority
            .issue(SanType::DnsName(control_host(settings.namespace()).try_into()?), &key)?;
        let for_sidecars = Server::new(
            &File::of("tls.crt", &own.chain),
            &File::of("tls.key", &key.serialize_pem()),
        )?;
        let for_webhook = match users_webhook.as_ref().map(Credential::files) {
            Some((cert, key)) => Server::new(&cert, &key)?,
            None => for_sidecars.clone(),
        };
        let renew_at = own.renew_at;
        let expiry = |(of, own): (_, Option<&Credential>)| {
            let (at, gauge) = (
                own?.expires_at()?,
                METRICS.control_expiry_timestamp_seconds.series(&[("of", of)]),
            );
            gauge.set(at);
            Some(gauge)
        };
        let watched = [("ca", Some(in_use)), ("webhook", users_webhook.as_ref())];
        Ok(Self {
            _expiries: watched.into_iter().filter_map(expiry).collect(),
            stored,
            serving_since,
            renew_at,
            users_webhook,
            authority,
            for_sidecars,
            for_webhook,
        })
    }

    pub fn roots(&self) -> String {
        self.stored.roots()
    }

    /// The one in use is first.
    pub fn context_keys(&self) -> Vec<String> {
        let ring = &self.stored.context_keys;
        ring.in_use()
            .into_iter()
            .chain(ring.all().filter(|key| Some(*key) != ring.in_use()))
            .cloned()
            .collect()
    }
}

impl StoredKeys {
    fn advance(
        &mut self,
        settings: &ControlSettings,
        serving_since: u64,
        now: u64,
    ) -> Result<(), KubeError> {
        let keys = &settings.keys;
        let (overlap, lifetime) = (keys.overlap.0.as_secs(), keys.certificate_lifetime.0);
        let every = keys.rotate_ca_every.0.as_secs();
        let of_ca =
            RotationSchedule { every, overlap, kept_for: lifetime.as_secs(), serving_since };
        if let Some(directory) = &keys.ca {
            let own = Credential::read(directory)?;
            Authority::new(&own, lifetime)?;
            self.authorities.add(own, now);
        } else if self.authorities.is_due(of_ca, now) {
            self.authorities.add(Credential::new_authority()?, now);
        }
        self.authorities.advance(of_ca, now);

        let of_context = RotationSchedule {
            every: keys.rotate_context_key_every.0.as_secs(),
            kept_for: overlap,
            ..of_ca
        };
        if self.context_keys.is_due(of_context, now) {
            self.context_keys.add(blake3::Hash::from(rand::random::<[u8; 32]>()).to_string(), now);
        }
        self.context_keys.advance(of_context, now);
        Ok(())
    }

    fn roots(&self) -> String {
        let mut all: Vec<_> = self.authorities.all().map(|own| own.roots.trim()).collect();
        all.dedup();
        all.join("\n") + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_secret_of_the_first_release_opens_whole() {
        let written = include_str!("../../../tests/fixtures/0.1.0/keys.json");
        let stored: StoredKeys = serde_json::from_str(written).unwrap();
        assert_eq!(serde_json::to_string(&stored).unwrap(), written);
        assert!(rcgen::KeyPair::from_pem(&stored.authorities.in_use().unwrap().key).is_ok());
    }
}
