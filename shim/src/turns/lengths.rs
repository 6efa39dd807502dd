//! Guessing how long a submission will take, from those like it.

use super::Micros;
use rustc_hash::FxBuildHasher;
use std::hash::{BuildHasher, Hash};

const SLOTS: usize = 4096;
/// The first measurement may include a wait behind older work, so it counts for at most this.
const FIRST_AT_MOST: Micros = 100_000;
const LONGEST: Micros = 10_000_000;

/// What makes submissions alike: a kernel and its grid, a graph, or a copy's size.
#[derive(Clone, Copy)]
pub struct Shape(u16);

impl Shape {
    pub fn of(what: impl Hash) -> Self {
        Self((FxBuildHasher.hash_one(what) % SLOTS as u64) as u16)
    }
}

/// Shapes that share a slot share a guess. A wrong guess makes a turn too long or a queue too
/// short, and the charge does not depend on it.
#[derive(Default)]
pub struct Lengths(Vec<u32>);

impl Lengths {
    pub fn get(&self, shape: Shape) -> Option<Micros> {
        self.0
            .get(usize::from(shape.0))
            .filter(|known| **known > 0)
            .map(|known| Micros::from(*known))
    }

    /// The guess rises faster than it falls, so that a kernel of varying length counts as long.
    pub fn learn(&mut self, shape: Shape, took: Micros) {
        let guess = match self.get(shape) {
            Some(known) => took.clamp(known * 7 / 8, known * 2),
            None => took.min(FIRST_AT_MOST),
        };
        self.0.resize(SLOTS, 0);
        self.0[usize::from(shape.0)] = guess.clamp(1, LONGEST) as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(samples: impl IntoIterator<Item = Micros>) -> Micros {
        let (mut lengths, shape) = (Lengths::default(), Shape::of(1));
        samples
            .into_iter()
            .for_each(|took| lengths.learn(shape, took));
        lengths.get(shape).unwrap_or(0)
    }

    #[test]
    fn a_steady_length_is_learnt_from_any_start() {
        assert_eq!(after([500_000; 5]), 500_000);
        assert_eq!(after([50_000_000].into_iter().chain([20; 100])), 20);
    }

    #[test]
    fn a_varying_length_counts_as_long_and_one_outlier_does_not() {
        assert!(after([20, 20, 50_000].into_iter().cycle().take(90)) > 25_000);
        assert_eq!(after([20, 20, 50_000]), 40);
    }
}
