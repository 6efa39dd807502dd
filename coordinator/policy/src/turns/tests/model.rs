//! A model of apps on a GPU that goes round them, in virtual time.

use crate::turns::*;

const GPU: Uuid = Uuid(1);
pub const MS: Micros = 1000;
pub const SECOND: Micros = 1000 * MS;
/// The model's step, the hardware's time slice, and the shim's window.
pub const GRAIN: Micros = 250;
const HARDWARE_SLICE: Micros = 2 * MS;
const WINDOW: Micros = 3 * MS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Well,
    /// Its threads are frozen, and its reports with them.
    Stopped,
    /// It claims to be waiting or working, and submits nothing.
    Lying,
    Gone,
}

#[derive(Clone, Debug)]
pub struct App {
    pub terms: Terms,
    kernel: Micros,
    /// How long it rests after each kernel has finished; 0 if it saturates the GPU.
    pub rest: Micros,
    pub health: Health,
    pub ready_at: Micros,
    pub queued: Micros,
    pub report: Sample,
    pub order: Order,
    had: Micros,
}

pub fn app(weight: u32, kernel: Micros) -> App {
    let terms = Terms {
        user: 0,
        weight: Weight(weight),
        cap: Compute::NONE,
        priority: Priority::Normal,
    };
    let (report, order) = Default::default();
    App {
        terms,
        kernel,
        rest: 0,
        health: Health::Well,
        ready_at: 0,
        queued: 0,
        report,
        order,
        had: 0,
    }
}

impl App {
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Submits what it can, and reports.
    fn act(&mut self, now: Micros) {
        let window = if self.rest > 0 { 1 } else { WINDOW };
        let wants = |app: &Self| now >= app.ready_at && app.queued < window;
        match self.health {
            Health::Well => {
                while wants(self) && !self.order.is_held {
                    self.queued += self.kernel;
                }
                self.report.is_waiting = wants(self);
                self.report.running = (self.queued > 0).into();
                self.report.busy += if self.queued > 0 && self.order.is_paced {
                    GRAIN
                } else {
                    0
                };
            }
            Health::Lying => {
                self.report = Sample {
                    busy: 1,
                    running: 0,
                    is_waiting: true,
                    is_stalled: false,
                }
            }
            Health::Stopped | Health::Gone => {}
        }
    }
}

pub struct Model {
    pub turns: Turns,
    pub apps: Vec<App>,
    pub is_time_sliced: bool,
    now: Micros,
    /// Whose work the GPU is running, and until when at most.
    on_gpu: (usize, Micros),
}

impl Model {
    pub fn new(apps: impl Into<Vec<App>>) -> Self {
        Self {
            turns: Turns::default(),
            apps: apps.into(),
            is_time_sliced: true,
            now: 0,
            on_gpu: (0, 0),
        }
    }

    /// Runs for `time`, and gives each app's part of it.
    pub fn run(&mut self, time: Micros) -> Vec<f64> {
        self.turns.set_mode(GPU, self.is_time_sliced, self.now);
        for (app, key) in self.apps.iter().zip(0..) {
            let terms = (app.health != Health::Gone).then_some(app.terms);
            self.turns.seat(GPU, key, terms, self.now);
        }
        self.apps.iter_mut().for_each(|app| app.had = 0);
        for _ in 0..time / GRAIN {
            self.coordinate();
            self.apps.iter_mut().for_each(|app| app.act(self.now));
            self.compute();
            self.now += GRAIN;
        }
        self.apps
            .iter()
            .map(|app| app.had as f64 / time as f64)
            .collect()
    }

    fn coordinate(&mut self) {
        let mut has_rung = false;
        for (app, key) in self.apps.iter_mut().zip(0..) {
            let is_active = app.report.running > 0 || app.report.is_waiting;
            let change = if is_active {
                Change::Woke
            } else {
                Change::Idled
            };
            if app.health != Health::Stopped && app.order.notify.take_if(|n| *n == change).is_some()
            {
                self.turns.wake(GPU, key, self.now);
                has_rung = true;
            }
        }
        if has_rung || self.now.is_multiple_of(MS) {
            let mut orders = Vec::new();
            let read = |_, key| {
                let report = &mut self.apps[key as usize].report;
                Sample {
                    busy: std::mem::take(&mut report.busy),
                    ..*report
                }
            };
            self.turns
                .step(self.now, read, |_, key, order| orders.push((key, order)));
            orders
                .into_iter()
                .for_each(|(key, order)| self.apps[key as usize].order = order);
        }
    }

    fn compute(&mut self) {
        let has_work = |app: &App| app.queued > 0 && app.health != Health::Gone;
        let (last, until) = self.on_gpu;
        if self.now >= until || !has_work(&self.apps[last]) {
            let mut round = (1..=self.apps.len()).map(|step| (last + step) % self.apps.len());
            let Some(next) = round.find(|index| has_work(&self.apps[*index])) else {
                return;
            };
            self.on_gpu = (next, self.now + HARDWARE_SLICE);
        }
        let app = &mut self.apps[self.on_gpu.0];
        app.queued = app.queued.saturating_sub(GRAIN);
        app.had += GRAIN;
        app.ready_at = self.now + GRAIN + app.rest;
        if app.rest == 0 || app.queued > 0 {
            app.ready_at = 0;
        }
    }
}
