//! Verifies JSON Web Tokens, each one once.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::AUTHORIZATION;
use http::{HeaderValue, StatusCode};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{DecodingKey, Header, Validation};
use serde_json::Value;

use super::keys::{IssuerKeys, KeySet};
use super::source::{self, Disagreement};
use crate::config::{self, FieldName, Jwt, Source};
use crate::http::Direction;
use crate::http::{Problem, Request};
use crate::route::PathReadings;
use crate::telemetry::{Counter, METRICS};

const MAX_TOKEN_BYTES: usize = 16 << 10;
const MAX_REMEMBERED_BYTES: u64 = 32 << 20;
/// What moka keeps for each token, and the fields of `Claims`.
const OVERHEAD: usize = 400;
const FORGET_AFTER: Duration = Duration::from_mins(10);

pub struct JwtVerifier {
    config: Jwt,
    sources: Vec<Source>,
    claims: Vec<Arc<str>>,
    keys: Arc<IssuerKeys>,
    /// By digest, so that memory holds no token that could be used again.
    verified: moka::sync::Cache<[u8; 32], Arc<Claims>, foldhash::fast::RandomState>,
    checks: Arc<Counter>,
    refusals: [(Problem, Arc<Counter>); TokenError::ALL.len()],
}

pub struct Claims {
    edition: u64,
    /// In seconds since 1970, with the leeway.
    valid: std::ops::Range<f64>,
    values: Vec<(Arc<str>, HeaderValue)>,
}

macro_rules! token_errors {
    ($($variant:ident = $label:literal, $detail:literal;)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        enum TokenError { $($variant),* }

        impl TokenError {
            const ALL: [(Self, &str, &str); [$($label),*].len()] = [$((Self::$variant, $label, $detail)),*];
        }
    };
}

token_errors! {
    Missing = "missing", "the request has no token";
    Malformed = "malformed", "the token is not a signed JWT with an `exp`";
    Algorithm = "algorithm", "the token's algorithm is not accepted";
    UnknownKey = "unknown_key", "the token's key is not one of the issuer's";
    NoKeys = "no_keys", "the issuer's keys could not be fetched";
    Signature = "signature", "the token's signature is wrong";
    Issuer = "issuer", "the token is from another issuer";
    Audience = "audience", "the token is for another audience";
    Claim = "claim", "the token lacks a claim that is required";
    Several = "several", "the request has more than one token";
    Expired = "expired", "the token has expired";
    Early = "not_yet_valid", "the token is not valid yet";
}

impl JwtVerifier {
    pub fn new(jwt: &Jwt, caller: &config::Caller, previous: Option<&Self>) -> Self {
        let same_keys = previous.filter(|old| {
            let key_source = |jwt: &Jwt| (jwt.jwks.clone(), jwt.ca.clone(), jwt.refresh);
            key_source(&old.config) == key_source(jwt)
        });
        let usual = Source { header: Some(FieldName(AUTHORIZATION)), ..Source::default() };
        let sources = caller.customer.iter().chain(&*caller.user).chain(&*caller.plan);
        Self {
            config: jwt.clone(),
            sources: if jwt.from.is_empty() { vec![usual] } else { jwt.from.to_vec() },
            claims: sources.filter_map(|source| Some(source.claim.as_deref()?.into())).collect(),
            keys: same_keys
                .map_or_else(|| Arc::new(IssuerKeys::new(jwt)), |old| Arc::clone(&old.keys)),
            verified: moka::sync::Cache::builder()
                .max_capacity(MAX_REMEMBERED_BYTES)
                .weigher(|_, token: &Arc<Claims>| token.weight())
                .time_to_live(FORGET_AFTER)
                .build_with_hasher(foldhash::fast::RandomState::default()),
            checks: METRICS.jwt_signature_checks.series(&[]),
            refusals: TokenError::ALL.map(|(failure, label, detail)| {
                (failure.refusal(detail), METRICS.jwt_rejections.series(&[("reason", label)]))
            }),
        }
    }

