//! NVML behind a thread, so that a driver that hangs does not take the daemon with it.

use crate::driver::{Driver, Survey};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(1);

pub struct Sampler {
    ask: Sender<()>,
    answers: Receiver<Survey>,
    /// Whether NVML has yet to answer a request that was given up on.
    pub is_stuck: bool,
    pub latest: Survey,
}

impl Sampler {
    pub fn start() -> Result<Self, String> {
        let mut driver = Driver::load()?;
        let latest = driver.survey();
        let ((ask, asked), (answer, answers)) = (channel(), channel());
        let serve = move || asked.iter().try_for_each(|()| answer.send(driver.survey()));
        let thread = std::thread::Builder::new().name("nvml".into()).spawn(serve);
        thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(Self {
            ask,
            answers,
            is_stuck: false,
            latest,
        })
    }

    /// Renews `latest`, unless NVML is too slow.
    pub fn sample(&mut self) {
        if self.is_stuck && self.answers.try_recv().is_err() {
            return;
        }
        let _ = self.ask.send(());
        let answer = self.answers.recv_timeout(PATIENCE);
        self.is_stuck = answer.map(|survey| self.latest = survey).is_err();
    }
}
