//! Contexts: their own cost, and the memory that goes when they do.

use crate::account::{Device, Need, Purpose};
use crate::driver::{Code, OK, types::Handle};
use crate::edge::{Arg, Call};
use crate::{process::lock, session::Session};
use gpushare_protocol::PAGE;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::atomic::Ordering::Relaxed;

/// What a context is taken to cost until one has been measured, and wherever none can be.
const ESTIMATE: u64 = 300 << 20;

/// A device's contexts. Its lock is held over every call that makes or ends one, so that a handle
/// is not reused, nor the primary context revived, before the books have caught up.
#[derive(Default)]
pub struct Contexts {
    /// The primary context's cost, while it is active.
    primary: Option<u64>,
    created: FxHashMap<Handle, Created>,
    /// They live on the primary context, which also owns what is allocated in them.
    green: FxHashSet<Handle>,
}

struct Created {
    cost: u64,
    /// `cuCtxDetach` destroys it when this reaches zero.
    attachments: u32,
}

/// Makes a context within the quota, and gives its cost. `enter` runs a closure with the new
/// context current.
fn establish(
    session: &'static Session,
    device: &Device,
    out: Arg<Handle>,
    enter: impl FnOnce(&dyn Fn()),
    undo: impl FnOnce(Handle),
    call: impl Call,
) -> Result<u64, Code> {
    let known = || Some(device.terms.context_cost.load(Relaxed)).filter(|cost| *cost > 0);
    let estimate = known().unwrap_or(ESTIMATE);
    let is_first = device.figures.held() == 0;
    let least = || known().unwrap_or(PAGE);
    let need = Need {
        purpose: Purpose::Context,
        most: estimate,
        least,
        doubtful: || out.is_null(),
    };
    let bid = session.request(device, need, call)?;

    lock(&session.ledger).books(device).contexts += 1;
    if session.needs_probe(device) {
        enter(&|| session.probe(device));
    }
    let reading = session.measure(device, Some(bid), estimate as i64);
    let cost = reading.growth;
    if is_first && reading.is_exact {
        let lower = |old| (old == 0 || cost < old).then_some(cost);
        let _ = device
            .terms
            .context_cost
            .fetch_update(Relaxed, Relaxed, lower);
    }
    if session.can_keep(device) {
        return Ok(cost);
    }
    undo(out.get().unwrap_or(0));
    out.set(0);
    lock(&session.ledger).books(device).contexts -= 1;
    session.measure(device, None, -(cost as i64));
    Err(session.refuse(device, Purpose::Context, cost))
}

/// Runs `work` under a device's lock of contexts. An unknown device is the driver's to reject.
fn on_device(
    session: &'static Session,
    ordinal: i32,
    call: impl Call,
    work: impl FnOnce(&Device, &mut Contexts) -> Result<(), Code>,
) -> Code {
    let Some(device) = session.device(ordinal) else {
        return call();
    };
    let made = work(device, &mut lock(&device.contexts));
    made.map(|()| session.watch()).err().unwrap_or(OK)
}

pub fn create(session: &'static Session, out: Arg<Handle>, ordinal: i32, call: impl Call) -> Code {
    on_device(session, ordinal, call, |device, contexts| {
        let undo = |context| _ = session.cuda.cuCtxDestroy_v2(context);
        let cost = establish(session, device, out, |probe| probe(), undo, call)?;
        contexts.created.insert(
            out.get().unwrap_or(0),
            Created {
                cost,
                attachments: 1,
            },
        );
        Ok(())
    })
}

/// Makes a call that retains the primary context, and so may create it.
fn activate(
    session: &'static Session,
    device: &Device,
    contexts: &mut Contexts,
    out: Arg<Handle>,
    release: impl FnOnce(Handle),
    call: impl Call,
) -> Result<(), Code> {
    let cuda = session.cuda;
    if cuda
        .primary_is_active(device.ordinal)
        .unwrap_or(contexts.primary.is_some())
    {
        return crate::driver::check(call());
    }
    // It was ended by a call that the shim did not see.
    end_primary(session, device, contexts);
    let undo = |handle| {
        release(handle);
        // References from before a reset would keep it alive.
        if cuda.primary_is_active(device.ordinal) == Some(true) {
            cuda.cuDevicePrimaryCtxReset_v2(device.ordinal);
        }
    };
    let enter = |probe: &dyn Fn()| _ = cuda.within_primary(device.ordinal, probe);
    contexts.primary = Some(establish(session, device, out, enter, undo, call)?);
    Ok(())
}

pub fn retain(session: &'static Session, out: Arg<Handle>, ordinal: i32, call: impl Call) -> Code {
    on_device(session, ordinal, call, |device, contexts| {
        let release = |_| _ = session.cuda.cuDevicePrimaryCtxRelease_v2(ordinal);
        activate(session, device, contexts, out, release, call)
    })
}

