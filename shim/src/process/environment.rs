//! The process's environment variables.

use super::{Global, forever};
use gpushare_protocol::settings::Variables;
use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

static AT_LOAD: Global<Variables> = Global::new();

/// Notes the settings that the process starts with.
pub(super) fn note() {
    AT_LOAD.set(Some(forever(Variables::current())));
}

/// The settings now. One that is gone keeps the value that it had when the library loaded.
pub fn variables() -> Variables {
    let mut variables = AT_LOAD.get().cloned().unwrap_or_default();
    variables.0.extend(Variables::current().0);
    variables
}

type Entry = *mut c_char;

fn environ() -> &'static AtomicPtr<Entry> {
    unsafe extern "C" {
        static mut environ: *mut Entry;
    }
    // SAFETY: `environ` is an aligned pointer that lives as long as the process.
    unsafe { AtomicPtr::from_ptr(&raw mut environ) }
}

/// The entries of the environment as it is now.
fn entries() -> Vec<Entry> {
    let array = environ().load(SeqCst);
    // SAFETY: the array ends in null, and `take_while` reads no further.
    let all = (0..)
        .map(|index| unsafe { *array.add(index) })
        .take_while(|entry| !entry.is_null());
    if array.is_null() {
        Vec::new()
    } else {
        all.collect()
    }
}

/// Publishes a new array, and gives it. It is never freed: another thread may be walking it.
fn publish(entries: &[Entry]) -> *mut Entry {
    let array = [entries, &[std::ptr::null_mut()]]
        .concat()
        .leak()
        .as_mut_ptr();
    environ().store(array, SeqCst);
    array
}

/// Runs `work` with a variable set, and puts things back. Unlike `setenv`, which may free the
/// array that another thread's `getenv` is reading, this only ever swaps in whole arrays.
pub fn with_variable<T>(name: &str, value: &str, work: impl FnOnce() -> T) -> T {
    let prefix = format!("{name}=");
    let is_it = |e: &Entry| {
        // SAFETY: the entries of an environment are terminated.
        unsafe { CStr::from_ptr(*e) }
            .to_bytes()
            .starts_with(prefix.as_bytes())
    };
    let ours = CString::new(format!("{prefix}{value}"))
        .unwrap_or_default()
        .into_raw();
    let (theirs, mut during): (Vec<_>, Vec<_>) = entries().into_iter().partition(is_it);
    during.push(ours);
    let original = environ().load(SeqCst);
    let published = publish(&during);

    let result = work();

    let mut after = entries();
    // A `setenv` meanwhile has replaced the array, and may have freed the original.
    let is_restored = after == during
        && environ()
            .compare_exchange(published, original, SeqCst, SeqCst)
            .is_ok();
    if let Some(index) = after
        .iter()
        .position(|entry| *entry == ours)
        .filter(|_| !is_restored)
    {
        // Somebody has changed another variable meanwhile, which must stay changed.
        after.splice(index..=index, theirs);
        publish(&after);
    }
    result
}
