//! Deny rules: requests that never reach the app.

mod size;

use std::sync::Arc;

use http::StatusCode;

pub use self::size::SizeCap;
use crate::config::{self, Mode, Peer, Readings};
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
        Self(config.iter().map(Rule::new).collect())
    }

    /// Gives the cap that a body of unknown length must still be held to.
    pub fn judge(
        &self,
        request: &mut Request,
        client: Peer<'_>,
    ) -> Result<Option<SizeCap<'_>>, Problem> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let path = Readings::of(request.method(), request.uri().path());
        let (mut tightest, mut watching): (Option<SizeCap<'_>>, _) = (None, Vec::new());
        for rule in self.0.iter().filter(|rule| rule.concerns(client) && rule.fits(request, &path))
        {
            match (rule.config.max_body, http_body::Body::size_hint(request.body()).exact()) {
                (Some(max), Some(size)) if size <= max.0 => {}
                (Some(max), None) if rule.is_observed() => {
                    watching.push(SizeCap { rule, bytes: max.bytes() });
                }
                (Some(max), None) => {
                    tightest.take_if(|cap| max.bytes() < cap.bytes);
                    tightest.get_or_insert(SizeCap { rule, bytes: max.bytes() });
                }
                _ => rule.apply()?,
            }
        }
        for cap in watching {
            cap.observe(request.body_mut());
        }
        Ok(tightest)
    }

    /// On a port that is not HTTP, the rules that are only about peers apply.
    pub fn judge_connection(&self, peer: Peer<'_>) -> Result<(), Problem> {
        let mut rules =
            self.0.iter().filter(|rule| rule.config.is_about_peers() && rule.concerns(peer));
        rules.try_for_each(Rule::apply)
    }
}

impl Rule {
    fn new(config: &config::Deny) -> Self {
        let name = config.name.clone().unwrap_or_default();
        let refusal = match config.max_body {
            Some(max) => {
                let detail =
                    format!("the body is larger than the {max} that the rule `{name}` allows");
                Problem::refusal(StatusCode::PAYLOAD_TOO_LARGE, detail)
            }
            None => Problem::new(ProxyError::Denied, format!("denied by the rule `{name}`")),
        };
        let refusals = METRICS.refusals("deny", &name, config.mode);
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

    fn is_observed(&self) -> bool {
        self.config.mode == Some(Mode::Observe)
    }

    fn apply(&self) -> Result<(), Problem> {
        let refusal = self.refuse();
        if self.is_observed() { Ok(()) } else { Err(refusal) }
    }

    fn refuse(&self) -> Problem {
        self.refusals.inc();
        self.refusal.clone()
    }
}
