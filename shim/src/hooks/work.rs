//! Calls that give the GPU work, wait for it, or capture it.

use super::{crossing, graph, pool};
use crate::arg::{Arg, Call};
use crate::driver::Code;
use crate::driver::types::{Handle, LaunchConfig, LaunchParams};
use crate::session::Session;
use crate::session::turns::Shape;

pub type Real<'a> = &'a dyn Fn() -> Code;

pub fn kernel(
    session: &'static Session,
    stream: Handle,
    function: Handle,
    grid: [u32; 3],
    call: Real,
) -> Code {
    // Grids of about one size take about as long.
    let blocks = grid.into_iter().map(u64::from).fold(1, u64::saturating_mul);
    session.submit(stream, Shape::of((function, blocks.leading_zeros())), call)
}

/// `stream` says what the configuration's null stream means.
pub fn configured(
    session: &'static Session,
    config: Arg<LaunchConfig>,
    function: Handle,
    stream: fn(Handle) -> Handle,
    call: Real,
) -> Code {
    match config.get() {
        Some(config) => kernel(session, stream(config.stream), function, config.grid, call),
        None => call(),
    }
}

/// One launch on several devices takes its turn on each.
pub fn on_devices(
    session: &'static Session,
    list: Arg<LaunchParams>,
    count: u32,
    call: Real,
) -> Code {
    fn nest(session: &'static Session, launches: &[LaunchParams], call: Real) -> Code {
        let Some((first, rest)) = launches.split_first() else {
            return call();
        };
        let LaunchConfig { stream, grid, .. } = first.config;
        kernel(session, stream, first.function, grid, &|| {
            nest(session, rest, call)
        })
    }
    // The driver rejects more launches than devices without reading the list.
    let count = Some(count as usize).filter(|count| *count <= session.devices.len());
    nest(
        session,
        &list.each(count.unwrap_or(0)).collect::<Vec<_>>(),
        call,
    )
}

pub fn graph(session: &'static Session, exec: Handle, stream: Handle, call: Real) -> Code {
    session.submit(stream, Shape::of(exec), &|| {
        graph::submit(session, exec, stream, call)
    })
}

/// `size` is anything that grows with the copy, or 0.
#[inline(never)]
pub fn copy(session: &'static Session, stream: Handle, size: u64, call: Real) -> Code {
    let shape = Shape::of(("copy", size.leading_zeros())).blocking();
    let code = session.submit(stream, shape, call);
    crossing::explain(session, code);
    code
}

#[inline(never)]
pub fn fill(session: &'static Session, stream: Handle, size: u64, call: Real) -> Code {
    session.submit(
        stream,
        Shape::of(("fill", size.leading_zeros())).blocking(),
        call,
    )
}

pub fn synchronise(session: &Session, call: impl Call) -> Code {
    let code = pool::may_shrink(session, call);
    session.synchronised();
    code
}
