use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use super::{Done, INTERRUPTED, print};
use crate::config::{RedisUrl, Url};
use crate::{demo, net};

/// Measure a small system on loopback with and without sidecars, in under a minute
#[derive(Args)]
#[command(
    after_help = "Examples:\n  nearside demo\n  nearside demo --redis redis://127.0.0.1\n  nearside demo --serve --observe"
)]
pub struct DemoCommand {
    /// Leave the system running, and print commands to try on it
    #[arg(long)]
    serve: bool,
    /// With `--serve`: give the sidecars no policy, and have them observe, to try `advise`
    #[arg(long, requires = "serve")]
    observe: bool,
    /// Play the scene that needs this Redis or Valkey: answers that last until they change
    #[arg(long, value_name = "URL", value_parser = |text: &str| text.parse().map(Box::<RedisUrl>::new), conflicts_with_all = ["observe", "service", "lookup_micros"])]
    redis: Option<Box<RedisUrl>>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    /// How long each of the twelve runs is measured
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=30))]
    seconds: u64,
    /// The CPU that a lookup takes in the mixed traffic, in microseconds
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = clap::value_parser!(u64).range(..=2000))]
    lookup_micros: u64,
    /// Send the sidecars' traces to this collector, over OTLP
    #[arg(long, value_name = "URL")]
    otlp: Option<Url>,
    /// Be only this one service, on port 8080, and call the others by name, as in Kubernetes
    #[arg(long, value_name = "NAME", value_parser = demo::SERVICES, conflicts_with = "serve")]
    service: Option<String>,
}

impl DemoCommand {
    pub fn execute(self) -> Done {
        net::allow_many_sockets();
        net::runtime()?.block_on(async {
            // Caught, so that the sidecars and their files are cleared away.
            let mut interrupt = signal(SignalKind::interrupt())?;
            let mut terminate = signal(SignalKind::terminate())?;
            let mut hang_up = signal(SignalKind::hangup())?;
            tokio::select! {
                biased;
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                _ = hang_up.recv() => {}
                done = self.run() => return done,
            }
            Ok(if self.serve || self.service.is_some() {
                ExitCode::SUCCESS
            } else {
                INTERRUPTED.into()
            })
        })
    }

    async fn run(&self) -> Done {
        if let Some(name) =
            demo::SERVICES.into_iter().find(|name| self.service.as_deref() == Some(name))
        {
            demo::serve_alone(name, ":8080".parse()?).await?;
            return Ok(ExitCode::SUCCESS);
        }
        if let Some(redis) = &self.redis {
            demo::reach(redis).await?;
        }
        if self.serve {
            let (serving, _running) =
                demo::serve(self.observe, self.otlp.as_ref(), self.redis.as_deref())?;
            self.show(&serving)?;
            return std::future::pending().await;
        }
        if let Some(redis) = &self.redis {
            let scene = demo::measure_lasting(Duration::from_secs(self.seconds), redis).await?;
            self.show(&scene)?;
            return Ok(if scene.read_own_writes() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        let cost = Duration::from_micros(self.lookup_micros);
        let report =
            demo::measure(Duration::from_secs(self.seconds), cost, self.otlp.as_ref()).await?;
        self.show(&report)?;
        Ok(if report.lost_nothing() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn show(&self, result: &(impl Serialize + std::fmt::Display)) -> Done {
        if self.json { print(serde_json::to_string(result)?) } else { print(result) }
    }
}
