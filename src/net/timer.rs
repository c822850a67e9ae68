//! A deadline for code that is polled.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::time::{Instant, Sleep, sleep_until};

/// A timer for one task, which costs nothing when its deadline only moves later.
pub struct LazyTimer(Option<Pin<Box<Sleep>>>);

impl LazyTimer {
    pub fn new() -> Self {
        Self(None)
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, deadline: Option<Instant>) -> Poll<()> {
        let Some(deadline) = deadline else { return Poll::Pending };
        let sleep = match &mut self.0 {
            Some(sleep) if sleep.deadline() <= deadline && !sleep.is_elapsed() => {
                return Poll::Pending;
            }
            Some(sleep) if sleep.deadline() == deadline => return Poll::Ready(()),
            Some(sleep) => {
                sleep.as_mut().reset(deadline);
                sleep
            }
            None => self.0.insert(Box::pin(sleep_until(deadline))),
        };
        // With its budget spent, tokio would not register the timer, and it is not polled again.
        Pin::new(&mut tokio::task::coop::unconstrained(sleep)).poll(cx)
    }
}
