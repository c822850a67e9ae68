use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::{CliError, Done, INTERRUPTED};
use crate::config::{self, Config, Listen, Otlp, Port, Protocol, Url};
use crate::kube::Agent;
use crate::net;
use crate::route::Address;
use crate::sidecar::{self, ConfigSource, Exit, Reloader};
use crate::telemetry::log;

const DEFAULT_FILE: &str = "nearside.yaml";

/// Run the sidecar
#[derive(Args)]
#[command(
    after_help = "Examples:\n  nearside run -c nearside.yaml\n  nearside run --app 127.0.0.1:8080"
)]
pub struct RunCommand {
    /// The config file, which is reloaded when it changes [default: nearside.yaml]
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["app", "listen", "otlp"])]
    config: Option<PathBuf>,
    /// Stand in front of this app, with no config file
    #[arg(long, value_name = "ADDR")]
    app: Option<Address>,
    /// Where callers of `--app` connect
    #[arg(long, value_name = "ADDR", requires = "app", default_value = "0.0.0.0:6470")]
    listen: Listen,
    /// Send the traces of `--app` to this collector, over OTLP
    #[arg(long, value_name = "URL", requires = "app")]
    otlp: Option<Url>,
    /// Take the config from the Kubernetes control plane, as an injected sidecar does
    #[arg(long, conflicts_with_all = ["config", "app"])]
    pod: bool,
}

impl RunCommand {
    pub fn execute(self) -> Done {
        let given = match self.app {
            _ if self.pod => None,
            Some(app) => {
                Some(ConfigSource::Given(in_front_of(app, self.listen, self.otlp)?.into(), None))
            }
            None => Some(from_file(self.config)?),
        };
        log::init()?;
        let runtime = net::runtime()?;
        let exit = runtime.block_on(async {
            let source = given.map_or_else(|| Agent::start().map(ConfigSource::Cluster), Ok)?;
            Ok::<_, CliError>(sidecar::run(source).await?)
        });
        // The process is ending, and need not wait for tasks to be dropped in turn.
        std::mem::forget(runtime);
        log::flush();
        Ok(match exit? {
            Exit::Drained => ExitCode::SUCCESS,
            Exit::Interrupted => INTERRUPTED.into(),
        })
    }
}

fn in_front_of(app: Address, listen: Listen, otlp: Option<Url>) -> Result<Config, CliError> {
    let mut config = Config { version: config::VERSION, ..Config::default() };
    config.inbound.ports.0.push(Port { listen, app, protocol: Protocol::Http, timeout: None });
    config.telemetry.otlp = otlp.map(|url| Otlp { endpoint: Some(url), ..Otlp::default() });
    Ok(config::complete(config)?)
}

fn from_file(path: Option<PathBuf>) -> Result<ConfigSource, CliError> {
    let path = path.or_else(|| Some(PathBuf::from(DEFAULT_FILE)).filter(|path| path.exists()));
    let path = path.ok_or_else(|| {
        format!("there is no {DEFAULT_FILE} here\n  help: give `-c FILE`, or `--app ADDR` to run without one")
    })?;
    let (config, sources) = config::load(&path);
    // A pipe, such as `-c <(...)`, cannot be read twice.
    let reloader = path.is_file().then(|| Reloader::new(path, sources).into());
    Ok(ConfigSource::Given(config?.into(), reloader))
}
