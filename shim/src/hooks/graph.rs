//! Graphs that allocate. They take their memory when uploaded or launched. A launch cannot be
//! undone, so the shim uploads first, which takes the same memory and runs nothing.

use super::pool::GROWTH;
use crate::arg::{Arg, Call};
use crate::driver::types::{Handle, InstantiateParams};
use crate::driver::{Code, OK, cuda::OUT_OF_MEMORY};
use crate::session::Session;
use crate::session::account::{Appetite, Bid, Device, Need, Purpose};
use crate::session::reuse::Short;
use gpushare_protocol::settings::MAX_SIZE;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Whether the process has made a graph that allocates.
#[inline(always)]
pub fn may_allocate() -> bool {
    matches!(Session::get(), Some(session) if session.graphs.in_use.load(Relaxed))
}

fn appetites(session: &'static Session, graph: Handle) -> Arc<[Appetite]> {
    let nodes = session.cuda.graph_allocations(graph);
    let on = |device: &'static Device| {
        let here = nodes
            .iter()
            .filter(|node| node.pool.location.device() == Some(device.ordinal));
        let sizes = here.map(|node| node.bytes.min(MAX_SIZE));
        let sum = sizes
            .clone()
            .fold(0, |sum, size| (sum + size).min(MAX_SIZE));
        Some(Appetite {
            device,
            largest: sizes.max()?,
            sum,
        })
    };
    session.devices.iter().filter_map(on).collect()
}

pub fn instantiate(
    session: &'static Session,
    out: Arg<Handle>,
    graph: Handle,
    call: impl Call,
) -> Code {
    let code = call();
    if let Some(exec) = (code == OK).then(|| out.get()).flatten() {
        session.graphs.set(exec, appetites(session, graph));
    }
    code
}

/// This form can upload too. `stream` says what its null stream means.
pub fn instantiate_with(
    session: &'static Session,
    out: Arg<Handle>,
    graph: Handle,
    params: Arg<InstantiateParams>,
    stream: fn(Handle) -> Handle,
    call: impl Call,
) -> Code {
    const UPLOAD: u64 = 2;
    const RESULT_ERROR: i32 = 1;
    let Some(upload) = params
        .get()
        .filter(|params| params.flags & UPLOAD != 0 && !out.is_null())
    else {
        return instantiate(session, out, graph, call);
    };
    let code =
        match bid(session, &appetites(session, graph)) {
            Ok(bids) => {
                let code = instantiate(session, out, graph, call);
                let Some(exec) = out.get().filter(|_| code == OK) else {
                    return code;
                };
                post(session, bids);
                // If the app is over, give that memory back, for the upload below to be a new request.
                for device in session.devices.iter().filter(|device| {
                    session.reserves.graph_charge(device) > 0 && !session.fits(device)
                }) {
                    session.cuda.drain(stream(upload.upload_stream));
                    session.relieve(device);
                }
                let code = submit(session, exec, stream(upload.upload_stream), || OK);
                if code == OK {
                    return OK;
                }
                destroy(session, exec, || session.cuda.cuGraphExecDestroy(exec));
                session.cuda.drain(stream(upload.upload_stream));
                session
                    .devices
                    .iter()
                    .for_each(|device| session.trim_reserves(device));
                out.set(0);
                code
            }
            Err(code) => code,
        };
    let mut failed = upload;
    (failed.error_node, failed.result) = (0, RESULT_ERROR);
    params.set(failed);
    code
}

pub fn update(session: &'static Session, exec: Handle, graph: Handle, call: impl Call) -> Code {
    let code = call();
    // An update keeps the topology, so a graph without allocations gains none.
    if code == OK && session.graphs.get(exec).is_some() {
        session.graphs.set(exec, appetites(session, graph));
    }
    code
}

pub fn destroy(session: &Session, exec: Handle, call: impl Call) -> Code {
    let taken = session.graphs.appetites.lock().remove(&exec);
    let code = call();
    if let Some(appetites) = taken.filter(|_| code != OK) {
        session.graphs.set(exec, appetites);
    }
    code
}

type Bids = Vec<(&'static Device, Option<Bid>)>;

fn bid(session: &'static Session, appetites: &[Appetite]) -> Result<Bids, Code> {
    let on = |&Appetite {
                  device,
                  largest,
                  sum,
              }: &Appetite| {
        let beyond_reserve =
            |bytes: u64| bytes.saturating_sub(session.reserves.graph_charge(device));
        let need = Need {
            purpose: Purpose::Memory,
            most: beyond_reserve(sum).next_multiple_of(GROWTH),
            least: || beyond_reserve(largest),
            doubtful: || false,
        };
        // A graph that the reserve may already cover is no new request, even if the app is over.
        Ok(match beyond_reserve(largest) {
            0 => (device, session.try_bid(device, need.most)),
            _ => (device, Some(session.request(device, need, || OK)?)),
        })
    };
    appetites.iter().map(on).collect()
}

fn post(session: &Session, bids: Bids) {
    bids.into_iter()
        .for_each(|(device, bid)| session.post_graphs(device, bid));
}

/// An upload or a launch.
#[inline]
pub fn submit(session: &'static Session, exec: Handle, stream: Handle, call: impl Call) -> Code {
    match session.graphs.get(exec) {
        Some(appetites) if session.cuda.runs(stream) => {
            upload_first(session, exec, stream, &appetites, &call)
        }
        _ => call(),
    }
}

fn upload_first(
    session: &'static Session,
    exec: Handle,
    stream: Handle,
    appetites: &[Appetite],
    call: &dyn Fn() -> Code,
) -> Code {
    let mut is_last_try = false;
    loop {
        let bids = match bid(session, appetites) {
            Ok(bids) => bids,
            Err(code) => return code,
        };
        let launching = session.reserves.launching.lock();
        let charges = || {
            appetites
                .iter()
                .map(|appetite| session.reserves.graph_charge(appetite.device))
        };
        let before: Vec<_> = charges().collect();
        // If this fails for any other reason than room, the real call will say why.
        let upload = || session.cuda.cuGraphUpload(exec, stream);
        let uploaded = appetites.iter().fold(upload(), |code, appetite| {
            session.retry(appetite.device, appetite.largest, code, &upload)
        });
        post(session, bids);
        // The card may have room again by the launch, which would take it unchecked.
        if uploaded == OUT_OF_MEMORY {
            return uploaded;
        }
        let mut grown = appetites
            .iter()
            .zip(charges().zip(before))
            .filter(|(_, (now, before))| now > before);
        let fits = |device| {
            session.fits(device)
                || session.reclaim(device, Short::Quota, 0, &|| session.fits(device))
        };
        let Some((over, _)) = grown.find(|(appetite, _)| !fits(appetite.device)) else {
            let code = call();
            appetites
                .iter()
                .for_each(|appetite| session.post_graphs(appetite.device, None));
            return code;
        };
        drop(launching);
        session.cuda.drain(stream);
        appetites
            .iter()
            .for_each(|appetite| session.relieve(appetite.device));
        if std::mem::replace(&mut is_last_try, true) {
            return session.refuse(over.device, Purpose::Memory, over.sum);
        }
    }
}
