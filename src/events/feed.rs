//! A shaped stream of server-sent events, as a response's body.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::task::yield_now;
use tokio::time::Instant;

use super::flow::Flow;
use super::policy::CloseReason;
use super::relay::READ_AT_ONCE;
use super::sse::SseReader;
use crate::http::{Body, BodyError};
use crate::net::{LazyTimer, Task, spawn_owned};

pub struct SseBody {
    shared: Rc<RefCell<SseShared>>,
    timer: LazyTimer,
    /// A separate task, since the body is not polled while the client is slow.
    _reader: Task,
}

struct SseShared {
    flow: Flow,
    client: Option<Waker>,
    /// Set when the app has ended the stream. The waiting events still go out first.
    rest: Option<Vec<u8>>,
    failure: Option<BodyError>,
}

impl SseBody {
    pub fn start(flow: Flow, app: Body) -> Self {
        let departure = flow.departure();
        let shared =
            Rc::new(RefCell::new(SseShared { flow, client: None, rest: None, failure: None }));
        let own = Rc::clone(&shared);
        let reader = spawn_owned(async move {
            let reading = async {
                read(app, &own).await;
                std::future::pending::<()>().await;
            };
            tokio::select! {
                () = reading => {}
                () = departure => change(&own, |own| own.flow.close_for(CloseReason::Drain, Instant::now())),
            }
        });
        Self { shared, timer: LazyTimer::new(), _reader: reader }
    }
}

async fn read(mut app: Body, shared: &RefCell<SseShared>) {
    let mut reader = SseReader::default();
    while !shared.borrow().flow.is_closed() {
        let data = match app.frame().await {
            Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
            None => return change(shared, |own| own.rest = Some(reader.into_rest())),
            Some(Err(error)) => {
                return change(shared, |own| {
                    own.flow.close_with(b"", Instant::now());
                    own.failure = Some(error);
                });
            }
        };
        for piece in data.chunks(READ_AT_ONCE) {
            change(shared, |own| reader.read(piece, &mut own.flow, Instant::now()));
            if piece.len() == READ_AT_ONCE {
                yield_now().await;
            }
        }
    }
}

fn change(shared: &RefCell<SseShared>, change: impl FnOnce(&mut SseShared)) {
    let mut shared = shared.borrow_mut();
    change(&mut shared);
    shared.client.take().into_iter().for_each(Waker::wake);
}

impl http_body::Body for SseBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Self { shared, timer, .. } = &mut *self;
        let SseShared { flow, client, rest, failure } = &mut *shared.borrow_mut();
        loop {
            let now = Instant::now();
            flow.advance(now);
            if let Some(rest) = rest.take_if(|_| flow.is_empty()) {
                flow.close_with(&rest, now);
            }
            if !flow.output.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(
                    std::mem::take(&mut flow.output).freeze(),
                ))));
            }
            if flow.is_closed() {
                return Poll::Ready(failure.take().map(Err));
            }
            *client = Some(cx.waker().clone());
            ready!(timer.poll(cx, flow.next_deadline()));
        }
    }
}
