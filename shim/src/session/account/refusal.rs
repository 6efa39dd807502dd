//! Saying no, and why.

use super::{Device, Purpose};
use crate::driver::{Code, cuda};
use crate::process::log;
use crate::session::Session;
use gpushare_protocol::segment::{Access, Stage};
use gpushare_protocol::settings::{Human, LogLevel};
use gpushare_protocol::text::ShellWord;
use std::{sync::atomic::Ordering::Relaxed, time::Duration};

impl Session {
    /// Sees to it that the app is bound to the device, or gives the reason why it cannot be.
    pub(super) fn admit(&self, device: &Device, purpose: Purpose) -> Result<(), String> {
        let ask = match device.terms.access() {
            Access::Bound => return Ok(()),
            Access::Unbound => true,
            // An app that keeps asking for memory must not flood the daemon.
            Access::Closed => purpose == Purpose::Context,
        };
        // Which GPU the device is, is open until the process runs again.
        while ask && self.travel.is_paused() && self.slot.passenger.stage() != Stage::Lost {
            std::thread::sleep(Duration::from_millis(5));
        }
        if ask {
            self.app.enter(device.uuid()).transpose()?;
        }
        device.terms.bind_unless_closed();
        if device.terms.access() == Access::Bound {
            return Ok(());
        }
        Err(format!(
            "app \"{}\" may not take anything more on device {} ({}); `gpushare status` shows who \
             may use it, and `gpushare bind` changes that",
            self.app.name,
            device.ordinal,
            device.uuid()
        ))
    }

    /// The answer to a call on a GPU that the app may not use.
    pub(super) fn turn_away(&self, purpose: Purpose, reason: &str) -> Code {
        log::once(reason);
        match purpose {
            Purpose::Memory => cuda::OUT_OF_MEMORY,
            Purpose::Context => cuda::DEVICE_UNAVAILABLE,
        }
    }

    /// The answer to a call that would take the app past its quota. Call it once that is undone.
    #[cold]
    pub fn refuse(&self, device: &Device, purpose: Purpose, bytes: u64) -> Code {
        if let Err(reason) = self.admit(device, Purpose::Memory) {
            return self.turn_away(purpose, &reason);
        }
        device.terms.refusals.fetch_add(1, Relaxed);
        let (name, ordinal) = (&self.app.name, device.ordinal);
        let (quota, held) = (Human(device.terms.limit()), self.slots.held(device.entry));
        (device.terms.marks).note_refused(device.needed().saturating_add(bytes));
        let what = match purpose {
            Purpose::Context if held == 0 => {
                format!(
                    "its quota of {quota} is too small for a context ({})",
                    Human(bytes)
                )
            }
            Purpose::Context => format!(
                "its quota of {quota} has no room for another context ({}), with {} in use",
                Human(bytes),
                Human(held)
            ),
            Purpose::Memory => {
                format!(
                    "the request would pass its quota of {quota}, with {} in use",
                    Human(held)
                )
            }
        };
        log::say(
            LogLevel::Debug,
            format_args!("refused {} on device {ordinal}", Human(bytes)),
        );
        let line = format_args!(
            "app \"{name}\" is out of memory on device {ordinal}: {what}. Raise it with `gpushare \
             set {} --memory SIZE`, or start the app with a larger --memory or GPUSHARE_MEMORY",
            ShellWord(name.as_str())
        );
        log::once_about("quota", line);
        cuda::OUT_OF_MEMORY
    }
}
