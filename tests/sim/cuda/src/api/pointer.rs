//! Questions about addresses.

use crate::entry::Call;
use crate::error::*;
use crate::heap::Class;
use crate::ptr::{Ptr, narrow};
use crate::space::{Allocation, DEVICE_ADDRESSES, HW_DECOMPRESS, Origin};

const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const DEVICE_ORDINAL: u32 = 9;

/// By `CUpointer_attribute`.
fn attribute(d: &Call, which: u32, address: u64) -> Result<u64> {
    let (start, allocation) = d.space.find(address)?;
    let Allocation {
        size,
        device,
        context,
        managed,
        id,
        ref origin,
        ..
    } = *allocation;
    let reservation = || {
        d.space
            .reservations
            .range(..=address)
            .next_back()
            .map(|(at, size)| (*at, *size))
    };
    let range = reservation()
        .filter(|_| matches!(origin, Origin::Mapping(..)))
        .unwrap_or((start, size));
    let access = || d.access(d.top_context()?, allocation);
    Ok(match (which, origin) {
        (1, _) => context,
        (2, _) => 1 + u64::from(device.is_some()),
        (DEVICE_POINTER, _) => valid(access()? != 0).map(|()| address)?,
        (HOST_POINTER, _) => {
            valid((managed || device.is_none()) && !DEVICE_ADDRESSES.contains(&address))?;
            address
        }
        (7 | 20, _) => id,
        (8, _) => managed.into(),
        (DEVICE_ORDINAL, _) => device
            .or(d.contexts.get(&context).map(|it| it.device))
            .unwrap_or(0) as u64,
        (10, Origin::Heap(Class::Wide | Class::Narrow)) | (13, _) => 1,
        (SYNC_MEMOPS, _) => allocation.sync_memops.into(),
        (11, _) => range.0,
        (12, _) => range.1,
        (14, Origin::Mapping(handle, _)) => d.physical.find(*handle)?.handle_types.into(),
        (16, _) => access()?.into(),
        (17, Origin::Pool(pool, _) | Origin::PoolImport(pool)) => *pool,
        (18, _) => size,
        (19, _) => start,
        (15, Origin::Mapping(handle, _)) => d.physical.find(*handle)?.is_rdma_capable.into(),
        (21, Origin::Mapping(handle, _)) => {
            (d.physical.find(*handle)?.usage & HW_DECOMPRESS != 0).into()
        }
        (15 | 21, Origin::Heap(Class::Wide | Class::Narrow)) => {
            d.has_rdma_and_decompression().into()
        }
        (10 | 14 | 15 | 17 | 21, _) => 0,
        _ => return Err(INVALID_VALUE),
    })
}

fn put(out: Ptr<u64>, which: u32, value: u64) -> Result {
    match which {
        1 | 3 | 4 | 7 | 11 | 12 | 14 | 17..=20 => out.put(value),
        2 | 6 | 8..=10 | 13 | 15 | 16 | 21 => out.cast().put(value as u32),
        _ => Err(INVALID_VALUE),
    }
}

fn range(d: &mut Call, address: u64) -> Result<(u64, u64)> {
    d.current()?;
    d.space
        .find(address)
        .map(|(start, allocation)| (start, allocation.size))
        .map_err(|_| NOT_FOUND)
}

fn set_sync_memops(d: &mut Call, address: u64, is_on: bool) -> Result {
    let (start, _) = d.space.find(address)?;
    let allocation = d.space.allocations.get_mut(&start).ok_or(INVALID_VALUE)?;
    allocation.sync_memops = is_on;
    let context = match allocation.context {
        0 => d.top_context().unwrap_or(0),
        own => own,
    };
    let pending = d.contexts.get(&context).filter(|_| is_on);
    if let Some(end) = pending.map(|it| it.memops_end.clone()) {
        d.wait_until(&end);
    }
    Ok(())
}

api! {
    fn cuPointerGetAttribute(out: Ptr<u64>, which: u32, address: u64) |d| {
        put(out, which, attribute(d, which, address)?)
    };
    // Here an unknown address is no error.
    fn cuPointerGetAttributes(count: u32, which: Ptr<u32>, outs: Ptr<Ptr<u64>>, address: u64) |d| {
        valid(count > 0)?;
        which.list(count as usize)?.into_iter().enumerate().try_for_each(|(index, which)| {
            let nothing = if which == DEVICE_ORDINAL { -2_i64 as u64 } else { 0 };
            put(outs.at(index).get()?, which, attribute(d, which, address).unwrap_or(nothing))
        })
    };
    fn cuPointerSetAttribute(value: Ptr<u32>, which: u32, address: u64) |d| {
        valid(which == SYNC_MEMOPS)?;
        set_sync_memops(d, address, value.get()? != 0)
    };
    fn cuMemGetAddressRange(out_start: Ptr<u32>, out_size: Ptr<u32>, address: u32) |d| {
        let (start, size) = range(d, address.into())?;
        out_start.offer(narrow(start));
        out_size.offer(narrow(size));
        Ok(())
    };
    fn cuMemGetAddressRange_v2(out_start: Ptr<u64>, out_size: Ptr<u64>, address: u64) |d| {
        let (start, size) = range(d, address)?;
        out_start.offer(start);
        out_size.offer(size);
        Ok(())
    };
}
