//! The shape of one history, and what may go wrong in it. Times are microseconds.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

pub const MILLI: u64 = 1000;
pub const SECOND: u64 = 1000 * MILLI;

macro_rules! list {
    ($name:ident: $($(#[$about:meta])* $variant:ident,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $name { $($(#[$about])* $variant),* }

        impl $name {
            pub const ALL: [Self; [$(Self::$variant),*].len()] = [$(Self::$variant),*];
        }
    };
}

list! { Fault:
    /// Messages are lost, late and reordered.
    Messages,
    RedisRestarts,
    /// To a replica that lacks the last moments.
    RedisFailsOver,
    RedisHangs,
    /// A sidecar loses Redis, and goes on serving.
    Partitions,
    Kills,
    /// A pod that is no endpoint runs on, while one that is loses Redis for good.
    Spares,
    Rollouts,
    /// Pods with a sidecar of the first release, or with none, come and go.
    Strangers,
    DropsTracestate,
    StreamsHead,
    ReplicaLag,
    /// Some services are cached by `ttl` alone, or not at all.
    PlainRoutes,
    Tokens,
}

list! { Safeguard:
    Admission,
    GapCheck,
    Lease,
    LeaseReadsStamp,
    UniqueStamps,
    Heartbeats,
    DatedHeartbeats,
    Acknowledgements,
    Eviction,
    ReplicaCount,
    SparesApart,
    Witness,
    OldSidecarCount,
    NewMembers,
    StrayCalls,
    WholeAnswer,
    Settle,
    TokenExpiry,
    PlainExpiry,
    InheritedAge,
}

/// A pod that callers cannot count, since its service has one address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HiddenPod {
    WithOldSidecar,
    /// Only callers in the mesh write to its service.
    WithNoSidecar,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Caching {
    UntilChanged,
    Plain,
    Off,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AskedPage {
    pub service: usize,
    /// Otherwise it has only its own service's data.
    pub is_composed: bool,
    pub customer: usize,
}

#[derive(Debug, Clone)]
pub struct ServicePlan {
    pub pods: usize,
    pub caching: Caching,
    pub affects_customer: bool,
    /// The services that its composed page reads, and whether it reads their composed page.
    pub calls: Vec<(usize, bool)>,
}

#[derive(Debug, Clone)]
pub struct Scenario {
    pub seed: u64,
    pub faults: Vec<Fault>,
    pub hidden_pod: Option<HiddenPod>,
    pub without: Option<Safeguard>,
    pub services: Vec<ServicePlan>,
    pub ttl: u64,
    pub settle: u64,
    pub lasts: u64,
}

impl Scenario {
    /// Without a safeguard, it has the faults that the safeguard is for.
    pub fn new(seed: u64, without: Option<Safeguard>) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let odds = *[0.0, 0.1, 0.2, 0.3, 0.3, 0.6].choose(&mut random).unwrap();
        let mut faults: Vec<_> =
            Fault::ALL.into_iter().filter(|_| random.random_bool(odds)).collect();
        let mut hidden_pod = [HiddenPod::WithOldSidecar, HiddenPod::WithNoSidecar]
            .into_iter()
            .find(|_| faults.is_empty() && random.random_bool(0.15));
        if let Some(safeguard) = without {
            (faults, hidden_pod) = safeguard.is_for();
        }
        let count = random.random_range(2..=4);
        let has_plain = faults.contains(&Fault::PlainRoutes);
        let plan = |service| ServicePlan {
            pods: random.random_range(1..=2),
            caching: match random.random_range(0..4) {
                0 if has_plain && service > 0 => Caching::Plain,
                1 if has_plain && service > 0 => Caching::Off,
                _ => Caching::UntilChanged,
            },
            affects_customer: random.random(),
            // A call back up the list is for a simple page, so services form cycles and calls do not.
            calls: (0..count)
                .filter(|other| *other == service + 1 || random.random_bool(0.25))
                .map(|other| (other, other > service))
                .collect(),
        };
        let services = (0..count).map(plan).collect();
        let is_long = matches!(
            without,
            Some(Safeguard::Eviction | Safeguard::InheritedAge | Safeguard::SparesApart)
        ) || random.random_bool(0.15);
        let has_long_ttl = without == Some(Safeguard::InheritedAge) || (is_long && random.random());
        let ttl = if has_long_ttl { 3 * SECOND } else { SECOND };
        Self {
            seed,
            settle: if faults.contains(&Fault::ReplicaLag) { 2 * SECOND } else { 0 },
            faults,
            hidden_pod,
            without,
            services,
            ttl,
            lasts: if is_long { 28 * SECOND } else { 9 * SECOND },
        }
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    pub fn keeps(&self, safeguard: Safeguard) -> bool {
        self.without != Some(safeguard)
    }

    pub fn is_calm(&self) -> bool {
        self.faults.is_empty() && self.hidden_pod.is_none()
    }

    /// How long after a write an answer may still lack it.
    pub fn promise(&self) -> u64 {
        if self.is_calm() { 100 * MILLI } else { self.ttl + 2 * SECOND + self.settle }
    }
}

impl Safeguard {
    fn is_for(self) -> (Vec<Fault>, Option<HiddenPod>) {
        let faults = match self {
            Self::Admission => vec![],
            Self::GapCheck | Self::LeaseReadsStamp => vec![Fault::Messages],
            Self::Lease => vec![Fault::Partitions],
            Self::InheritedAge => vec![Fault::RedisHangs],
            Self::UniqueStamps => vec![Fault::RedisRestarts, Fault::Partitions, Fault::Messages],
            Self::Heartbeats | Self::Eviction => vec![Fault::Kills],
            Self::DatedHeartbeats => vec![Fault::RedisHangs, Fault::Kills],
            Self::Acknowledgements => vec![Fault::RedisFailsOver],
            Self::ReplicaCount => vec![Fault::Strangers],
            Self::SparesApart => vec![Fault::Spares],
            Self::Witness => return (vec![], Some(HiddenPod::WithNoSidecar)),
            Self::OldSidecarCount => return (vec![], Some(HiddenPod::WithOldSidecar)),
            Self::NewMembers => vec![Fault::Rollouts],
            Self::StrayCalls => vec![Fault::DropsTracestate],
            Self::WholeAnswer => vec![Fault::StreamsHead],
            Self::Settle => vec![Fault::ReplicaLag],
            Self::TokenExpiry => vec![Fault::Tokens],
            Self::PlainExpiry => vec![Fault::PlainRoutes],
        };
        (faults, None)
    }
}
