//! What must hold of any bytes that a link's peer sends.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::frame::{FrameHeader, FrameKind, HEADER_BYTES};
use super::serve_link;
use crate::net::{Connections, Stream, runtime};

/// The link ends when its input does, and no channel gets anything but the start of its own bytes.
pub fn link_frames(input: &[u8]) {
    let input = &input[..input.len().min(32 << 10)];
    let run = async {
        let (mut peer, socket) = UnixStream::pair()?;
        peer.write_all(input).await?;
        peer.shutdown().await?;
        let (guard, mut accepted) = (Arc::<Connections>::default().enter(None), Vec::new());
        let serving = serve_link(Stream::unix(socket), &guard, |own| accepted.push(own));
        let mut answers = Vec::new();
        let _ = tokio::join!(serving, peer.read_to_end(&mut answers));
        for (mut channel, (_, sent)) in accepted.into_iter().zip(channels(input)) {
            let mut read = Vec::new();
            let _ = tokio::task::unconstrained(channel.read_to_end(&mut read)).now_or_never();
            assert!(sent.starts_with(&read));
        }
        std::io::Result::Ok(())
    };
    assert!(runtime().is_ok_and(|own| own.block_on(run).is_ok()));
}

/// In the order of their opening.
fn channels(mut input: &[u8]) -> Vec<(u32, Vec<u8>)> {
    let mut all = Vec::<(u32, Vec<u8>)>::new();
    while let Some((header, rest)) = input.split_first_chunk::<HEADER_BYTES>()
        && let Some(FrameHeader { kind, id, value }) = FrameHeader::read(*header)
    {
        let length = if kind == FrameKind::Data { rest.len().min(value as usize) } else { 0 };
        all.extend((kind == FrameKind::Open).then_some((id, Vec::new())));
        if let Some(own) = all.iter_mut().find(|own| own.0 == id) {
            own.1.extend_from_slice(&rest[..length]);
        }
        input = &rest[length..];
    }
    all
}
