use std::process::ExitCode;

use clap::Args;

use super::Done;
use crate::kube::hook;
use crate::net;

/// Run a container's own lifecycle hook, once the sidecar has drained
#[derive(Args)]
pub struct HookCommand {
    /// As injection wrote it
    hook: String,
}

impl HookCommand {
    pub fn execute(self) -> Done {
        let hook: hook::Hook = serde_json::from_str(&self.hook)?;
        net::runtime()?.block_on(hook.run())?;
        Ok(ExitCode::SUCCESS)
    }
}
