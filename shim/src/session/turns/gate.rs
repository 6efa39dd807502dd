//! Holding back a thread that submits out of turn.

use super::flight::{Flight, Queue, Submission};
use super::{Micros, Shape, lane::LaneId, rescue::Rescue};
use crate::driver::types::{Handle, PER_THREAD};
use crate::driver::{Code, OK};
use crate::process::{log, threads};
use crate::session::Session;
use crate::session::account::Device;
use gpushare_protocol::segment::{LEASE, Turn};
use gpushare_protocol::settings::LogLevel;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// The longest that a thread sleeps while its stream's queue is full.
const NAP: Duration = Duration::from_micros(500);
/// How often a held thread checks on the daemon and on the app's other work.
const CHECK: Duration = Duration::from_millis(5);

/// What one thread has seen while it waits.
#[derive(Default)]
struct Wait {
    /// Whether it is counted in [`Flight::waiters`].
    is_counted: bool,
    /// The daemon's pulse, and since when it has stood there.
    pulse: Option<(u32, Micros)>,
    /// Since when the thread's stream has been empty while other work is stuck.
    could_rescue: Option<Micros>,
}

impl Wait {
    /// Whether the daemon still stands behind its closed gate.
    fn lease_holds(&mut self, turn: &Turn, flight: &mut Flight, now: Micros) -> bool {
        let pulse = turn.pulse();
        self.pulse.take_if(|(seen, _)| *seen != pulse);
        let (_, since) = *self.pulse.get_or_insert((pulse, now));
        if Duration::from_micros(now.saturating_sub(since)) > LEASE {
            flight.dead_pulse = Some(pulse);
        }
        flight.dead_pulse != Some(pulse)
    }

    fn count_in(&mut self, flight: &mut Flight, is_held: bool) {
        flight.waiters = flight.waiters + u32::from(is_held) - u32::from(self.is_counted);
        self.is_counted = is_held;
    }
}

impl Session {
    /// Makes a call that gives work to `stream`, in turn.
    pub fn submit(&'static self, stream: Handle, shape: Shape, call: &dyn Fn() -> Code) -> Code {
        let cuda = self.cuda;
        // A call that is being captured submits nothing, and an event would join its graph.
        let home = (self.turns.are_taken() && cuda.runs(stream)).then(|| cuda.stream_home(stream));
        let home = home
            .flatten()
            .and_then(|(context, ordinal)| Some((context, self.device(ordinal)?)));
        let Some((context, device)) = home.filter(|(_, device)| self.turns.are_taken_on(device))
        else {
            return call();
        };
        let thread = if stream == PER_THREAD {
            threads::own_id()
        } else {
            0
        };
        let lane = LaneId {
            context,
            stream,
            thread,
        };

        // No capture may begin between the check and the record. Rather than wait, go without.
        let record = |event| {
            self.turns.beginning.load(SeqCst) == 0
                && cuda.runs(stream)
                && cuda.cuEventRecord(event, stream) == OK
        };

        let is_free = !shape.may_block && !Turn::is_held(device.terms.turn.gate.get());
        let Some(chute) = is_free.then(|| device.chutes.open_to(lane)).flatten() else {
            let submission = self.await_turn(device, lane, shape);
            let code = call();
            self.mark_in_turn(device, lane, submission, &|event| {
                code == OK && record(event)
            });
            return code;
        };
        let code = call();
        if code == OK && !device.chutes.mark(chute, lane, shape, record) {
            let (mut flight, now) = (device.flight.lock(), self.turns.now());
            let submission = flight.begin(context, shape, now);
            self.report(device, &flight, now);
            drop(flight);
            self.rouse_pacer();
            self.mark_in_turn(device, lane, submission, &record);
        }
        code
    }

    fn mark_in_turn(
        &self,
        device: &Device,
        lane: LaneId,
        submission: Submission,
        record: &dyn Fn(Handle) -> bool,
    ) {
        let record = |event| (self.turns.captures.try_read()).is_some_and(|_| record(event));
        self.mark(device, lane, submission, &record);
    }

