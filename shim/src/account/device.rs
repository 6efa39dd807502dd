//! One of the process's CUDA devices.

use super::Fences;
use crate::driver::{cuda::Card, types::Handle};
use crate::hooks::context::Contexts;
use crate::{process::Mutex, turns::Flight};
use gpushare_protocol::segment::{Figures, Gpu, Layout, Slot};
use gpushare_protocol::{settings::Human, uuid::Uuid};
use std::sync::atomic::AtomicU64;

pub struct Device {
    pub ordinal: i32,
    pub uuid: Uuid,
    /// The card's real size.
    pub usable: u64,
    /// Its place in the segment's table of GPUs.
    pub entry: usize,
    /// The app's quota and access.
    pub terms: &'static Gpu,
    /// This process's published figures.
    pub figures: &'static Figures,
    pub contexts: Mutex<Contexts>,
    pub flight: Mutex<Flight>,
    pub fences: Mutex<Fences>,
    /// The card's free memory plus this process's count, at the last `cuMemGetInfo`. While the
    /// sum stays the same, nothing has changed that the shim did not see.
    pub balance: AtomicU64,
}

impl Device {
    /// `None` if the segment has no room for another GPU.
    pub fn new(
        ordinal: i32,
        card: &Card,
        layout: &'static Layout,
        slot: &'static Slot,
    ) -> Option<Self> {
        let entry = layout.entry(card.uuid)?;
        Some(Self {
            ordinal,
            uuid: card.uuid,
            usable: card.usable,
            entry,
            terms: &layout.gpus[entry],
            figures: &slot.gpus[entry],
            contexts: Mutex::default(),
            flight: Mutex::default(),
            fences: Mutex::default(),
            balance: AtomicU64::new(u64::MAX),
        })
    }

    /// Stops the shim from asking about its events while a context may be ending.
    pub fn pause_events(&self, is_paused: bool) {
        self.fences.lock().is_paused = is_paused;
        self.flight.lock().is_paused = is_paused;
    }

    /// Forgets the shim's events in contexts that have ended.
    pub fn forget_events(&self, gone: &dyn Fn(Handle) -> bool) {
        self.fences.lock().forget(gone);
        self.flight.lock().forget(gone);
    }

    pub fn describe(&self) -> String {
        let quota = self.terms.quota().bytes();
        let quota = quota.map_or("no quota".into(), |bytes| {
            format!("a quota of {}", Human(bytes))
        });
        format!("device {} is {}, with {quota}", self.ordinal, self.uuid)
    }
}
