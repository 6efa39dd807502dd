//! Taking turns on a GPU that is contested or capped.
//!
//! A submission waits at the [`gate`] until it is the app's turn and its stream is nearly drained,
//! and is followed by an event. The [`pacer`] thread watches the events and reports for how long
//! the process has had work on the GPU. Launches onto a busy stream go by its [`chute`], and share
//! no lock with other streams. None of this runs while the app is alone.
//! `docs/sharing-time.md` has the whole scheme.

#![forbid(unsafe_code)]

mod chute;
mod flight;
mod gate;
mod lane;
mod lengths;
mod origins;
mod pacer;
mod rescue;

pub use chute::Chutes;
pub use flight::Flight;
pub use lengths::Shape;

use crate::session::account::Device;
use crate::{process::forever, session::Session};
use gpushare_protocol::segment::Signal;
use rustix_futex_sync::RwLock;
use std::{sync::atomic::AtomicU32, time::Instant};

/// Microseconds, on this process's own clock.
type Micros = u64;

pub struct Turns {
    /// The segment's word, or one that stays 0 if turns are switched off.
    paced: &'static Signal,
    are_on: bool,
    born: Instant,
    pacer: pacer::Pacer,
    /// At least as many as there are graph captures under way.
    pub captures: RwLock<u32>,
    /// The calls under way that begin one.
    beginning: AtomicU32,
    pub origins: origins::Origins,
}

impl Turns {
    pub fn new(paced: Option<&'static Signal>) -> Self {
        Self {
            paced: paced.unwrap_or_else(|| forever(Signal::default())),
            are_on: paced.is_some(),
            born: Instant::now(),
            pacer: Default::default(),
            captures: RwLock::new(0),
            beginning: 0.into(),
            origins: Default::default(),
        }
    }

    /// A bit for each entry of the segment's table on which the app takes turns.
    #[inline(always)]
    fn mask(&self) -> u32 {
        self.paced.get()
    }

    #[inline(always)]
    pub fn are_taken(&self) -> bool {
        self.mask() != 0
    }

    fn are_taken_on(&self, device: &Device) -> bool {
        self.mask() >> device.entry & 1 != 0
    }

    fn now(&self) -> Micros {
        self.born.elapsed().as_micros() as Micros
    }
}

/// All that a lone app's launch does.
#[inline(always)]
pub fn are_taken() -> bool {
    matches!(Session::get(), Some(session) if session.turns.are_taken())
}
