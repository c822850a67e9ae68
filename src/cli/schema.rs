use clap::Args;

use super::{Done, print};
use crate::config::Config;
use crate::kube::crd;

/// Print the JSON Schema of the config, for editors
#[derive(Args)]
#[command(after_help = "Examples:\n  nearside schema > nearside.schema.json")]
pub struct SchemaCommand {
    /// Print the Kubernetes definition of ServicePolicy instead
    #[arg(long)]
    crd: bool,
}

impl SchemaCommand {
    pub fn execute(self) -> Done {
        let schema =
            if self.crd { crd::definition() } else { schemars::schema_for!(Config).into() };
        print(format_args!("{schema:#}"))
    }
}
