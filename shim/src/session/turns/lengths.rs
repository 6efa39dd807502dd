//! Guessing how long a submission will take, from those like it.

use super::Micros;
use crate::process::{Global, forever};
use rustc_hash::FxBuildHasher;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SLOTS: usize = 4096;
/// The first measurement may include a wait behind older work, so it counts for at most this.
const FIRST_AT_MOST: Micros = 100_000;
const LONGEST: Micros = 10_000_000;
/// What a submission is taken to last until one like it has been timed.
const UNKNOWN: Length = Length::just(1000);

/// What makes submissions alike: a kernel and its grid, a graph, or a copy's size.
#[derive(Clone, Copy)]
pub struct Shape {
    slot: u16,
    /// Whether the call itself may do the work, as a synchronous copy does. A launch that takes long
    /// is loading or compiling, which is no GPU time.
    pub may_block: bool,
}

impl Shape {
    pub fn of(what: impl Hash) -> Self {
        Self {
            slot: (FxBuildHasher.hash_one(what) % SLOTS as u64) as u16,
            may_block: false,
        }
    }

    pub fn blocking(self) -> Self {
        Self {
            may_block: true,
            ..self
        }
    }
}

/// Two guesses. Measurements include the time that rivals had the GPU, and one kernel may be short
/// or long by its arguments, so no single figure would do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Length {
    /// Falls fast and rises slowly: what it takes with the GPU to itself.
    pub short: Micros,
    /// Rises fast and falls slowly: what it may take.
    pub long: Micros,
}

impl Length {
    pub const fn just(length: Micros) -> Self {
        Self {
            short: length,
            long: length,
        }
    }
}

/// Shapes that share a slot share a guess. A wrong guess makes a turn too long or a queue too
/// short, and the charge does not depend on it.
pub struct Lengths(Global<Vec<AtomicU64>>);

impl Default for Lengths {
    fn default() -> Self {
        Self(Global::new())
    }
}

impl Lengths {
    pub fn get(&self, shape: Shape) -> Option<Length> {
        let word = self.0.get()?.get(usize::from(shape.slot))?.load(Relaxed);
        let (short, long) = (word >> 32, word & u64::from(u32::MAX));
        (short > 0).then_some(Length { short, long })
    }

    pub fn guess(&self, shape: Shape) -> Length {
        self.get(shape).unwrap_or(UNKNOWN)
    }

    /// For one thread at a time.
    pub fn learn(&self, shape: Shape, took: Micros) {
        let took = took.clamp(1, LONGEST);
        let guess = match self.get(shape) {
            Some(Length { short, long }) => Length {
                short: took.clamp(short * 3 / 4, short + short / 16 + 1),
                long: took.clamp(long * 7 / 8, long * 2),
            },
            None => Length::just(took.min(FIRST_AT_MOST)),
        };
        let new = || forever(Vec::from_iter((0..SLOTS).map(|_| AtomicU64::new(0))));
        let words = self.0.get().unwrap_or_else(|| {
            let words = new();
            self.0.set(Some(words));
            words
        });
        words[usize::from(shape.slot)].store(guess.short << 32 | guess.long, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(samples: impl IntoIterator<Item = Micros>) -> Length {
        let (lengths, shape) = (Lengths::default(), Shape::of(1));
        samples
            .into_iter()
            .for_each(|took| lengths.learn(shape, took));
        lengths.get(shape).unwrap_or_default()
    }

    #[test]
    fn a_steady_length_is_learnt_from_any_start() {
        assert_eq!(after([500_000; 5]).long, 500_000);
        assert_eq!(
            after([50_000_000].into_iter().chain([20; 100])),
            Length::just(20)
        );
    }

    #[test]
    fn a_varying_length_may_be_long_and_one_outlier_is_not() {
        let varying = after([20, 20, 50_000].into_iter().cycle().take(90));
        assert!(varying.short < 25 && varying.long > 25_000, "{varying:?}");
        assert_eq!(after([20, 20, 50_000]).long, 40);
    }
}
