//! The last release runs beside this build. `NEARSIDE_RELEASED_BINARY` names its binary.

mod surface;
mod together;

use std::path::Path;
use std::process::Command;

use crate::support::{Authority, Sidecar, nearside};

#[derive(Clone, Copy, Debug)]
enum Build {
    Released,
    Current,
}

impl Build {
    const BOTH: [Self; 2] = [Self::Released, Self::Current];

    fn command(self) -> Command {
        match self {
            Self::Released => Command::new(std::env::var_os("NEARSIDE_RELEASED_BINARY").unwrap()),
            Self::Current => nearside(),
        }
    }

    fn output(self, arguments: &[&str]) -> String {
        let output = self.command().args(arguments).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{self:?} {arguments:?}: {said}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// With a context key in `KEY`, and a certificate for `name` in its directory.
    async fn sidecar(self, authority: &Authority, name: &str, config: &str) -> Sidecar {
        let config = format!(
            "name: {name}\ntls: {{ cert: tls.crt, key: tls.key, ca: ca.crt }}\n\
             context: {{ keys: [{{ env: KEY }}] }}\ncaller: {{ customer: {{ header: x-customer-id }} }}\n\
             outbound: {{ listen: '127.0.0.1:0' }}\n{config}"
        );
        Sidecar::start_with(&config, |command, home: &Path| {
            let mut own = self.command();
            own.args(command.get_args()).env("KEY", "k".repeat(32));
            *command = own;
            authority.issue_into(home, &format!("spiffe://mesh/{name}"));
        })
        .await
    }
}
