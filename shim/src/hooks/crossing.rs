//! Copies between two GPUs, where one end is a block of an arena.
//!
//! The driver finds the contexts of plain memory by itself, and goes through the host if it must.
//! Mapped memory has no context, so without peer access only a copy that names them both works.

use super::work::{self, Real};
use crate::arg::Arg;
use crate::driver::copying::{Copier, Copy3D};
use crate::driver::types::{Handle, LEGACY, PER_THREAD};
use crate::driver::{Code, cuda};
use crate::process::log;
use crate::session::Session;

/// The form of a copy.
#[derive(Clone, Copy)]
pub enum Form {
    Plain,
    /// With the suffix `_ptds`.
    PerThread,
    Async(Handle),
}

impl Form {
    fn stream(self) -> Handle {
        match self {
            Self::Plain => LEGACY,
            Self::PerThread => PER_THREAD,
            Self::Async(stream) => stream,
        }
    }
}

/// Whether the process has arenas, and is on several GPUs.
#[inline(always)]
pub fn is_possible() -> bool {
    Session::get().is_some_and(|session| session.reuse.in_use() && is_spread(session))
}

#[inline(never)]
fn is_spread(session: &Session) -> bool {
    let devices = session.devices.iter();
    devices.filter(|device| device.figures.held() > 0).count() > 1
}

/// The contexts of a copy's two ends, if it has to name them. Such a copy cannot be captured.
fn contexts(session: &Session, ends: [u64; 2], form: Form) -> Option<[Handle; 2]> {
    is_possible().then_some(())?;
    let found = ends.map(|address| session.reuse.find(address));
    let mapper = found.iter().flatten().next()?.mapper;
    let home = |end: usize| match &found[end] {
        Some(found) => found.block.map(|_| (found.ordinal, found.context)),
        None => match mapper.home(ends[end])? {
            // A pool's memory has no context either.
            (ordinal, 0) => {
                (session.cuda).within_primary(ordinal, || (ordinal, session.cuda.current_context()))
            }
            home => Some(home),
        },
    };
    let (first, second) = (home(0)?, home(1)?);
    (first.0 != second.0 && session.cuda.runs(form.stream())).then_some([first.1, second.1])
}

pub fn linear(
    session: &'static Session,
    to: u64,
    from: u64,
    bytes: u64,
    form: Form,
    call: Real,
) -> Code {
    let named = contexts(session, [to, from], form).and_then(|it| Some((it, Copier::get()?)));
    work::copy(session, form.stream(), bytes, &|| {
        let Some(([there, here], copier)) = named else {
            return call();
        };
        match form {
            Form::Plain => copier.cuMemcpyPeer(to, there, from, here, bytes),
            Form::PerThread => copier.cuMemcpyPeer_ptds(to, there, from, here, bytes),
            Form::Async(stream) => copier.cuMemcpyPeerAsync(to, there, from, here, bytes, stream),
        }
    })
}

pub fn shaped<Shape: Copy + Into<Copy3D>>(
    session: &'static Session,
    shape: Arg<Shape>,
    form: Form,
    call: Real,
) -> Code {
    let read = is_possible().then(|| shape.get()).flatten();
    let named = read.map(Into::into).and_then(|mut copy: Copy3D| {
        let ends = [copy.to.address()?, copy.from.address()?];
        [copy.to.context, copy.from.context] = contexts(session, ends, form)?;
        Some((copy, Copier::get()?))
    });
    work::copy(session, form.stream(), 0, &|| match (&named, form) {
        (None, _) => call(),
        (Some((copy, copier)), Form::Plain) => copier.cuMemcpy3DPeer(copy),
        (Some((copy, copier)), Form::PerThread) => copier.cuMemcpy3DPeer_ptds(copy),
        (Some((copy, copier)), Form::Async(stream)) => copier.cuMemcpy3DPeerAsync(copy, stream),
    })
}

/// Names the setting for a copy that may have failed since it has no form with contexts.
pub fn explain(session: &Session, code: Code) {
    if code == cuda::INVALID_VALUE && is_possible() {
        log::once(format_args!(
            "a copy has failed; if it was between two GPUs, enable peer access between them, or \
             start app \"{}\" with `--reuse off` or GPUSHARE_REUSE=off",
            session.app.name
        ));
    }
}
