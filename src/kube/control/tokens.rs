//! Finds out which pod a projected token belongs to.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use http::StatusCode;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use crate::http::Problem;
use crate::kube::pod::TOKEN_AUDIENCE;

/// A deleted pod is refused at once all the same, as it is no longer a member.
const BELIEVED_FOR: Duration = Duration::from_mins(5);
/// While the API server cannot say otherwise.
const KEPT_FOR: Duration = Duration::from_hours(1);
const MAX_TOKENS: usize = 100_000;
const REVIEWS_AT_ONCE: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct TokenReviews {
    api: Api<TokenReview>,
    pods: RefCell<HashMap<blake3::Hash, (Instant, String)>>,
    reviews: Semaphore,
}

impl TokenReviews {
    pub fn new(client: &Client) -> Self {
        Self {
            api: Api::all(client.clone()),
            pods: RefCell::default(),
            reviews: Semaphore::new(REVIEWS_AT_ONCE),
        }
    }

    /// Gives the pod's uid.
    pub async fn pod_of(&self, token: &str) -> Result<String, Problem> {
        let key = blake3::hash(token.as_bytes());
        let known = self.pods.borrow().get(&key).cloned().filter(|(at, _)| at.elapsed() < KEPT_FOR);
        if let Some((_, uid)) = known.clone().filter(|(at, _)| at.elapsed() < BELIEVED_FOR) {
            return Ok(uid);
        }
        let Ok(Ok(reviewed)) = timeout(TIMEOUT, self.review(token)).await else {
            return known
                .map(|(_, uid)| uid)
                .ok_or_else(|| Problem::unavailable("the API server has not reviewed the token"));
        };
        let mut pods = self.pods.borrow_mut();
        pods.remove(&key);
        let refusal = "this is not a pod's token for the audience `nearside`";
        let uid = reviewed.ok_or_else(|| Problem::refusal(StatusCode::UNAUTHORIZED, refusal))?;
        if pods.len().is_multiple_of(256) {
            pods.retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
        }
        if pods.len() < MAX_TOKENS {
            pods.insert(key, (Instant::now(), uid.clone()));
        }
        Ok(uid)
    }

    async fn review(&self, token: &str) -> Result<Option<String>, kube::Error> {
        let _turn = self.reviews.acquire().await;
        let spec = TokenReviewSpec {
            audiences: Some(vec![TOKEN_AUDIENCE.into()]),
            token: Some(token.into()),
        };
        let review = self
            .api
            .create(&PostParams::default(), &TokenReview { spec, ..TokenReview::default() })
            .await?;
        let status = review.status.filter(|status| {
            status.authenticated == Some(true)
                && status.audiences.iter().flatten().any(|own| own == TOKEN_AUDIENCE)
        });
        Ok(status.and_then(|status| {
            status.user?.extra?.remove("authentication.kubernetes.io/pod-uid")?.pop()
        }))
    }
}
