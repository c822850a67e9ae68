//! The one answer to "may these two requests share a response?"

use std::borrow::Cow;
use std::hash::{Hash, Hasher};

use http::header::{
    ACCEPT_ENCODING, ACCEPT_LANGUAGE, AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, COOKIE, HOST,
    VARY,
};
use http::uri::{Authority, PathAndQuery};
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::incidental::Ignored;
use super::splits::KeyParts;
use super::{Caller, Content, Request, backend_vary, coding, fields, grpc};
use crate::config::{self, Share};
use crate::route::{Address, Wildcard};

/// Requests with equal keys may share an answer, if they also agree on its `Variant`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub digest: Digest,
    /// Whether the audience is a single user, as `Cache-Control: private` demands.
    pub is_private: bool,
    /// Whether the audience is a single customer, or a part of one.
    pub is_of_one_customer: bool,
    /// The route's `graphql.ignore_no_store`.
    pub ignores_no_store: bool,
}

/// The server that a request's path and query are asked of.
#[derive(Debug, Clone, Copy)]
pub struct Origin<'a> {
    pub service: &'a str,
    /// Set when the call goes where the app was going, since each may be another server.
    pub address: Option<&'a Address>,
}

/// A route's rule for who is in an answer's audience.
#[derive(Debug, Clone, Default)]
pub struct Sharing {
    share: Share,
    key_headers: Vec<HeaderName>,
    ignored: Ignored,
    ignores_no_store: bool,
}

impl Sharing {
    pub fn new(share: Share, route: &config::Route) -> Self {
        // A GraphQL server must answer in a type that `Accept` lists, and few say so in `Vary`.
        let negotiated = route.graphql.as_ref().map(|_| http::header::ACCEPT);
        Self {
            share,
            key_headers: route
                .key_headers
                .iter()
                .map(|name| name.0.clone())
                .chain(negotiated)
                .collect(),
            ignored: Ignored {
                headers: route.ignore_headers.to_vec(),
                cookies: route.ignore_cookies.to_vec(),
            },
            ignores_no_store: route.graphql.as_ref().is_some_and(|own| own.ignore_no_store),
        }
    }

    /// As it would be with these in `ignore_cookies` too.
    pub fn ignoring(&self, cookies: impl Iterator<Item = Wildcard>) -> Self {
        let mut wider = self.clone();
        wider.ignored.cookies.extend(cookies);
        wider
    }

    /// What tells this request from others for the same thing. `vary` is the answers' `Variant`.
    pub fn parts(
        &self,
        request: &Request,
        vary: &[HeaderName],
        digest: impl Fn(&str, &[u8]) -> u64 + Copy,
    ) -> KeyParts {
        let (mut parts, headers) = (KeyParts::default(), request.headers());
        let is_exact = matches!(self.audience(request.caller()), Audience::Exact);
        for name in vary.iter().chain(&self.key_headers) {
            let name = if name.as_str().starts_with(ACCEPTS) { &ACCEPT_ENCODING } else { name };
            for line in headers.get_all(name) {
                parts.add(name.as_str(), line.as_bytes(), digest);
            }
        }
        if is_exact {
            parts.add(HOST.as_str(), authority(request).as_bytes(), digest);
            for (name, line) in self.all_that_count(request) {
                parts.add(name, &line, digest);
            }
        }
        parts
    }

    /// The parts of the request's key, by name.
    pub fn describe(&self, request: &Request) -> Vec<String> {
        let audience = match self.audience(request.caller()) {
            Audience::Everyone => None,
            Audience::Customer(_) => Some("the customer"),
            Audience::User(..) => Some("the customer and the user"),
            Audience::Exact => Some("the host"),
        };
        let body =
            matches!(request.content(), Content::Keyed(_)).then_some("the method and the body");
        let backend = request.destination().backend().map(|_| "the backend");
        let fixed = ["the service", "the path and query"].into_iter();
        let fixed = fixed.chain(backend).chain(body).chain(audience);
        let headers = self.parts(request, &[], |_, _| 0).0.into_iter().map(|(name, _)| name);
        let mut headers: Vec<_> = headers.filter(|name| **name != *HOST.as_str()).collect();
        headers.dedup();
        fixed.map(str::to_owned).chain(headers.iter().map(|name| format!("`{name}`"))).collect()
    }