    /// The app's own calls may carry anyone's tokens, so they are never refused or held up.
    pub async fn verify(
        &self,
        request: &Request,
        direction: Direction,
    ) -> Result<Option<Arc<Claims>>, Problem> {
        let found = self.find(request);
        if direction == Direction::Outbound {
            return Ok(found.and_then(|token| self.judge(&token.ok()?).ok()));
        }
        let token = match found {
            Some(Err(Disagreement::Refused(problem))) => return Err(problem),
            Some(Err(Disagreement::Tolerated)) => Err(TokenError::Several),
            Some(Ok(token)) => Ok(token),
            None => Err(TokenError::Missing),
        };
        let mut verdict =
            token.as_ref().map_err(|failure| *failure).and_then(|token| self.judge(token));
        if let (Err(TokenError::UnknownKey | TokenError::NoKeys), Ok(token)) = (&verdict, &token) {
            let are_current = Box::pin(self.keys.look_for_new()).await;
            verdict = self.judge(token).map_err(|failure| match failure {
                TokenError::UnknownKey if !are_current => TokenError::NoKeys,
                other => other,
            });
        }
        verdict.map(Some).or_else(|failure| {
            let (refusal, count) = &self.refusals[failure as usize];
            let is_required = self.config.required
                && !PathReadings::of(request.method(), request.uri().path())
                    .is_surely(&self.config.except);
            if is_required || failure != TokenError::Missing {
                count.inc();
            }
            if is_required { Err(refusal.clone()) } else { Ok(None) }
        })
    }

    /// What the request's token says, whoever made it.
    pub fn unverified(&self, request: &Request) -> Option<Claims> {
        let value = self.find(request)?.ok()?;
        let claims =
            jsonwebtoken::dangerous::insecure_decode_claims(without_scheme(&value)).ok()?;
        Some(Claims { edition: 0, valid: 0.0..0.0, values: self.named_in(&claims) })
    }

    pub fn has_several(&self, request: &Request) -> bool {
        matches!(self.find(request), Some(Err(_)))
    }

    /// Passes over credentials of another scheme, such as `Basic`.
    fn find(&self, request: &Request) -> Option<Result<HeaderValue, Disagreement>> {
        let mut values =
            self.sources.iter().filter_map(|from| source::stated(from, request).transpose());
        let is_other_scheme = |value: &HeaderValue| {
            without_scheme(value).len() == value.len() && value.as_bytes().contains(&b' ')
        };
        values.find(|value| !value.as_ref().is_ok_and(is_other_scheme))
    }

    fn judge(&self, value: &HeaderValue) -> Result<Arc<Claims>, TokenError> {
        let token = without_scheme(value);
        if token.len() > MAX_TOKEN_BYTES {
            return Err(TokenError::Malformed);
        }
        let (digest, keys) = (*blake3::hash(token).as_bytes(), self.keys.current());
        let known = self.verified.get(&digest).filter(|known| known.edition == keys.edition);
        let verified = if let Some(known) = known {
            known
        } else {
            let verified = Arc::new(self.check(token, &keys)?);
            self.verified.insert(digest, Arc::clone(&verified));
            verified
        };
        verified.at(SystemTime::now()).map(|()| verified)
    }

    /// Checks everything except the validity period, since the result is cached.
    fn check(&self, token: &[u8], set: &KeySet) -> Result<Claims, TokenError> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| TokenError::Malformed)?;
        // RFC 7515: an extension that is not understood makes a token invalid.
        if header.crit.is_some() {
            return Err(TokenError::Malformed);
        }
        let algorithm = serde_json::to_value(header.alg).and_then(serde_json::from_value);
        let is_allowed =
            |one| self.config.algorithms.as_ref().is_none_or(|allowed| allowed.contains(&one));
        if !algorithm.is_ok_and(is_allowed) {
            return Err(TokenError::Algorithm);
        }
        let validation = self.validation(&header);
        let mut failure =
            if set.keys.is_empty() { TokenError::NoKeys } else { TokenError::UnknownKey };
        for key in set.keys.iter().filter_map(|key| usable(key, &header)) {
            self.checks.inc();
            let error = match jsonwebtoken::decode::<Value>(token, &key, &validation) {
                Ok(token) => return self.remember(&token.claims, set.edition),
                Err(error) => error,
            };
            failure = match error.kind() {
                ErrorKind::InvalidSignature => TokenError::Signature,
                ErrorKind::InvalidIssuer => return Err(TokenError::Issuer),
                ErrorKind::MissingRequiredClaim(name) if name == "iss" => {
                    return Err(TokenError::Issuer);
                }
                ErrorKind::InvalidAudience | ErrorKind::MissingRequiredClaim(_) => {
                    return Err(TokenError::Audience);
                }
                _ => return Err(TokenError::Malformed),
            };
        }
        Err(failure)
    }

    fn validation(&self, header: &Header) -> Validation {
        let Jwt { issuer, audience, .. } = &self.config;
        let mut validation = Validation::new(header.alg);
        validation.validate_exp = false;
        validation.validate_aud = !audience.is_empty();
        validation.set_audience(audience);
        validation.iss = (!issuer.is_empty()).then(|| issuer.iter().cloned().collect());
        let required = [("iss", issuer), ("aud", audience)].into_iter();
        let required = required.filter(|(_, values)| !values.is_empty());
        validation.required_spec_claims = required.map(|(name, _)| name.to_owned()).collect();
        validation
    }

    fn remember(&self, claims: &Value, edition: u64) -> Result<Claims, TokenError> {
        if !self.config.claims.iter().all(|(name, wanted)| has_claim(claims, name, wanted)) {
            return Err(TokenError::Claim);
        }
        let leeway = self.config.leeway.0.as_secs_f64();
        let starts = claims.get("nbf").map_or(Some(0.0), Value::as_f64);
        let (starts, ends) = starts.zip(claims["exp"].as_f64()).ok_or(TokenError::Malformed)?;
        Ok(Claims { edition, valid: starts - leeway..ends + leeway, values: self.named_in(claims) })
    }

    fn named_in(&self, claims: &Value) -> Vec<(Arc<str>, HeaderValue)> {
        let named = |name: &Arc<str>| {
            let text = match claim_in(claims, name)? {
                Value::String(text) => text.clone(),
                // A larger number would be rounded, and so name its neighbours too.
                Value::Number(number) if !number.is_f64() => number.to_string(),
                _ => return None,
            };
            Some((Arc::clone(name), source::as_name(text.as_bytes())?))
        };
        self.claims.iter().filter_map(named).collect()
    }
}

