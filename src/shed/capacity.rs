//! Finds how many requests the app can serve at once. Times are in seconds.
//!
//! By Little's law, that is the number in the app divided by how much slower than usual they are.
//! But an app can also be slow for reasons that no limit would help, so slowness only starts a
//! probe: for a moment the app gets fewer, and a limit is set only if that makes it faster.

use super::kind::Kind;

/// How many times slower than usual starts a probe, when it lasts for two windows.
const SUSPICIOUS: f64 = 2.2;
/// A probe, and then the limit itself, must bring the slowness down to this share of what it was.
const RELIEF: f64 = 0.7;
/// The limit is this many times the capacity, so that the app never waits for work.
const HEADROOM: f64 = 1.25;
/// So that a limit that is right is not rounded up with each probe.
const ROUNDING: f64 = 0.2;
/// A first probe leaves the app this share at least, in case the slowness has another cause.
const GENTLEST: f64 = 0.25;
/// Below this slowness, the app has room for more.
const UNHURRIED: f64 = 1.1;
/// Added to every time, so that a fast app's jitter is not taken for a queue.
const SLACK: f64 = 0.001;
/// A kind that usually takes longer is a long poll, whose time says nothing.
const LONG_POLL: f64 = 5.0;
const WINDOW: f64 = 0.1;
const SAMPLES: u32 = 20;
const FEW_SAMPLES: u32 = 5;
const MAX_RATIOS: usize = 255;
/// The usual time of a kind follows the app over about this long.
const MEMORY: f64 = 30.0;
/// The limit is lifted when nobody has waited for this long.
const CALM: f64 = 5.0;

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub kind: Kind,
    pub took: f64,
}

pub struct Capacity {
    min: u32,
    phase: Phase,
    usual: Box<[Usual]>,
    turns: u64,
    /// Requests with an earlier turn began in another phase.
    first_turn: u64,
    window: SampleWindow,
    latency: f64,
    last_wait: f64,
}

#[derive(Debug, Clone, Copy)]
enum Phase {
    Open {
        was_slow: bool,
    },
    Probing {
        limit: u32,
        before: Load,
        unfinished: u32,
        began: f64,
        is_confirmed: bool,
    },
    /// `must_beat` is the slowness that the first window must stay under, to confirm the limit.
    Limiting {
        limit: u32,
        probe_at: f64,
        must_beat: Option<f64>,
    },
}

#[derive(Debug, Clone, Copy)]
struct Load {
    in_app: f64,
    slowness: f64,
}

#[derive(Debug, Clone, Copy, Default)]
struct Usual {
    took: f64,
    samples: u32,
    updated: f64,
    /// The sum and the number of its samples in this window, and its mean in the last.
    recent: (f64, u32),
    previous: Option<f64>,
}

#[derive(Debug, Default)]
struct SampleWindow {
    began: f64,
    samples: u32,
    /// Of the latest samples: how many times slower than usual each was.
    ratios: Vec<f64>,
    took: f64,
    usually: f64,
}

impl Capacity {
    pub fn new(min: u32) -> Self {
        Self {
            min,
            phase: Phase::Open { was_slow: false },
            usual: vec![Usual::default(); Kind::COUNT].into(),
            turns: 0,
            first_turn: 0,
            window: SampleWindow::default(),
            latency: 0.0,
            last_wait: 0.0,
        }
    }

    pub fn limit(&self) -> Option<u32> {
        match self.phase {
            Phase::Open { .. } => None,
            Phase::Probing { limit, .. } | Phase::Limiting { limit, .. } => Some(limit),
        }
    }

    /// Whether the limit has been seen to make the app faster.
    pub fn is_confirmed(&self) -> bool {
        matches!(
            self.phase,
            Phase::Probing { is_confirmed: true, .. } | Phase::Limiting { must_beat: None, .. }
        )
    }

    /// The mean of the last window.
    pub fn latency(&self) -> f64 {
        self.latency
    }

    pub fn note_waiting(&mut self, now: f64) {
        self.last_wait = now;
    }

    /// Gives a request that goes to the app its turn.
    pub fn begin(&mut self) -> u64 {
        self.turns += 1;
        self.turns - 1
    }

