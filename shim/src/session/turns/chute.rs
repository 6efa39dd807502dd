//! A busy stream's own way past the device's lock, so that threads on different streams do not
//! contend.
//!
//! The [flight](super::flight) opens a chute for a stream that has work, with some events and the
//! room that its queue has left. Launches leave their markers there, and the flight collects them.
//! It never waits for a chute in use, whose lock is held over a call to the driver.

use super::lane::{LaneId, Marker};
use super::lengths::{Length, Lengths, Shape};
use crate::driver::types::Handle;
use crate::process::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Further streams that are busy at once go by the device's lock.
pub const CHUTES: usize = 32;
/// The most launches between two visits of the flight. The process reports at each, so it does not
/// fall silent if its pacer gets no core.
pub const STOCK: usize = 64;

/// What launches may read without the device's lock.
#[derive(Default)]
pub struct Chutes {
    pub lengths: Lengths,
    /// Whose each is. An entry changes seldom, and only under its chute's lock.
    owners: [[AtomicUsize; 3]; CHUTES],
    all: [Chute; CHUTES],
}

/// Each has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Chute {
    is_open: AtomicBool,
    /// Set when its events may have gone with their context.
    is_void: AtomicBool,
    load: Mutex<Load>,
}

impl Chute {
    /// Changes the load, whose lock the caller holds.
    fn change<T>(&self, load: &mut Load, work: impl FnOnce(&mut Load) -> T) -> T {
        if self.is_void.load(Relaxed) && self.is_void.swap(false, Relaxed) {
            *load = Load::default();
        }
        let result = work(load);
        let has_room = load.room.is_some_and(|it| it.short > 0 && it.long > 0);
        (self.is_open).store(has_room && !load.events.is_empty(), Relaxed);
        result
    }
}

#[derive(Default)]
pub struct Load {
    /// What may still be queued; `None` once the flight no longer collects here.
    pub room: Option<Length>,
    /// Of the owner's context. They stay while the chute is shut, for the stream's next burst.
    pub events: Vec<Handle>,
    pub markers: Vec<Marker>,
}

impl Chutes {
    pub fn owner(&self, index: usize) -> LaneId {
        let [context, stream, thread] = &self.owners[index];
        LaneId {
            context: context.load(Relaxed),
            stream: stream.load(Relaxed),
            thread: thread.load(Relaxed),
        }
    }

    pub fn of(&self, lane: LaneId) -> Option<usize> {
        let has_stream = |index: &usize| self.owners[*index][1].load(Relaxed) == lane.stream;
        ((0..CHUTES).filter(has_stream)).find(|index| self.owner(*index) == lane)
    }

    /// The lane's chute, if it has room for a launch.
    pub fn open_to(&self, lane: LaneId) -> Option<usize> {
        (self.of(lane)).filter(|index| self.all[*index].is_open.load(Relaxed))
    }

    /// Has `record` put an event behind a launch. `false` if the chute has been shut meanwhile.
    pub fn mark(
        &self,
        index: usize,
        lane: LaneId,
        shape: Shape,
        record: impl FnOnce(Handle) -> bool,
    ) -> bool {
        let (chute, length) = (&self.all[index], self.lengths.guess(shape));
        chute.change(&mut chute.load.lock(), |load| {
            let room = load.room.as_mut().filter(|_| self.owner(index) == lane);
            let Some((room, &event)) = room.zip(load.events.last()) else {
                return false;
            };
            if record(event) {
                room.short = room.short.saturating_sub(length.short);
                room.long = room.long.saturating_sub(length.long);
                load.events.pop();
                load.markers.push(Marker {
                    event,
                    shape,
                    length,
                });
            }
            true
        })
    }

    /// Waits for each [`Self::mark`] that is under way.
    pub fn await_marks(&self) {
        self.all.iter().for_each(|chute| drop(chute.load.lock()));
    }

    /// `None` if a launch is using it just now.
    pub fn visit<T>(&self, index: usize, work: impl FnOnce(&mut Load) -> T) -> Option<T> {
        let chute = &self.all[index];
        Some(chute.change(&mut *chute.load.try_lock()?, work))
    }

    /// Gives a chute that is shut to `lane`, and returns its last owner's events.
    pub fn hand_over(&self, index: usize, lane: LaneId) -> Option<Vec<Handle>> {
        self.visit(index, |load| {
            let words = [lane.context, lane.stream, lane.thread];
            (self.owners[index].iter().zip(words)).for_each(|(it, word)| it.store(word, Relaxed));
            std::mem::take(&mut load.events)
        })
    }

    /// Shuts those of contexts that have ended, and has them emptied before their next use.
    pub fn forget(&self, gone: &dyn Fn(Handle) -> bool) {
        for (index, chute) in self.all.iter().enumerate() {
            if gone(self.owner(index).context) {
                chute.is_void.store(true, Relaxed);
                chute.is_open.store(false, Relaxed);
            }
        }
    }
}
