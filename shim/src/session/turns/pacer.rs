//! Following the work in flight, and telling the daemon about it.

use super::flight::Flight;
use super::lane::{BACKLOG, LaneId};
use super::{Micros, Shape};
use crate::driver::OK;
use crate::process::{Mutex, fork, threads};
use crate::session::Session;
use crate::session::account::Device;
use gpushare_protocol::segment::{Activity, Change};
use rustix_futex_sync::Condvar;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

/// A thread that starts with the first submission in turn, and sleeps while none is in flight.
#[derive(Default)]
pub struct Pacer {
    has_started: AtomicBool,
    has_news: AtomicBool,
    bed: Mutex<()>,
    alarm: Condvar,
    /// The GPUs on which the app was last seen to take turns.
    contested: AtomicU32,
}

impl Session {
    pub(super) fn poll(&self, flight: &mut Flight, now: Micros, just_now: bool) {
        self.cuda
            .relaxed(|| flight.poll(now, just_now, |event| self.cuda.is_reached(event)));
    }

    /// Publishes a device's activity, and rings the daemon if it is waiting for that.
    pub(super) fn report(&self, device: &Device, flight: &Flight, now: Micros) {
        let activity = flight.activity(now);
        activity.store(&device.figures.activity);
        let bit = 1 << device.entry;
        if flight.is_stuck(now) != (self.slot.stuck.load(Relaxed) & bit != 0) {
            self.slot.stuck.fetch_xor(bit, Relaxed);
        }
        let change = if activity.is_busy || activity.is_waiting {
            Change::Woke
        } else {
            Change::Idled
        };
        device
            .terms
            .turn
            .tell(change, |ticket| self.app.ring(ticket));
    }

    /// Looks at every device, and gives how soon to look again.
    fn look(&self, just_now: bool) -> Option<Micros> {
        let look = |device: &Device| {
            let (flight, now) = (&mut *device.flight.lock(), self.turns.now());
            let was_busy = Activity::load(&device.figures.activity).is_busy;
            if was_busy || flight.next_look(now).is_some() {
                self.poll(flight, now, just_now);
                self.report(device, flight, now);
            }
            flight.next_look(now)
        };
        self.devices.iter().filter_map(look).min()
    }

    /// Call it when a synchronisation returns, which dates the end of the work exactly.
    #[inline]
    pub fn synchronised(&self) {
        if self.turns.are_taken() {
            self.look(true);
        }
    }

    pub(super) fn rouse_pacer(&'static self) {
        let pacer = &self.turns.pacer;
        if pacer.has_news.load(SeqCst) || pacer.has_news.swap(true, SeqCst) {
            return;
        }
        if pacer.has_started.swap(true, Relaxed) {
            drop(pacer.bed.lock());
            pacer.alarm.notify_one();
        } else {
            self.watch();
            threads::spawn("gpushare-turns", || self.pace());
        }
    }

    fn pace(&self) {
        let pacer = &self.turns.pacer;
        let look = || match self.travel.is_paused() {
            true => Some(20_000),
            false => fork::unless_paused(|| self.look(false)).unwrap_or(Some(1000)),
        };
        loop {
            // The flag stays up while there is work, so that submitters need not wake anybody.
            let next = look().or_else(|| {
                pacer.has_news.store(false, SeqCst);
                look().inspect(|_| pacer.has_news.store(true, SeqCst))
            });
            match next {
                Some(micros) => std::thread::sleep(Duration::from_micros(micros)),
                None => drop(
                    pacer
                        .alarm
                        .wait_while(pacer.bed.lock(), |()| !pacer.has_news.load(SeqCst)),
                ),
            }
        }
    }

    /// Sleeps for `period`. If a contest begins meanwhile, it charges what is already queued.
    /// The daemon wakes it in the same way for a move.
    pub fn await_contests(&'static self, period: Duration) {
        let paced = &self.app.segment.layout().paced;
        let deadline = Instant::now() + period;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            self.attend();
            let mask = paced.get();
            let takes_turns = self.turns.are_on && self.meter.is_watching();
            let contested = if takes_turns { mask } else { 0 };
            let begun = contested & !self.turns.pacer.contested.swap(contested, Relaxed);
            for device in self
                .devices
                .iter()
                .filter(|device| begun >> device.entry & 1 != 0)
            {
                if fork::unless_paused(|| self.mark_backlog(device))
                    .flatten()
                    .is_none()
                {
                    // The next round tries again.
                    self.turns
                        .pacer
                        .contested
                        .fetch_and(!(1 << device.entry), Relaxed);
                }
                self.rouse_pacer();
            }
            paced.wait(mask, left);
        }
    }

    /// Puts an event behind all that the device's contexts have queued. That needs CUDA 12.5; without
    /// it the backlog counts from the next submission on. `None` if it has to wait, as for a graph
    /// capture, which it would ruin.
    fn mark_backlog(&self, device: &Device) -> Option<()> {
        let contexts = device.contexts.try_lock()?;
        let _captures = Some(self.turns.captures.read()).filter(|captures| **captures == 0)?;
        contexts.each(self, device, |context| {
            let lane = LaneId {
                context,
                stream: BACKLOG,
                thread: 0,
            };
            let submission =
                device
                    .flight
                    .lock()
                    .begin(context, Shape::of(BACKLOG), self.turns.now());
            let record = |event| self.cuda.cuCtxRecordEvent(context, event) == OK;
            self.mark(device, lane, submission, &record);
        });
        Some(())
    }
}
