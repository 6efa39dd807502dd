//! The work that this process has on one GPU, stream by stream.

use super::Micros;
use super::lengths::{Length, Lengths, Shape};
use super::rescue::Rescue;
use crate::driver::types::Handle;
use gpushare_protocol::segment::Activity;
use std::collections::VecDeque;

/// How much work a stream may have queued. It is what a turn can overrun by, besides one
/// submission, and it must outlast the naps of the threads that top it up.
const WINDOW: Micros = 3000;
/// The same for the work behind the first submission, should all of it turn out long.
const WORST_WINDOW: Micros = 4 * WINDOW;
/// So many may be queued all the same, or the GPU would run dry whenever they turn out short.
const WORST_COUNT: usize = 6;
/// What a submission is taken to last until one like it has been timed.
const UNKNOWN: Length = Length::just(1000);
/// A gap this short is the host's latency, not the end of the app's demand.
const LINGER: Micros = 150;
/// The most that one look can add to the busy time. A longer gap means the process was stopped.
const LONGEST_GAP: Micros = 100_000;
/// Work with no history that has taken this long may be waiting for a held thread.
const STUCK_UNKNOWN: Micros = 100_000;
/// Work that has taken this long, and twice as long as usual, no longer keeps rivals waiting.
const STALL: Micros = 200_000;
/// How often a stuck stream doubles what it lets through.
const LAST_RESORT: Micros = 250_000;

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
struct Marker {
    event: Handle,
    shape: Shape,
    length: Length,
}

/// A stream with unfinished work.
struct Lane {
    id: LaneId,
    markers: VecDeque<Marker>,
    /// The sum of the markers' lengths.
    queued: Length,
    /// When the first marker's work can have begun.
    since: Micros,
    /// Set once it is overdue, and kept until it drains: its later work may wait likewise.
    is_stuck: bool,
    /// How many submissions the last resort has let past its first marker.
    let_through: u64,
}

impl Lane {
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

    fn has_room(&self, now: Micros) -> bool {
        let worst = self.queued.long - self.first().long;
        self.remaining(now) < WINDOW && (worst < WORST_WINDOW || self.markers.len() < WORST_COUNT)
    }

    /// When to look at it again: before it can drain, and less often the later it is.
    fn next_look(&self, now: Micros) -> Micros {
        (self.remaining(now) / 2).max(now.saturating_sub(self.since) / 16)
    }

    fn is_stalled(&self, now: Micros) -> bool {
        now.saturating_sub(self.since) > STALL.max(2 * self.first().long)
    }

    fn overdue_by(&self, now: Micros, lengths: &Lengths) -> Micros {
        let usual = self
            .markers
            .front()
            .and_then(|marker| lengths.get(marker.shape));
        now.saturating_sub(
            self.since + usual.map_or(STUCK_UNKNOWN, |usual| 20_000 + 4 * usual.long),
        )
    }
}

#[derive(PartialEq, Eq)]
pub enum Queue {
    Empty,
    HasRoom,
    Full,
}

/// A submitting call under way.
pub struct Submission {
    /// The event to record after it.
    pub event: Option<Handle>,
    shape: Shape,
    era: u32,
}

#[derive(Default)]
pub struct Flight {
    lanes: Vec<Lane>,
    /// Events to reuse, with their contexts.
    spare: Vec<(Handle, Handle)>,
    lengths: Lengths,
    /// Submitting calls under way, and those of them that may be doing their work meanwhile.
    calls: u32,
    blocking_calls: u32,
    pub rescue: Option<Rescue>,
    /// Threads held at the gate.
    pub waiters: u32,
    busy: Micros,
    /// Up to when `busy` is counted.
    counted_to: Micros,
    /// When work last began or ended.
    last_progress: Option<Micros>,
    /// Set while a context may be ending, which takes its events along.
    pub is_paused: bool,
    /// The daemon's pulse, if it has been seen to stop there.
    pub dead_pulse: Option<u32>,
    /// How often contexts have been forgotten.
    era: u32,
}

impl Flight {
    fn has_work(&self) -> bool {
        self.calls > 0 || !self.lanes.is_empty()
    }

