//! Record locks, by which the kernel reports that a holder has gone. Nobody ever waits for one.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use libc::c_int;

fn fcntl(file: &File, command: c_int, kind: c_int, byte: u64) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        // Neighbouring locks of one process would merge.
        l_start: (byte * 2) as _,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the commands used here take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Holds a byte until this process dies, execs or closes the file. Forked children do not hold it.
pub fn hold(file: &File, byte: u64) -> io::Result<()> {
    fcntl(file, libc::F_SETLK, libc::F_RDLCK, byte).map(drop)
}

pub fn let_go(file: &File, byte: u64) {
    // It fails only if the program closed the file, which has let go already.
    let _ = fcntl(file, libc::F_SETLK, libc::F_UNLCK, byte);
}

/// Holds a byte for as long as any copy of this descriptor is open, in any process.
pub fn hold_by_descriptor(file: &File, byte: u64) -> io::Result<()> {
    fcntl(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte).map(drop)
}

/// The pid of a holder in the caller's namespace (0 if it has none there), the caller included.
/// When in doubt the byte counts as held.
pub fn holder(file: &File, byte: u64) -> Option<u32> {
    match fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte) {
        Ok(lock) if c_int::from(lock.l_type) == libc::F_UNLCK => None,
        Ok(lock) => Some(lock.l_pid.try_into().unwrap_or(0)),
        Err(_) => Some(0),
    }
}