pub fn create_green(
    session: &'static Session,
    out: Arg<Handle>,
    ordinal: i32,
    call: impl Call,
) -> Code {
    on_device(session, ordinal, call, |device, contexts| {
        let release = |green| _ = session.cuda.cuGreenCtxDestroy(green);
        activate(session, device, contexts, out, release, call)?;
        let green = out.get().unwrap_or(0);
        let cost = session.measure(device, None, 0).growth;
        if cost > 0 && !session.can_keep(device) {
            release(green);
            out.set(0);
            if session.cuda.primary_is_active(ordinal) == Some(false) {
                end_primary(session, device, contexts);
            }
            session.measure(device, None, 0);
            return Err(session.refuse(device, Purpose::Context, cost));
        }
        contexts.green.insert(green);
        Ok(())
    })
}

/// Refunds the blocks and arrays of the contexts that have `gone`, and the `cost` of one that ended.
fn settle(session: &Session, device: &Device, cost: Option<u64>, gone: impl Fn(Handle) -> bool) {
    let arrays = session.arrays.purge(device, &gone);
    let mut ledger = lock(&session.ledger);
    ledger.purge(device, &gone);
    ledger.books(device).contexts -= u32::from(cost.is_some());
    drop(ledger);
    session.measure(device, None, -((arrays + cost.unwrap_or(0)) as i64));
}

fn end_primary(session: &Session, device: &Device, contexts: &mut Contexts) {
    if contexts.primary.is_some() || device.figures.held() > 0 {
        let cost = contexts.primary.take();
        settle(session, device, cost, |context| {
            !contexts.created.contains_key(&context)
        });
    }
}

/// Makes a call that may end a context, and tells whether it succeeded.
fn ending(session: &Session, device: &Device, call: impl Call) -> Code {
    session.changing(device, device.figures.held(), call)
}

/// Makes a call that drops a reference to the primary context, and so may destroy it.
fn deactivate(
    session: &Session,
    device: &Device,
    contexts: &mut Contexts,
    call: impl Call,
) -> Code {
    let code = ending(session, device, call);
    if code == OK && session.cuda.primary_is_active(device.ordinal) == Some(false) {
        end_primary(session, device, contexts);
    }
    code
}

pub fn release(session: &Session, ordinal: i32, call: impl Call) -> Code {
    let Some(device) = session.device(ordinal) else {
        return call();
    };
    deactivate(session, device, &mut lock(&device.contexts), call)
}

pub fn reset(session: &Session, ordinal: i32, call: impl Call) -> Code {
    let Some(device) = session.device(ordinal) else {
        return call();
    };
    let contexts = &mut *lock(&device.contexts);
    let code = ending(session, device, call);
    if code == OK {
        end_primary(session, device, contexts);
    }
    code
}

/// Runs `work` under the lock of the device that `owns` a context; else just makes the call.
fn on_owner(
    session: &Session,
    owns: impl Fn(&Contexts) -> bool,
    call: impl Call,
    work: impl FnOnce(&Device, &mut Contexts) -> Code,
) -> Code {
    let mut locked = session
        .devices
        .iter()
        .map(|device| (device, lock(&device.contexts)));
    match locked.find(|(_, contexts)| owns(contexts)) {
        Some((device, mut contexts)) => work(device, &mut contexts),
        None => call(),
    }
}

pub fn destroy_green(session: &Session, handle: Handle, call: impl Call) -> Code {
    on_owner(
        session,
        |all| all.green.contains(&handle),
        call,
        |device, contexts| {
            let code = deactivate(session, device, contexts, call);
            if code == OK {
                contexts.green.remove(&handle);
                session.measure(device, None, 0);
            }
            code
        },
    )
}

pub fn destroy(session: &Session, handle: Handle, call: impl Call) -> Code {
    let_go(session, handle, u32::MAX, call)
}

pub fn detach(session: &Session, handle: Handle, call: impl Call) -> Code {
    let_go(session, handle, 1, call)
}

fn let_go(session: &Session, handle: Handle, attachments: u32, call: impl Call) -> Code {
    on_owner(
        session,
        |all| all.created.contains_key(&handle),
        call,
        |device, contexts| {
            let code = ending(session, device, call);
            if let Some(created) = contexts.created.get_mut(&handle).filter(|_| code == OK) {
                created.attachments = created.attachments.saturating_sub(attachments);
                if created.attachments == 0 {
                    settle(session, device, Some(created.cost), |context| {
                        context == handle
                    });
                    contexts.created.remove(&handle);
                }
            }
            code
        },
    )
}

pub fn attach(session: &Session, out: Arg<Handle>, call: impl Call) -> Code {
    let code = call();
    if code == OK
        && let Some((device, handle)) = session.current_device().zip(out.get())
        && let Some(created) = lock(&device.contexts).created.get_mut(&handle)
    {
        created.attachments = created.attachments.saturating_add(1);
    }
    code
}
