//! Weighted rendezvous hashing: each backend scores a key, and the best score wins.
//!
//! A backend's score depends on nothing but the key, its own name and its own weight. So raising a
//! weight only moves keys to that backend, and lowering one only moves keys away from it.

use super::BackendShare;
use crate::http::mix_bits;

pub(super) fn winner(shares: &[BackendShare], key: u64) -> Option<&BackendShare> {
    let scored = shares.iter().map(|own| (own, score(key, own.seed, own.config.weight)));
    scored.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(own, _)| own)
}

fn score(key: u64, seed: u64, weight: u32) -> f64 {
    let bits = u32::try_from(mix_bits(mix_bits(key) ^ seed) >> 32).unwrap_or_default();
    let uniform = (f64::from(bits) + 0.5) / (f64::from(u32::MAX) + 1.0);
    f64::from(weight) / -uniform.ln()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::WeightedBackend;

    fn winners(weights: [u32; 3]) -> Vec<usize> {
        let shares = [0, 1, 2].map(|place| BackendShare {
            seed: place as u64,
            config: WeightedBackend { weight: weights[place], ..WeightedBackend::default() },
            target: None,
        });
        let place =
            |key| shares.iter().position(|own| std::ptr::eq(own, winner(&shares, key).unwrap()));
        (0..20_000).map(|key| place(key).unwrap()).collect()
    }

    #[test]
    fn shares_follow_the_weights() {
        let winners = winners([89, 10, 1]);
        for (backend, expected) in [17_800, 2000, 200].into_iter().enumerate() {
            let got = winners.iter().filter(|own| **own == backend).count();
            assert!(got.abs_diff(expected) < 150, "{got} for {expected}");
        }
    }

    #[test]
    fn raising_one_canary_moves_nobody_off_it_and_nobody_back_to_stable() {
        let steps = [[90, 5, 5], [80, 15, 5], [45, 50, 5], [1, 94, 5]].map(winners);
        for pair in steps.windows(2) {
            let mut moves = pair[0].iter().zip(&pair[1]).filter(|(from, to)| from != to);
            assert!(moves.all(|(from, to)| *from != 1 && *to != 0));
        }
    }
}
