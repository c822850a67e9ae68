use std::process::ExitCode;

use clap::Args;
use ipnet::IpNet;

use super::{Done, print};
use crate::kube::capture::Exclusions;

/// Redirect a pod's TCP connections to its sidecar; injection runs this in an init container
#[derive(Args)]
#[command(after_help = "Examples:\n  nearside capture --print --exclude-outbound-ports 5432")]
pub struct CaptureCommand {
    /// Ports of the app that callers reach directly
    #[arg(long, value_name = "PORTS", value_delimiter = ',')]
    exclude_inbound_ports: Vec<u16>,
    /// Ports that the app calls directly
    #[arg(long, value_name = "PORTS", value_delimiter = ',')]
    exclude_outbound_ports: Vec<u16>,
    /// Networks that the app calls directly
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    exclude_outbound_cidrs: Vec<IpNet>,
    /// Print the nftables rules, and change nothing
    #[arg(long)]
    print: bool,
}

impl CaptureCommand {
    pub fn execute(self) -> Done {
        let exclusions = Exclusions {
            inbound_ports: self.exclude_inbound_ports,
            outbound_ports: self.exclude_outbound_ports,
            outbound_networks: self.exclude_outbound_cidrs,
        };
        if self.print {
            return print(exclusions.script().trim_end());
        }
        // On a host, the rules would cut off every connection, the operator's own included.
        if std::env::var_os("KUBERNETES_SERVICE_HOST").is_none() {
            return Err("this is not a pod\n  help: `--print` shows the rules".into());
        }
        exclusions.install()?;
        Ok(ExitCode::SUCCESS)
    }
}
