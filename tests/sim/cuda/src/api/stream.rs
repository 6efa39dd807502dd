//! Streams, events and host callbacks.

use crate::entry::Call;
use crate::error::*;
use crate::ptr::Ptr;
use crate::stream::{Event, GREATEST_PRIORITY, Stream, now};
use crate::table::Handle;

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

fn create(d: &mut Call, flags: u32, priority: i32) -> Result<Handle> {
    let (context, priority) = (d.current()?, priority.clamp(GREATEST_PRIORITY, 0));
    valid(flags <= 1)?;
    Ok(d.streams.add(Stream {
        context,
        non_blocking: flags == 1,
        priority,
        ..Stream::default()
    }))
}

fn stream(d: &mut Call, given: Handle) -> Result<&Stream> {
    let handle = d.stream(given)?;
    d.streams.find(handle)
}

/// The context of a stream that the host may wait for, and when the stream's work ends.
fn stream_end(d: &mut Call, given: Handle) -> Result<(Handle, u64)> {
    let stream = d.stream(given)?;
    d.refuse_if_captured(stream)?;
    d.unsafe_during_capture()?;
    Ok((d.streams.find(stream)?.context, d.ready_at(stream)?))
}

fn event_end(d: &mut Call, handle: Handle) -> Result<(Handle, u64)> {
    let event = d.events.find(handle)?;
    let (context, end) = (event.context, event.done_at.unwrap_or(0));
    if let Some((capture, _)) = event.captured {
        return d
            .invalidate(CAPTURED_EVENT, |handle, _| handle == capture)
            .and(Err(CAPTURED_EVENT));
    }
    d.unsafe_during_capture()?;
    Ok((context, end))
}

fn query(d: &mut Call, (context, end): (Handle, u64)) -> Result {
    d.context(context)?;
    require(end <= now(), NOT_READY)?;
    d.confirm_frees();
    Ok(())
}

fn record(d: &mut Call, event: Handle, given: Handle) -> Result {
    let stream = d.stream(given)?;
    let owner = |context| d.contexts.find(context).map(|context| context.owner);
    require(
        owner(d.events.find(event)?.context)? == owner(d.streams.find(stream)?.context)?,
        INVALID_HANDLE,
    )?;
    let capture = d.capture_of(stream)?;
    let (time, frontier) = (
        d.ready_at(stream)?,
        d.streams.find(stream)?.frontier.clone(),
    );
    let event = d.events.edit(event)?;
    event.done_at = Some(time);
    event.captured = capture.map(|capture| (capture, frontier));
    Ok(())
}

fn wait_event(d: &mut Call, given: Handle, event: Handle) -> Result {
    let stream = d.stream(given)?;
    let Event {
        done_at, captured, ..
    } = d.events.find(event)?;
    let (done_at, captured) = (*done_at, captured.clone());
    match (d.capture_of(stream)?, captured) {
        (None, None) => d.occupy_until(stream, done_at.unwrap_or(0)),
        (Some(own), None) => d.invalidate(STREAM_CAPTURE_ISOLATION, |it, _| {
            it == own && done_at.is_some()
        }),
        (Some(own), Some((other, _))) if own != other => {
            d.invalidate(STREAM_CAPTURE_MERGE, |it, _| it == own || it == other)
        }
        (_, Some((capture, frontier))) => {
            valid(d.captures.contains_key(&capture))?;
            let legacy = d.streams.find(stream)?.legacy;
            d.invalidate(STREAM_CAPTURE_IMPLICIT, |it, _| legacy && it == capture)?;
            let stream = d.streams.edit(stream)?;
            stream.capture = Some(capture);
            stream.frontier.extend(frontier);
            stream.frontier.sort_unstable();
            stream.frontier.dedup();
            Ok(())
        }
    }
}

/// The calling thread waits for the stream and runs the callback itself.
fn call_back(d: &mut Call, given: Handle, callback: impl FnOnce()) -> Result {
    let stream = d.stream(given)?;
    d.refuse_if_captured(stream)?;
    let end = d.ready_at(stream)?;
    d.wait_until(end);
    d.unlocked(callback);
    Ok(())
}

