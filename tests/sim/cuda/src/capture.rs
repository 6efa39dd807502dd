//! Stream capture, and the calls that ruin it.

use crate::driver::Driver;
use crate::error::*;
use crate::graph::Op;
use crate::table::Handle;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Global,
    ThreadLocal,
    Relaxed,
}

impl Mode {
    pub fn new(mode: u32) -> Result<Self> {
        [Self::Global, Self::ThreadLocal, Self::Relaxed]
            .get(mode as usize)
            .copied()
            .ok_or(INVALID_VALUE)
    }
}

pub struct Capture {
    pub context: Handle,
    pub graph: Handle,
    pub origin: Handle,
    pub thread: Handle,
    pub mode: Mode,
    pub invalidated: bool,
}

impl Driver {
    /// Invalidates the captures that `test` picks, and fails with `error` if there are any.
    pub fn invalidate(&mut self, error: Error, test: impl Fn(Handle, &Capture) -> bool) -> Result {
        let mut result = Ok(());
        for (_, capture) in self
            .captures
            .iter_mut()
            .filter(|(handle, capture)| test(**handle, capture))
        {
            capture.invalidated = true;
            result = Err(error);
        }
        result
    }

    /// For the calls that `cuda.h` names "potentially unsafe".
    pub fn unsafe_during_capture(&mut self) -> Result {
        if self.captures.is_empty() {
            return Ok(());
        }
        let (caller, mode) = (self.caller, self.thread().capture_mode);
        self.invalidate(STREAM_CAPTURE_UNSUPPORTED, |_, capture| {
            match (mode, capture.mode) {
                (Mode::Relaxed, _) | (_, Mode::Relaxed) => false,
                (Mode::Global, Mode::Global) => true,
                _ => capture.thread == caller,
            }
        })
    }

    /// The captures of blocking streams, which `stream` would wait for if it is the legacy one.
    pub fn implied_captures(&self, stream: Handle) -> Result<Vec<Handle>> {
        let stream = self.streams.find(stream)?;
        if !stream.legacy || self.captures.is_empty() {
            return Ok(Vec::new());
        }
        let blocking = self
            .streams
            .values()
            .filter(|other| other.context == stream.context && !other.non_blocking);
        Ok(blocking.filter_map(|other| other.capture).collect())
    }

    /// The capture that takes what is put into a stream, if any.
    pub fn capture_of(&mut self, stream: Handle) -> Result<Option<Handle>> {
        let implied = self.implied_captures(stream)?;
        self.invalidate(STREAM_CAPTURE_IMPLICIT, |handle, _| {
            implied.contains(&handle)
        })?;
        let capture = self.streams.find(stream)?.capture;
        let broken =
            capture.is_some_and(|it| self.captures.get(&it).is_none_or(|it| it.invalidated));
        require(!broken, STREAM_CAPTURE_INVALIDATED)?;
        Ok(capture)
    }

    /// For calls that cannot be captured, in any mode.
    pub fn refuse_if_captured(&mut self, stream: Handle) -> Result {
        let capture = self.capture_of(stream)?;
        self.invalidate(STREAM_CAPTURE_UNSUPPORTED, |handle, _| {
            Some(handle) == capture
        })
    }

    pub fn capture(&mut self, capture: Handle, stream: Handle, op: Op) -> Result {
        let dependencies = self.streams.find(stream)?.frontier.clone();
        let node = self.add_node(self.captures.find(capture)?.graph, dependencies, op)?;
        self.streams.edit(stream)?.frontier = vec![node];
        Ok(())
    }

    /// Takes every stream out of a capture, and returns its graph.
    pub fn finish_capture(&mut self, capture: Handle) -> Result<Handle> {
        for stream in self
            .streams
            .values_mut()
            .filter(|stream| stream.capture == Some(capture))
        {
            (stream.capture, stream.frontier) = (None, Vec::new());
        }
        Ok(self.captures.take(capture)?.graph)
    }

    pub fn abandon_capture(&mut self, capture: Handle) -> Result {
        self.finish_capture(capture)
            .and_then(|graph| self.destroy_graph(graph))
    }
}
