use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use super::*;
use crate::net::{Connections, DrainPhase};

struct Linked {
    link: Link,
    accepted: UnboundedReceiver<Stream>,
    server: Arc<Connections>,
}

fn serve(socket: UnixStream) -> (UnboundedReceiver<Stream>, Arc<Connections>) {
    let ((accept, accepted), server) = (unbounded_channel(), Arc::<Connections>::default());
    let guard = Rc::new(server.enter(None));
    spawn_local(async move {
        guard.run(serve_link(Stream::unix(socket), &guard, |one| _ = accept.send(one))).await;
    });
    (accepted, server)
}

impl Linked {
    fn new() -> Self {
        let (near, far) = UnixStream::pair().unwrap();
        let (accepted, server) = serve(far);
        Self { link: Link::over(Stream::unix(near)), accepted, server }
    }

    async fn channel(&mut self) -> (Stream, Stream) {
        (self.link.open().await.unwrap(), self.accepted.recv().await.unwrap())
    }
}

async fn run(test: impl AsyncFnOnce(Linked)) {
    LocalSet::new().run_until(async { test(Linked::new()).await }).await;
}

async fn rest(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let mut read = Vec::new();
    stream.read_to_end(&mut read).await.map(|_| read)
}

#[tokio::test]
async fn many_channels_carry_their_own_bytes_beside_one_that_nobody_reads() {
    run(async |mut linked| {
        let (mut stalled, _unread) = linked.channel().await;
        let flood = spawn_local(async move { stalled.write_all(&vec![0; 1 << 20]).await });
        let mut echoes = Vec::new();
        for number in 1..=40 {
            let ((mut near, mut far), sent) = (linked.channel().await, vec![number; 300_001]);
            spawn_local(async move {
                let heard = rest(&mut far).await.unwrap();
                far.write_all(&heard).await.unwrap();
            });
            echoes.push(spawn_local(async move {
                near.write_all(&sent).await.unwrap();
                near.shutdown().await.unwrap();
                rest(&mut near).await.unwrap() == sent
            }));
        }
        for echo in echoes {
            assert!(echo.await.unwrap());
        }
        assert!(!flood.is_finished());
    })
    .await;
}

#[tokio::test]
async fn a_reset_or_a_lost_link_is_never_taken_for_the_end() {
    run(async |mut linked| {
        let (mut near, mut far) = linked.channel().await;
        far.write_all(b"half").await.unwrap();
        far.reset_on_drop(true);
        drop(far);
        assert!(rest(&mut near).await.is_err() && near.is_broken());

        let (mut near, _far) = linked.channel().await;
        linked.server.advance(DrainPhase::Cut);
        assert!(rest(&mut near).await.is_err() && !linked.link.has_room());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_takes_nothing_for_too_long_fails_the_write() {
    run(async |mut linked| {
        let (_near, mut far) = linked.channel().await;
        far.wait_for_reader(Some(Duration::from_mins(1)));
        let answer = vec![0; 1 << 20];
        assert!(timeout(Duration::from_secs(59), far.write_all(&answer)).await.is_err());
        assert_eq!(far.write_all(&answer).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    })
    .await;
}

#[tokio::test]
async fn a_draining_server_says_so_then_refuses_channels_and_finishes_the_open_ones() {
    run(async |mut linked| {
        let (mut near, mut far) = linked.channel().await;
        linked.server.advance(DrainPhase::Leaving);
        drop(linked.channel().await);
        assert!(near.is_leaving() && !linked.link.has_room());
        linked.server.advance(DrainPhase::Closing);
        assert!(linked.link.open().await.is_err());
        far.write_all(b"answer").await.unwrap();
        drop(far);
        assert_eq!(rest(&mut near).await.unwrap(), b"answer");
        linked.server.quiet().await;
    })
    .await;
}

#[tokio::test]
async fn a_link_to_another_address_than_the_servers_own_has_one_channel() {
    run(async |mut linked| {
        linked.link.dialled = address_mark("10.96.0.1:80".parse().unwrap());
        let (near, _far) = linked.channel().await;
        assert!(!linked.link.has_room() && !near.is_leaving());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_link_is_closed_when_it_has_no_channel() {
    run(async |mut linked| {
        let pair = linked.channel().await;
        sleep(Duration::from_hours(1)).await;
        assert!(linked.link.has_room());
        drop(pair);
        linked.server.quiet().await;
        assert!(!linked.link.has_room());
    })
    .await;
}

#[tokio::test]
async fn a_peer_that_breaks_the_rules_loses_its_link() {
    let frame = |kind, id, value| {
        let mut bytes = Vec::new();
        FrameHeader { kind, id, value }.write(&mut bytes);
        bytes
    };
    let open = frame(FrameKind::Open, 1, 0);
    let beyond_credit = [frame(FrameKind::Data, 1, 40_000), vec![0; 40_000]].concat();
    for offence in [beyond_credit, open.clone(), vec![0xff; 8]] {
        let test = async {
            let (mut peer, socket) = UnixStream::pair().unwrap();
            let (mut accepted, _server) = serve(socket);
            peer.write_all(&open).await.unwrap();
            let mut channel = accepted.recv().await.unwrap();
            peer.write_all(&offence).await.unwrap();
            peer.read_to_end(&mut Vec::new()).await.unwrap();
            assert!(rest(&mut channel).now_or_never().unwrap().is_err());
        };
        LocalSet::new().run_until(test).await;
    }
}
