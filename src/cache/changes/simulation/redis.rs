//! What `keep_feed.lua` does, in Rust. A test holds the two equal on a real Redis.

use std::process::{Command, Stdio};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::scenario::{SECOND, Safeguard};
use crate::cache::changes::command::{
    self, FeedCommand, FeedMessage, FeedReply, Heartbeat, RawReply, micros,
};
use crate::cache::changes::{EVICT_AFTER, LEASE};
use crate::http::{Change, Subject};

/// What Redis's clock says when a history begins.
const START: u64 = 1_800_000_000 * SECOND;

pub struct SimulatedRedis {
    pub feeds: Vec<StoredFeed>,
    pub hangs_until: u64,
    pub mute_until: u64,
}

#[derive(Clone, Default)]
pub struct StoredFeed {
    stamp: u64,
    veto: u64,
    uncovered: Option<u64>,
    settle: u64,
    /// Each with its last word, and whether it is a spare.
    members: Vec<(usize, u64, bool)>,
    /// The messages of sidecars that know no feeds.
    pub old_writes: u64,
}

impl SimulatedRedis {
    pub fn new(services: usize) -> Self {
        Self { feeds: vec![StoredFeed::default(); services], hangs_until: 0, mute_until: 0 }
    }

    pub fn restart(&mut self) {
        self.feeds.fill(StoredFeed::default());
    }
}

impl StoredFeed {
    pub fn run(
        &mut self,
        command: &FeedCommand,
        member: usize,
        time: u64,
        without: Option<Safeguard>,
    ) -> (FeedReply, Option<FeedMessage>) {
        let (now, lease, keeps) = (START + time, micros(LEASE), |own| without != Some(own));
        let was_vetoed = self.veto > 0;
        let before = self.uncovered.replace(self.old_writes);
        let mut has_doubt =
            before.is_none_or(|own| own != self.old_writes && keeps(Safeguard::OldSidecarCount));

        let mut score = 0;
        if let Some(heartbeat) = command.heartbeat {
            let known = self.members.iter().position(|own| own.0 == member);
            let known = known.map(|at| self.members.swap_remove(at).1);
            let is_lost = known.is_some_and(|own| own < heartbeat.acknowledged);
            self.settle = self.settle.max(micros(heartbeat.settle));
            if ((known.is_none() || heartbeat.is_leaving) && keeps(Safeguard::NewMembers))
                || (is_lost && keeps(Safeguard::Acknowledgements))
            {
                (has_doubt, self.settle) = (true, micros(heartbeat.settle));
                self.veto = self.veto.max(now + self.settle);
            }
            score = match heartbeat.vouched {
                0 => now - lease,
                _ if !keeps(Safeguard::DatedHeartbeats) => now,
                vouched => vouched.min(now),
            };
            self.members.extend((!heartbeat.is_leaving).then_some((
                member,
                score,
                heartbeat.is_spare,
            )));
        }

        let oldest = self.members.iter().map(|own| own.1).min();
        let has_lapsed = oldest.is_some_and(|oldest| oldest < now - micros(EVICT_AFTER));
        self.members.retain(|own| !has_lapsed || own.1 > now - micros(EVICT_AFTER));
        let members = self.members.iter().filter(|own| !own.2).count();
        if (has_lapsed && keeps(Safeguard::Eviction)) || members < command.replicas {
            self.veto = self.veto.max(now + lease + self.settle);
        }
        if !command.veto_for.is_zero() {
            self.veto = self.veto.max(now + micros(command.veto_for) + self.settle);
        }
        self.veto = if self.veto <= now { 0 } else { self.veto };

        let doubt = (has_doubt || was_vetoed != (self.veto > 0)).then_some(Change::Unknown);
        let message =
            command.change.clone().into_iter().chain(doubt).reduce(Change::and).map(|change| {
                let previous = self.stamp;
                self.stamp =
                    (previous + 1).max(if keeps(Safeguard::UniqueStamps) { now } else { 0 });
                FeedMessage { previous, stamp: self.stamp, change }
            });
        let lag = oldest.filter(|_| self.veto == 0).map(|oldest| oldest.abs_diff(now));
        let lag = lag
            .map(|lag| Duration::from_micros(if keeps(Safeguard::Heartbeats) { lag } else { 0 }));

        (
            FeedReply {
                stamp: self.stamp,
                time: now,
                lag,
                members,
                acknowledged: score,
                settle: Duration::from_micros(self.settle),
            },
            message,
        )
    }
}

