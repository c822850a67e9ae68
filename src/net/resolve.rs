//! Looks up names with the system's resolver, which blocks a thread and cannot be cancelled.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::timeout;

use super::{CONNECT_TIMEOUT, DialError};

pub(super) const MAX_LOOKUPS: usize = 64;
const MAX_ADDRESSES_OF_A_NAME: usize = 8;

type LookupResult = Result<Vec<SocketAddr>, Arc<io::Error>>;

/// Callers of one name share a lookup, so a name that hangs holds one thread and no more.
struct Resolver {
    in_flight: Mutex<BTreeMap<String, watch::Sender<Option<LookupResult>>>>,
    threads: Semaphore,
    ask: fn(&str) -> io::Result<Vec<SocketAddr>>,
}

/// Leaves `in_flight` even if its runtime ends before it has run.
struct Lookup {
    resolver: &'static Resolver,
    host: String,
    found: Option<LookupResult>,
    _thread: SemaphorePermit<'static>,
}

pub(super) async fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>, DialError> {
    static SYSTEM: Resolver = Resolver::new(|host| {
        let found = (host, 0).to_socket_addrs()?;
        Ok(found.take(MAX_ADDRESSES_OF_A_NAME).collect())
    });
    if host == "localhost" {
        return Ok(vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]);
    }
    let found = timeout(CONNECT_TIMEOUT, SYSTEM.find(host)).await;
    let found = found.unwrap_or_else(|elapsed| Err(elapsed.into()));
    let mut found = found.map_err(DialError::Unresolved)?;
    for address in &mut found {
        address.set_port(port);
    }
    Ok(found)
}

impl Resolver {
    const fn new(ask: fn(&str) -> io::Result<Vec<SocketAddr>>) -> Self {
        let threads = Semaphore::const_new(MAX_LOOKUPS);
        Self { in_flight: Mutex::new(BTreeMap::new()), threads, ask }
    }

    async fn find(&'static self, host: &str) -> io::Result<Vec<SocketAddr>> {
        let joined = self.in_flight.lock().get(host).map(watch::Sender::subscribe);
        let mut result = match joined {
            Some(result) => result,
            // Unlike tokio's queue of blocking tasks, this one forgets a caller that gives up.
            None => self.begin(host, self.threads.acquire().await.map_err(io::Error::other)?),
        };
        let _ = result.changed().await;
        let found = result.borrow().clone().ok_or(io::ErrorKind::Interrupted)?;
        found.map_err(|error| io::Error::new(error.kind(), error))
    }

    fn begin(
        &'static self,
        host: &str,
        thread: SemaphorePermit<'static>,
    ) -> watch::Receiver<Option<LookupResult>> {
        let mut in_flight = self.in_flight.lock();
        if let Some(other) = in_flight.get(host) {
            return other.subscribe();
        }
        let result = in_flight.entry(host.to_owned()).or_default().subscribe();
        drop(in_flight);
        let lookup = Lookup { resolver: self, host: host.to_owned(), found: None, _thread: thread };
        tokio::task::spawn_blocking(move || lookup.run());
        result
    }
}

impl Lookup {
    fn run(mut self) {
        self.found = Some((self.resolver.ask)(&self.host).map_err(Arc::new));
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        if let Some(callers) = self.resolver.in_flight.lock().remove(&self.host) {
            callers.send_replace(self.found.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn names_that_hang_hold_up_no_other_and_leave_no_backlog() {
        static OUTAGE: parking_lot::RwLock<()> = parking_lot::RwLock::new(());
        static RESOLVER: Resolver = Resolver::new(|host| {
            if host == "healthy" {
                return Ok(vec![(Ipv4Addr::LOCALHOST, 0).into()]);
            }
            drop(OUTAGE.read());
            Err(io::ErrorKind::TimedOut.into())
        });
        let runtime = crate::net::runtime().unwrap();
        let outage = OUTAGE.write();
        let abandon = |host: &str| assert!(RESOLVER.find(host).now_or_never().is_none());
        runtime.block_on(async {
            (0..1000).for_each(|_| abandon("hangs"));
            assert_eq!(RESOLVER.find("healthy").await.unwrap()[0].ip(), Ipv4Addr::LOCALHOST);
            (0..1000).for_each(|number| abandon(&format!("hangs-{number}")));
            assert!(RESOLVER.in_flight.lock().len() <= MAX_LOOKUPS);
        });
        drop(outage);
        let failure = runtime.block_on(RESOLVER.find("hangs")).unwrap_err();
        assert_eq!(failure.kind(), io::ErrorKind::TimedOut);
    }
}