    /// A digest of all of the key that is not among its `parts`.
    pub fn resource(&self, request: &Request) -> Digest {
        let mut input = Input::default();
        input.push_target(target(request), request);
        input.push_content(request);
        input.push_audience(&self.audience(request.caller()));
        input.digest()
    }

    pub fn key(&self, request: &Request) -> Key {
        self.key_for(target(request), request)
    }

    /// The key that the request would have if it asked for `target`.
    pub fn key_for(&self, target: &str, request: &Request) -> Key {
        let mut input = Input::default();
        input.push_target(target, request);
        input.push_named(&self.key_headers, request.headers());
        let has_host_in_target =
            request.uri().authority().is_some() && self.key_headers.contains(&HOST);
        if has_host_in_target || request.hints().names_other_host {
            input.push(b"h");
            input.push(authority(request).as_bytes());
            input.push_named(&[HOST], request.headers());
        }
        input.push_content(request);
        let audience = self.audience(request.caller());
        input.push_audience(&audience);
        if matches!(audience, Audience::Exact) {
            input.push(authority(request).as_bytes());
            for (name, line) in self.all_that_count(request) {
                input.push(name.as_bytes());
                input.push(&line);
            }
        }
        Key {
            digest: input.digest(),
            is_private: matches!(audience, Audience::User(..) | Audience::Exact),
            is_of_one_customer: !matches!(audience, Audience::Everyone),
            ignores_no_store: self.ignores_no_store,
        }
    }

    fn audience<'a>(&self, caller: &'a Caller) -> Audience<'a> {
        match (self.share, &caller.customer, &caller.user) {
            (Share::Everyone, ..) => Audience::Everyone,
            _ if caller.is_ambiguous => Audience::Exact,
            (Share::Customer, Some(customer), _) => Audience::Customer(customer),
            (Share::User, customer, Some(user)) if customer.is_some() || !caller.has_customers => {
                Audience::User(customer.as_ref(), user)
            }
            (Share::Exact | Share::Customer | Share::User, ..) => Audience::Exact,
        }
    }

    /// The headers that count under `exact`, by name.
    fn all_that_count<'a>(&self, request: &'a Request) -> SmallVec<[CountedField<'a>; 16]> {
        let counted = |(name, line): (&'a HeaderName, &'a HeaderValue)| {
            let is_own_port = name == HOST && request.hints().names_own_port;
            let line = if is_own_port { OWN_PORT.as_bytes() } else { line.as_bytes() };
            Some((name.as_str(), self.ignored.rest_of(name.as_str(), line)?))
        };
        let mut fields: SmallVec<[_; 16]> = request.headers().iter().filter_map(counted).collect();
        // Stable, because the order of one name's lines has meaning.
        fields.sort_by_key(|&(name, _)| name);
        fields
    }
}

type CountedField<'a> = (&'a str, Cow<'a, [u8]>);

/// What a route's `share` comes to for one caller.
enum Audience<'a> {
    Everyone,
    Customer(&'a HeaderValue),
    User(Option<&'a HeaderValue>, &'a HeaderValue),
    Exact,
}

fn target(request: &Request) -> &str {
    request.uri().path_and_query().map_or("", PathAndQuery::as_str)
}

/// Stands for the service's own port, whatever its number here. No `Host` can be this.
const OWN_PORT: &str = "\n";

/// HTTP/2's Host. A service's own port stands for its name, since each sidecar may use another.
fn authority(request: &Request) -> &str {
    match request.uri().authority() {
        Some(_) if request.hints().names_own_port => OWN_PORT,
        stated => stated.map_or("", Authority::as_str),
    }
}

/// Followed by a coding, it stands among a variant's names for whether the caller accepts that.
const ACCEPTS: &str = "nearside-accepts-";

/// The request headers that an answer depends on, and the values that they had.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Variant {
    pub names: Box<[HeaderName]>,
    pub values: Digest,
}

