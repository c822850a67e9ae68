//! Random reads, writes, purges, failures and waits, checked against what the cache promises.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::{Got, Rig, response, run, slow_body};
use crate::cache::{Selection, Targets};
use crate::http::{Outcome, Problem, ProxyError, Request};

const PATHS: [&str; 2] = ["/a", "/b"];
/// In milliseconds: the lifetime, and each stale window.
const FRESH: u64 = 2000;
const WHILE_REVALIDATING: u64 = 1000;
const IF_ERROR: u64 = 4000;
const CONFIGS: [&str; 2] =
    [r#"{ "ttl": "2s", "stale_while_revalidate": "1s", "stale_if_error": "4s" }"#, "{}"];
const DIRECTIVES: &str =
    "cache-control: public, max-age=2, stale-while-revalidate=1, stale-if-error=4";

struct World {
    start: Instant,
    random: RefCell<StdRng>,
    /// Each path's version at the origin.
    versions: [Cell<u64>; PATHS.len()],
    /// Its version as of the last write or purge that was seen to finish.
    promised: [Cell<u64>; PATHS.len()],
    /// Every time at which the origin vouched for a body, by a 200 or a 304.
    vouched: RefCell<Vec<(String, u64)>>,
    from_cache: Cell<usize>,
    stale: Cell<usize>,
}

impl World {
    fn below(&self, bound: u64) -> u64 {
        self.random.borrow_mut().random_range(0..bound)
    }

    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.random.borrow_mut().random_range(0..choices.len())]
    }

    fn pause(&self, most: u64) -> Duration {
        Duration::from_millis(self.below(most))
    }

    fn millis(&self) -> u64 {
        self.start.elapsed().as_millis().try_into().unwrap()
    }

    async fn origin(&self, request: Request) -> Outcome {
        let path = PATHS.iter().position(|path| *path == request.uri().path()).unwrap();
        sleep(self.pause(100)).await;
        self.versions[path].update(|version| version + u64::from(!request.method().is_safe()));
        let header = |name| request.headers().get(name).map_or("", |value| value.to_str().unwrap());
        let body = format!(
            "{path} {} {} {}",
            header("authorization"),
            header("x-skin"),
            self.versions[path].get()
        );
        sleep(self.pause(400)).await;

        let tag = format!("\"{body}\"");
        let status = match self.below(20) {
            0 => return Err(Problem::new(ProxyError::Terminated, "reset")),
            1 | 2 => 503,
            3 if request.method().is_safe() => self.pick(&[403, 404, 429]),
            _ if header("if-none-match") == tag => 304,
            _ => 200,
        };
        if status >= 400 {
            return Ok(response(status, &[], "error"));
        }
        self.vouched.borrow_mut().push((body.clone(), self.millis()));
        let whole = response(status, &[DIRECTIVES, "vary: x-skin", &format!("etag: {tag}")], &body);
        Ok(match self.below(10) {
            0 => whole.map(|_| slow_body(&body[..2], self.pause(100), true)),
            1 => whole.map(|_| slow_body(&body, self.pause(200), false)),
            _ => whole,
        })
    }

    async fn read(&self, rig: &Rig, path: usize) {
        let (caller, skin) = (self.pick(&["ann", "bob"]), self.pick(&["dark", "dark", "light"]));
        let (promised, began) = (self.promised[path].get(), self.millis());
        let lines = [format!("authorization: {caller}"), format!("x-skin: {skin}")];
        let max_wait = Duration::from_millis(self.pick(&[50, 60_000, 60_000, 60_000]));
        let got = timeout(max_wait, rig.read(PATHS[path], &[&lines[0], &lines[1]])).await;
        assert!(got.is_ok() || max_wait.as_secs() == 0, "a read hung");
        let Ok(got @ Got { status: 200, .. }) = got else { return };
        if got.body == "broken" {
            return assert!(got.cache_status.starts_with("fwd"), "a cut body was stored: {got:?}");
        }

        let (audience, version) = got.body.rsplit_once(' ').unwrap();
        assert_eq!(audience, format!("{path} {caller} {skin}"), "an answer crossed audiences");
        assert!(version.parse::<u64>().unwrap() >= promised, "{got:?} predates version {promised}");
        let (bound, is_stale) = match got.cache_status.as_str() {
            "hit; detail=stale" => (FRESH + WHILE_REVALIDATING, true),
            status if status.ends_with("detail=stale") => (FRESH + IF_ERROR, true),
            _ => (FRESH, false),
        };
        let vouched = self.vouched.borrow();
        let (_, last) = vouched.iter().rfind(|(body, _)| *body == got.body).unwrap();
        assert!(began < last + bound, "{got:?} outlived its bound");
        self.from_cache.update(|count| count + usize::from(got.cache_status == "hit"));
        self.stale.update(|count| count + usize::from(is_stale));
    }

    async fn act(&self, rig: &Rig) {
        let path = self.pick(&[0, 1]);
        match self.below(60) {
            0 => {
                let before = self.versions[path].get();
                // Whatever the answer, the origin has done the write by then.
                let _ = rig.write(PATHS[path]).await;
                self.promised[path].update(|promised| promised.max(before + 1));
            }
            1 => {
                self.versions[path].update(|version| version + 1);
                let targets = Targets::Exactly(PATHS[path].to_owned());
                rig.cache.purge(&Selection { targets, ..Selection::default() }, None);
                self.promised[path].set(self.versions[path].get());
            }
            // A change that the cache does not hear of.
            2..6 => self.versions[path].update(|version| version + 1),
            _ => self.read(rig, path).await,
        }
    }
}

#[test]
fn no_answer_crosses_audiences_outlives_its_bound_or_predates_a_finished_write() {
    for (seed, config) in (0..60).zip(CONFIGS.into_iter().cycle()) {
        println!("seed {seed}");
        run(async {
            let world = Rc::new(World {
                start: Instant::now(),
                random: StdRng::seed_from_u64(seed).into(),
                versions: Default::default(),
                promised: Default::default(),
                vouched: RefCell::default(),
                from_cache: Cell::new(0),
                stale: Cell::new(0),
            });
            let behind = Rc::clone(&world);
            let rig = Rig::new(config, move |_, request| {
                let world = Rc::clone(&behind);
                async move { world.origin(request).await }
            });
            let mut actions = Vec::new();
            for _ in 0..600 {
                sleep(world.pause(world.pick(&[1, 20, 20, 100, 100, 1200]))).await;
                let (world, rig) = (Rc::clone(&world), rig.clone());
                actions.push(spawn_local(async move { world.act(&rig).await }));
            }
            for action in actions {
                action.await.unwrap();
            }
            assert!(
                world.from_cache.get() > 50 && world.stale.get() > 5,
                "the run tested too little"
            );
        });
    }
}
