//! Pointers from the caller.

use std::ffi::{CStr, c_char};

use crate::error::{INVALID_VALUE, Result, valid};

/// Null, or valid as `cuda.h` demands. Only arguments and their fields have this type.
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Ptr<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    /// An element of the caller's array.
    pub fn at(self, index: usize) -> Self {
        if self.is_null() {
            self
        } else {
            Self(self.0.wrapping_add(index))
        }
    }

    pub fn get(self) -> Result<T> {
        valid(!self.is_null())?;
        // SAFETY: not null, so valid by the caller's promise.
        Ok(unsafe { self.0.read_unaligned() })
    }

    pub fn list(self, count: usize) -> Result<Vec<T>> {
        (0..count).map(|index| self.at(index).get()).collect()
    }

    pub fn put(self, value: T) -> Result {
        self.fill(|| Ok(value))
    }

    /// For an output that the caller may leave out.
    pub fn offer(self, value: T) {
        let _ = self.put(value);
    }

    /// Makes the value only if there is somewhere to put it.
    pub fn fill(self, make: impl FnOnce() -> Result<T>) -> Result {
        valid(!self.is_null())?;
        let value = make()?;
        // SAFETY: not null, so valid by the caller's promise.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

impl Ptr<c_char> {
    pub fn text(&self) -> Result<&CStr> {
        // SAFETY: not null, so a C string by the caller's promise.
        (!self.is_null())
            .then(|| unsafe { CStr::from_ptr(self.0) })
            .ok_or(INVALID_VALUE)
    }

    /// Writes as much of `text` as fits, and a NUL.
    pub fn put_text(self, room: i32, text: &str) -> Result {
        valid(room > 0)?;
        let mut bytes = text.bytes().take(room as usize - 1).chain([0]).enumerate();
        bytes.try_for_each(|(index, byte)| self.at(index).put(byte as c_char))
    }
}

/// A size for a caller of the 32-bit functions.
pub fn narrow(size: u64) -> u32 {
    size.try_into().unwrap_or(u32::MAX)
}
