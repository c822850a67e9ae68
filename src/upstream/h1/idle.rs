//! A pool's idle HTTP/1 connections.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::task::coop;
use tokio::time::Instant;

use super::connection::Http1Connection;
use crate::net::{Task, spawn_owned};
use crate::upstream::pool::Pool;

const MAX_IDLE_CONNECTIONS: usize = 1024;

#[derive(Default)]
pub struct IdleConnections {
    /// Each with the end of its last exchange. The most recent is last.
    list: RefCell<VecDeque<(Rc<Http1Connection>, Instant)>>,
    /// One task for them all, which closes those that the server has closed or spoken on.
    watcher: OnceCell<Task>,
    watcher_waker: OnceCell<Waker>,
}

impl IdleConnections {
    pub(super) fn put(&self, pool: &Rc<Pool>, connection: Rc<Http1Connection>) {
        self.watcher.get_or_init(|| spawn_owned(coop::unconstrained(watch(Rc::downgrade(pool)))));
        let waker = self.watcher_waker.get().unwrap_or(Waker::noop());
        if !connection.is_quiet(&mut Context::from_waker(waker)) {
            return;
        }
        let mut list = self.list.borrow_mut();
        if list.len() == MAX_IDLE_CONNECTIONS {
            list.pop_front();
        }
        list.push_back((connection, Instant::now()));
        pool.capacity.note_freed();
    }

    /// Those that it passes over are closed, since a new one is about to replace them.
    pub(super) fn take(
        &self,
        pool: &Pool,
        now: Instant,
        can_repeat: bool,
    ) -> Option<Rc<Http1Connection>> {
        // A task that has used up its turn is told nothing by the runtime.
        let asks_kernel = !can_repeat || !coop::has_budget_remaining();
        let mut list = self.list.borrow_mut();
        loop {
            let (connection, since) = list.pop_back()?;
            if now.saturating_duration_since(since) >= pool.max_idle_time(can_repeat) {
                return None;
            }
            if connection.is_quiet(&mut Context::from_waker(Waker::noop()))
                && !connection.is_leaving()
                && (!asks_kernel || connection.is_silent())
            {
                return Some(connection);
            }
        }
    }

    pub fn close_oldest(&self) {
        self.list.borrow_mut().pop_front();
    }

    pub fn close_expired(&self, now: Instant, max_idle_time: Duration) {
        let mut list = self.list.borrow_mut();
        list.retain(|(_, since)| now.saturating_duration_since(*since) < max_idle_time);
    }

    pub fn is_empty(&self) -> bool {
        self.list.borrow().is_empty()
    }
}

async fn watch(pool: Weak<Pool>) {
    poll_fn(|cx| {
        let Some(pool) = pool.upgrade() else { return Poll::Ready(()) };
        pool.idle.watcher_waker.get_or_init(|| cx.waker().clone());
        pool.idle.list.borrow_mut().retain(|(connection, _)| connection.is_quiet(cx));
        Poll::Pending
    })
    .await;
}
