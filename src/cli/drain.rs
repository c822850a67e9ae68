use clap::Args;

use super::{AdminPort, Done, print};
use crate::admin::{Drained, client};
use crate::net;

/// Drain a running sidecar's inbound side, and wait until it is quiet; outbound stays up
#[derive(Args)]
#[command(after_help = "Examples:\n  nearside drain --admin 127.0.0.1:6472")]
pub struct DrainCommand {
    #[command(flatten)]
    port: AdminPort,
}

impl DrainCommand {
    pub fn execute(self) -> Done {
        match net::runtime()?.block_on(client::post(&self.port.admin, "/drain"))? {
            Drained { cut: 0 } => print("drained"),
            Drained { cut } => {
                print(format_args!("drained; connections cut at the timeout: {cut}"))
            }
        }
    }
}
