//! The watcher thread. It finds memory that the driver takes or frees between calls, such as a
//! module loaded at its first launch, so that allocations and launches need not look. It also
//! notices when the app has to start taking turns.

use crate::process::{fork, threads};
use crate::session::Session;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(500);

impl Session {
    /// Starts the thread, once. Call it after the first context is made, with no lock held.
    pub fn watch(&'static self) {
        if self.meter.watching.swap(true, Relaxed) {
            return;
        }
        fork::pause_at_exit();
        threads::spawn("gpushare", || self.keep_watch());
    }

    fn keep_watch(&'static self) {
        let (mut last, mut before_last) = (Duration::ZERO, Duration::ZERO);
        loop {
            // Rounds that are slow twice running are spaced out, to about 1% of the time.
            self.await_contests((last.min(before_last) * 100).clamp(PERIOD, 120 * PERIOD));
            let began = Instant::now();
            fork::unless_paused(|| {
                for device in self
                    .devices
                    .iter()
                    .filter(|device| device.figures.held() > 0)
                {
                    if self.needs_probe(device) {
                        self.probe(device, super::Probe::Background);
                    }
                    self.measure(device, None, 0);
                }
            });
            (before_last, last) = (last, began.elapsed());
        }
    }
}