fn claim_in<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
    claims.get(name).or_else(|| claims.pointer(name))
}

/// In a list one member will do. OAuth writes its scopes as one string, with spaces between them.
fn has_claim(claims: &Value, name: &str, wanted: &[String]) -> bool {
    let is_wanted = |text: &str| wanted.iter().any(|own| own == text);
    let fits = |value: &Value| match value {
        Value::String(text) if matches!(name, "scope" | "scp") => text.split(' ').any(is_wanted),
        Value::String(text) => is_wanted(text),
        Value::Number(_) | Value::Bool(_) => is_wanted(&value.to_string()),
        _ => false,
    };
    claim_in(claims, name).is_some_and(|value| match value {
        Value::Array(members) => members.iter().any(fits),
        one => fits(one),
    })
}

fn without_scheme(value: &HeaderValue) -> &[u8] {
    match value.as_bytes().split_at_checked("Bearer ".len()) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"Bearer ") => token.trim_ascii(),
        _ => value.as_bytes(),
    }
}

fn usable(key: &Jwk, header: &Header) -> Option<DecodingKey> {
    let is_named =
        header.kid.is_none() || key.common.key_id.is_none() || key.common.key_id == header.kid;
    let is_meant = key.common.key_algorithm.is_none_or(|own| own == header.alg.into());
    let key = (is_named && is_meant).then(|| DecodingKey::from_jwk(key).ok())??;
    key.family().algorithms().contains(&header.alg).then_some(key)
}

impl Claims {
    pub fn claim(&self, name: &str) -> Option<HeaderValue> {
        self.values.iter().find(|(own, _)| **own == *name).map(|(_, value)| value.clone())
    }

    fn at(&self, now: SystemTime) -> Result<(), TokenError> {
        match now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64() {
            now if now >= self.valid.end => Err(TokenError::Expired),
            now if now < self.valid.start => Err(TokenError::Early),
            _ => Ok(()),
        }
    }

    fn weight(&self) -> u32 {
        let claims: usize =
            self.values.iter().map(|claim| size_of_val(claim) + claim.1.len()).sum();
        (OVERHEAD + claims).try_into().unwrap_or(u32::MAX)
    }
}

impl TokenError {
    fn refusal(self, detail: &str) -> Problem {
        let challenge = match self {
            // The token may well be good, and a 401 would make its owner log in again.
            Self::NoKeys => {
                return Problem::unavailable(detail);
            }
            Self::Missing => "Bearer",
            _ => r#"Bearer error="invalid_token""#,
        };
        Problem::refusal(StatusCode::UNAUTHORIZED, detail).with(&[("WWW-Authenticate", challenge)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remembered_token_still_expires() {
        let token = Claims { edition: 0, valid: 100.0..200.0, values: Vec::new() };
        let at = |seconds| token.at(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
        assert_eq!(
            [99, 100, 199, 200].map(at),
            [Err(TokenError::Early), Ok(()), Ok(()), Err(TokenError::Expired)]
        );
    }
}
