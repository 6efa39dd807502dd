//! Beginning and ending stream capture.

use std::collections::BTreeSet;

use crate::capture::{Capture, Mode};
use crate::entry::Call;
use crate::error::*;
use crate::graph::Graph;
use crate::ptr::Ptr;
use crate::table::Handle;

fn begin(d: &mut Call, given: Handle, mode: u32, into: Option<(Handle, Vec<Handle>)>) -> Result {
    let (origin, mode, thread) = (d.stream(given)?, Mode::new(mode)?, d.caller);
    let stream = d.streams.find(origin)?;
    require(!stream.legacy, STREAM_CAPTURE_UNSUPPORTED)?;
    require(stream.capture.is_none(), ILLEGAL_STATE)?;
    let context = stream.context;
    let (graph, frontier) = into.unwrap_or_else(|| (d.graphs.add(Graph::default()), Vec::new()));
    let capture = d.captures.add(Capture {
        context,
        graph,
        origin,
        thread,
        mode,
        invalidated: false,
    });
    let stream = d.streams.edit(origin)?;
    (stream.capture, stream.frontier) = (Some(capture), frontier);
    Ok(())
}

/// Whether the origin stream depends on the latest work of every other stream of the capture.
fn is_joined(d: &Call, capture: Handle, origin: Handle) -> Result<bool> {
    let (mut reached, mut next) = (BTreeSet::new(), d.streams.find(origin)?.frontier.clone());
    while let Some(node) = next.pop() {
        if reached.insert(node) {
            next.extend(&d.nodes.find(node)?.dependencies);
        }
    }
    let members = d
        .streams
        .values()
        .filter(|stream| stream.capture == Some(capture));
    Ok(members
        .flat_map(|stream| &stream.frontier)
        .all(|node| reached.contains(node)))
}

fn end(d: &mut Call, given: Handle) -> Result<Handle> {
    let stream = d.stream(given)?;
    let handle = d.streams.find(stream)?.capture.ok_or(ILLEGAL_STATE)?;
    d.invalidate(STREAM_CAPTURE_UNMATCHED, |it, capture| {
        it == handle && capture.origin != stream
    })?;
    let capture = d.captures.find(handle)?;
    let outcome = require(
        capture.mode == Mode::Relaxed || capture.thread == d.caller,
        STREAM_CAPTURE_WRONG_THREAD,
    )
    .and(require(!capture.invalidated, STREAM_CAPTURE_INVALIDATED))
    .and(require(
        is_joined(d, handle, stream)?,
        STREAM_CAPTURE_UNJOINED,
    ));
    match outcome {
        Ok(()) => d.finish_capture(handle),
        Err(error) => d.abandon_capture(handle).and(Err(error)),
    }
}

/// Gives a stream's `CUstreamCaptureStatus`, and more if a capture is active.
fn info(
    d: &mut Call,
    given: Handle,
    status: Ptr<u32>,
    id: Ptr<u64>,
    graph: Ptr<Handle>,
) -> Result<&[Handle]> {
    let handle = d.stream(given)?;
    require(
        d.implied_captures(handle)?.is_empty(),
        STREAM_CAPTURE_IMPLICIT,
    )?;
    let stream = d.streams.find(handle)?;
    let capture = stream
        .capture
        .and_then(|handle| d.captures.get_key_value(&handle));
    status.put(capture.map_or(0, |(_, capture)| 1 + u32::from(capture.invalidated)))?;
    if let Some((handle, capture)) = capture {
        id.offer(*handle);
        graph.offer(capture.graph);
    }
    Ok(&stream.frontier)
}

api! {
    fn cuStreamBeginCapture / cuStreamBeginCapture_ptsz(given: Handle) |d| begin(d, given, 0, None);
    fn cuStreamBeginCapture_v2 / cuStreamBeginCapture_v2_ptsz(given: Handle, mode: u32) |d| {
        begin(d, given, mode, None)
    };
    fn cuStreamBeginCaptureToGraph / cuStreamBeginCaptureToGraph_ptsz(
        given: Handle, graph: Handle, after: Ptr<Handle>, _edges: usize, count: usize, mode: u32,
    ) |d| {
        let (nodes, after) = (&d.graphs.find(graph)?.nodes, after.list(count)?);
        valid(after.iter().all(|node| nodes.contains(node)))?;
        begin(d, given, mode, Some((graph, after)))
    };
    fn cuStreamEndCapture / cuStreamEndCapture_ptsz(given: Handle, out: Ptr<Handle>) |d| {
        let graph = end(d, given);
        out.offer(graph.unwrap_or(0));
        graph.map(drop)
    };
    fn cuStreamIsCapturing / cuStreamIsCapturing_ptsz(given: Handle, status: Ptr<u32>) |d| {
        info(d, given, status, Ptr::NULL, Ptr::NULL).map(drop)
    };
    fn cuStreamGetCaptureInfo / cuStreamGetCaptureInfo_ptsz(
        given: Handle, status: Ptr<u32>, id: Ptr<u64>,
    ) |d| {
        info(d, given, status, id, Ptr::NULL).map(drop)
    };
    fn cuStreamGetCaptureInfo_v2 / cuStreamGetCaptureInfo_v2_ptsz(
        given: Handle, status: Ptr<u32>, id: Ptr<u64>, graph: Ptr<Handle>,
        after: Ptr<*const Handle>, count: Ptr<usize>,
    ) |d| {
        info(d, given, status, id, graph).map(|frontier| {
            after.offer(frontier.as_ptr());
            count.offer(frontier.len());
        })
    };
    fn cuStreamGetCaptureInfo_v3 / cuStreamGetCaptureInfo_v3_ptsz(
        given: Handle, status: Ptr<u32>, id: Ptr<u64>, graph: Ptr<Handle>,
        after: Ptr<*const Handle>, edges: Ptr<usize>, count: Ptr<usize>,
    ) |d| {
        info(d, given, status, id, graph).map(|frontier| {
            after.offer(frontier.as_ptr());
            edges.offer(0);
            count.offer(frontier.len());
        })
    };
    fn cuThreadExchangeStreamCaptureMode(mode: Ptr<u32>) |d| {
        mode.put(std::mem::replace(&mut d.thread().capture_mode, Mode::new(mode.get()?)?) as u32)
    };
}
