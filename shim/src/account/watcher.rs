//! The shim's one thread. It finds memory that the driver takes or frees between calls, such as a
//! module loaded at its first launch, so that allocations and launches need not look.

use crate::process::{Inside, fork, signals};
use crate::{log, session::Session};
use gpushare_protocol::settings::LogLevel;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(500);

impl Session {
    /// Starts the thread, once. Call it after the first context is made, with no lock held.
    pub fn watch(&'static self) {
        if self.meter.watching.swap(true, Relaxed) || !self.meter.has_nvml() {
            return;
        }
        fork::pause_at_exit();
        let thread = std::thread::Builder::new()
            .name("gpushare".into())
            .stack_size(1 << 20);
        let body = move || Inside::enter(|| catch_unwind(AssertUnwindSafe(|| self.keep_watch())));
        if let Err(error) = signals::blocked(|| thread.spawn(body)) {
            log::say(
                LogLevel::Warn,
                format_args!("no thread to watch memory with: {error}"),
            );
        }
    }

    fn keep_watch(&self) {
        let (mut last, mut before_last) = (Duration::ZERO, Duration::ZERO);
        loop {
            // Rounds that are slow twice running are spaced out, to about 1% of the time.
            std::thread::sleep((last.min(before_last) * 100).clamp(PERIOD, 20 * PERIOD));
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
