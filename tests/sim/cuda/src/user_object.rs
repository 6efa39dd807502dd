//! Resources of the program's whose life is tied to graphs.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::error::*;
use crate::table::Handle;

pub struct UserObject {
    pub data: usize,
    pub destroy: extern "C" fn(usize),
}

impl Drop for UserObject {
    /// On a thread of its own, as in the real driver, and so outside the lock.
    fn drop(&mut self) {
        let Self { data, destroy } = *self;
        std::thread::spawn(move || destroy(data));
    }
}

/// The references that one holder has: the program, a graph or an instance of one.
#[derive(Clone, Default)]
pub struct References(BTreeMap<Handle, (Rc<UserObject>, u64)>);

impl References {
    pub fn object(&self, handle: Handle) -> Result<Rc<UserObject>> {
        self.0
            .get(&handle)
            .map(|(object, _)| object.clone())
            .ok_or(INVALID_VALUE)
    }

    pub fn add(&mut self, handle: Handle, object: Rc<UserObject>, count: u32) {
        self.0.entry(handle).or_insert((object, 0)).1 += u64::from(count);
    }

    pub fn release(&mut self, handle: Handle, count: u32) -> Result {
        let (_, held) = self.0.get_mut(&handle).ok_or(INVALID_VALUE)?;
        *held = held.checked_sub(count.into()).ok_or(INVALID_VALUE)?;
        if *held == 0 {
            self.0.remove(&handle);
        }
        Ok(())
    }
}
