//! A real sidecar: this same program, run on an ordinary config file.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::DemoError;

pub struct Sidecar {
    pub inbound: SocketAddr,
    pub outbound: SocketAddr,
    pub admin: SocketAddr,
    _process: KilledOnDrop,
}

struct KilledOnDrop(Child);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        // It may have ended already: a terminal sends Ctrl-C to the sidecars too.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Sidecar {
    /// `inbound` and `rest` are YAML: one more key of that section, and further sections.
    pub fn start(
        directory: &Path,
        name: &str,
        app: SocketAddr,
        inbound: &str,
        rest: &str,
    ) -> Result<Self, DemoError> {
        let config = format!(
            "\
version: 1
name: {name}
workers: 1
admin: {{ listen: 127.0.0.1:0 }}
drain: {{ delay: 1s }}

caller:
  customer: {{ header: x-customer-id }}
  user: {{ header: x-user-id }}

inbound:
  ports: [{{ listen: 127.0.0.1:0, app: {app} }}]
  {inbound}

outbound: {{ listen: 127.0.0.1:0, unlisted: deny }}
{rest}"
        );
        let file = directory.join(format!("{name}.yaml"));
        std::fs::write(&file, config)?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["run", "-c"]).arg(file).stdin(Stdio::null()).stderr(Stdio::piped());
        // The demo traces only when it is asked to.
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.to_string_lossy().ends_with("_ENDPOINT"))
        {
            command.env_remove(name);
        }
        let mut process = KilledOnDrop(command.spawn()?);

        let mut log = BufReader::new(process.0.stderr.take().ok_or(io::Error::other("no log"))?);
        let listeners =
            read_until_ready(&mut log).map_err(|said| DemoError::Sidecar(name.to_owned(), said))?;
        // A full pipe would block the sidecar.
        std::thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        let address = |listener: &str| {
            let missing = || DemoError::Sidecar(name.to_owned(), format!("no `{listener}` port"));
            listeners.get(listener).copied().ok_or_else(missing)
        };
        Ok(Self {
            inbound: address("inbound.ports.0")?,
            outbound: address("outbound")?,
            admin: address("admin")?,
            _process: process,
        })
    }
}

/// The bound addresses by listener, or what the sidecar said before it ended.
fn read_until_ready(log: &mut impl BufRead) -> Result<HashMap<String, SocketAddr>, String> {
    #[derive(serde::Deserialize)]
    struct LogLine {
        message: String,
        listener: Option<String>,
        address: Option<SocketAddr>,
    }

    let (mut listeners, mut said) = (HashMap::new(), Vec::new());
    for text in log.lines().map_while(Result::ok) {
        match serde_json::from_str::<LogLine>(&text) {
            Ok(line) if line.message == "ready" => return Ok(listeners),
            Ok(line) => listeners.extend(line.listener.zip(line.address)),
            Err(_) => said.push(text),
        }
    }
    Err(said.join("\n"))
}
