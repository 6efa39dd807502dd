//! The graph captures that are under way, by the stream on which each began.

use crate::driver::types::{Handle, PER_THREAD, per_thread};
use crate::process::{Mutex, threads};

/// A stream, with the thread for the per-thread one.
type StreamId = (Handle, usize);

/// Where each capture began. It also ends with that stream, and with its context.
#[derive(Default)]
pub struct Origins(pub Mutex<Vec<Origin>>);

pub struct Origin {
    stream: StreamId,
    /// The stream's context and device.
    pub home: Option<(Handle, i32)>,
}

/// The legacy stream cannot be captured, so a null stream is the thread's own.
fn id(stream: Handle) -> StreamId {
    match per_thread(stream) {
        PER_THREAD => (PER_THREAD, threads::own_id()),
        stream => (stream, 0),
    }
}

impl Origins {
    pub fn add(&self, stream: Handle, home: Option<(Handle, i32)>) {
        let stream = id(stream);
        self.0.lock().push(Origin { stream, home });
    }

    pub fn take(&self, stream: Handle) -> Option<Origin> {
        let mut all = self.0.lock();
        let index = all.iter().position(|origin| origin.stream == id(stream))?;
        Some(all.remove(index))
    }
}
