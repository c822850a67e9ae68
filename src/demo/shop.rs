//! A shop on gRPC, whose home page makes 13 calls. Each message is a `google.protobuf.StringValue`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::try_join_all;
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use http_body::Frame;
use http_body_util::BodyExt;
use prost::Message;
use tokio::time::Instant;

use super::app::ServiceCounts;
use super::{DemoError, cpu};
use crate::http::grpc::{self, Code, GrpcMessage};
use crate::http::remote::{Remote, RemoteConnector};
use crate::http::server::Handler;
use crate::http::{Body, Request, Response};
use crate::route::Address;

/// What `nearside advise` suggests for it: all reads but the cart and the advert.
pub const ROUTES: &str = "routes:
      - match: [POST /shop.Currency/**, POST /shop.Catalog/**]
        read_only: true
        cache: { ttl: 1m }";

const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
const CURRENCIES: [(&str, u64); 4] = [("EUR", 100), ("USD", 108), ("GBP", 85), ("JPY", 16_200)];
const PRICES: [u64; 9] = [199, 349, 520, 875, 1200, 1799, 2450, 4999, 8900];
const MAX_MESSAGE_BYTES: usize = 4096;

pub struct ShopBackend {
    pub cost: Duration,
    pub counts: Arc<ServiceCounts>,
    pub carts: RefCell<HashMap<String, u64>>,
}

pub struct ShopFrontend(Remote);

impl Handler for ShopBackend {
    async fn handle(self: Rc<Self>, mut request: Request, _now: Instant) -> Response {
        let body = request.body_mut().collect().await.map(http_body_util::Collected::to_bytes);
        let answer = text_of(&body.unwrap_or_default())
            .and_then(|asked| self.answer(request.uri().path(), asked));
        let mut trailers = HeaderMap::new();
        grpc::set_status(
            &mut trailers,
            if answer.is_some() { Code::Ok } else { Code::InvalidArgument },
            "",
        );
        let message = answer.and_then(|text| grpc::frame(&text.encode_to_vec()));
        let frames = message
            .map(|own| Frame::data(own.into()))
            .into_iter()
            .chain([Frame::trailers(trailers)]);
        let mut response = Response::new(Body::resumed(frames.collect(), Body::Empty));
        response.headers_mut().insert(CONTENT_TYPE, GRPC);
        response
    }
}

impl ShopBackend {
    fn answer(&self, method: &str, asked: String) -> Option<String> {
        self.counts.inside_calls.fetch_add(1, Ordering::Relaxed);
        let number = self.counts.lookups.fetch_add(1, Ordering::Relaxed);
        cpu::spend(self.cost);
        let mut carts = self.carts.borrow_mut();
        Some(match method {
            "/shop.Currency/ListCurrencies" => CURRENCIES.map(|(code, _)| code).join(" "),
            "/shop.Catalog/ListProducts" => PRICES.map(|price| price.to_string()).join(" "),
            "/shop.Currency/Convert" => {
                let (price, code) = asked.split_once(' ')?;
                converted(price.parse().ok()?, *CURRENCIES.iter().find(|own| own.0 == code)?)
            }
            "/shop.Cart/GetCart" => carts.get(&asked).copied().unwrap_or_default().to_string(),
            "/shop.Cart/AddItem" => {
                carts.entry(asked).and_modify(|items| *items += 1).or_insert(1).to_string()
            }
            "/shop.Ads/GetAd" => format!("advert {number}"),
            _ => return None,
        })
    }
}

impl Handler for ShopFrontend {
    async fn handle(self: Rc<Self>, request: Request, _now: Instant) -> Response {
        let visitor =
            request.headers().get("x-customer-id").and_then(|id| id.to_str().ok()?.parse().ok());
        let page = match (request.method(), visitor.unwrap_or(0)) {
            (&Method::POST, visitor) => self.call("Cart/AddItem", visitor.to_string()).await,
            (_, visitor) => self.home(visitor).await,
        };
        let status = if page.is_ok() { StatusCode::OK } else { StatusCode::BAD_GATEWAY };
        let mut response =
            Response::new(Body::Whole(page.unwrap_or_else(|error| error.to_string()).into()));
        *response.status_mut() = status;
        response
    }
}

impl ShopFrontend {
    pub fn new(backend: SocketAddr) -> Self {
        Self(Remote::new(RemoteConnector::new(Address::Ip(backend)).with_http2()))
    }

    async fn home(&self, visitor: usize) -> Result<String, DemoError> {
        let (currencies, products, cart, advert) = tokio::try_join!(
            self.call("Currency/ListCurrencies", String::new()),
            self.call("Catalog/ListProducts", String::new()),
            self.call("Cart/GetCart", visitor.to_string()),
            self.call("Ads/GetAd", String::new()),
        )?;
        let code =
            currencies.split(' ').cycle().nth(visitor % CURRENCIES.len()).unwrap_or_default();
        let convert = |price| self.call("Currency/Convert", format!("{price} {code}"));
        let prices = try_join_all(products.split(' ').map(convert)).await?;
        Ok([prices.join(", "), cart, advert].join("\n"))
    }

    async fn call(&self, method: &str, text: String) -> Result<String, DemoError> {
        let failed =
            |why: &dyn ToString| DemoError::Failed(format!("{method}: {}", why.to_string()));
        let request = http::Request::post(format!("http://shop/shop.{method}"));
        let body = grpc::frame(&text.encode_to_vec()).unwrap_or_default();
        let request = request.header(CONTENT_TYPE, GRPC).header(TE, "trailers").body(body.into());
        let response =
            self.0.fetch(request.map_err(|error| failed(&error))?, MAX_MESSAGE_BYTES).await;
        let response = response.map_err(|error| failed(&error.problem().detail()))?;
        let code = Code::stated_in(response.headers()).unwrap_or(Code::Unknown);
        text_of(response.body()).filter(|_| code == Code::Ok).ok_or_else(|| failed(&code.name()))
    }
}

/// `None` unless it is this visitor's home page.
pub fn items_in_cart(visitor: usize, page: &str) -> Option<u64> {
    let prices = PRICES.map(|price| converted(price, CURRENCIES[visitor % CURRENCIES.len()]));
    page.strip_prefix(&(prices.join(", ") + "\n"))?.split_once("\nadvert ")?.0.parse().ok()
}

fn converted(price: u64, (code, rate): (&str, u64)) -> String {
    format!("{} {code}", price.saturating_mul(rate) / 100)
}

fn text_of(body: &[u8]) -> Option<String> {
    String::decode(GrpcMessage::only(body)?.bytes).ok()
}
