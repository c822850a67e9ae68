use std::process::ExitCode;

use clap::Args;

use super::Done;
use crate::admin::{Advice, client};
use crate::config;
use crate::net;
use crate::route::Address;

/// Print a config from what sidecars have seen in observe mode
#[derive(Args)]
#[command(after_help = "Examples:
  nearside advise > advice.yaml
  nearside advise --admin 127.0.0.1:7001 --admin 127.0.0.1:7002
  kubectl exec POD -c nearside -- nearside advise --kubernetes")]
pub struct AdviseCommand {
    /// A sidecar's admin port. With several, it finds lookups that one request repeats across them
    #[arg(long, value_name = "ADDR", default_values_t = [Address::Ip(config::DEFAULT_ADMIN.0)])]
    admin: Vec<Address>,
    /// Print ServicePolicy objects
    #[arg(long)]
    kubernetes: bool,
}

impl AdviseCommand {
    pub fn execute(mut self) -> Done {
        let mut seen = std::collections::HashSet::new();
        self.admin.retain(|admin| seen.insert(admin.clone()));
        let views = self.admin.iter().map(|admin| client::get(admin, "/observations"));
        let advice =
            Advice::new(net::runtime()?.block_on(futures_util::future::try_join_all(views))?);
        let text = if self.kubernetes { advice.as_policies() } else { advice.as_config() };
        super::write(&text).map(|()| ExitCode::SUCCESS)
    }
}