    pub fn finish(&mut self, turn: u64, sample: Option<Sample>, now: f64) {
        let Some(admission) = turn.checked_sub(self.first_turn) else { return };
        if let Phase::Probing { unfinished, .. } = &mut self.phase {
            // A probe waits for the first requests admitted. The first to finish would be the
            // fastest.
            if admission >= SAMPLES.into() {
                return;
            }
            *unfinished -= 1;
        }
        let Some(Sample { kind, took }) = sample else { return };
        let (usual, took) = (&mut self.usual[kind.index()], took + SLACK);
        let is_known = usual.samples > 0 && usual.took < LONG_POLL;
        if is_known {
            self.window.add(took, usual.took);
            usual.recent = (usual.recent.0 + took, usual.recent.1 + 1);
        }
        if usual.samples < SAMPLES / 2 || matches!(self.phase, Phase::Open { was_slow: false }) {
            usual.learn(took, now);
        }
    }

    pub fn advance(&mut self, now: f64) {
        let is_full =
            self.window.samples >= SAMPLES && now >= self.window.began + WINDOW.max(self.latency);
        match self.phase {
            Phase::Probing { limit, before, unfinished, began, is_confirmed } => {
                // The first to finish are the fastest, so if they are no faster, none will be.
                let is_in_vain = !is_confirmed
                    && self.window.samples >= FEW_SAMPLES
                    && self.window.slowness() > RELIEF * before.slowness;
                if is_in_vain {
                    self.give_up(now);
                } else if unfinished == 0 || now > began + (8.0 * self.latency).max(1.0) {
                    self.end_probe(limit, before, now - began, is_confirmed, now);
                }
            }
            Phase::Limiting { .. } if now > self.last_wait + CALM => {
                self.enter(Phase::Open { was_slow: false }, now);
            }
            // With no answers to learn from, nothing is confirmed, and nobody may be kept waiting.
            Phase::Limiting { must_beat: Some(_), probe_at, .. } if now > probe_at => {
                self.give_up(now);
            }
            _ if !is_full => {}
            Phase::Open { was_slow } => self.watch(was_slow, now),
            Phase::Limiting { limit, probe_at, must_beat } => {
                self.adjust(limit, probe_at, must_beat, now);
            }
        }
    }

    fn watch(&mut self, was_slow: bool, now: f64) {
        let load = self.close_window(now);
        let is_slow = load.slowness > SUSPICIOUS && load.in_app > f64::from(self.min) + 0.5;
        self.phase = Phase::Open { was_slow: is_slow };
        if is_slow && was_slow {
            self.probe(load, false, now);
        }
    }

    fn adjust(&mut self, limit: u32, probe_at: f64, must_beat: Option<f64>, now: f64) {
        let is_reached = self.last_wait >= self.window.began;
        let load = Load { in_app: limit.into(), ..self.close_window(now) };
        if must_beat.is_some_and(|most| load.slowness > most) {
            return self.give_up(now);
        }
        // A limit that lets the app run well over its usual times is tested again soon.
        let soon = now + (30.0 * self.latency).max(1.0);
        let probe_at = if load.slowness > 1.5 { probe_at.min(soon) } else { probe_at };
        if is_reached && (now >= probe_at || load.slowness > SUSPICIOUS) {
            return self.probe(load, true, now);
        }
        let has_room = is_reached && load.slowness < UNHURRIED;
        let limit =
            if has_room { self.at_least_min((load.in_app * HEADROOM).ceil()) } else { limit };
        self.phase = Phase::Limiting { limit, probe_at, must_beat: None };
    }

    fn probe(&mut self, before: Load, is_confirmed: bool, now: f64) {
        let slowness = if is_confirmed { HEADROOM } else { before.slowness };
        let limit = self.at_least_min(before.in_app * (0.75 / slowness).max(GENTLEST));
        self.enter(
            Phase::Probing { limit, before, unfinished: SAMPLES, began: now, is_confirmed },
            now,
        );
    }