impl Variant {
    /// `None` when the answer fits no other request: `Vary: *`, or a `Vary` that is unreadable.
    pub fn of(response: &HeaderMap, request: &HeaderMap) -> Option<Self> {
        let mut names = fields::members(response, &VARY)
            .chain(backend_vary::header_names(response))
            .map(|name| HeaderName::from_bytes(name).ok().filter(|name| name != "*"))
            .collect::<Option<Vec<_>>>()?;
        // HTTP/2 has its host in the target, which a variant does not see.
        if names.contains(&HOST) && !request.contains_key(HOST) {
            return None;
        }
        // Whatever `Vary` says, an answer goes to all who accept its coding, and to nobody else.
        names.retain(|name| name != ACCEPT_ENCODING);
        for used in fields::members(response, &CONTENT_ENCODING) {
            let name = HeaderName::from_bytes(&[ACCEPTS.as_bytes(), used].concat()).ok();
            // An origin may compress for a caller who did not ask. That answer fits only its like.
            names.push(name.filter(|_| coding::accepts(request, used)).unwrap_or(ACCEPT_ENCODING));
        }
        if response.get(grpc::ENCODING).is_some_and(|used| used != "identity") {
            names.push(grpc::ACCEPT_ENCODING);
        }
        names.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        names.dedup();
        Some(Self { values: Self::values_of(&names, request), names: names.into() })
    }

    /// Lists count as RFC 9111 section 4.1 allows: whatever their lines and spaces.
    pub fn values_of(names: &[HeaderName], request: &HeaderMap) -> Digest {
        if names.is_empty() {
            return Digest::default();
        }
        let mut input = Input::default();
        for name in names {
            if let Some(used) = name.as_str().strip_prefix(ACCEPTS) {
                input.push(name.as_str().as_bytes());
                input.push(if coding::accepts(request, used.as_bytes()) { b"y" } else { b"n" });
                continue;
            }
            let lines = || request.get_all(name).into_iter().map(HeaderValue::as_bytes);
            if matches!(*name, AUTHORIZATION | COOKIE) || lines().any(|line| line.contains(&b'"')) {
                input.push(b"");
                input.push_named(std::slice::from_ref(name), request);
                continue;
            }
            let members = || lines().flat_map(|line| line.split(|&byte| byte == b','));
            input.push(name.as_str().as_bytes());
            input.push_count(members().count());
            for member in members().map(<[u8]>::trim_ascii) {
                match *name {
                    ACCEPT_ENCODING | ACCEPT_LANGUAGE => input.push(&member.to_ascii_lowercase()),
                    _ => input.push(member),
                }
            }
        }
        input.digest()
    }

    pub fn fits(&self, request: &HeaderMap) -> bool {
        Self::values_of(&self.names, request) == self.values
    }
}

/// BLAKE3, so that nobody can make two different inputs collide.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of_fields(names: &[HeaderName], headers: &HeaderMap) -> Self {
        let mut input = Input::default();
        input.push_named(names, headers);
        input.digest()
    }

    /// Of a request's method, its body, and the headers that say how to read that.
    pub fn of_content(request: &Request, body: &[u8]) -> Self {
        let mut input = Input::default();
        input.push(request.method().as_str().as_bytes());
        input.push_named(&[CONTENT_TYPE, CONTENT_ENCODING, grpc::ENCODING], request.headers());
        Self(blake3::Hasher::new().update(&input.0).update(body).finalize().into())
    }

    /// Enough to tell things apart where a mistake only spoils a count.
    pub fn short(self) -> u64 {
        u64::from_be_bytes(*self.0.first_chunk().unwrap_or(&[0; 8]))
    }

    /// A digest of both. Each is as good as random, so mixing their bits is enough.
    pub fn and(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] ^ other.0[at]))
    }
}

impl Hash for Digest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.0[..16]);
    }
}

/// Parts with their lengths, so that no two lists of parts give the same bytes.
#[derive(Default)]
struct Input(SmallVec<[u8; 256]>);

impl Input {
    fn push(&mut self, part: &[u8]) {
        self.push_count(part.len());
        self.0.extend_from_slice(part);
    }

