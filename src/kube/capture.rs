//! Redirects a pod's TCP connections to its sidecar, with nftables.

use std::io::Write;
use std::process::{Command, Stdio};

use ipnet::IpNet;

use super::KubeError;
use super::pod::{GROUP, INBOUND_PORT, OUTBOUND_PORT, OWN_POD, PROBES_PORT, USER};

#[derive(Debug, Clone, Default)]
pub struct Exclusions {
    pub inbound_ports: Vec<u16>,
    pub outbound_ports: Vec<u16>,
    pub outbound_networks: Vec<IpNet>,
}

impl Exclusions {
    /// Replaces the table in one transaction, so it can be run again.
    pub fn script(&self) -> String {
        let skip_port = |port: &u16| format!("tcp dport {port} return");
        let skip_network = |network: &IpNet| {
            let family = if network.addr().is_ipv4() { "ip" } else { "ip6" };
            format!("{family} daddr {} return", network.trunc())
        };
        let redirect = |port: u16| format!("meta l4proto tcp redirect to :{port}");
        let is_sidecar = format!("meta skuid {USER} meta skgid {GROUP}");

        let inbound = [PROBES_PORT].iter().chain(&self.inbound_ports).map(skip_port);
        let inbound = inbound.chain([redirect(INBOUND_PORT)]).collect::<Vec<_>>().join("\n    ");
        let outbound = [
            format!("ip daddr {OWN_POD} {is_sidecar} {}", redirect(INBOUND_PORT)),
            "oifname \"lo\" return".to_owned(),
            format!("{is_sidecar} return"),
        ];
        let outbound = outbound
            .into_iter()
            .chain(self.outbound_ports.iter().map(skip_port))
            .chain(self.outbound_networks.iter().map(skip_network))
            .chain([redirect(OUTBOUND_PORT)]);
        let outbound = outbound.collect::<Vec<_>>().join("\n    ");
        format!(
            "table inet nearside
delete table inet nearside
table inet nearside {{
  chain inbound {{
    type nat hook prerouting priority -100
    {inbound}
  }}
  chain outbound {{
    type nat hook output priority -100
    {outbound}
  }}
}}
"
        )
    }

    pub fn install(&self) -> Result<(), KubeError> {
        let mut nft = Command::new("nft");
        let nft = nft.args(["-f", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut nft = nft.map_err(|error| format!("cannot run `nft`: {error}"))?;
        nft.stdin.take().map_or(Ok(()), |mut input| input.write_all(self.script().as_bytes()))?;
        let output = nft.wait_with_output()?;
        if output.status.success() {
            return Ok(());
        }
        let said = String::from_utf8_lossy(&output.stderr);
        let hint = "it needs NET_ADMIN and Linux 5.2; `nearside.io/capture: proxy` needs neither";
        Err(format!("nftables refused the rules: {}\n  help: {hint}", said.trim()).into())
    }
}
