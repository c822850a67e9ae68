use std::path::PathBuf;

use clap::Args;

use super::sidecars::{OutputFlags, SidecarFlags, end_with};
use super::{Done, print};
use crate::admin::{Confirmed, Descriptors};
use crate::console::Fleet;
use crate::net;

/// Print policies or a config from the calls that sidecars have seen
#[derive(Args)]
#[command(after_help = "Examples:
  nearside advise -n shop | kubectl apply -f -
  nearside advise > advice.yaml     # from the sidecar on this host
  nearside advise --read-only '*/Get*' --read-only '*/List*'
  nearside advise --descriptors shop.binpb
  nearside advise -n shop --until-changed users --until-changed orders
  nearside advise --admin 127.0.0.1:7001 --admin 127.0.0.1:7002")]
pub struct AdviseCommand {
    /// A pod, or a workload such as deploy/NAME
    target: Option<String>,
    /// Confirm that POSTs to these paths, such as gRPC methods, only read. `*` is any text
    #[arg(long, value_name = "PATTERN")]
    read_only: Vec<String>,
    /// A protobuf descriptor set. It confirms the NO_SIDE_EFFECTS methods, and finds their BatchGet
    #[arg(long, value_name = "FILE")]
    descriptors: Vec<PathBuf>,
    /// Confirm that GraphQL answers may be shared although they say `Cache-Control: no-store`
    #[arg(long)]
    ignore_no_store: bool,
    /// Confirm that this service's data changes only through the mesh, and not with the time. `*` is any text
    #[arg(long, value_name = "SERVICE")]
    until_changed: Vec<String>,
    /// Print Kubernetes policies, as it does for pods in any case
    #[arg(long)]
    kubernetes: bool,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    sidecars: SidecarFlags,
}

impl AdviseCommand {
    pub fn execute(self) -> Done {
        let confirmed = Confirmed {
            read_only: self.read_only,
            descriptors: Descriptors::read(&self.descriptors)?,
            ignores_no_store: self.ignore_no_store,
            until_changed: self.until_changed,
        };
        let scope = self.sidecars.or_local(self.target)?;
        net::runtime()?.block_on(async {
            let fleet = Fleet::find(scope).await?;
            let (advice, gaps) = fleet.advice(confirmed).await?;
            let is_for_cluster = self.kubernetes || fleet.namespace().is_some();
            let text = if is_for_cluster { advice.as_policies() } else { advice.as_config() };
            if self.output.is_json() {
                let mut json = advice.as_json(&text);
                json["gaps"] = serde_json::json!(gaps);
                print(json)?;
            } else {
                super::write(&text)?;
            }
            end_with(&gaps)
        })
    }
}
