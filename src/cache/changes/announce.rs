//! Puts changes on their services' feeds, and keeps a provider's sidecar among its feed's members.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::BEAT;
use super::command::{FeedCommand, FeedReply};
use super::membership::{Membership, ProvidedService};
use crate::cache::Subscriptions;
use crate::http::{Change, ChangeStamp};
use crate::redis::{REPLY_TIMEOUT, RedisLink, RedisSession};
use crate::telemetry::{Counter, METRICS};

/// Lets a run of writes share a message.
const PAUSE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Announcer {
    state: Mutex<AnnouncerState>,
    is_busy: watch::Sender<bool>,
}

#[derive(Default)]
struct AnnouncerState {
    /// The config's services bound its size.
    unsent: HashMap<Arc<str>, Change>,
    membership: Option<Membership>,
    /// An ACL that was written for the first release may allow no feeds, and so nobody has one.
    has_reached_a_feed: bool,
}

impl Announcer {
    /// Makes this sidecar a provider of a service, or of none.
    pub fn provide(&self, provided: Option<ProvidedService>) {
        let membership = &mut self.state.lock().membership;
        match (membership.as_mut(), provided) {
            (Some(own), Some(service)) if own.service.name == service.name => own.service = service,
            (_, provided) => *membership = provided.map(Membership::new),
        }
        self.wake();
    }

    pub fn announce(&self, service: &Arc<str>, change: Change) {
        let unsent = &mut self.state.lock().unsent;
        let all = unsent.remove(service).into_iter().fold(change, Change::and);
        unsent.insert(Arc::clone(service), all);
        self.wake();
    }

    /// Of the service that this sidecar provides, if there is one.
    pub fn announce_own(&self, change: Change) {
        let own = self.state.lock().membership.as_ref().map(|own| Arc::clone(&own.service.name));
        own.inspect(|service| self.announce(service, change));
    }

    pub fn is_provider(&self) -> bool {
        self.state.lock().membership.is_some()
    }

    pub(super) fn stamp(&self, now: Instant) -> Option<(Arc<str>, ChangeStamp)> {
        let state = self.state.lock();
        let own = state.membership.as_ref()?;
        Some((Arc::clone(&own.service.name), own.stamp(now)?))
    }

    /// Without this, its service would have no lease until Redis had forgotten the sidecar.
    pub fn leave(&self) {
        if let Some(own) = &mut self.state.lock().membership {
            own.is_leaving = true;
            self.wake();
        }
    }

    /// Waits briefly for all changes to reach Redis, and returns whether they did.
    pub async fn flush(&self) -> bool {
        if !self.state.lock().has_reached_a_feed && self.is_provider() {
            return true;
        }
        let mut is_busy = self.is_busy.subscribe();
        timeout(REPLY_TIMEOUT, is_busy.wait_for(|is_busy| !is_busy)).await.is_ok()
    }

    pub async fn run(self: Arc<Self>, link: Rc<RedisLink>, known: watch::Receiver<Subscriptions>) {
        let sent = METRICS.change_messages.series(&[("event", "sent")]);
        let mut is_busy = self.is_busy.subscribe();
        loop {
            let session = link.connected().await;
            let sending = self.take_commands(Instant::now()).into_iter().map(|(service, own)| {
                let command = FeedCommand { replicas: known.borrow().replicas_of(&service), ..own };
                self.send(&session, service, command, &sent)
            });
            let is_done = !join_all(sending).await.contains(&false);
            let pause = {
                let AnnouncerState { unsent, membership, .. } = &*self.state.lock();
                let is_leaving = membership.as_ref().is_some_and(|own| own.is_leaving);
                self.is_busy.send_replace(!is_done || !unsent.is_empty() || is_leaving);
                if membership.is_some() { BEAT } else { Duration::MAX }
            };
            sleep(PAUSE).await;
            drop(timeout(pause, is_busy.wait_for(|is_busy| *is_busy)).await);
        }
    }

    pub(super) fn take_commands(&self, now: Instant) -> HashMap<Arc<str>, FeedCommand> {
        let AnnouncerState { unsent, membership, .. } = &mut *self.state.lock();
        let command = |change| FeedCommand { change: Some(change), ..FeedCommand::default() };
        let mut commands: HashMap<_, _> =
            unsent.drain().map(|(service, change)| (service, command(change))).collect();
        if let Some(own) = membership {
            commands.entry(Arc::clone(&own.service.name)).or_default().heartbeat =
                Some(own.heartbeat(now));
        }
        commands
    }

    async fn send(
        &self,
        session: &RedisSession,
        service: Arc<str>,
        command: FeedCommand,
        sent: &Counter,
    ) -> bool {
        let reply = command.send(session, &service).await;
        sent.inc_by((reply.is_some() && command.change.is_some()).into());
        let is_done = self.conclude(&service, command, reply, Instant::now());
        if reply.is_none() {
            sleep(BEAT).await;
        }
        is_done
    }

    /// Says whether no other command is needed at once.
    pub(super) fn conclude(
        &self,
        service: &Arc<str>,
        command: FeedCommand,
        reply: Option<FeedReply>,
        now: Instant,
    ) -> bool {
        let Some(reply) = reply else {
            command.change.into_iter().for_each(|change| self.announce(service, change));
            return false;
        };
        let AnnouncerState { membership, has_reached_a_feed, .. } = &mut *self.state.lock();
        *has_reached_a_feed = true;
        let Some(heartbeat) = command.heartbeat else { return true };
        membership.take_if(|_| heartbeat.is_leaving);
        let own = membership.as_mut().filter(|own| own.service.name == *service);
        !own.is_some_and(|own| own.acknowledge(reply, now))
    }

    fn wake(&self) {
        self.is_busy.send_if_modified(|is_busy| !std::mem::replace(is_busy, true));
    }
}
