//! Random histories of a small mesh, on the real decisions and a supplied clock.
//!
//! A checker that knows every write judges each answer. `HISTORIES=1000000` runs more of them, and
//! `FIRST_SEED` begins elsewhere.

mod calls;
mod pods;
mod redis;
mod scenario;
mod world;

use self::scenario::{Safeguard, Scenario};
use self::world::World;

fn number(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().unwrap())
}

#[test]
fn no_answer_is_staler_than_promised_whatever_fails() {
    let (first, histories) = (number("FIRST_SEED", 0), number("HISTORIES", 2000));
    let (mut answers, mut beyond_ttl) = (0, 0);
    for seed in first..first + histories {
        let scenario = Scenario::new(seed, None);
        let tally = World::play(scenario.clone());
        assert_eq!(tally.breach, None, "seed {seed}: {scenario:#?}");
        (answers, beyond_ttl) = (answers + tally.answers, beyond_ttl + tally.beyond_ttl);
    }
    println!("{histories} histories, {answers} answers, {beyond_ttl} of them hits beyond `ttl`");
    assert!(beyond_ttl * 10 > answers, "the histories tested too little");
}

#[test]
fn without_any_one_safeguard_a_stale_answer_is_found() {
    for safeguard in Safeguard::ALL {
        let breach = |seed| World::play(Scenario::new(seed, Some(safeguard))).breach;
        let found = (0..20_000).find_map(|seed| Some((seed, breach(seed)?)));
        let (seed, breach) = found.unwrap_or_else(|| panic!("{safeguard:?} made no difference"));
        println!("without {safeguard:?}, in history {seed}: {breach}");
        let whole = Scenario { without: None, ..Scenario::new(seed, Some(safeguard)) };
        assert_eq!(World::play(whole).breach, None, "it is not for want of {safeguard:?}");
    }
}
