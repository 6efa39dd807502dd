//! What the graphs of the process will allocate when they are uploaded or launched.

use super::Device;
use crate::driver::types::Handle;
use crate::process::Mutex;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// What a graph allocates on one device. It needs something between the two, as its allocations
/// may reuse each other's memory.
pub struct Appetite {
    pub device: &'static Device,
    pub largest: u64,
    pub sum: u64,
}

/// The executable graphs that have allocation nodes.
#[derive(Default)]
pub struct Graphs {
    pub appetites: Mutex<FxHashMap<Handle, Arc<[Appetite]>>>,
    pub in_use: AtomicBool,
}

impl Graphs {
    pub fn set(&self, exec: Handle, appetites: Arc<[Appetite]>) {
        if appetites.is_empty() {
            self.appetites.lock().remove(&exec);
        } else {
            self.in_use.store(true, Relaxed);
            self.appetites.lock().insert(exec, appetites);
        }
    }

    #[inline]
    pub fn get(&self, exec: Handle) -> Option<Arc<[Appetite]>> {
        self.in_use
            .load(Relaxed)
            .then(|| self.appetites.lock().get(&exec).cloned())?
    }
}
