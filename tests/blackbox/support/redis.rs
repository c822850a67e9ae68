//! A `redis-server` of the test's own.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use redis::FromRedisValue;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{DeadPort, eventually};

pub struct Redis {
    child: Child,
    program: &'static str,
    options: String,
    directory: TempDir,
    /// Bound and not listening, so that the port stays this test's while the server is down.
    reserved: DeadPort,
    /// That of a Redis Cluster's own traffic.
    bus: DeadPort,
}

impl Redis {
    pub async fn start() -> Self {
        Self::start_with("--port {port}", |_| {}).await
    }

    /// The server runs in the directory that `prepare` is given.
    pub async fn start_with(options: &str, prepare: impl FnOnce(&Path)) -> Self {
        Self::launch("redis-server", options, prepare).await
    }

    pub async fn valkey() -> Self {
        Self::launch("valkey-server", "--port {port}", |_| {}).await
    }

    /// The primaries come first, in the order of their slots, and then a replica of each.
    pub async fn cluster(primaries: usize, has_replicas: bool) -> Vec<Self> {
        let options = "--port {port} --cluster-enabled yes --cluster-port {bus} \
                       --cluster-node-timeout 2000 --repl-diskless-sync-delay 0 --repl-ping-replica-period 1";
        let mut nodes: Vec<Self> = Vec::new();
        for at in 0..primaries * (1 + usize::from(has_replicas)) {
            let node = Self::start_with(options, |_| {}).await;
            if at < primaries {
                let [first, end] = [at, at + 1].map(|at| (16_384 * at).div_ceil(primaries));
                node.ask::<()>(&format!("CLUSTER ADDSLOTSRANGE {first} {}", end - 1));
            }
            for other in &nodes {
                let (port, bus) = (other.port(), other.bus.address.port());
                node.ask::<()>(&format!("CLUSTER MEET 127.0.0.1 {port} {bus}"));
            }
            nodes.push(node);
        }
        let says = |node: &Self, about: &str, text: &str| node.ask::<String>(about).contains(text);
        let is_formed = |node| says(node, "CLUSTER INFO", "cluster_state:ok");
        eventually("a cluster", async || nodes.iter().all(is_formed)).await;
        for (primary, replica) in nodes.iter().zip(&nodes[primaries..]) {
            let id: String = primary.ask("CLUSTER MYID");
            replica.ask::<()>(&format!("CLUSTER REPLICATE {id}"));
            // A replica that has been sent nothing yet is not listed, and would not take over.
            let is_known = |node: &Self| {
                let slots = format!("{:?}", node.ask::<redis::Value>("CLUSTER SLOTS"));
                slots.contains(&format!("int({})", replica.port()))
            };
            eventually("a replica", async || nodes.iter().all(is_known)).await;
        }
        nodes
    }

    async fn launch(program: &'static str, options: &str, prepare: impl FnOnce(&Path)) -> Self {
        let (reserved, bus, directory) =
            (DeadPort::lent(), DeadPort::lent(), tempfile::tempdir().unwrap());
        prepare(directory.path());
        let options = options.replace("{port}", &reserved.address.port().to_string());
        let options = options.replace("{bus}", &bus.address.port().to_string());
        let child = spawn(program, &options, directory.path());
        let redis = Self { child, program, options, directory, reserved, bus };
        redis.await_start().await;
        redis
    }

    pub fn port(&self) -> u16 {
        self.reserved.address.port()
    }

    /// The `cluster` section for a sidecar.
    pub fn config(&self) -> String {
        format!("cluster: {{ redis: 'redis://{}' }}\n", self.reserved.address)
    }

    pub fn connect(&self) -> redis::Connection {
        let socket = format!("unix://{}/redis.sock", self.directory.path().display());
        redis::Client::open(socket).unwrap().get_connection().unwrap()
    }

    /// `command` is split at spaces.
    pub fn ask<T: FromRedisValue>(&self, command: &str) -> T {
        let words: Vec<_> = command.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connect()).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// It comes back empty.
    pub async fn restart(&mut self) {
        self.kill();
        self.child = spawn(self.program, &self.options, self.directory.path());
        self.await_start().await;
    }

    async fn await_start(&self) {
        let socket = self.directory.path().join("redis.sock");
        eventually("Redis", async || std::os::unix::net::UnixStream::connect(&socket).is_ok())
            .await;
    }
}

fn spawn(program: &str, options: &str, directory: &Path) -> Child {
    let mut server = Command::new(program);
    server.args(["--bind", "127.0.0.1", "--save", "", "--unixsocket", "redis.sock"]);
    server.args(options.split(' ')).current_dir(directory).stdout(Stdio::null());
    server.spawn().unwrap_or_else(|error| panic!("cannot run {program}: {error}"))
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}