    /// LEB128: short inputs stay within one block of the hash.
    fn push_count(&mut self, mut count: usize) {
        while count >= 0x80 {
            self.0.push(count.to_le_bytes()[0] | 0x80);
            count >>= 7;
        }
        self.0.push(count.to_le_bytes()[0]);
    }

    fn push_named(&mut self, names: &[HeaderName], headers: &HeaderMap) {
        self.push_count(names.len());
        for name in names {
            let values = headers.get_all(name);
            self.push(name.as_str().as_bytes());
            self.push_count(values.iter().count());
            values.iter().for_each(|value| self.push(value.as_bytes()));
        }
    }

    fn push_target(&mut self, target: &str, request: &Request) {
        let origin = request.origin();
        self.push(origin.service.as_bytes());
        match request.destination().backend() {
            Some(backend) => self.push(&backend.key.0),
            None => {
                self.push(origin.address.map(Address::to_string).unwrap_or_default().as_bytes());
            }
        }
        self.push(target.as_bytes());
    }

    fn push_content(&mut self, request: &Request) {
        if let Content::Keyed(digest) = request.content() {
            self.push(b"b");
            self.push(&digest.0);
        }
    }

    fn push_audience(&mut self, audience: &Audience<'_>) {
        match audience {
            Audience::Everyone => self.push(b"*"),
            Audience::Customer(customer) => {
                self.push(b"c");
                self.push(customer.as_bytes());
            }
            Audience::User(customer, user) => {
                self.push(b"u");
                self.push(customer.map_or(b"", HeaderValue::as_bytes));
                self.push(user.as_bytes());
            }
            Audience::Exact => self.push(b"x"),
        }
    }

    fn digest(&self) -> Digest {
        Digest(blake3::hash(&self.0).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::fields::from_lines;

    fn key(share: Share, lines: &[&str], customer: Option<&str>, user: Option<&str>) -> Key {
        let value = |text: Option<&str>| text.map(|text| text.parse().unwrap());
        let mut request = Request::default();
        *request.headers_mut() = from_lines(lines);
        *request.caller_mut() = Caller {
            customer: value(customer),
            user: value(user),
            has_customers: true,
            ..Caller::default()
        };
        Sharing { share, ..Sharing::default() }.key(&request)
    }

    #[test]
    fn exact_counts_every_header_but_the_incidental_ones_in_any_order() {
        let exact = |lines| key(Share::Exact, lines, None, None);
        assert_eq!(exact(&["a: 1", "b: 2"]), exact(&["b: 2", "traceparent: t", "a: 1"]));
        assert_ne!(exact(&["a: 1"]), exact(&["a: 1", "x-tenant: t"]));
        assert_ne!(exact(&["a: 1", "a: 2"]), exact(&["a: 2", "a: 1"]));
        assert_ne!(exact(&["a: bc"]), exact(&["ab: c"]));
    }

    #[test]
    fn a_user_is_a_user_of_one_customer() {
        let user = |customer, user| key(Share::User, &[], Some(customer), Some(user));
        assert_ne!(user("acme", "1"), user("zeta", "1"));
        assert_ne!(user("a", "bc"), user("ab", "c"));
    }

    #[test]
    fn a_user_whose_customer_is_unknown_shares_only_exactly() {
        let with_token = |token| key(Share::User, &[token], None, Some("1"));
        assert_ne!(with_token("authorization: acme"), with_token("authorization: zeta"));
    }

    #[test]
    fn without_a_caller_exact_applies() {
        for share in [Share::User, Share::Customer] {
            assert_eq!(key(share, &["a: 1"], None, None), key(Share::Exact, &["a: 1"], None, None));
        }
    }

    #[test]
    fn an_absent_header_is_not_an_empty_one() {
        let variant = Variant::of(&from_lines(&["vary: X-A"]), &from_lines(&["x-a: "])).unwrap();
        assert!(variant.fits(&from_lines(&["x-a: ", "b: 1"])));
        assert!(!variant.fits(&HeaderMap::new()));
    }
}
