//! Deny rules: requests that never reach the app.

mod size;

use std::sync::Arc;

use http::StatusCode;

pub use self::size::SizeCap;
use crate::config::{self, Peer, Readings};
use crate::http::{Problem, ProxyError, Request};
use crate::telemetry::{Counter, METRICS};

pub struct Rules(Vec<Rule>);

struct Rule {
    config: config::Deny,
    refusal: Problem,
    refusals: Arc<Counter>,
}

impl Rules {
    pub fn new(config: &[config::Deny]) -> Self {
        Self(config.iter().zip(1..).map(|(rule, place)| Rule::new(rule, place)).collect())
    }

    /// Gives the cap that a body of unknown length must still be held to.
    pub fn judge(
        &self,
        request: &Request,
        client: Peer<'_>,
    ) -> Result<Option<SizeCap<'_>>, Problem> {
        let path = &Readings::of(request.method(), request.uri().path());
        let mut tightest: Option<SizeCap<'_>> = None;
        for rule in self.0.iter().filter(|rule| rule.concerns(client) && rule.fits(request, path)) {
            let Some(max) = rule.config.max_body else { return Err(rule.refuse()) };
            match http_body::Body::size_hint(request.body()).exact() {
                Some(size) if size > max.0 => return Err(rule.refuse()),
                None if tightest.as_ref().is_none_or(|cap| max.bytes() < cap.bytes) => {
                    tightest = Some(SizeCap { rule, bytes: max.bytes() });
                }
                _ => {}
            }
        }
        Ok(tightest)
    }

    /// On a port that is not HTTP, the rules that are only about peers apply.
    pub fn judge_connection(&self, peer: Peer<'_>) -> Result<(), Problem> {
        let mut rules = self.0.iter().filter(|rule| rule.config.is_about_peers());
        rules.find(|rule| rule.concerns(peer)).map_or(Ok(()), |rule| Err(rule.refuse()))
    }
}

impl Rule {
    fn new(config: &config::Deny, place: usize) -> Self {
        let name = config.name.clone().unwrap_or_else(|| place.to_string());
        let refusal = match config.max_body {
            Some(max) => {
                let detail =
                    format!("the body is larger than the {max} that the rule `{name}` allows");
                Problem::refusal(StatusCode::PAYLOAD_TOO_LARGE, detail)
            }
            None => Problem::new(ProxyError::Denied, format!("denied by the rule `{name}`")),
        };
        let refusals = METRICS.deny_refusals.series(&[("rule", &name)]);
        Self { config: config.clone(), refusal: refusal.by("deny", &name), refusals }
    }

    fn concerns(&self, client: Peer<'_>) -> bool {
        (self.config.from.is_empty() || client.is_among(&self.config.from))
            && !client.is_among(&self.config.unless_from)
    }

    fn fits(&self, request: &Request, path: &Readings<'_>) -> bool {
        let has = |(name, wanted): (&config::FieldName, &config::Wildcard)| {
            // HTTP/2 has its Host in the target.
            let authority = request.uri().authority().filter(|_| name.0 == http::header::HOST);
            let lines = request.headers().get_all(&name.0).into_iter().map(AsRef::as_ref);
            let mut lines = lines.chain(authority.map(|host| host.as_str().as_bytes()));
            lines.any(|line: &[u8]| wanted.matches(line))
        };
        path.is_within(&self.config.patterns, &self.config.except)
            && self.config.headers.iter().all(has)
    }

    fn refuse(&self) -> Problem {
        self.refusals.inc();
        self.refusal.clone()
    }
}
