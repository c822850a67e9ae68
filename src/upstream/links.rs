//! A pool's links to another sidecar, on which its HTTP/1 connections are channels.

use std::cell::{Cell, RefCell};
use std::io::ErrorKind;

use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::net::tls::TlsFailure;
use crate::net::{CONNECT_TIMEOUT, DialError, Link, Stream};

#[derive(Default)]
pub struct Links {
    open: RefCell<Vec<Link>>,
    /// Those who come during a dial wait for its link.
    dialling: Mutex<()>,
    timeouts: Cell<u64>,
    /// Set when the last dial gave nothing to share, so that nobody waits for the next.
    dials_alone: Cell<bool>,
}

impl Links {
    /// Gives a channel, or a plain connection to a peer that knows no links.
    pub async fn connect(
        &self,
        dial: impl Future<Output = Result<Stream, DialError>>,
    ) -> Result<Stream, DialError> {
        let mut turn = None;
        if self.with_room().is_none() && !self.dials_alone.get() {
            let timeouts = self.timeouts.get();
            turn = Some(self.dialling.lock().await);
            if self.timeouts.get() != timeouts {
                return Err(DialError::TimedOut);
            }
        }
        if let Some(link) = self.with_room() {
            turn = None;
            match open(&link).await {
                // It may have been closing. A new connection shows what is so now.
                Err(DialError::Failed(_)) => {}
                opened => return opened,
            }
        }
        let _turn = turn.filter(|_| !self.dials_alone.get());
        let (opened, link) = match dial.await {
            Ok(stream) if stream.is_link() => {
                let link = Link::over(stream);
                (open(&link).await, Some(link).filter(Link::is_open))
            }
            other => (other, None),
        };
        self.dials_alone.set(link.is_none());
        self.timeouts.update(|count| count + u64::from(matches!(opened, Err(DialError::TimedOut))));
        self.open.borrow_mut().extend(link);
        opened
    }

    fn with_room(&self) -> Option<Link> {
        let mut open = self.open.borrow_mut();
        open.retain(Link::is_open);
        open.iter().find(|link| link.has_room()).cloned()
    }
}

/// In TLS 1.3 it is here that a client learns of a refused certificate.
async fn open(link: &Link) -> Result<Stream, DialError> {
    let opened = match timeout(CONNECT_TIMEOUT, link.open()).await {
        Ok(Ok(channel)) => Ok(channel),
        Ok(Err(error)) if TlsFailure::behind(&error).is_some() => Err(DialError::Handshake(error)),
        Ok(Err(_)) => Err(DialError::Failed(ErrorKind::ConnectionRefused.into())),
        Err(_) => Err(DialError::TimedOut),
    };
    opened.inspect_err(|_| link.retire())
}
