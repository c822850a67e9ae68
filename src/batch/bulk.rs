//! Makes the bulk call, and gives each lookup its part of the answer.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, SET_COOKIE};
use http::response::Parts;
use http::{HeaderMap, HeaderName, StatusCode};

use super::grpc;
use super::items::{Item, Items};
use super::plan::{BatchLookup, BatchPlan};
use crate::config::Missing;
use crate::http::directives::Directives;
use crate::http::grpc::{Code, ENCODING, GrpcMessage};
use crate::http::reuse::Unshareable;
use crate::http::{
    Body, Dialect, Key, Outcome, Problem, Request, Response, ResponseClass, ReturnedReads, Stage,
    StoredResponse, Variant, backend_vary, fields, folded,
};
use crate::telemetry::request::trace_bulk_call;

const MAX_ANSWER_BYTES: usize = 8 << 20;
const NO_SUCH_ID: &str = "the bulk answer has no such id";
const COLLECT_FOR: Duration = Duration::from_secs(10);

/// Every way that a batch can end.
#[derive(Clone)]
pub enum BatchOutcome {
    /// No other lookup joined, so the only one is sent unchanged.
    Alone,
    Answered(Arc<BulkAnswer>),
    /// A 429 or a 5xx, which every lookup gets: single calls would only add to the load.
    Overloaded(Arc<StoredResponse>),
    Failed(Problem),
    /// Refused, unreadable or not to be shared: each lookup makes its own call.
    Unusable,
}

pub struct BulkAnswer {
    /// The bulk response's head, without the headers that describe it as a whole.
    head: Parts,
    variant: Variant,
    /// A `no-store` answer may be split among one caller's lookups, but no item goes to two.
    is_single_use: bool,
    items: Items,
}

pub async fn call(
    plan: &BatchPlan,
    lookup: &BatchLookup,
    key: Key,
    ids: &[String],
    first: Request,
    next: impl Stage,
) -> BatchOutcome {
    let asked = first.headers().clone();
    let Some(mut request) = plan.bulk_request(lookup, ids, first) else {
        return BatchOutcome::Unusable;
    };
    request.hints_mut().is_own_work = true;
    let mut response = match trace_bulk_call(request, next).await {
        Ok(response) => response,
        Err(problem) => return BatchOutcome::Failed(problem),
    };
    let status = response.status();
    let is_overloaded = match ResponseClass::of_response(&response) {
        _ if status == StatusCode::TOO_MANY_REQUESTS => true,
        // A BatchGet is usually all or nothing, so its error may be about one id.
        ResponseClass::ServerError => plan.protobuf.is_none(),
        class => class.is_failure(),
    };
    // An error goes to all lookups, whatever their headers.
    let is_split = is_overloaded && backend_vary::header_names(response.headers()).next().is_some();
    if is_split || !backend_vary::fits_audience(key, response.headers()) {
        return BatchOutcome::Unusable;
    }
    if is_overloaded {
        fields::remove_where(response.headers_mut(), |name| name == SET_COOKIE);
    } else if status != StatusCode::OK || response.extensions().get::<Unshareable>().is_some() {
        return BatchOutcome::Unusable;
    }
    match StoredResponse::collect(&mut response, MAX_ANSWER_BYTES, COLLECT_FOR).await {
        Err(problem) => BatchOutcome::Failed(problem),
        Ok(Some(stored)) if is_overloaded => BatchOutcome::Overloaded(Arc::new(stored)),
        Ok(None) if is_overloaded => BatchOutcome::Failed(Problem::refusal(
            status,
            "the bulk call failed, and its answer was too large or too slow to be shared",
        )),
        Ok(stored) => stored
            .and_then(|stored| BulkAnswer::read(plan, key, ids, &asked, response, &stored.body))
            .map_or(BatchOutcome::Unusable, |answer| BatchOutcome::Answered(Arc::new(answer))),
    }
}

