//! One app on one GPU: what it is doing, and where it stands against its cap.

use super::account::Account;
use super::stopwatch::{Lap, Stopwatch};
use super::{Micros, Order, Sample, Terms};
use gpushare_protocol::settings::{Compute, Priority};

/// An app that is free to work and reports no progress for this long is stopped, or lying.
const SILENCE: Micros = 10_000;
/// An app's first work after a pause, up to this much, needs no turn. Short bursts then overlap as
/// they do without gpushare, and leave no gaps on the GPU.
const BURST: f64 = 5000.0;
/// How much of its cap an app can save up, and how much it must save before it goes on, in wall time.
const CAP_SAVINGS: f64 = 200_000.0;
const CAP_RESTART: f64 = 40_000.0;
/// The longest that a cap holds an app back at a stretch, unless one kernel is worth more.
const CAP_FREEZE: f64 = 3e6;
const LONG_KERNEL: f64 = 120_000.0;
/// More than any honest report.
const MAX_BUSY: f64 = 10e6;
/// The most of an app's processes that count as on the GPU at once.
const MAX_RUNNING: u32 = 16;
/// The time constant of the share that is shown as received.
const RECENT: f64 = 2e6;

pub struct Member {
    pub terms: Terms,
    /// GPU time earned less GPU time had.
    pub credit: Account,
    /// Whether each step samples it. If not, it rings when it wakes.
    pub is_watched: bool,
    /// Whether it has work or is waiting to submit some.
    pub wants: bool,
    pub running: u32,
    /// In the last step: the time for which it had work, and its part of the GPU's time.
    pub busy: f64,
    pub cost: f64,
    pub last_active: Option<Micros>,
    /// Whether it has spent what its cap allows here, and whether it has on any GPU.
    pub is_spent: bool,
    pub is_over_cap: bool,
    /// The last order given; `None` before the first.
    pub order: Option<Order>,
    pub stopwatch: Stopwatch,
    is_at_gate: bool,
    is_stalled: bool,
    /// GPU time since its last pause.
    burst: f64,
    /// By how much its work has lately fallen short of half the time that others were held for it.
    slack: f64,
    /// What its cap still allows.
    budget: Account,
    /// Since when it has been expected to make progress, and has not.
    silent_since: Option<Micros>,
    /// Decaying sums of its GPU time and of the time for which that was measured, up to `dated`.
    recent: (f64, f64),
    dated: Micros,
}

impl Member {
    pub fn new(terms: Terms, now: Micros) -> Self {
        Self {
            terms,
            credit: Account::default(),
            is_watched: false,
            wants: false,
            running: 0,
            busy: 0.0,
            cost: 0.0,
            last_active: None,
            is_spent: false,
            is_over_cap: false,
            stopwatch: Stopwatch::default(),
            is_at_gate: false,
            is_stalled: false,
            order: None,
            burst: 0.0,
            budget: Account::default(),
            slack: 0.0,
            silent_since: None,
            recent: (0.0, 0.0),
            dated: now,
        }
    }

    pub fn is_capped(&self) -> bool {
        self.terms.cap != Compute::NONE
    }

    pub fn cap(&self) -> f64 {
        f64::from(self.terms.cap.0) / 100.0
    }

    pub fn is_held(&self) -> bool {
        self.order.is_some_and(|order| order.is_held)
    }

    pub fn is_bursting(&self) -> bool {
        self.burst < BURST
    }

    /// Whether it is idle, is neither owed nor owing, and bears on nobody by merely being there.
    pub fn is_inert(&self) -> bool {
        let is_even = self.credit.balance == 0.0 && !self.credit.owes();
        let is_plain = !self.is_capped() && self.terms.priority != Priority::High;
        !self.is_watched && !self.wants && is_even && is_plain
    }

    /// Whether it would use the turn.
    pub fn contends(&self) -> bool {
        self.wants && !self.is_over_cap && !self.is_stalled
    }

    /// Whether it claims to want the GPU and does nothing about it.
    pub fn is_silent(&self, now: Micros) -> bool {
        self.silent_since.is_some_and(|since| now - since > SILENCE)
    }

    pub fn observe(&mut self, sample: Sample, now: Micros) {
        let claims = sample.running > 0 || sample.is_waiting;
        let has_excuse = self.is_held() && sample.running == 0 && !self.is_silent(now);
        if sample.busy > 0 || !claims || has_excuse {
            self.silent_since = None;
        } else {
            self.silent_since.get_or_insert(now);
        }
        self.is_stalled = sample.is_stalled && !sample.is_waiting;
        self.wants = claims && !self.is_silent(now);
        self.is_at_gate = self.wants && sample.is_waiting;
        self.running = if self.wants {
            sample.running.min(MAX_RUNNING)
        } else {
            0
        };
        self.busy = (sample.busy as f64).min(MAX_BUSY);
        if self.wants || sample.busy > 0 {
            self.last_active = Some(now);
        }
    }

    /// Charges its busy time, during which the GPU was going round `crowd` processes.
    pub fn charge(&mut self, crowd: f64, now: Micros) {
        let elapsed = now.saturating_sub(self.dated) as f64;
        self.cost = self.busy / crowd;
        self.stopwatch.add(Lap {
            elapsed,
            with_work: self.busy / f64::from(self.running.max(1)),
            cost: self.cost,
            is_at_gate: self.is_at_gate,
        });
        self.burst = if self.wants {
            self.burst + self.cost
        } else {
            0.0
        };
        self.recent = self.recent_at(now);
        self.recent.0 += self.cost;
        self.dated = now;

        self.budget
            .earn(self.cap() * elapsed, self.cap() * CAP_SAVINGS);
        self.budget
            .spend(self.cost, LONG_KERNEL.max(self.cap() * CAP_FREEZE));
        let needed = if self.is_spent {
            self.cap() * CAP_RESTART
        } else {
            0.0
        };
        self.is_spent = self.is_capped() && self.budget.balance < needed;
        if !self.is_capped() {
            self.budget = Account::default();
        }
    }

    /// Keeping others waiting costs at least half the time, however little work is reported.
    /// Reports come unevenly, so a few milliseconds are allowed either way.
    pub fn keep_rivals_waiting(&mut self, elapsed: f64) {
        const LEEWAY: f64 = 3000.0;
        let slack = self.slack + elapsed / 2.0 - self.busy;
        let wasted = (slack - LEEWAY).max(0.0);
        self.slack = slack.clamp(-LEEWAY, LEEWAY);
        self.credit.balance -= wasted;
        self.burst += wasted;
    }

    /// Starts the measurement afresh, after a time in which it reported nothing.
    pub fn begin_pacing(&mut self, now: Micros) {
        (self.recent, self.dated) = ((0.0, 0.0), now);
    }

    fn recent_at(&self, now: Micros) -> (f64, f64) {
        let kept = (-(now.saturating_sub(self.dated) as f64) / RECENT).exp();
        (
            self.recent.0 * kept,
            self.recent.1 * kept + RECENT * (1.0 - kept),
        )
    }

    pub fn received(&self, now: Micros) -> f64 {
        let (had, of) = self.recent_at(now);
        if of > 0.0 { (had / of).min(1.0) } else { 0.0 }
    }
}