struct RedisProcess(std::process::Child);

impl Drop for RedisProcess {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn any_command(random: &mut SmallRng, now: u64) -> FeedCommand {
    let mut rarely =
        |most: u64| if random.random_bool(0.05) { random.random_range(0..=most) } else { 0 };
    let heartbeat = Heartbeat {
        vouched: if rarely(1) > 0 { 0 } else { now + rarely(SECOND) - rarely(12 * SECOND) },
        acknowledged: if rarely(1) > 0 { now } else { 1 },
        settle: Duration::from_secs(rarely(1)),
        is_leaving: rarely(1) > 0,
        is_spare: rarely(9) > 0,
    };
    let (replicas, veto_for) = (rarely(3).try_into().unwrap(), Duration::from_secs(rarely(1)));
    let named = Change::Of(vec![Subject(1), Subject(u64::MAX)]);
    let changes = [None, None, Some(named), Some(Change::Everything), Some(Change::Unknown)];
    let change = changes.choose(random).unwrap().clone();
    FeedCommand {
        change,
        replicas,
        veto_for,
        heartbeat: random.random::<bool>().then_some(heartbeat),
    }
}

#[test]
#[ignore = "needs redis-server"]
fn the_script_does_what_the_simulation_takes_it_to_do() {
    let directory = tempfile::tempdir().unwrap();
    let mut server = Command::new("redis-server");
    server.args(["--port", "0", "--save", "", "--unixsocket", "socket"]).current_dir(&directory);
    let _server = RedisProcess(server.stdout(Stdio::null()).spawn().unwrap());
    let client =
        redis::Client::open(format!("unix://{}/socket", directory.path().display())).unwrap();
    let connect = || {
        let pause = || std::thread::sleep(Duration::from_millis(10));
        (0..3000).find_map(|_| client.get_connection().inspect_err(|_| pause()).ok()).unwrap()
    };
    let (mut connection, mut subscriber) = (connect(), connect());
    let mut messages = subscriber.as_pubsub();
    messages.subscribe("feed").unwrap();
    messages.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let script =
        redis::Script::new(&command::SOURCE.replace("redis.call('TIME')", "{ 0, ARGV[12] }"));

    let (mut random, mut model, mut time) = (SmallRng::seed_from_u64(1), StoredFeed::default(), 0);
    let mut leases = 0;
    for _ in 0..20_000 {
        time += [0, 1, SECOND / 3, SECOND / 3, SECOND].choose(&mut random).unwrap();
        match random.random_range(0..200) {
            0 => {
                model = StoredFeed::default();
                redis::cmd("FLUSHALL").exec(&mut connection).unwrap();
            }
            1 => model.old_writes = redis::cmd("INCR").arg("all").query(&mut connection).unwrap(),
            _ => {}
        }
        let (command, member) = (any_command(&mut random, START + time), random.random_range(0..3));
        let mut call = script.key(&["feed", "members", "all", "covered", "spares"]);
        command.add_arguments(&mut call, &member.to_string());
        let real: RawReply = call.arg(START + time).invoke(&mut connection).unwrap();

        let (reply, message) = model.run(&command, member, time, None);
        assert_eq!(FeedReply::from(real), reply, "{command:?}");
        if message.is_some() {
            assert_eq!(
                FeedMessage::parse(messages.get_message().unwrap().get_payload_bytes()),
                message
            );
        }
        leases += usize::from(reply.lag.is_some());
    }
    assert!((2000..18_000).contains(&leases));
}
