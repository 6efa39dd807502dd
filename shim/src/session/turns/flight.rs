//! The work that this process has on one GPU, stream by stream.

use super::Micros;
use super::chute::{CHUTES, Chutes, STOCK};
use super::lane::{BACKLOG, Lane, LaneId, Marker, STUCK_UNKNOWN};
use super::lengths::Shape;
use super::rescue::Rescue;
use crate::driver::types::Handle;
use gpushare_protocol::segment::Activity;

/// A gap this short is the host's latency, not the end of the app's demand.
const LINGER: Micros = 150;
/// The most that one look can add to the busy time. A longer gap means the process was stopped.
const LONGEST_GAP: Micros = 100_000;
/// How often a stuck stream doubles what it lets through.
const LAST_RESORT: Micros = 250_000;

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

pub struct Flight {
    chutes: &'static Chutes,
    /// The chute that was last given a new owner.
    last_chute: usize,
    lanes: Vec<Lane>,
    /// Events to reuse, with their contexts.
    spare: Vec<(Handle, Handle)>,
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
    pub fn new(chutes: &'static Chutes) -> Self {
        Self {
            chutes,
            last_chute: CHUTES - 1,
            lanes: Vec::new(),
            spare: Vec::new(),
            calls: 0,
            blocking_calls: 0,
            rescue: None,
            waiters: 0,
            busy: 0,
            counted_to: 0,
            last_progress: None,
            is_paused: false,
            dead_pulse: None,
            era: 0,
        }
    }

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

    pub fn queue(&mut self, id: LaneId, now: Micros) -> Queue {
        let mut lane = self.lanes.iter_mut().find(|lane| lane.id == id);
        lane.iter_mut().for_each(|lane| collect(self.chutes, lane));
        match lane {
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
        let rounds = lane.overdue_by(now, &self.chutes.lengths) / LAST_RESORT;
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
        Submission {
            event: take_event(&mut self.spare, context),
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
        let index = (self.lanes.iter().position(|lane| lane.id == id)).unwrap_or_else(|| {
            self.lanes.push(Lane::new(id, now));
            self.lanes.len() - 1
        });
        if self.lanes[index].chute.is_none() && !shape.may_block && id.stream != BACKLOG {
            self.lanes[index].chute = self.chutes.of(id).or_else(|| self.assign_chute(id));
        }
        let lane = &mut self.lanes[index];
        collect(self.chutes, lane);
        lane.push(Marker {
            event,
            shape,
            length: self.chutes.lengths.guess(shape),
        });
        tend(self.chutes, lane, &mut self.spare, now);
    }

    /// Gives `id` the next chute that no busy stream has.
    fn assign_chute(&mut self, id: LaneId) -> Option<usize> {
        let mut round = (1..=CHUTES).map(|step| (self.last_chute + step) % CHUTES);
        let index = round.find(|index| self.lanes.iter().all(|it| it.chute != Some(*index)))?;
        let context = self.chutes.owner(index).context;
        let events = self.chutes.hand_over(index, id)?;
        (self.spare).extend(events.into_iter().map(|event| (context, event)));
        self.last_chute = index;
        Some(index)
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
            collect(self.chutes, lane);
            if !lane
                .markers
                .front()
                .is_some_and(|first| is_reached(first.event))
            {
                lane.is_stuck |= lane.overdue_by(now, &self.chutes.lengths) > 0;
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
                    self.chutes.lengths.learn(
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
        (self.lanes).retain_mut(|lane| tend(self.chutes, lane, &mut self.spare, now));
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
        self.chutes.forget(gone);
        self.lanes.retain(|lane| !gone(lane.id.context));
        self.spare.retain(|(context, _)| !gone(*context));
    }
}

fn take_event(spare: &mut Vec<(Handle, Handle)>, context: Handle) -> Option<Handle> {
    let index = spare.iter().rposition(|(owner, _)| *owner == context)?;
    Some(spare.swap_remove(index).1)
}

/// Takes in the markers that launches have left in the lane's chute.
fn collect(chutes: &Chutes, lane: &mut Lane) {
    if let Some(index) = lane.chute {
        chutes.visit(index, |load| {
            load.markers.drain(..).for_each(|it| lane.push(it))
        });
    }
}

/// Restocks the lane's chute, or shuts it if the lane has drained. Says whether the lane goes on.
fn tend(chutes: &Chutes, lane: &mut Lane, spare: &mut Vec<(Handle, Handle)>, now: Micros) -> bool {
    let Some(index) = lane.chute else {
        return !lane.markers.is_empty();
    };
    let goes_on = chutes.visit(index, |load| {
        load.markers.drain(..).for_each(|it| lane.push(it));
        load.room = (!lane.markers.is_empty()).then(|| lane.room(now));
        // Another stream's first launch should not have to make an event.
        while load.room.is_some()
            && load.events.len() < STOCK
            && spare.len() > 1
            && let Some(event) = take_event(spare, lane.id.context)
        {
            load.events.push(event);
        }
        load.room.is_some()
    });
    goes_on.unwrap_or(true)
}

#[cfg(test)]
mod tests;
