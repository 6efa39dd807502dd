//! Objects behind opaque handles.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Error, Result};

/// Looks like a pointer, and points at nothing.
pub type Handle = u64;

pub fn new_handle() -> Handle {
    static NEXT: AtomicU64 = AtomicU64::new(0x6000_0000_0000);
    NEXT.fetch_add(64, Ordering::Relaxed)
}

pub struct Table<T> {
    items: BTreeMap<Handle, T>,
    /// What an unknown handle gives.
    unknown: Error,
    spare: Vec<Handle>,
}

impl<T> Table<T> {
    pub fn new(unknown: Error) -> Self {
        Self {
            items: BTreeMap::new(),
            unknown,
            spare: Vec::new(),
        }
    }

    pub fn add(&mut self, item: T) -> Handle {
        let handle = self.spare.pop().unwrap_or_else(new_handle);
        self.items.insert(handle, item);
        handle
    }

    pub fn find(&self, handle: Handle) -> Result<&T> {
        self.items.get(&handle).ok_or(self.unknown)
    }

    pub fn edit(&mut self, handle: Handle) -> Result<&mut T> {
        self.items.get_mut(&handle).ok_or(self.unknown)
    }

    pub fn take(&mut self, handle: Handle) -> Result<T> {
        self.items.remove(&handle).ok_or(self.unknown)
    }

    /// Takes an item and gives its handle to the next one, as the real driver's `malloc` would.
    pub fn recycle(&mut self, handle: Handle) -> Result<T> {
        self.take(handle).inspect(|_| self.spare.push(handle))
    }
}

impl<T> Deref for Table<T> {
    type Target = BTreeMap<Handle, T>;

    fn deref(&self) -> &Self::Target {
        &self.items
    }
}

impl<T> DerefMut for Table<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.items
    }
}
