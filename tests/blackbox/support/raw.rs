//! Both ends of a connection, byte by byte, so that a test can play the caller and the app.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use super::in_time;
use super::ways::LINKED;

pub struct Raw(BufReader<TcpStream>);

/// An HTTP/1 message as it was spelled. Only the borders between chunks are left out.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub head: String,
    pub body: String,
    pub trailers: String,
}

impl Raw {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::on(TcpStream::connect(address).await.unwrap())
    }

    /// Connects and sends.
    pub async fn open(address: SocketAddr, bytes: impl AsRef<[u8]>) -> Self {
        let mut raw = Self::connect(address).await;
        raw.send(bytes).await;
        raw
    }

    fn on(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        Self(BufReader::new(socket))
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.try_send(bytes).await.unwrap();
    }

    pub async fn try_send(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        in_time("room to send", self.0.write_all(bytes.as_ref())).await
    }

    pub async fn half_close(&mut self) {
        self.0.shutdown().await.unwrap();
    }

    pub fn reset(self) {
        socket2::SockRef::from(self.0.get_ref()).set_linger(Some(Duration::ZERO)).unwrap();
    }

    pub fn socket(&mut self) -> &mut BufReader<TcpStream> {
        &mut self.0
    }

    pub async fn line(&mut self) -> String {
        let mut line = Vec::new();
        in_time("line", self.0.read_until(b'\n', &mut line)).await.unwrap();
        let line = String::from_utf8_lossy(&line).into_owned();
        assert!(line.ends_with('\n'), "the connection ended after {line:?}");
        line
    }

    pub async fn take(&mut self, count: usize) -> String {
        let mut bytes = vec![0; count];
        in_time("bytes", self.0.read_exact(&mut bytes)).await.unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// All that comes until the peer closes; an error if it resets.
    pub async fn rest(&mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        in_time("end of the connection", self.0.read_to_end(&mut bytes)).await?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Leaves the body unread.
    pub async fn head(&mut self) -> Message {
        Message { head: self.lines_until_blank().await, ..Message::default() }
    }

    /// A message with neither a length nor chunks is taken to have no body.
    pub async fn message(&mut self) -> Message {
        let mut message = self.head().await;
        if message.header("transfer-encoding").ends_with("chunked") {
            while let Some(chunk) = self.chunk().await {
                message.body += &chunk;
            }
            message.trailers = self.lines_until_blank().await;
        } else if let Ok(length) = message.header("content-length").parse() {
            message.body = self.take(length).await;
        }
        message
    }

    pub async fn chunk(&mut self) -> Option<String> {
        let line = self.line().await;
        let size = usize::from_str_radix(line.split([';', '\r']).next().unwrap(), 16).unwrap();
        if size == 0 {
            return None;
        }
        let chunk = self.take(size).await;
        assert_eq!(self.line().await, "\r\n");
        Some(chunk)
    }

    async fn lines_until_blank(&mut self) -> String {
        let mut lines = String::new();
        loop {
            match &*self.line().await {
                "\r\n" => return lines,
                // So that the app sees the same by every way.
                line if line.trim_end().ends_with(LINKED) => {}
                line => lines += line,
            }
        }
    }
}

impl Message {
    pub fn status(&self) -> u16 {
        self.head.split(' ').nth(1).unwrap().trim().parse().unwrap()
    }

    pub fn first_line(&self) -> &str {
        self.head.lines().next().unwrap()
    }

    /// The first line of that name; empty when there is none.
    pub fn header(&self, name: &str) -> &str {
        let mut fields = self.head.lines().skip(1).filter_map(|line| line.split_once(':'));
        fields.find(|(own, _)| own.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value.trim())
    }
}

pub struct RawServer {
    pub address: SocketAddr,
    listener: TcpListener,
    keeper: mpsc::UnboundedSender<Raw>,
    reused: mpsc::UnboundedReceiver<Raw>,
}

impl RawServer {
    pub async fn new() -> Self {
        Self::at("127.0.0.1:0").await
    }

    pub async fn at(address: &str) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let (keeper, reused) = mpsc::unbounded_channel();
        Self { address: listener.local_addr().unwrap(), listener, keeper, reused }
    }

    /// A new connection, or a kept one on which more has come.
    pub async fn accept(&mut self) -> Raw {
        in_time("connection", async {
            tokio::select! {
                Some(kept) = self.reused.recv() => kept,
                new = self.listener.accept() => Raw::on(new.unwrap().0),
            }
        })
        .await
    }

    /// Leaves a connection open, since a proxy is free to use it again or not to.
    pub fn keep(&self, mut raw: Raw) {
        let keeper = self.keeper.clone();
        tokio::spawn(async move {
            if raw.0.fill_buf().await.is_ok_and(|bytes| !bytes.is_empty()) {
                let _ = keeper.send(raw);
            }
        });
    }

    /// Reads the next request, sends `response`, and keeps the connection.
    pub async fn answer(&mut self, response: &str) -> Message {
        let mut served = self.accept().await;
        let request = served.message().await;
        served.send(response).await;
        self.keep(served);
        request
    }
}

impl fmt::Display for RawServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
