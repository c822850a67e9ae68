//! The stage that identifies the caller, from a token or from a trusted peer.

mod forwarded;
mod keys;
pub mod peer;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod source;
mod token;
mod untrusted;

use std::sync::Arc;

use http::HeaderName;
use tower::service_fn;

use self::source::Disagreement;
use self::token::JwtVerifier;
use self::untrusted::UntrustedHeaders;
use crate::config::{self, Mode, Source};
use crate::http::forgery::{look_alike, remove_trailers};
use crate::http::{Caller, Direction, Outcome, Problem, Request, Stage, fields};
use crate::route::Peers;

pub struct CallerResolver {
    config: config::Caller,
    headers: Vec<HeaderName>,
    untrusted: UntrustedHeaders,
    tokens: Option<JwtVerifier>,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

async fn serve(mut request: Request, next: impl Stage) -> Outcome {
    if let Some(resolver) = request.policy::<CallerResolver>() {
        resolver.identify(&mut request).await?;
    }
    next.send(request).await
}

impl CallerResolver {
    /// Whether the config gives any way to name a caller.
    pub fn is_on(&self) -> bool {
        let config::Caller { customer, user, plan, .. } = &self.config;
        self.tokens.is_some() || [customer, user, plan].iter().any(|sources| !sources.is_empty())
    }

    /// Keeps the keys that `previous` has fetched, if they come from the same source.
    pub fn new(config: &config::Caller, previous: Option<&Arc<Self>>) -> Arc<Self> {
        if let Some(same) = previous.filter(|old| old.config == *config) {
            return Arc::clone(same);
        }
        let parts = [&config.customer, &config.user, &config.plan];
        let old_tokens = previous.and_then(|old| old.tokens.as_ref());
        let headers: Vec<_> = parts.iter().flat_map(|sources| Source::headers(sources)).collect();
        Arc::new(Self {
            config: config.clone(),
            untrusted: UntrustedHeaders::new(&headers),
            headers,
            tokens: config.jwt.as_ref().map(|jwt| JwtVerifier::new(jwt, config, old_tokens)),
        })
    }

    /// Names the caller. Only `enforce` refuses anyone, or removes what a peer may not say.
    async fn identify(self: Arc<Self>, request: &mut Request) -> Result<(), Problem> {
        let mode = request.route().sidecar_mode;
        match self.read(request, mode == Mode::Enforce).await {
            Ok(caller) => *request.caller_mut() = caller,
            Err(_) if mode == Mode::Observe => {}
            Err(problem) => return Err(problem),
        }
        Ok(())
    }

    async fn read(
        self: &Arc<Self>,
        request: &mut Request,
        removes: bool,
    ) -> Result<Caller, Problem> {
        let (direction, peer) = (request.route().direction, request.peer());
        let is_own_app = direction == Direction::Outbound && peer.is_among(&[Peers::Loopback]);
        let is_believed = is_own_app || peer.is_among(&self.config.trust.identity);
        if !is_believed {
            self.untrusted.report(request, removes);
        }
        if !is_believed && removes {
            let this = Arc::clone(self);
            let is_statement =
                move |name: &HeaderName| this.headers.iter().any(|own| look_alike(own, name));
            fields::remove_where(request.headers_mut(), &is_statement);
            remove_trailers(request, is_statement);
        }
        let token = match &self.tokens {
            Some(tokens) => tokens.verify(request, direction).await?,
            None => None,
        };
        let mut is_ambiguous =
            token.is_none() && self.tokens.as_ref().is_some_and(|own| own.has_several(request));
        let mut first = |sources: &[Source]| {
            let value = |source: &Source| match (&source.claim, &token) {
                (Some(name), Some(token)) => Ok(token.claim(name)),
                (None, _) if is_believed => source::stated(source, request),
                _ => Ok(None),
            };
            match sources.iter().find_map(|source| value(source).transpose()).transpose() {
                Ok(name) => Ok(name),
                Err(Disagreement::Refused(problem)) => Err(problem),
                Err(Disagreement::Tolerated) => {
                    is_ambiguous = true;
                    Ok(None)
                }
            }
        };
        let doubted =
            self.tokens.as_ref().filter(|_| token.is_none() && direction == Direction::Outbound);
        let alleged = doubted.and_then(|tokens| tokens.unverified(request)).map(|token| {
            let claim = |source: &Source| token.claim(source.claim.as_ref()?);
            Box::new(
                [&self.config.customer, &self.config.user].map(|own| own.iter().find_map(claim)),
            )
        });
        Ok(Caller {
            alleged,
            customer: first(&self.config.customer)?,
            user: first(&self.config.user)?,
            plan: first(&self.config.plan)?,
            is_ambiguous,
            has_customers: !self.config.customer.is_empty(),
        })
    }
}
