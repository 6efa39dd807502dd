//! A driver that calls public functions, through the global scope, from inside its own start-up.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};

use crate::{Machine, Setting};

/// With the option `reentrant_init`, calls whatever the global scope has under some CUDA and NVML
/// names, among them `init`, the function that is running. The results do not matter.
pub fn reenter(machine: &Machine, init: &CStr) {
    thread_local!(static INSIDE: Cell<bool> = const { Cell::new(false) });
    if machine.setting(Setting::ReentrantInit) == 0 || INSIDE.replace(true) {
        return;
    }
    let mut scratch = [0_usize; 8];
    let out = scratch.as_mut_ptr() as usize;
    let lookup = [c"cuMemAlloc".as_ptr() as usize, out, 12000, 0, 0];
    call(c"cuDriverGetVersion", &[out]);
    call(c"cuGetProcAddress_v2", &lookup);
    if init == c"cuInit" {
        call(init, &[0]);
    }
    call(c"cuDeviceGetCount", &[out]);
    call(c"cuDeviceTotalMem_v2", &[out, 0]);
    call(c"cuMemGetInfo_v2", &[out, out]);
    if call(c"nvmlInit_v2", &[]) == Some(0) {
        call(c"nvmlDeviceGetCount_v2", &[out]);
        if call(c"nvmlDeviceGetHandleByIndex_v2", &[0, out]) == Some(0) {
            // SAFETY: `out` is the address of `scratch`, where the call left a handle.
            call(
                c"nvmlDeviceGetMemoryInfo",
                &[unsafe { *(out as *const usize) }, out],
            );
        }
        call(c"nvmlShutdown", &[]);
    }
    INSIDE.set(false);
}

fn call(name: &CStr, given: &[usize]) -> Option<c_int> {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> c_int;
    let [a, b, c, d, e] = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: each function named above takes at most five integers or pointers, which travel in
    // registers, so that it ignores the surplus; every pointer has room for what is written.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        std::mem::transmute::<*mut c_void, Option<Function>>(address).map(|f| f(a, b, c, d, e))
    }
}
