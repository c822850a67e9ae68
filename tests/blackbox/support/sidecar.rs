//! A running `nearside run`.

use std::fmt::Display;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{Call, eventually};

/// `NEARSIDE_BINARY` names another build, to show that a new test fails on an older one.
pub fn binary() -> String {
    std::env::var("NEARSIDE_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_nearside").to_owned())
}

pub fn nearside() -> Command {
    Command::new(binary())
}

pub struct Sidecar {
    child: Child,
    log: Arc<Mutex<Vec<Value>>>,
    directory: TempDir,
}

impl Sidecar {
    /// `yaml` gets `version`, an admin port and a drain with no delay, unless it has its own.
    pub async fn start(yaml: &str) -> Self {
        Self::start_with(yaml, |_, _| {}).await
    }

    /// `prepare` may change the command, and add files to the config's directory.
    pub async fn start_with(yaml: &str, prepare: impl FnOnce(&mut Command, &Path)) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("nearside.yaml");
        std::fs::write(&file, Self::complete(yaml)).unwrap();
        let mut command = nearside();
        command.arg("run").arg("-c").arg(file);
        prepare(&mut command, directory.path());
        Self::spawn(command, directory).await
    }

    pub async fn spawn(mut command: Command, directory: TempDir) -> Self {
        let mut child = command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let log = Arc::<Mutex<Vec<Value>>>::default();
        let (lines, sink) =
            (BufReader::new(child.stderr.take().unwrap()).lines(), Arc::clone(&log));
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                let entry = serde_json::from_str(&line).unwrap_or(Value::String(line));
                sink.lock().unwrap().push(entry);
            }
        });
        let mut sidecar = Self { child, log, directory };
        eventually("start", async || {
            assert!(sidecar.is_running(), "the sidecar did not start");
            !sidecar.logged("ready").is_empty()
        })
        .await;
        sidecar
    }

    /// With one inbound port to `app`, and `more` config.
    pub async fn in_front_of(app: impl Display, more: &str) -> Self {
        Self::start(&format!(
            "inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}\n{more}"
        ))
        .await
    }

    /// With a service `users` that has one route, `/**`, whose other keys are `route`.
    pub async fn calling(users: &impl Display, route: &str) -> Self {
        Self::start(&Self::calling_config(users, route)).await
    }

    pub fn calling_config(users: &impl Display, route: &str) -> String {
        format!(
            "caller: {{ customer: {{ header: x-customer-id }}, user: {{ header: x-user-id }} }}\n\
             outbound: {{ listen: '127.0.0.1:0' }}\n\
             services:\n  users:\n    endpoints: ['{users}']\n    routes: [{{ match: '/**', {route} }}]\n"
        )
    }

    pub fn complete(yaml: &str) -> String {
        let defaults = ["version: 1", "admin: { listen: '127.0.0.1:0' }", "drain: { delay: 0s }"];
        let is_set = |line: &&str| {
            let key = line.split_inclusive(':').next().unwrap();
            yaml.lines().any(|own| own.starts_with(key))
        };
        defaults
            .into_iter()
            .filter(|line| !is_set(line))
            .chain([yaml])
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// Where a listener was bound, by its name in the log.
    pub fn address(&self, listener: &str) -> SocketAddr {
        let lines = self.logged("listening");
        let line =
            lines.iter().rfind(|line| line["listener"] == listener).expect("no such listener");
        line["address"].as_str().unwrap().parse().unwrap()
    }

    pub fn inbound(&self) -> SocketAddr {
        self.address("inbound.ports.0")
    }

    pub fn outbound(&self) -> SocketAddr {
        self.address("outbound")
    }

    /// A request to the first inbound port.
    pub fn get(&self, target: &str) -> Call {
        Call::to(self.inbound(), target)
    }

    /// A call to the service `users`, as the app would make it.
    pub fn call(&self, target: &str) -> Call {
        Call::to(self.outbound(), target).header("host", "users")
    }

    pub fn admin(&self, target: &str) -> Call {
        Call::to(self.address("admin"), target)
    }

    /// The sum of the series of `name` whose labels include all of `labels`, such as `code="200"`.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> u64 {
        let text = self.admin("/metrics").await.text();
        let samples = text.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        samples
            .filter(|(own, _)| own.is_empty() || own.starts_with('{'))
            .filter(|(own, _)| labels.iter().all(|label| own.contains(label)))
            .map(|(_, value)| value.trim_end_matches(".0").parse::<u64>().unwrap())
            .sum()
    }

    pub async fn await_metric(&self, name: &str, labels: &[&str], value: u64) {
        eventually(name, async || self.metric(name, labels).await == value).await;
    }

    /// The log's lines whose message starts so.
    pub fn logged(&self, message: &str) -> Vec<Value> {
        let log = self.log.lock().unwrap();
        let says =
            |line: &&Value| line["message"].as_str().is_some_and(|own| own.starts_with(message));
        log.iter().filter(says).cloned().collect()
    }

    pub async fn await_log(&self, message: &str) -> Value {
        eventually(message, async || !self.logged(message).is_empty()).await;
        self.logged(message).pop().unwrap()
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.directory.path().join(file)
    }

    /// Replaces the config and sends SIGHUP, then waits until it is applied or rejected.
    pub async fn reload(&self, yaml: &str) {
        let verdicts =
            || self.logged("config applied").len() + self.logged("config rejected").len();
        let before = verdicts();
        std::fs::write(self.path("next"), Self::complete(yaml)).unwrap();
        std::fs::rename(self.path("next"), self.path("nearside.yaml")).unwrap();
        self.signal(Signal::HUP);
        eventually("reload", async || verdicts() > before).await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("exit", async || !self.is_running()).await;
        self.child.wait().unwrap()
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let log = self.log.lock().unwrap();
        if std::thread::panicking() {
            log.iter().for_each(|line| eprintln!("sidecar: {line}"));
        } else {
            // A panic's message is the one thing that is not JSON.
            assert!(log.iter().all(Value::is_object), "the sidecar panicked: {log:#?}");
        }
    }
}
