use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::Done;
use crate::admin::client::{self, AdminError};
use crate::admin::{Advice, Confirmed, Descriptors};
use crate::config;
use crate::net;
use crate::route::Address;
use crate::survey::view::View;

/// Print a config from the calls that sidecars have seen
#[derive(Args)]
#[command(after_help = "Examples:
  nearside advise > advice.yaml
  nearside advise --read-only '*/Get*' --read-only '*/List*'
  nearside advise --descriptors shop.binpb
  nearside advise --admin 127.0.0.1:7001 --admin 127.0.0.1:7002
  kubectl exec POD -c nearside -- nearside advise --kubernetes")]
pub struct AdviseCommand {
    /// A sidecar's admin port. With several, it finds lookups that one request repeats across them
    #[arg(long, value_name = "ADDR", default_values_t = [Address::Ip(config::DEFAULT_ADMIN.0)])]
    admin: Vec<Address>,
    /// Confirm that POSTs to these paths, such as gRPC methods, only read. `*` is any text
    #[arg(long, value_name = "PATTERN")]
    read_only: Vec<String>,
    /// A protobuf descriptor set. It confirms the NO_SIDE_EFFECTS methods, and finds their BatchGet
    #[arg(long, value_name = "FILE")]
    descriptors: Vec<PathBuf>,
    /// Confirm that GraphQL answers may be shared although they say `Cache-Control: no-store`
    #[arg(long)]
    ignore_no_store: bool,
    /// Print ServicePolicy objects
    #[arg(long)]
    kubernetes: bool,
}

impl AdviseCommand {
    pub fn execute(mut self) -> Done {
        let descriptors = Descriptors::read(&self.descriptors)?;
        let confirmed = Confirmed {
            read_only: self.read_only,
            descriptors,
            ignores_no_store: self.ignore_no_store,
        };
        let mut seen = std::collections::HashSet::new();
        self.admin.retain(|admin| seen.insert(admin.clone()));
        let advice = Advice::new(net::runtime()?.block_on(views(&self.admin))?, confirmed);
        let text = if self.kubernetes { advice.as_policies() } else { advice.as_config() };
        super::write(&text).map(|()| ExitCode::SUCCESS)
    }
}

/// A sidecar that has seen nothing is no error, as long as another has.
async fn views(admins: &[Address]) -> Result<Vec<View>, AdminError> {
    let asked = admins.iter().map(|admin| client::get(admin, "/observations"));
    let mut answers = futures_util::future::join_all(asked).await;
    if answers.iter().any(Result::is_ok) {
        answers.retain(|answer| !matches!(answer, Err(AdminError::Refused(_))));
    }
    answers.into_iter().collect()
}
