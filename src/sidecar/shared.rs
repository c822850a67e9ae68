//! The stages of a call that several requests may share. It carries no one request's context.

use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::outbound::site;
use super::services::Call;
use crate::batch::Batcher;
use crate::http::{Caller, Next, Origin, Outcome, Request};
use crate::telemetry::{CallMeter, Naming, Observer};
use crate::upstream::{Client, Destination};

#[derive(Clone)]
pub struct Shared {
    batch: Option<Arc<Batcher>>,
    caller: Caller,
    upstream: Upstream,
}

impl Shared {
    pub fn new(
        call: &Call<'_>,
        caller: &Caller,
        client: &Rc<Client>,
        observer: Option<&Arc<Observer>>,
    ) -> Self {
        let Call { service, route, destination } = call;
        let upstream = Upstream {
            client: Rc::clone(client),
            service: Arc::clone(&service.name),
            destination: destination.clone(),
            timeout: route.timeout,
            calls: Arc::clone(&route.calls),
            observer: observer.cloned(),
        };
        Self { batch: route.batch.clone(), caller: caller.clone(), upstream }
    }
}

impl Next for Shared {
    async fn send(&self, request: Request) -> Outcome {
        let origin =
            Origin { service: &self.upstream.service, address: self.upstream.destination.asked() };
        match &self.batch {
            Some(batch) => batch.look_up(origin, &self.caller, request, &self.upstream).await,
            None => self.upstream.send(request).await,
        }
    }
}

#[derive(Clone)]
struct Upstream {
    client: Rc<Client>,
    service: Arc<str>,
    destination: Destination,
    timeout: Option<Duration>,
    calls: Arc<CallMeter>,
    observer: Option<Arc<Observer>>,
}

impl Next for Upstream {
    async fn send(&self, mut request: Request) -> Outcome {
        let observer = self.observer.as_ref().filter(|_| request.trail().is_some());
        let record = observer.and_then(|observer| {
            let naming =
                Naming { name: Some(format!("batch {}", self.service)), ..Naming::default() };
            observer.begin_shared(
                &mut request,
                site(&self.service, &naming, Ipv4Addr::LOCALHOST.into()),
            )
        });
        self.calls.count_sent();
        let mut outcome =
            self.client.send(&self.destination, self.timeout, request, Instant::now()).await;
        if let Some(record) = record {
            record.end_with(&mut outcome);
        }
        outcome
    }
}
