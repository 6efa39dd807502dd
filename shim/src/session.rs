//! What the shim knows about a process from `cuInit` on.

use crate::account::{Device, Ledger, Meter, Reserves};
use crate::driver::cuda::Cuda;
use crate::hooks::{array::Arrays, graph::Graphs, vmm::Vmm};
use crate::{process::Global, start::App};
use gpushare_protocol::segment::{Slot, Slots};
use std::sync::Mutex;

/// Set once quotas are in force.
pub static SESSION: Global<Session> = Global::new();

/// Locks are taken in this order: a device's contexts, a family's table, the ledger. Only the
/// first is held over a driver call that can wait for the GPU.
pub struct Session {
    pub cuda: &'static Cuda,
    pub app: &'static App,
    pub slots: Slots<'static>,
    /// This process's slot.
    pub slot: &'static Slot,
    /// By CUDA ordinal.
    pub devices: Vec<Device>,
    pub meter: Meter,
    pub ledger: Mutex<Ledger>,
    pub reserves: Reserves,
    pub arrays: Arrays,
    pub vmm: Vmm,
    pub graphs: Graphs,
}

impl Session {
    #[inline]
    pub fn get() -> Option<&'static Self> {
        SESSION.get()
    }

    #[inline]
    pub fn device(&self, ordinal: i32) -> Option<&Device> {
        self.devices.get(ordinal as usize)
    }

    /// The device of the calling thread's context.
    #[inline]
    pub fn current_device(&self) -> Option<&Device> {
        self.device(self.cuda.current_device()?)
    }
}
