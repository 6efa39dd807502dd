//! Plain, pitched and managed allocations, and the frees of any pointer.

use crate::account::{Block, Device, Need, Purpose, pages_for};
use crate::driver::{Code, OK};
use crate::edge::{Arg, Call, Word};
use crate::{process::lock, session::Session};
use gpushare_protocol::settings::MAX_SIZE;

/// Rows are padded to this on every known GPU. Any other padding is found after the call.
const PITCH_ALIGNMENT: u64 = 512;

#[inline(always)]
pub fn alloc<W: Word>(session: &'static Session, out: Arg<W>, size: W, call: impl Call) -> Code {
    let size = size.into();
    take(
        session,
        out,
        size,
        false,
        |device| size > device.usable,
        || size,
        call,
    )
}

pub fn pitched<W: Word>(
    session: &'static Session,
    out: Arg<W>,
    pitch: Arg<W>,
    width: W,
    height: W,
    element: u32,
    call: impl Call,
) -> Code {
    let rows = |pitch: u64| pitch.saturating_mul(height.into());
    let likely = rows(width.into().min(MAX_SIZE).next_multiple_of(PITCH_ALIGNMENT));
    let doubtful = |device: &Device| {
        pitch.is_null() || !matches!(element, 4 | 8 | 16) || likely > device.usable
    };
    take(
        session,
        out,
        likely,
        false,
        doubtful,
        || pitch.get().map_or(likely, |p| rows(p.into())),
        call,
    )
}

pub fn managed(
    session: &'static Session,
    out: Arg<u64>,
    size: u64,
    flags: u32,
    call: impl Call,
) -> Code {
    // It may well be larger than the card, but not than the address space.
    let doubtful = |_: &Device| !matches!(flags, 1 | 2) || size >= 1 << 47;
    take(session, out, size, true, doubtful, || size, call)
}

/// `likely` is the size before the call, and `actual` gives it afterwards.
#[inline(always)]
fn take<W: Word>(
    session: &'static Session,
    out: Arg<W>,
    likely: u64,
    managed: bool,
    doubtful: impl Fn(&Device) -> bool,
    actual: impl FnOnce() -> u64,
    call: impl Call,
) -> Code {
    let Some(device) = session.current_device() else {
        return call();
    };
    let context = session.cuda.current_context();
    let block = move |size| Block {
        size,
        context,
        ordinal: device.ordinal as u8,
        managed,
    };
    let need = Need {
        purpose: Purpose::Memory,
        most: pages_for(likely),
        least: move || lock(&session.ledger).least_for(&block(likely)),
        doubtful: move || out.is_null() || likely == 0 || doubtful(device),
    };
    let bid = match session.request(device, need, call) {
        Ok(bid) => bid,
        Err(code) => return code,
    };
    let (address, size) = (out.get().map_or(0, Into::into), actual().min(MAX_SIZE));
    let overdrawn = lock(&session.ledger).add(&session.devices, address, block(size), bid);
    if overdrawn && !session.can_keep(device) {
        out.set(W::default());
        return undo(session, device, address, size);
    }
    OK
}

#[cold]
fn undo(session: &'static Session, device: &Device, address: u64, size: u64) -> Code {
    free(session, address, || {
        session.cuda.relaxed(|| session.cuda.cuMemFree_v2(address))
    });
    session.refuse(device, Purpose::Memory, size)
}

#[inline(always)]
pub fn free(session: &'static Session, address: u64, call: impl Call) -> Code {
    give_back(session, address, true, call)
}

pub fn free_async(session: &'static Session, address: u64, call: impl Call) -> Code {
    give_back(session, address, false, call)
}

/// Either free takes either family's pointers, from any device's context. One that the shim never
/// saw is the driver's business.
#[inline(always)]
fn give_back(session: &'static Session, address: u64, at_once: bool, call: impl Call) -> Code {
    let block = lock(&session.ledger).begin_free(address);
    let loan = if block.is_none() {
        session.reserves.begin_free(address)
    } else {
        None
    };
    let code = call();
    let gone = (code == OK).then_some(at_once);
    if let Some(block) = block {
        let device = &session.devices[usize::from(block.ordinal)];
        lock(&session.ledger).end_free(device, address, block, gone);
    } else if let Some(loan) = loan {
        session.end_loan(address, loan, gone);
    }
    code
}