    fn count(&mut self, now: Micros) {
        if self.blocking_calls > 0 || !self.lanes.is_empty() {
            self.busy += now.saturating_sub(self.counted_to).min(LONGEST_GAP);
        }
        self.counted_to = self.counted_to.max(now);
    }

    pub fn activity(&self, now: Micros) -> Activity {
        let lingers = self.last_progress.is_some_and(|last| now < last + LINGER);
        Activity {
            busy_us: self.busy,
            is_busy: self.has_work() || lingers,
            is_waiting: self.waiters > 0,
            beat: if self.waiters > 0 {
                (now / 1000 % 32) as u8
            } else {
                0
            },
            is_stalled: !self.lanes.is_empty()
                && self.lanes.iter().all(|lane| lane.is_stalled(now)),
        }
    }

    /// Whether some of the work may be waiting for a submission that is being held back.
    pub fn is_stuck(&self, now: Micros) -> bool {
        let is_blocked = self.blocking_calls > 0 && self.lanes.is_empty();
        self.lanes.iter().any(|lane| lane.is_stuck)
            || is_blocked
                && self
                    .last_progress
                    .is_some_and(|last| now > last + STUCK_UNKNOWN)
    }

    pub fn queue(&self, id: LaneId, now: Micros) -> Queue {
        match self.lanes.iter().find(|lane| lane.id == id) {
            None => Queue::Empty,
            // While paused nothing is retired, and the context that is ending may wait for this.
            Some(lane) if lane.has_room(now) || self.is_paused => Queue::HasRoom,
            Some(_) => Queue::Full,
        }
    }

    /// Whether to let a submission onto a stream that has stopped moving. It cannot get that
    /// stream going, but its thread's next one, on another stream, might.
    pub fn last_resort(&mut self, id: LaneId, now: Micros) -> bool {
        // Behind a backlog a long wait is to be expected.
        let has_backlog = self.lanes.iter().any(|lane| lane.id.stream == BACKLOG);
        let Some(lane) = self.lanes.iter_mut().find(|lane| lane.id == id) else {
            return false;
        };
        let rounds = lane.overdue_by(now, &self.lengths) / LAST_RESORT;
        let allowed = if has_backlog {
            rounds / 4
        } else {
            (1 << rounds.min(32)) - 1
        };
        let may = lane.let_through < allowed;
        lane.let_through += u64::from(may);
        may
    }

    /// Notes that a submitting call begins, with an event if one is spare.
    pub fn begin(&mut self, context: Handle, shape: Shape, now: Micros) -> Submission {
        self.count(now);
        if !self.has_work() {
            self.last_progress = Some(now);
        }
        self.calls += 1;
        self.blocking_calls += u32::from(shape.may_block);
        let index = self.spare.iter().rposition(|(owner, _)| *owner == context);
        Submission {
            event: index.map(|index| self.spare.swap_remove(index).1),
            shape,
            era: self.era,
        }
    }

    /// Notes that it has ended. `is_marked` says that it submitted work, and its event follows that.
    pub fn end(&mut self, id: LaneId, submission: Submission, is_marked: bool, now: Micros) {
        self.count(now);
        let shape = submission.shape;
        self.calls -= 1;
        self.blocking_calls -= u32::from(shape.may_block);
        // Its event may have gone with a context meanwhile.
        let event = submission.event.filter(|_| submission.era == self.era);
        let Some(event) = event.filter(|_| is_marked) else {
            return self.spare.extend(event.map(|event| (id.context, event)));
        };
        let index = self
            .lanes
            .iter()
            .position(|lane| lane.id == id)
            .unwrap_or_else(|| {
                let markers = VecDeque::new();
                self.lanes.push(Lane {
                    id,
                    markers,
                    queued: Length::default(),
                    since: now,
                    is_stuck: false,
                    let_through: 0,
                });
                self.lanes.len() - 1
            });
        let length = self.lengths.get(shape).unwrap_or(UNKNOWN);
        self.lanes[index].queued.short += length.short;
        self.lanes[index].queued.long += length.long;
        self.lanes[index].markers.push_back(Marker {
            event,
            shape,
            length,
        });
    }

