//! What can be done to the pods and to Redis. Only a fault that opens an outage may fail a request.

use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use rustix::process::Signal;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::ledger::Ledger;
use super::server::Health;
use super::system::{PODS, System};
use crate::support::Redis;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodFault {
    Reload,
    AppFlaky,
    NewCertificate,
    NewTokenKey,
    AppCrash,
    Drain,
    AppStall,
    IssuerDown,
    AppSlow,
    FirewallFlaky,
    SidecarKilled,
    CollectorGone,
    /// Its connections stay open and say nothing.
    SidecarFrozen,
    FirewallDown,
}

pub const POD_FAULTS: [PodFault; 14] = {
    use PodFault::*;
    [
        Reload,
        AppFlaky,
        NewCertificate,
        NewTokenKey,
        AppCrash,
        Drain,
        AppStall,
        IssuerDown,
        AppSlow,
        FirewallFlaky,
        SidecarKilled,
        CollectorGone,
        SidecarFrozen,
        FirewallDown,
    ]
};
pub const REDIS_FAULTS: [&str; 3] = ["Redis node killed", "Redis node frozen", "Redis takeover"];
const A_WHILE: Duration = Duration::from_millis(700);

impl System {
    /// Each kind in turn, so that a short run has them all.
    pub async fn disturb(&mut self, turn: usize, random: &mut StdRng) {
        sleep(Duration::from_millis(random.random_range(300..1500))).await;
        self.assert_running();
        let fault = POD_FAULTS[turn % POD_FAULTS.len()];
        let is_replaced = matches!(fault, PodFault::Drain | PodFault::SidecarKilled);
        let at = random.random_range(if is_replaced { self.lasting } else { 0 }..PODS.len());
        let (ledger, app) = (Arc::clone(&self.ledger), Arc::clone(&self.pods[at].server.app));
        ledger.note_fault(&format!("{fault:?}"), &format!("pod {at}, {}", app.subject));
        let outage = || ledger.outage(&app.subject);
        let for_a_while = async |health: &parking_lot::Mutex<Health>, own| {
            *health.lock() = own;
            sleep(A_WHILE).await;
            *health.lock() = Health::Good;
        };
        match fault {
            PodFault::Reload => {
                self.pods[at].sidecar.reload(&self.around.config(at, turn + 1)).await;
            }
            PodFault::NewCertificate => self.around.issue_for(at, &self.pods[at].sidecar.path("")),
            PodFault::NewTokenKey => self.edge.rotate_key(),
            PodFault::IssuerDown => self.issuer.crash_for(A_WHILE).await,
            PodFault::CollectorGone => self.collector = None,
            PodFault::AppSlow => for_a_while(&app.health, Health::Slow).await,
            PodFault::AppStall => for_a_while(&app.health, Health::Stalling).await,
            PodFault::Drain => {
                // With a replica to take over, only the streams that it closes may end.
                let is_alone = PODS.iter().filter(|own| **own == PODS[at]).count() == 1;
                let _streams = ledger.outage(&format!("streams of {}", app.subject));
                let _outage = is_alone.then(outage);
                self.replace_sidecar(at, Signal::TERM).await;
            }
            PodFault::AppFlaky => {
                let _outage = outage();
                for_a_while(&app.health, Health::Flaky).await;
            }
            PodFault::AppCrash => {
                let _outage = outage();
                self.pods[at].server.crash_for(A_WHILE).await;
            }
            PodFault::SidecarKilled => {
                let _outage = outage();
                self.replace_sidecar(at, Signal::KILL).await;
            }
            PodFault::SidecarFrozen => {
                let _outage = outage();
                // The longer time is enough for its peers to give its connections up.
                let is_long = self.lasting > 0 && random.random_ratio(1, 4);
                self.pods[at].sidecar.signal(Signal::STOP);
                sleep(if is_long { Duration::from_secs(14) } else { 2 * A_WHILE }).await;
                self.pods[at].sidecar.signal(Signal::CONT);
            }
            PodFault::FirewallFlaky => {
                let _outage = ledger.outage("firewall");
                for_a_while(&self.firewall.app.health, Health::Flaky).await;
            }
            PodFault::FirewallDown => {
                let _outage = ledger.outage("firewall");
                self.firewall.crash_for(A_WHILE / 2).await;
            }
        }
    }
}

/// Beside the pods' faults. No request waits for Redis, so none of these excuses a failure.
pub async fn redis(
    nodes: &mut [Redis],
    ledger: &Ledger,
    mut random: StdRng,
    stop: &CancellationToken,
) {
    for (turn, fault) in REDIS_FAULTS.into_iter().cycle().enumerate() {
        let calm = random.random_range(if turn < REDIS_FAULTS.len() { 3..5 } else { 5..25 });
        if stop.run_until_cancelled(sleep(Duration::from_secs(calm))).await.is_none() {
            return;
        }
        let is_replica =
            |node: &Redis| node.ask::<String>("INFO replication").contains("role:slave");
        let first = random.random_range(0..nodes.len());
        let wants_replica = fault == "Redis takeover";
        let mut all = (first..first + nodes.len()).map(|at| at % nodes.len());
        let Some(at) = all.find(|at| is_replica(&nodes[*at]) == wants_replica) else { continue };
        ledger.note_fault(fault, &format!("node {at}"));
        match fault {
            "Redis node killed" => {
                // Long enough for its replica to be elected.
                nodes[at].kill();
                sleep(Duration::from_secs(5)).await;
                nodes[at].restart().await;
            }
            "Redis node frozen" => {
                nodes[at].signal(Signal::STOP);
                sleep(Duration::from_millis(random.random_range(500..4000))).await;
                nodes[at].signal(Signal::CONT);
            }
            // With no agreement, so the primary's last moments can be lost.
            _ => nodes[at].ask::<()>("CLUSTER FAILOVER TAKEOVER"),
        }
    }
}
