//! Tells whether a GraphQL request only reads, and whether its answer is a success.
//!
//! Whatever a server might read in another way than this does counts as a write.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use apollo_parser::Parser;
use apollo_parser::cst::{Definition, OperationDefinition};
use aws_lc_rs::digest::{SHA256, digest};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, Method};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Request, coding};

const MAX_TOKENS: usize = 15_000;
const MAX_DEPTH: usize = 64;
const MAX_NAME_BYTES: usize = 256;
const MAX_PERSISTED: u64 = 10_000;

/// A document's SHA-256, and the `operationName` that came with it.
type PersistedKey = (Box<str>, Option<Box<str>>);

/// The persisted queries that were seen with their text, and their names. A hash is checked against
/// its text, so this holds for every route and outlasts a reload.
static PERSISTED: LazyLock<moka::sync::Cache<PersistedKey, Option<Arc<str>>>> =
    LazyLock::new(|| moka::sync::Cache::new(MAX_PERSISTED));

#[derive(Debug, PartialEq, Eq)]
pub enum GraphqlOperation {
    /// With its name, if it has one.
    Query(Option<Arc<str>>),
    /// It changes no data, but the server must see it.
    Unshared,
    Write,
}

/// An unknown key could name a stored document, such as `id`, or be `Query` to a lenient server.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct GraphqlParameters {
    query: Option<String>,
    operation_name: Option<String>,
    #[serde(rename = "variables")]
    _variables: Option<IgnoredAny>,
    extensions: Option<GraphqlExtensions>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GraphqlExtensions {
    persisted_query: Option<PersistedQuery>,
    #[serde(flatten)]
    others: BTreeMap<String, Option<IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PersistedQuery {
    sha256_hash: String,
}

/// `body` is absent if it could not be read whole.
pub fn operation(request: &Request, body: Option<&[u8]>) -> GraphqlOperation {
    let in_url = request.uri().query().unwrap_or_default();
    let parameters = match body {
        Some(body) if request.method() == Method::POST => {
            // Servers differ on whether the URL or the body wins, but clients add harmless labels.
            let is_clear =
                !form_urlencoded::parse(in_url.as_bytes()).any(|(name, _)| may_select(&name));
            is_clear.then(|| GraphqlParameters::of_body(request.headers(), body)).flatten()
        }
        // A health check, or a browser that wants the playground.
        Some([]) if in_url.is_empty() => return GraphqlOperation::Unshared,
        Some([]) => GraphqlParameters::of_url(in_url),
        _ => None,
    };
    parameters.and_then(GraphqlParameters::read).unwrap_or(GraphqlOperation::Write)
}

/// Whether a parameter of this name might give a server another document or operation.
fn may_select(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let words = ["query", "operationname", "extensions", "doc", "hash", "persist"];
    name.ends_with("id") || words.iter().any(|word| name.contains(word))
}

impl GraphqlParameters {
    fn of_body(headers: &HeaderMap, body: &[u8]) -> Option<Self> {
        let is_plain = !headers.contains_key(CONTENT_ENCODING) && is_utf8(headers);
        match media_type(headers).filter(|_| is_plain)?.as_str() {
            "application/json" => from_object(body),
            "application/graphql" => {
                Some(Self { query: Some(str::from_utf8(body).ok()?.to_owned()), ..Self::default() })
            }
            _ => None,
        }
    }

    fn of_url(query: &str) -> Option<Self> {
        let mut own = Self::default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let is_repeated = match &*name {
                "query" => own.query.replace(value.into_owned()).is_some(),
                "operationName" => own.operation_name.replace(value.into_owned()).is_some(),
                "extensions" => own.extensions.replace(from_object(value.as_bytes())?).is_some(),
                "variables" => false,
                _ => return None,
            };
            if is_repeated {
                return None;
            }
        }
        Some(own)
    }

    /// `None` unless it is surely a query.
    fn read(self) -> Option<GraphqlOperation> {
        if self.extensions.iter().flat_map(|own| own.others.keys()).any(|name| may_select(name)) {
            return None;
        }
        let selected = self.operation_name.as_deref().filter(|name| !name.is_empty());
        let Some(persisted) = self.extensions.and_then(|own| own.persisted_query) else {
            return Some(GraphqlOperation::Query(selected_query(&self.query?, selected)?.0));
        };
        let key = (persisted.sha256_hash.into(), selected.map(Box::from));
        let Some(text) = self.query else {
            return PERSISTED.get(&key).map(GraphqlOperation::Query);
        };
        let hash = digest(&SHA256, text.as_bytes());
        let stated = blake3::Hash::from_hex(&*key.0).ok()?;
        let name = selected_query(&text, selected).filter(|_| stated == *hash.as_ref())?.0;
        PERSISTED.insert(key, name);
        // The server has asked for the text, and will ask again if a stored answer keeps it away.
        Some(GraphqlOperation::Unshared)
    }
}