    /// Retires the markers that the GPU has reached. `just_now` says that it has only just done
    /// so, as after a synchronisation; otherwise that was halfway since the last look.
    pub fn poll(&mut self, now: Micros, just_now: bool, is_reached: impl Fn(Handle) -> bool) {
        let (busy_before, had_work) = (self.busy, self.has_work());
        self.count(now);
        if self.is_paused {
            return;
        }
        for lane in &mut self.lanes {
            if !lane
                .markers
                .front()
                .is_some_and(|first| is_reached(first.event))
            {
                lane.is_stuck |= lane.overdue_by(now, &self.lengths) > 0;
                continue;
            }
            let done = lane
                .markers
                .partition_point(|marker| is_reached(marker.event))
                .max(1);
            let expected: Micros = lane
                .markers
                .range(..done)
                .map(|marker| marker.length.short)
                .sum();
            let took = now.saturating_sub(lane.since);
            for marker in lane.markers.drain(..done) {
                if lane.id.stream != BACKLOG {
                    self.lengths.learn(
                        marker.shape,
                        took.saturating_mul(marker.length.short) / expected,
                    );
                }
                self.spare.push((lane.id.context, marker.event));
                lane.queued.short -= marker.length.short;
                lane.queued.long -= marker.length.long;
            }
            (lane.since, lane.let_through) = (now, 0);
            self.last_progress = Some(now);
        }
        self.lanes.retain(|lane| !lane.markers.is_empty());
        if had_work && !self.has_work() && !just_now {
            self.busy -= (self.busy - busy_before) / 2;
        }
    }

    /// How soon to look again; `None` if there is nothing to look at.
    pub fn next_look(&self, now: Micros) -> Option<Micros> {
        let soonest = self.lanes.iter().map(|lane| lane.next_look(now)).min();
        let blocked = if self.calls > 0 { 1000 } else { 0 };
        self.activity(now)
            .is_busy
            .then(|| soonest.unwrap_or(blocked).clamp(100, 1000))
    }

    /// Forgets the events of contexts that have ended.
    pub fn forget(&mut self, gone: &dyn Fn(Handle) -> bool) {
        self.era = self.era.wrapping_add(1);
        self.lanes.retain(|lane| !gone(lane.id.context));
        self.spare.retain(|(context, _)| !gone(*context));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LANE: LaneId = LaneId {
        context: 1,
        stream: 7,
        thread: 0,
    };

    /// Submits until the queue is full, with events numbered from 1, and gives their count.
    fn fill(flight: &mut Flight, now: Micros) -> Handle {
        let mut count = 0;
        while flight.queue(LANE, now) != Queue::Full {
            count += 1;
            let submission = Submission {
                event: Some(count),
                ..flight.begin(1, Shape::of(0), now)
            };
            flight.end(LANE, submission, true, now);
        }
        count
    }

    #[test]
    fn the_queue_is_bounded_by_time_once_lengths_are_known() {
        let mut flight = Flight::default();
        assert_eq!(fill(&mut flight, 0), 3);
        flight.poll(60, true, |_| true);
        assert_eq!(fill(&mut flight, 60), 150);
    }

    #[test]
    fn only_time_with_work_counts_as_busy() {
        let mut flight = Flight::default();
        fill(&mut flight, 1000);
        flight.poll(2000, false, |event| event == 1);
        flight.poll(2400, false, |_| true);
        flight.poll(9000, false, |_| true);
        assert_eq!(
            flight.activity(9000),
            Activity {
                busy_us: 1200,
                ..Default::default()
            }
        );
    }

    #[test]
    fn overdue_work_is_stuck_until_it_drains_and_lets_ever_more_through() {
        let mut flight = Flight::default();
        fill(&mut flight, 0);
        flight.poll(STUCK_UNKNOWN, false, |_| false);
        assert!(!flight.is_stuck(STUCK_UNKNOWN) && !flight.last_resort(LANE, STUCK_UNKNOWN));

        let later = STUCK_UNKNOWN + 3 * LAST_RESORT;
        flight.poll(later, false, |_| false);
        assert_eq!(
            (0..99).filter(|_| flight.last_resort(LANE, later)).count(),
            7
        );
        flight.poll(later, false, |event| event == 1);
        assert!(flight.is_stuck(later));
        flight.poll(later, false, |_| true);
        assert!(!flight.is_stuck(later));
    }
}
