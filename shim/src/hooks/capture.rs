//! Counting graph captures. While there is one, the shim records no event behind a whole context.

use crate::arg::Call;
use crate::driver::types::{Handle, per_thread};
use crate::driver::{Code, OK};
use crate::session::Session;

fn count_out(session: &Session, ended: usize) {
    if ended > 0 {
        let mut captures = session.turns.captures.write();
        *captures = captures.saturating_sub(ended as u32);
    }
}

pub fn begin(session: &Session, stream: Handle, call: impl Call) -> Code {
    let (cuda, named) = (session.cuda, per_thread(stream));
    let home = cuda.runs(named).then(|| cuda.stream_home(named)).flatten();
    let code = session.begin_capture(&call);
    if code == OK {
        session.turns.origins.add(stream, home);
    } else {
        count_out(session, 1);
    }
    code
}

pub fn end(session: &Session, stream: Handle, call: impl Call) -> Code {
    const STREAM_CAPTURE_INVALIDATED: Code = 901;
    const STREAM_CAPTURE_UNJOINED: Code = 904;
    const STREAM_CAPTURE_WRONG_THREAD: Code = 908;
    let code = call();
    let has_ended = match code {
        OK | STREAM_CAPTURE_INVALIDATED | STREAM_CAPTURE_UNJOINED => true,
        // The header leaves open whether the capture goes on.
        STREAM_CAPTURE_WRONG_THREAD => session.cuda.runs(stream),
        _ => false,
    };
    if has_ended && session.turns.origins.take(stream).is_some() {
        count_out(session, 1);
    }
    code
}

/// The stream's origin is taken out first, since the driver may reuse the handle at once.
pub fn destroy_stream(session: &Session, stream: Handle, call: impl Call) -> Code {
    let origin = session.turns.origins.take(stream);
    let code = call();
    if code == OK {
        count_out(session, origin.iter().count());
    } else {
        session.turns.origins.0.lock().extend(origin);
    }
    code
}

/// Forgets the captures in those contexts of a device that have `gone`.
pub fn purge(session: &Session, ordinal: i32, gone: &dyn Fn(Handle) -> bool) {
    let has_gone = |(context, device)| device == ordinal && gone(context);
    let ended = (session.turns.origins.0.lock())
        .extract_if(.., |origin| origin.home.is_some_and(has_gone))
        .count();
    count_out(session, ended);
}
