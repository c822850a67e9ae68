//! The issuer's keys, kept up to date in the background.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use http::header::USER_AGENT;
use jsonwebtoken::jwk::Jwk;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tower::BoxError;

use crate::config::{Jwks, Jwt, SigningKeys, Url};
use crate::http::remote::{OWN_USER_AGENT, Remote, RemoteConnector};
use crate::net::{Task, spawn_owned};
use crate::telemetry::METRICS;

const MAX_ANSWER_BYTES: usize = 1 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
/// Tokens with made-up key ids cannot make the sidecar ask more often.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(MIN_PAUSE)
    .with_max_delay(Duration::from_secs(5))
    .without_max_times();
/// The longest that a token with an unknown key waits for a fetch.
const MAX_WAIT: Duration = Duration::from_secs(2);

pub struct IssuerKeys {
    shared: Arc<SharedKeys>,
    follower: Option<Task>,
}

#[derive(Default)]
pub struct KeySet {
    /// Changes with the keys, so that tokens verified with the old keys are verified again.
    pub edition: u64,
    pub keys: Vec<Jwk>,
}

#[derive(Default)]
struct SharedKeys {
    set: ArcSwap<KeySet>,
    wanted: Notify,
    /// Whether the last fetch failed.
    fetched: watch::Sender<bool>,
}

impl IssuerKeys {
    pub fn new(jwt: &Jwt) -> Self {
        let shared = Arc::new(SharedKeys::default());
        let follower = match &jwt.jwks {
            Jwks::File(file) => {
                shared.replace(
                    Jwks::keys_in(file.bytes()).map(|read| read.usable).unwrap_or_default(),
                );
                None
            }
            Jwks::Url(url) => {
                let connector = RemoteConnector::for_url(url, jwt.ca.clone(), None);
                Some(spawn_owned(follow(
                    Arc::clone(&shared),
                    url.clone(),
                    connector,
                    jwt.refresh.0,
                )))
            }
        };
        Self { shared, follower }
    }

    pub fn current(&self) -> arc_swap::Guard<Arc<KeySet>> {
        self.shared.set.load()
    }

    /// Asks the issuer again, which may have begun to sign with a new key. Says whether the keys
    /// are now known to be the issuer's current ones.
    pub async fn look_for_new(&self) -> bool {
        if self.follower.is_none() {
            return true;
        }
        let mut fetched = self.shared.fetched.subscribe();
        self.shared.wanted.notify_one();
        // Waiting for an issuer that is down would only pile requests up.
        let is_down = *fetched.borrow();
        !is_down && timeout(MAX_WAIT, fetched.changed()).await.is_ok() && !*fetched.borrow()
    }
}

impl SharedKeys {
    fn replace(&self, keys: Vec<Jwk>) {
        if self.set.load().keys != keys {
            self.set.store(Arc::new(KeySet { edition: rand::random(), keys }));
        }
    }
}

async fn follow(shared: Arc<SharedKeys>, url: Url, connector: RemoteConnector, every: Duration) {
    let count = |result| METRICS.jwks_fetches.series(&[("result", result)]);
    let (succeeded, failed) = (count("ok"), count("failed"));
    let (mut backoff, mut unusable) = (BACKOFF.build(), Vec::new());
    loop {
        let fetched = timeout(FETCH_TIMEOUT, fetch(&url, &connector))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let (has_failed, was_down) = (fetched.is_err(), *shared.fetched.borrow());
        match fetched {
            Ok(keys) => {
                for new in keys.unusable.iter().filter(|own| !unusable.contains(*own)) {
                    tracing::warn!(%url, "{new}");
                }
                unusable = keys.unusable;
                shared.replace(keys.usable);
                backoff = BACKOFF.build();
            }
            Err(error) if !was_down => {
                tracing::warn!(%url, %error, "cannot fetch the JWKS; the last keys stay");
            }
            Err(_) => {}
        }
        if has_failed { &failed } else { &succeeded }.inc();
        shared.fetched.send_replace(has_failed);
        sleep(MIN_PAUSE).await;
        let pause = if has_failed { backoff.next().unwrap_or(every).min(every) } else { every };
        let _ = timeout(pause.saturating_sub(MIN_PAUSE), shared.wanted.notified()).await;
    }
}

async fn fetch(url: &Url, connector: &RemoteConnector) -> Result<SigningKeys, BoxError> {
    let request = http::Request::get(&url.uri).header(USER_AGENT, OWN_USER_AGENT);
    // Fetches are rare, so no connection is kept between them.
    let issuer = Remote::new(connector.clone());
    let answer = issuer.fetch(request.body(Bytes::new())?, MAX_ANSWER_BYTES).await?;
    if !answer.status().is_success() {
        return Err(format!("the server answered {}", answer.status()).into());
    }
    // A set with no usable key is how an issuer withdraws its last one.
    Ok(Jwks::read(answer.body()).map_err(|fault| fault.cause)?)
}