    fn end_probe(&mut self, limit: u32, before: Load, lasted: f64, is_confirmed: bool, now: f64) {
        if self.window.samples < FEW_SAMPLES {
            return self.give_up(now);
        }
        let slowness = self.window.slowness();
        if !is_confirmed && slowness > 1.5 && limit > self.min && before.slowness * GENTLEST > 0.75
        {
            return self.probe(Load { in_app: limit.into(), slowness }, false, now);
        }
        // A small difference is likely to be chance, so it counts by half.
        let is_small = (0.5..2.0).contains(&slowness);
        let change = if is_small { slowness.sqrt() } else { slowness };
        for usual in &mut self.usual {
            usual.took = usual
                .recent_mean()
                .filter(|_| !is_small)
                .unwrap_or(usual.took * change.clamp(0.7, 1.4));
        }
        let before = Load { slowness: before.slowness / change, ..before };
        let limit = self
            .at_least_min((HEADROOM * before.in_app / before.slowness.max(1.0) - ROUNDING).ceil());
        let must_beat = (!is_confirmed).then_some((RELIEF * before.slowness).max(1.6));
        let pause = if is_confirmed && slowness < 0.75 { 0.0 } else { (15.0 * lasted).max(2.0) };
        self.last_wait = now;
        self.enter(Phase::Limiting { limit, probe_at: now + pause, must_beat }, now);
    }

    /// Lifts a limit that does not help, and makes each kind's latest latency its baseline.
    fn give_up(&mut self, now: f64) {
        for usual in &mut self.usual {
            usual.took = usual.recent_mean().or(usual.previous).unwrap_or(usual.took);
        }
        self.enter(Phase::Open { was_slow: false }, now);
    }

    fn enter(&mut self, phase: Phase, now: f64) {
        self.phase = phase;
        self.first_turn = self.turns;
        self.usual.iter_mut().for_each(|usual| usual.recent = (0.0, 0));
        self.window = SampleWindow { began: now, ..SampleWindow::default() };
    }

    fn close_window(&mut self, now: f64) -> Load {
        let mut window = std::mem::replace(
            &mut self.window,
            SampleWindow { began: now, ..SampleWindow::default() },
        );
        for usual in &mut self.usual {
            (usual.previous, usual.recent) = (usual.recent_mean(), (0.0, 0));
        }
        self.latency = window.took / f64::from(window.samples);
        Load { in_app: window.took / (now - window.began), slowness: window.slowness() }
    }

    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "the cast saturates"
    )]
    fn at_least_min(&self, limit: f64) -> u32 {
        (limit as u32).max(self.min)
    }
}

impl Usual {
    fn recent_mean(&self) -> Option<f64> {
        (self.recent.1 > 0).then(|| self.recent.0 / f64::from(self.recent.1))
    }

    /// The mean of its first samples, and then a slow drift, which an overload outruns.
    /// It follows at once when the app has become much faster.
    fn learn(&mut self, took: f64, now: f64) {
        self.samples = (self.samples + 1).min(SAMPLES);
        let most = 1.0 / f64::from(self.samples);
        let weight = if self.samples <= SAMPLES / 2 || took < self.took / 3.0 {
            most
        } else {
            most.min((now - self.updated) / MEMORY)
        };
        self.took += weight * (took - self.took);
        self.updated = now;
    }
}

impl SampleWindow {
    fn add(&mut self, took: f64, usually: f64) {
        self.samples += 1;
        match self.ratios.get_mut(self.samples as usize % MAX_RATIOS) {
            Some(oldest) if self.samples as usize > MAX_RATIOS => *oldest = took / usually,
            _ => self.ratios.push(took / usually),
        }
        self.took += took;
        self.usually += usually;
    }

    /// A queue slows everyone. The mean alone would be swayed by a few slow requests among fast
    /// ones of the same kind, and the median alone by a short wait that is long for the fast.
    fn slowness(&mut self) -> f64 {
        self.ratios.sort_by(f64::total_cmp);
        let at = |percent: usize| {
            self.ratios.get(self.ratios.len() * percent / 100).copied().unwrap_or(1.0)
        };
        // When all take equally long, a short queue makes a few wait a whole turn and most not at all.
        let queued_few = if at(85) > 1.5 { HEADROOM } else { 0.0 };
        at(50).max(queued_few).min(self.took / self.usually)
    }
}
