//! Bounds what the kernel queues for a socket.
//!
//! Under cgroup v2 that counts against the container's limit, and left alone it grows to megabytes
//! behind a slow reader. A setting that fails changes nothing, so errors are ignored.

use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};

use super::Connections;
use crate::memory::{self, SMALL_BYTES};

const MAX_UNSENT_BYTES: usize = 128 << 10;
/// The kernel doubles this, which gives the size that it starts a socket with.
const FIXED_RECEIVE_BYTES: usize = 64 << 10;
/// Just under the smallest size of a read.
const BULK_READ_BYTES: usize = 4000;
/// With this many connections open, a burst could fill all their queues before the budget sees it.
const MANY_CONNECTIONS: usize = 256;

#[derive(Default)]
pub struct KernelQueues {
    /// Counted only up to `SMALL_BYTES`: a connection with less traffic needs no system call.
    written: u16,
    /// The limit in force, or 0.
    unsent_kibibytes: u8,
    keeps_little_unsent: bool,
    is_receive_fixed: bool,
}

impl KernelQueues {
    pub fn note_written(&mut self, socket: &TcpStream, count: usize) {
        self.written = self.written.saturating_add(count.try_into().unwrap_or(u16::MAX));
        if usize::from(self.written) >= SMALL_BYTES {
            self.limit_unsent(socket);
        }
    }

    pub fn keep_little_unsent(&mut self, socket: &TcpStream) {
        self.keeps_little_unsent = true;
        self.limit_unsent(socket);
    }

    /// Stops the queue of a bulk transfer from growing, once the budget has made reads small.
    pub fn note_read(&mut self, socket: &TcpStream, count: usize) {
        if count >= BULK_READ_BYTES && !self.is_receive_fixed && memory::read_size() <= SMALL_BYTES
        {
            self.is_receive_fixed = true;
            let socket = SockRef::from(socket);
            let now = socket.recv_buffer_size().map_or(usize::MAX, |doubled| doubled / 2);
            let _ = socket.set_recv_buffer_size(now.min(FIXED_RECEIVE_BYTES));
        }
    }

    fn limit_unsent(&mut self, socket: &TcpStream) {
        let most = if self.keeps_little_unsent { MAX_UNSENT_BYTES / 2 } else { MAX_UNSENT_BYTES };
        let wanted = u8::try_from(memory::read_size().min(most) >> 10).unwrap_or(u8::MAX);
        if std::mem::replace(&mut self.unsent_kibibytes, wanted) != wanted {
            #[cfg(target_os = "linux")]
            let _ = SockRef::from(socket).set_tcp_notsent_lowat(u32::from(wanted) << 10);
        }
    }
}

/// Call this before connecting to the pod's own app. It is so near that a small window costs little.
pub fn shorten_for_app(socket: &TcpSocket) {
    if Connections::count_in_process() >= MANY_CONNECTIONS {
        let _ = SockRef::from(socket).set_recv_buffer_size(FIXED_RECEIVE_BYTES / 2);
    }
}
