//! User objects.

use std::rc::Rc;

use crate::error::*;
use crate::ptr::Ptr;
use crate::table::{Handle, new_handle};
use crate::user_object::UserObject;

const MOVE: u32 = 1;

api! {
    fn cuUserObjectCreate(
        out: Ptr<Handle>, data: usize, destroy: Option<extern "C" fn(usize)>, count: u32,
        flags: u32,
    ) |d| {
        out.fill(|| {
            let destroy = destroy
                .filter(|_| count > 0 && flags == 1)
                .ok_or(INVALID_VALUE)?;
            let handle = new_handle();
            d.user_objects
                .add(handle, Rc::new(UserObject { data, destroy }), count);
            Ok(handle)
        })
    };
    fn cuUserObjectRetain(handle: Handle, count: u32) |d| {
        d.user_objects.object(handle).map(|object| d.user_objects.add(handle, object, count))
    };
    fn cuUserObjectRelease(handle: Handle, count: u32) |d| d.user_objects.release(handle, count);
    fn cuGraphRetainUserObject(graph: Handle, handle: Handle, count: u32, flags: u32) |d| {
        let own = &d.graphs.find(graph)?.user_objects;
        let object = d.user_objects.object(handle).or_else(|_| own.object(handle))?;
        valid(count > 0 && flags <= MOVE)?;
        if flags == MOVE {
            d.user_objects.release(handle, count)?;
        }
        d.graphs.edit(graph)?.user_objects.add(handle, object, count);
        Ok(())
    };
    fn cuGraphReleaseUserObject(graph: Handle, handle: Handle, count: u32) |d| {
        d.graphs.edit(graph)?.user_objects.release(handle, count)
    };
}