api! {
    fn cuStreamCreate(out: Ptr<Handle>, flags: u32) |d| out.fill(|| create(d, flags, 0));
    fn cuStreamCreateWithPriority(out: Ptr<Handle>, flags: u32, priority: i32) |d| {
        out.fill(|| create(d, flags, priority))
    };
    fn cuStreamDestroy / cuStreamDestroy_v2(handle: Handle) |d| {
        d.streams.take(handle)?;
        let begun = d
            .captures
            .iter()
            .find(|(_, capture)| capture.origin == handle)
            .map(|(it, _)| *it);
        begun.map_or(Ok(()), |capture| d.abandon_capture(capture))
    };
    fn cuStreamGetFlags / cuStreamGetFlags_ptsz(given: Handle, out: Ptr<u32>) |d| {
        out.put(stream(d, given)?.non_blocking.into())
    };
    fn cuStreamGetPriority / cuStreamGetPriority_ptsz(given: Handle, out: Ptr<i32>) |d| {
        out.put(stream(d, given)?.priority)
    };
    fn cuStreamGetCtx / cuStreamGetCtx_ptsz(given: Handle, out: Ptr<Handle>) |d| {
        out.put(stream(d, given)?.context)
    };
    fn cuStreamGetId / cuStreamGetId_ptsz(given: Handle, out: Ptr<u64>) |d| {
        out.put(d.stream(given)?)
    };
    fn cuStreamGetDevice / cuStreamGetDevice_ptsz(given: Handle, out: Ptr<i32>) |d| {
        let stream = d.stream(given)?;
        out.put(d.stream_device(stream)? as i32)
    };
    fn cuStreamQuery / cuStreamQuery_ptsz(given: Handle) |d| {
        stream_end(d, given).and_then(|end| query(d, end))
    };
    fn cuStreamSynchronize / cuStreamSynchronize_ptsz(given: Handle) |d| {
        stream_end(d, given).and_then(|(context, end)| d.synchronize(context, end))
    };
    fn cuStreamWaitEvent / cuStreamWaitEvent_ptsz(given: Handle, event: Handle, flags: u32) |d| {
        valid(flags <= 1).and_then(|()| wait_event(d, given, event))
    };
    fn cuStreamAttachMemAsync / cuStreamAttachMemAsync_ptsz(
        given: Handle, address: u64, _size: u64, flags: u32,
    ) |d| {
        d.stream(given)?;
        valid(d.space.find(address)?.1.managed && [1, 2, 4].contains(&flags))
    };
    fn cuLaunchHostFunc / cuLaunchHostFunc_ptsz(
        given: Handle, function: Option<extern "C" fn(usize)>, data: usize,
    ) |d| {
        let function = function.ok_or(INVALID_VALUE)?;
        call_back(d, given, || function(data))
    };
    fn cuLaunchHostFunc_v2 / cuLaunchHostFunc_v2_ptsz(
        given: Handle, function: Option<extern "C" fn(usize)>, data: usize,
    ) |d| {
        let function = function.ok_or(INVALID_VALUE)?;
        call_back(d, given, || function(data))
    };
    fn cuStreamAddCallback / cuStreamAddCallback_ptsz(
        given: Handle, function: Option<extern "C" fn(Handle, u32, usize)>, data: usize, flags: u32,
    ) |d| {
        let function = function.filter(|_| flags == 0).ok_or(INVALID_VALUE)?;
        call_back(d, given, || function(given, 0, data))
    };

    fn cuEventCreate(out: Ptr<Handle>, flags: u32) |d| out.fill(|| {
        let context = d.current()?;
        valid(flags < 8 && flags & (INTERPROCESS | DISABLE_TIMING) != INTERPROCESS)?;
        Ok(d.events.add(Event { context, flags, ..Event::default() }))
    });
    fn cuEventDestroy / cuEventDestroy_v2(event: Handle) |d| d.events.take(event).map(drop);
    fn cuEventRecord / cuEventRecord_ptsz(event: Handle, given: Handle) |d| record(d, event, given);
    fn cuEventRecordWithFlags / cuEventRecordWithFlags_ptsz(
        event: Handle, given: Handle, flags: u32,
    ) |d| {
        valid(flags <= 1).and_then(|()| record(d, event, given))
    };
    fn cuEventQuery(event: Handle) |d| event_end(d, event).and_then(|end| query(d, end));
    fn cuEventSynchronize(event: Handle) |d| {
        event_end(d, event).and_then(|(context, end)| d.synchronize(context, end))
    };
    fn cuEventElapsedTime / cuEventElapsedTime_v2(out: Ptr<f32>, start: Handle, end: Handle) |d| {
        let time = |handle| {
            let event = d.events.find(handle)?;
            require(event.captured.is_none(), CAPTURED_EVENT)?;
            let time = event
                .done_at
                .filter(|_| event.flags & DISABLE_TIMING == 0)
                .ok_or(INVALID_HANDLE)?;
            require(time <= now(), NOT_READY).map(|()| time as i64)
        };
        out.put((time(end)? - time(start)?) as f32 / 1e6)
    };
}