impl BatchOutcome {
    /// The service ran the call and failed, which one id alone can cause.
    pub fn is_server_error(&self) -> bool {
        matches!(self, Self::Overloaded(stored) if ResponseClass::of_status(stored.status) == ResponseClass::ServerError)
    }

    /// `None` when the lookup has to make its own call.
    pub fn answer(
        self,
        plan: &BatchPlan,
        id: &str,
        is_repeat: bool,
        request: &HeaderMap,
    ) -> Option<Outcome> {
        match self {
            Self::Alone | Self::Unusable => None,
            Self::Failed(problem) => Some(Err(problem)),
            Self::Overloaded(stored) => {
                let mut response = stored.respond();
                StoredResponse::unpack(&mut response);
                Some(Ok(response))
            }
            Self::Answered(answer) if is_repeat && answer.is_single_use => None,
            Self::Answered(answer) => answer.part(plan, id, request).map(Ok),
        }
    }
}

impl BulkAnswer {
    fn read(
        plan: &BatchPlan,
        key: Key,
        ids: &[String],
        asked: &HeaderMap,
        response: Response,
        body: &Bytes,
    ) -> Option<Self> {
        let (mut head, _) = response.into_parts();
        let directives = Directives::of(&head.headers);
        let is_personal = directives.private || directives.no_store;
        let is_encoded =
            head.headers.get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity");
        if is_encoded || head.headers.contains_key(SET_COOKIE) || (is_personal && !key.is_private) {
            return None;
        }
        fields::remove_where(&mut head.headers, describes_whole);
        let items = match plan.protobuf {
            Some(numbers) => {
                let message = GrpcMessage::decoded(body, &head.headers)?.into_owned();
                fields::set(&mut head.headers, ENCODING, None);
                grpc::items(numbers, &message.into(), ids)?
            }
            None => Items::read(body, &plan.items_at, &plan.id_at, ids)?,
        };
        Some(Self {
            variant: Variant::of(&head.headers, asked)?,
            is_single_use: directives.no_store,
            items,
            head,
        })
    }

    fn part(&self, plan: &BatchPlan, id: &str, request: &HeaderMap) -> Option<Response> {
        if !self.variant.fits(request) {
            return None;
        }
        match (self.items.get(id), plan.missing) {
            (Item::Found(item), _) => {
                let body = match plan.protobuf {
                    Some(numbers) => grpc::single_body(numbers, item)?,
                    None => [plan.wrap.0.as_bytes(), item, plan.wrap.1.as_bytes()].concat(),
                };
                let mut head = self.head.clone();
                head.headers.insert(CONTENT_LENGTH, body.len().into());
                Some(Response::from_parts(head, Body::Whole(body.into())))
            }
            (Item::Absent, Missing::NotFound) if plan.protobuf.is_some() => {
                Some(self.with_reads(folded::status(Code::NotFound, NO_SUCH_ID)))
            }
            (Item::Absent, Missing::NotFound) => {
                let problem = Problem::refusal(StatusCode::NOT_FOUND, NO_SUCH_ID);
                let mut response = problem.respond(Dialect::Http);
                StoredResponse::unpack(&mut response);
                Some(self.with_reads(response))
            }
            (Item::Absent | Item::Doubtful, _) => None,
        }
    }

    /// That an item is absent rests on what the bulk answer was built from.
    fn with_reads(&self, mut response: Response) -> Response {
        if let Some(returned) = self.head.extensions.get::<ReturnedReads>() {
            response.extensions_mut().insert(returned.clone());
        }
        let vary = fields::members(&self.head.headers, &backend_vary::NEARSIDE_VARY);
        vary.collect::<backend_vary::BackendVary>().add_to(response.headers_mut());
        response
    }
}

fn describes_whole(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "accept-ranges"
            | "content-digest"
            | "content-disposition"
            | "content-encoding"
            | "content-location"
            | "content-md5"
            | "content-range"
            | "digest"
            | "etag"
            | "last-modified"
            | "link"
            | "repr-digest"
            | "trailer"
            | "transfer-encoding"
            | "x-total-count"
    )
}
