use clap::{ArgGroup, Args};

use super::{AdminPort, Done, print};
use crate::admin::{Purged, client};
use crate::net;

/// Remove answers from a running sidecar's cache
#[derive(Args)]
#[command(
    group = ArgGroup::new("what").required(true).multiple(true),
    group = ArgGroup::new("place"),
    after_help = "Examples:
  nearside purge http://customers/customers/42
  nearside purge --prefix http://customers/customers/
  nearside purge --service customers --tag customer-42"
)]
pub struct PurgeCommand {
    /// One URL, for every caller, with the service as its host
    #[arg(groups = ["what", "place"])]
    url: Option<String>,
    /// Every URL that starts so
    #[arg(long, value_name = "URL", groups = ["what", "place"])]
    prefix: Option<String>,
    /// Every answer of this service
    #[arg(long, value_name = "NAME", groups = ["what", "place"])]
    service: Option<String>,
    /// Answers with this tag in Cache-Tag or Surrogate-Key
    #[arg(long, group = "what")]
    tag: Option<String>,
    /// Everything
    #[arg(long, group = "what", conflicts_with_all = ["place", "tag"])]
    all: bool,
    #[command(flatten)]
    port: AdminPort,
}

impl PurgeCommand {
    pub fn execute(self) -> Done {
        let given = [
            ("url", self.url),
            ("prefix", self.prefix),
            ("service", self.service),
            ("tag", self.tag),
            ("all", self.all.then(String::new)),
        ];
        let given = given.into_iter().filter_map(|(key, value)| Some((key, value?)));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        let Purged { purged, shared } =
            net::runtime()?.block_on(client::post(&self.port.admin, &format!("/purge?{query}")))?;
        let others = match shared {
            None => "",
            Some(true) => " here, and told the other sidecars",
            Some(false) => " here; Redis is away, and the others will be told when it is back",
        };
        print(format_args!("purged {purged}{others}"))
    }
}