    /// Counts a capture in, and makes the call that begins it while no event is being recorded.
    /// Whoever records one holds a chute's lock, or shares that of the count.
    pub fn begin_capture(&self, call: &dyn Fn() -> Code) -> Code {
        self.turns.beginning.fetch_add(1, SeqCst);
        *self.turns.captures.write() += 1;
        self.devices.iter().for_each(|it| it.chutes.await_marks());
        let code = call();
        self.turns.beginning.fetch_sub(1, SeqCst);
        code
    }

    /// Ends what [`Flight::begin`] began, with an event that `record` puts behind the work.
    pub(super) fn mark(
        &self,
        device: &Device,
        lane: LaneId,
        mut submission: Submission,
        record: &dyn Fn(Handle) -> bool,
    ) {
        submission.event = submission
            .event
            .or_else(|| self.cuda.relaxed(|| self.cuda.new_event(lane.context)));
        let is_marked = submission.event.is_some_and(record);
        let mut flight = device.flight.lock();
        flight.end(lane, submission, is_marked, self.turns.now());
    }

    /// Waits until the submission may go, and begins it.
    fn await_turn(&'static self, device: &Device, lane: LaneId, shape: Shape) -> Submission {
        let (turn, mut wait) = (&device.terms.turn, Wait::default());
        loop {
            let gate = turn.gate.get();
            let mut flight = device.flight.lock();
            let now = self.turns.now();
            let dead_pulse = flight.dead_pulse;
            let is_held = Turn::is_held(gate) && wait.lease_holds(turn, &mut flight, now);
            if is_held || flight.queue(lane, now) == Queue::Full {
                // The pacer does this too, but it pauses for forks and at exit.
                self.poll(&mut flight, now, false);
            }
            let queue = flight.queue(lane, now);
            let is_rescuer =
                is_held && queue == Queue::Empty && self.is_to_rescue(&mut flight, &mut wait, now);
            let could_rescue = wait.could_rescue.is_some();
            let may_go = !is_held && queue != Queue::Full
                || is_rescuer
                || !self.turns.are_taken_on(device)
                || flight.last_resort(lane, now);

            // A thread whose queue is full has no use for the turn yet.
            wait.count_in(&mut flight, is_held && !may_go && queue != Queue::Full);
            let submission = may_go.then(|| flight.begin(lane.context, shape, now));
            self.report(device, &flight, now);
            let has_just_lapsed = flight.dead_pulse != dead_pulse;
            let nap = flight
                .next_look(now)
                .map_or(NAP, |micros| NAP.min(Duration::from_micros(micros)));
            drop(flight);

            if has_just_lapsed {
                log::say(
                    LogLevel::Warn,
                    "the daemon has gone quiet; going on without turns",
                );
            }
            if let Some(submission) = submission {
                self.rouse_pacer();
                return submission;
            }
            if is_held {
                turn.gate.wait(gate, if could_rescue { NAP } else { CHECK });
            } else {
                std::thread::sleep(nap);
            }
        }
    }

    /// Whether to let a held thread whose stream is empty through, for the sake of overdue work in
    /// any process of the app, on any GPU.
    fn is_to_rescue(&self, flight: &mut Flight, wait: &mut Wait, now: Micros) -> bool {
        let stuck = self
            .slots
            .live()
            .filter(|slot| slot.stuck.load(Relaxed) != 0);
        let reports = stuck
            .flat_map(|slot| &slot.gpus)
            .map(|gpu| gpu.activity.load(Relaxed));
        let Some(reports) = reports.reduce(u64::wrapping_add) else {
            (flight.rescue, wait.could_rescue) = (None, None);
            return false;
        };
        let since = *wait.could_rescue.get_or_insert(now);
        flight
            .rescue
            .get_or_insert(Rescue::new(now))
            .lets_through(reports, since, now)
    }
}