/// A query's name, if it has one.
pub struct QueryName(pub Option<Arc<str>>);

/// `None` unless the document is sound, and `selected` picks exactly one operation, which is a query.
pub fn selected_query(document: &str, selected: Option<&str>) -> Option<QueryName> {
    let tree = Parser::new(document).token_limit(MAX_TOKENS).recursion_limit(MAX_DEPTH).parse();
    if tree.errors().len() > 0 {
        return None;
    }
    let name_of = |operation: &OperationDefinition| operation.name().map(|name| name.text());
    let mut picked = tree.document().definitions().filter_map(|definition| match definition {
        Definition::OperationDefinition(one) => {
            (selected.is_none() || name_of(&one).as_deref() == selected).then_some(one)
        }
        _ => None,
    });
    let operation = picked.next().filter(|_| picked.next().is_none())?;
    let name = name_of(&operation);
    let is_query = operation.operation_type().is_none_or(|kind| kind.query_token().is_some());
    (is_query && name.as_ref().is_none_or(|name| name.len() <= MAX_NAME_BYTES))
        .then(|| QueryName(name.as_deref().map(Arc::from)))
}

/// Other answers, such as those to `@defer`, are streams.
pub fn is_json(response: &HeaderMap) -> bool {
    media_type(response).is_some_and(|kind| kind == "application/json" || kind.ends_with("+json"))
}

/// As `is_success`, for a body that may be compressed.
pub fn is_good(response: &HeaderMap, body: &[u8]) -> bool {
    let mut codings = response.get_all(CONTENT_ENCODING).iter();
    match (codings.next(), codings.next()) {
        (None, _) => is_success(body),
        (Some(used), None) => {
            coding::decode(used.as_bytes(), body).is_some_and(|text| is_success(&text))
        }
        (Some(_), Some(_)) => false,
    }
}

pub fn is_success(answer: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct GraphqlAnswer {
        data: Option<IgnoredAny>,
        errors: Option<Vec<IgnoredAny>>,
    }
    from_object::<GraphqlAnswer>(answer)
        .is_some_and(|own| own.data.is_some() && own.errors.is_none_or(|all| all.is_empty()))
}

/// serde would also take an array, field by field.
fn from_object<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Option<T> {
    json.trim_ascii_start().starts_with(b"{").then(|| serde_json::from_slice(json).ok())?
}

fn is_utf8(headers: &HeaderMap) -> bool {
    let line = headers.get(CONTENT_TYPE).and_then(|line| line.to_str().ok()).unwrap_or_default();
    let line = line.to_ascii_lowercase().replace([' ', '\t', '"'], "");
    line.split(';').filter(|own| own.starts_with("charset")).all(|own| own == "charset=utf-8")
}

fn media_type(headers: &HeaderMap) -> Option<String> {
    let mut lines = headers.get_all(CONTENT_TYPE).iter();
    let line = lines.next().filter(|_| lines.next().is_none())?.to_str().ok()?;
    Some(line.split(';').next()?.trim().to_ascii_lowercase())
}
