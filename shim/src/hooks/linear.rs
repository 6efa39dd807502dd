//! Plain, pitched and managed allocations, and the frees of any pointer.

use super::context;
use crate::arg::{Arg, Call, Word};
use crate::driver::{Code, OK, types::Handle};
use crate::session::Session;
use crate::session::account::{Bid, Block, Device, Need, Purpose, pages_for};
use gpushare_protocol::settings::MAX_SIZE;
use std::sync::atomic::Ordering::SeqCst;

/// Rows are padded to this on every known GPU. Any other padding is found after the call.
const PITCH_ALIGNMENT: u64 = 512;
/// `CU_DEVICE_ATTRIBUTE_MAX_PITCH`
const LARGEST_PITCH: u64 = i32::MAX as u64;

/// [`alloc`], with the usual case in a straight line. No other case joins it again, which lets the
/// compiler keep all in registers.
#[inline(always)]
pub fn alloc_hot(session: &'static Session, out: Arg<u64>, size: u64, call: impl Call) -> Code {
    if !session.reuse.may_be_on()
        && let Some(device) = session.watched_device()
        && let Some(bid) = session.bid_at_once(device, pages_for(size))
    {
        return match call() {
            OK => post(session, device, out, size, false, bid),
            code => alloc_again(session, device, out, size, bid, code, call),
        };
    }
    alloc_cold(session, out, size, call)
}

#[cold]
#[inline(never)]
fn alloc_cold(session: &'static Session, out: Arg<u64>, size: u64, call: impl Call) -> Code {
    alloc(session, out, size, &call as &dyn Fn() -> Code)
}

#[cold]
#[inline(never)]
fn alloc_again(
    session: &'static Session,
    device: &'static Device,
    out: Arg<u64>,
    size: u64,
    bid: Bid,
    code: Code,
    call: impl Call,
) -> Code {
    match session.retry(device, bid.bytes(), code, &call) {
        OK => post_shared(session, device, out, size, false, bid),
        code => code,
    }
}

pub fn alloc<W: Word>(session: &'static Session, out: Arg<W>, size: W, call: impl Call) -> Code {
    let size = size.into();
    if session.reuse.may_be_on()
        && let Some(code) = from_arena(session, out, size)
    {
        return code;
    }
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

/// `None` leaves the request to the driver. An arena has no 32-bit addresses.
#[inline(never)]
fn from_arena<W: Word>(session: &'static Session, out: Arg<W>, size: u64) -> Option<Code> {
    let taken = (size_of::<W>() == 8 && !out.is_null()).then(|| session.take_block(size))??;
    Some(
        taken
            .map(|address| out.set(W::capped(address)))
            .err()
            .unwrap_or(OK),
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
    let row = width.into().min(MAX_SIZE).next_multiple_of(PITCH_ALIGNMENT);
    let (likely, is_sound) = (rows(row), !pitch.is_null() && matches!(element, 4 | 8 | 16));
    if session.reuse.may_be_on()
        && is_sound
        && row <= LARGEST_PITCH
        && let Some(code) = from_arena(session, out, likely)
    {
        if code == OK {
            pitch.set(W::capped(row));
        }
        return code;
    }
    let doubtful = |device: &Device| !is_sound || likely > device.usable;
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
    let _under_way = session.travel.managed.begin();
    take(session, out, size, true, doubtful, || size, call)
}

/// `likely` is the size before the call, and `actual` gives it afterwards.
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
    let block = Block::new(device, managed, 0, likely);
    let need = Need {
        purpose: Purpose::Memory,
        most: pages_for(likely),
        least: move || session.ledger.lock().least_for(&block),
        doubtful: move || out.is_null() || likely == 0 || doubtful(device),
    };
    match session.request(device, need, call) {
        Ok(bid) => post_shared(session, device, out, actual(), managed, bid),
        Err(code) => code,
    }
}

/// [`post`] in one copy.
#[inline(never)]
fn post_shared<W: Word>(
    session: &'static Session,
    device: &'static Device,
    out: Arg<W>,
    size: u64,
    managed: bool,
    bid: Bid,
) -> Code {
    post(session, device, out, size, managed, bid)
}

/// Records the block that the driver has put into `out`.
#[inline(always)]
fn post<W: Word>(
    session: &'static Session,
    device: &'static Device,
    out: Arg<W>,
    size: u64,
    managed: bool,
    bid: Bid,
) -> Code {
    let context = context::owner(session, device);
    let Some(address) = out.get() else { return OK };
    let mut ledger = session.ledger.lock();
    let mut block = Block::new(device, managed, context, size);
    block.stamp = session.frees_begun.load(SeqCst);
    if ledger.add(device, address.into(), block, bid) {
        drop(ledger);
        return keep_or_undo(session, device, out, size);
    }
    OK
}

/// For a block that has taken more than was bid.
#[cold]
#[inline(never)]
fn keep_or_undo<W: Word>(
    session: &'static Session,
    device: &Device,
    out: Arg<W>,
    size: u64,
) -> Code {
    if session.can_keep(device) {
        return OK;
    }
    let (cuda, address) = (session.cuda, out.get().map_or(0, Into::into));
    out.set(W::default());
    give_back(session, address, true, &|| {
        cuda.relaxed(|| cuda.cuMemFree_v2(address))
    });
    session.refuse(device, Purpose::Memory, size)
}

/// [`free`], with the usual case in a straight line.
#[inline(always)]
pub fn free_hot(session: &'static Session, address: u64, call: impl Call) -> Code {
    if session.reuse.in_use() || session.reserves.in_use() {
        return free_cold(session, address, call);
    }
    free_plain(session, address, true, call)
}

#[cold]
#[inline(never)]
fn free_cold(session: &'static Session, address: u64, call: impl Call) -> Code {
    free(session, address, &call)
}

pub fn free(session: &'static Session, address: u64, call: &dyn Fn() -> Code) -> Code {
    if session.reuse.in_use()
        && let Some(code) = session.free_block(address, None)
    {
        return code;
    }
    give_back(session, address, true, call)
}

pub fn free_async(
    session: &'static Session,
    address: u64,
    stream: Handle,
    call: &dyn Fn() -> Code,
) -> Code {
    if let Some(code) = session.free_block(address, Some(stream)) {
        return code;
    }
    let code = give_back(session, address, false, call);
    if code == OK && session.reserves.in_use() {
        session.fence(stream);
    }
    code
}

/// Either free takes either family's pointers, from any device's context. One that the shim never
/// saw is the driver's business.
#[inline(never)]
fn give_back(session: &Session, address: u64, at_once: bool, call: &dyn Fn() -> Code) -> Code {
    if session.reserves.in_use()
        && let Some(code) = repay(session, address, at_once, call)
    {
        return code;
    }
    free_plain(session, address, at_once, call)
}

#[inline(always)]
fn free_plain(session: &Session, address: u64, at_once: bool, call: impl Call) -> Code {
    let ticket = session.begin_free();
    let code = call();
    let mut ledger = session.ledger.lock();
    ledger.frees_ended += 1;
    if code == OK {
        ledger.remove(address, ticket, at_once);
    }
    code
}

/// Frees a pool's block; `None` if the address is no such thing.
fn repay(session: &Session, address: u64, at_once: bool, call: impl Call) -> Option<Code> {
    let loan = session.reserves.take_loan(address)?;
    let code = call();
    session.end_loan(address, loan, (code == OK).then_some(at_once));
    Some(code)
}
