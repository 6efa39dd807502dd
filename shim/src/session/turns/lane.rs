//! One stream's unfinished work, and how much more it may queue.

use super::Micros;
use super::lengths::{Length, Lengths, Shape};
use crate::driver::types::Handle;
use std::collections::VecDeque;

/// How much work a stream may have queued. It is what a turn can overrun by, besides one
/// submission, and it must outlast the naps of the threads that top it up.
const WINDOW: Micros = 3000;
/// The same for the work behind the first submission, should all of it turn out long.
const WORST_WINDOW: Micros = 4 * WINDOW;
/// So many may be queued all the same, or the GPU would run dry whenever they turn out short.
const WORST_COUNT: usize = 6;
/// Work with no history that has taken this long may be waiting for a held thread.
pub const STUCK_UNKNOWN: Micros = 100_000;
/// Work that has taken this long, and twice as long as usual, no longer keeps rivals waiting.
const STALL: Micros = 200_000;

/// A stream, with the thread for the per-thread one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LaneId {
    pub context: Handle,
    pub stream: Handle,
    pub thread: usize,
}

/// The stand-in stream for all that a context had queued when the contest began.
pub const BACKLOG: Handle = Handle::MAX;

/// An event recorded after one submission.
pub struct Marker {
    pub event: Handle,
    pub shape: Shape,
    pub length: Length,
}

/// A stream with unfinished work.
pub struct Lane {
    pub id: LaneId,
    pub markers: VecDeque<Marker>,
    /// The sum of the markers' lengths.
    pub queued: Length,
    /// When the first marker's work can have begun.
    pub since: Micros,
    /// Set once it is overdue, and kept until it drains: its later work may wait likewise.
    pub is_stuck: bool,
    /// How many submissions the last resort has let past its first marker.
    pub let_through: u64,
    /// Where more of its markers may lie.
    pub chute: Option<usize>,
}

impl Lane {
    pub fn new(id: LaneId, now: Micros) -> Self {
        Self {
            id,
            markers: VecDeque::new(),
            queued: Length::default(),
            since: now,
            is_stuck: false,
            let_through: 0,
            chute: None,
        }
    }

    pub fn push(&mut self, marker: Marker) {
        self.queued.short += marker.length.short;
        self.queued.long += marker.length.long;
        self.markers.push_back(marker);
    }

    fn first(&self) -> Length {
        self.markers
            .front()
            .map(|marker| marker.length)
            .unwrap_or_default()
    }

    /// How soon it may drain.
    fn remaining(&self, now: Micros) -> Micros {
        self.queued.short - self.first().short.min(now.saturating_sub(self.since))
    }

    /// What is left of the two windows.
    pub fn room(&self, now: Micros) -> Length {
        Length {
            short: WINDOW.saturating_sub(self.remaining(now)),
            long: WORST_WINDOW.saturating_sub(self.queued.long - self.first().long),
        }
    }

    pub fn has_room(&self, now: Micros) -> bool {
        let room = self.room(now);
        room.short > 0 && (room.long > 0 || self.markers.len() < WORST_COUNT)
    }

    /// When to look at it again: before it can drain, and less often the later it is.
    pub fn next_look(&self, now: Micros) -> Micros {
        (self.remaining(now) / 2).max(now.saturating_sub(self.since) / 16)
    }

    pub fn is_stalled(&self, now: Micros) -> bool {
        now.saturating_sub(self.since) > STALL.max(2 * self.first().long)
    }

    pub fn overdue_by(&self, now: Micros, lengths: &Lengths) -> Micros {
        let usual = self
            .markers
            .front()
            .and_then(|marker| lengths.get(marker.shape));
        now.saturating_sub(
            self.since + usual.map_or(STUCK_UNKNOWN, |usual| 20_000 + 4 * usual.long),
        )
    }
}
