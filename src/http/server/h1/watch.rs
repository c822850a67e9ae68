//! Watches an HTTP/1 caller for timeouts and hang-ups, while hyper is waiting for something else.

use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;

use super::End;
use super::framing::Position;
use super::io::{ContinueState, Http1Io};
use crate::http::Downstream;
use crate::http::server::timeouts::{self, Activity};
use crate::memory::{BUDGET, Pressure};
use crate::net::{DrainPhase, LazyTimer, Stream};

/// A half-close and a hang-up look the same, except that a half-close follows the request at once.
pub const HALF_CLOSE_WITHIN: Duration = Duration::from_secs(1);
/// Many apps take any end of input for a hang-up. One that comes this soon after the request is
/// kept from the app, unless nothing of the answer comes before the first check.
const SURELY_HALF_CLOSE_WITHIN: Duration = Duration::from_millis(100);
pub const CHECK_EVERY: Duration = Duration::from_millis(500);

pub struct CallerWatch {
    timer: LazyTimer,
    for_head: Option<Duration>,
    downstream: Option<Rc<Downstream>>,
    input_ended: Option<InputEnded>,
    next_check: Instant,
}

struct InputEnded {
    at: Instant,
    looks_like_hang_up: bool,
    writes_seen: u64,
    silent_for: Duration,
    was_checked: bool,
}

impl CallerWatch {
    pub fn new(
        timer: LazyTimer,
        for_head: Option<Duration>,
        downstream: Option<&Rc<Downstream>>,
    ) -> Self {
        let (downstream, next_check) = (downstream.cloned(), Instant::now());
        Self { timer, for_head, downstream, input_ended: None, next_check }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, io: &mut Http1Io, phase: DrainPhase) -> Poll<End> {
        let activity = io.activity(self.for_head);
        let end = match activity {
            Activity::Busy => return self.poll_caller_gone(cx, io).map(|()| End::CallerGone),
            Activity::Idle { .. } if io.uploads.poll_finished(cx).is_pending() => {
                return Poll::Pending;
            }
            Activity::Idle { since } if phase < DrainPhase::Closing => {
                let parked_at = since + timeouts::PARK_AFTER;
                return self.timer.poll(cx, Some(parked_at)).map(|()| End::Parked);
            }
            Activity::Idle { .. } => End::Idle,
            // Probes are small, and come whole.
            Activity::ReceivingHead { .. } if BUDGET.is_under(Pressure::High) => {
                return Poll::Ready(End::NoRoomForHead);
            }
            Activity::ReceivingHead { .. } => End::SlowHead,
        };
        ready!(self.timer.poll(cx, activity.deadline(phase)));
        match (end, &io.stream) {
            (End::Idle, Some(stream)) if !stream.is_silent() => Poll::Pending,
            (end, _) => Poll::Ready(end),
        }
    }

    fn poll_caller_gone(&mut self, cx: &mut Context<'_>, io: &mut Http1Io) -> Poll<()> {
        let awaits_permission = io.awaits_permission();
        let Some(stream) = &mut io.stream else { return Poll::Ready(()) };
        if self.input_ended.is_none() {
            // Otherwise hyper is reading, or holding back on purpose.
            let may_read = awaits_permission || io.framing.position() == Position::Between;
            if !may_read {
                return self.poll_reset(cx, io);
            }
            let read =
                if stream.ahead().is_empty() { ready!(stream.poll_read_ahead(cx)) } else { Ok(1) };
            match read {
                Ok(1..) => {
                    // A caller that is tired of waiting for `100 Continue` sends its body anyway.
                    io.decide_upload(ContinueState::Granted);
                    return self.poll_reset(cx, io);
                }
                Ok(0) if !awaits_permission => self.note_input_end(io),
                Ok(0) | Err(_) => return Poll::Ready(()),
            }
        }
        self.poll_hang_up(cx, io)
    }

    /// Behind input that nobody is reading, a reset wakes no task, and has to be asked for.
    fn poll_reset(&mut self, cx: &mut Context<'_>, io: &Http1Io) -> Poll<()> {
        loop {
            ready!(self.timer.poll(cx, Some(self.next_check.max(io.since + CHECK_EVERY))));
            if io.stream.as_ref().is_none_or(Stream::is_broken) {
                return Poll::Ready(());
            }
            self.next_check = Instant::now() + CHECK_EVERY;
        }
    }

    fn note_input_end(&mut self, io: &Http1Io) {
        let now = Instant::now();
        self.next_check = now + CHECK_EVERY;
        self.input_ended = Some(InputEnded {
            at: now,
            looks_like_hang_up: now > io.since + HALF_CLOSE_WITHIN,
            writes_seen: io.output.writes,
            silent_for: Duration::ZERO,
            was_checked: false,
        });
        if now > io.since + SURELY_HALF_CLOSE_WITHIN {
            pass_on_input_end(self.downstream.as_deref(), io);
        }
    }

    fn poll_hang_up(&mut self, cx: &mut Context<'_>, io: &Http1Io) -> Poll<()> {
        let downstream = self.downstream.as_deref();
        let Some(ended) = &mut self.input_ended else { return Poll::Pending };
        while !downstream.is_some_and(|own| own.input_end.is_hang_up()) {
            ready!(self.timer.poll(cx, Some(self.next_check)));
            let is_silent = ended.writes_seen == io.output.writes && !io.output.is_unflushed;
            ended.silent_for =
                if is_silent { ended.silent_for + CHECK_EVERY } else { Duration::ZERO };
            let is_long_silent = ended.silent_for >= HALF_CLOSE_WITHIN;
            if (ended.looks_like_hang_up && is_long_silent)
                || io.stream.as_ref().is_none_or(Stream::is_broken)
            {
                break;
            }
            // After a write, a hang-up shows as a reset. And a later end would be one to the next sidecar.
            if !std::mem::replace(&mut ended.was_checked, true) && is_silent {
                pass_on_input_end(downstream, io);
            }
            if let Some(own) = downstream.filter(|_| is_long_silent && !io.output.has_final_head)
                && own.gave_up_at.replace(Some(ended.at)).is_none()
            {
                cx.waker().wake_by_ref();
            }
            ended.writes_seen = io.output.writes;
            self.next_check = Instant::now() + CHECK_EVERY;
        }
        Poll::Ready(())
    }
}

/// Not before the last of the requests that were pipelined.
fn pass_on_input_end(downstream: Option<&Downstream>, io: &Http1Io) {
    if let Some(downstream) = downstream.filter(|_| io.framing.is_last(io.requests)) {
        downstream.input_end.pass_on();
    }
}
