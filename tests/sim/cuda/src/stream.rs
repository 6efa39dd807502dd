//! Streams and the work in them.
//!
//! Work changes memory when it is submitted, and only its end lies in the future. So there is no
//! thread in the driver, and a launch makes no system call.

use crate::driver::Driver;
use crate::entry::Call;
use crate::error::*;
use crate::graph::Op;
use crate::module::Launch;
use crate::table::Handle;
use crate::transfer::{Fill, Transfer};

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;
pub const GREATEST_PRIORITY: i32 = -5;
const BYTES_PER_NS: u64 = 100;

/// Nanoseconds on the clock that all processes share.
pub fn now() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is a valid place for the answer.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[derive(Default)]
pub struct Stream {
    pub context: Handle,
    pub legacy: bool,
    pub non_blocking: bool,
    pub priority: i32,
    pub idle_at: u64,
    pub capture: Option<Handle>,
    /// The nodes that the next captured one depends on.
    pub frontier: Vec<Handle>,
}

#[derive(Default)]
pub struct Event {
    pub context: Handle,
    pub flags: u32,
    pub done_at: Option<u64>,
    /// The capture in which it was last recorded, and the stream's frontier then.
    pub captured: Option<(Handle, Vec<Handle>)>,
}

#[derive(Clone)]
pub enum Work {
    Kernel(Launch),
    Copy(Transfer),
    Fill(Fill),
    /// Takes the time of moving this many bytes, and changes none.
    Migrate(u64),
}

impl Driver {
    /// The stream that an argument stands for, checked.
    pub fn stream(&mut self, given: Handle) -> Result<Handle> {
        if given > PER_THREAD {
            self.context(self.streams.find(given)?.context)?;
            return Ok(given);
        }
        let context = self.current()?;
        let legacy = given == LEGACY || given == 0 && !self.per_thread;
        let streams = &mut self.contexts.edit(context)?.default_streams;
        let make = || {
            self.streams.add(Stream {
                context,
                legacy,
                ..Stream::default()
            })
        };
        Ok(*streams
            .entry(if legacy { 0 } else { self.caller })
            .or_insert_with(make))
    }

    pub fn stream_device(&self, stream: Handle) -> Result<usize> {
        Ok(self
            .contexts
            .find(self.streams.find(stream)?.context)?
            .device)
    }

    /// When work put into a stream now could start. The legacy stream and the blocking streams of
    /// a context wait for each other.
    pub fn ready_at(&self, stream: Handle) -> Result<u64> {
        let stream = self.streams.find(stream)?;
        let context = self.contexts.find(stream.context)?;
        let implied = match stream {
            Stream { legacy: true, .. } => context.blocking_idle_at,
            Stream {
                non_blocking: true, ..
            } => 0,
            _ => context.legacy_idle_at,
        };
        Ok(stream.idle_at.max(implied).max(now()))
    }

    pub fn occupy_until(&mut self, stream: Handle, time: u64) -> Result {
        let stream = self.streams.edit(stream)?;
        let context = self.contexts.edit(stream.context)?;
        let raise = |end: &mut u64| *end = time.max(*end);
        raise(&mut stream.idle_at);
        raise(&mut context.idle_at);
        if stream.legacy {
            raise(&mut context.legacy_idle_at);
        } else if !stream.non_blocking {
            raise(&mut context.blocking_idle_at);
        }
        let owner = context.owner;
        raise(&mut self.contexts.edit(owner)?.idle_at);
        Ok(())
    }

    /// Runs work in the stream that `given` stands for, or adds it to the stream's capture.
    pub fn submit(&mut self, given: Handle, work: Work) -> Result {
        let stream = self.stream(given)?;
        match self.capture_of(stream)? {
            Some(capture) => self.capture(capture, stream, Op::Work(work)),
            None => self.run(stream, &work),
        }
    }

    /// All work on a GPU passes here.
    pub fn run(&mut self, stream: Handle, work: &Work) -> Result {
        let start = self.ready_at(stream)?;
        let ns = match work {
            Work::Kernel(launch) => {
                self.run_kernel(self.streams.find(stream)?.context, launch, start)?
            }
            Work::Copy(transfer) => self.transfer(transfer)? / BYTES_PER_NS,
            Work::Fill(fill) => self.fill(fill)? / BYTES_PER_NS,
            Work::Migrate(bytes) => bytes / BYTES_PER_NS,
        };
        let gpu = self.index(self.stream_device(stream)?);
        self.process
            .note_work(gpu, matches!(work, Work::Kernel(_)), ns);
        self.occupy_until(stream, start.saturating_add(ns))
    }
}

impl Call {
    /// Waits until `time`, and reports what has happened to `context` by then.
    pub fn synchronize(&mut self, context: Handle, time: u64) -> Result {
        self.wait_until(time);
        self.release_beyond_thresholds();
        self.context(context).map(drop)
    }

    /// Submits work to the default stream and waits for it, as the copies without `Async` do.
    pub fn submit_and_wait(&mut self, work: Work) -> Result {
        let stream = self.stream(0)?;
        self.refuse_if_captured(stream)?;
        self.run(stream, &work)?;
        let (context, end) = (self.current()?, self.ready_at(stream)?);
        self.wait_until(end);
        self.context(context).map(drop)
    }
}
