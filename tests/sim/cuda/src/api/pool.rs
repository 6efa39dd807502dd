//! Stream-ordered allocation and pools.

use std::rc::Rc;

use super::ipc::{POSIX_DESCRIPTOR, export_descriptor, import_descriptor};
use super::vmm::{Access, read_access};
use crate::block::Block;
use crate::driver::{Location, Place};
use crate::entry::Call;
use crate::error::*;
use crate::pool::{Pool, PoolKey};
use crate::ptr::Ptr;
use crate::space::Origin;
use crate::table::Handle;

const PINNED: u32 = 1;
const MANAGED: u32 = 2;

/// A `CUmemPoolProps`.
#[repr(C)]
pub struct Properties {
    kind: u32,
    pub handle_types: u32,
    location: Location,
    windows: usize,
    max_size: u64,
    rest: [u64; 7],
}

impl Properties {
    pub fn on_device(device: usize) -> Self {
        let location = Place::Device(device).location();
        Self {
            kind: PINNED,
            handle_types: 0,
            location,
            windows: 0,
            max_size: 0,
            rest: [0; 7],
        }
    }

    pub fn key(&self, d: &Call) -> Result<PoolKey> {
        key(d, self.location, self.kind)
    }
}

fn key(d: &Call, location: Location, kind: u32) -> Result<PoolKey> {
    let place = d.place(location)?;
    valid(kind == MANAGED || kind == PINNED && place != Place::Nowhere)?;
    Ok(PoolKey {
        place,
        managed: kind == MANAGED,
    })
}

fn device_key(d: &Call, ordinal: i32) -> Result<PoolKey> {
    Ok(PoolKey {
        place: Place::Device(d.device(ordinal)?),
        managed: false,
    })
}

fn create(d: &mut Call, properties: &Properties) -> Result<Handle> {
    let (
        key,
        Properties {
            handle_types,
            max_size,
            windows,
            ..
        },
    ) = (properties.key(d)?, properties);
    valid(*windows == 0 && (*handle_types == 0 || !key.managed && key.place != Place::Host))?;
    valid(*max_size == 0 || !key.managed)?;
    require(*handle_types <= POSIX_DESCRIPTOR, NOT_SUPPORTED)?;
    let mut pool = Pool::new(key);
    (pool.handle_types, pool.max_size) = (*handle_types, *max_size);
    Ok(d.pools.add(pool))
}

fn set_current(d: &mut Call, key: PoolKey, handle: Handle) -> Result {
    let pool = d.pool(handle)?;
    valid(pool.key == key && !pool.imported)?;
    d.current_pools.insert(key, handle);
    Ok(())
}

/// `pool` is `None` for the current one of the stream's device.
fn allocate(d: &mut Call, size: u64, pool: Option<Handle>, given: Handle) -> Result<u64> {
    let stream = d.stream(given)?;
    let device = d.stream_device(stream)?;
    let key = device_key(d, device as i32)?;
    let handle = pool.unwrap_or_else(|| d.current_pool(key));
    let pool = d.pool(handle)?;
    valid(!pool.imported)?;
    let (key, capture) = (pool.key, d.capture_of(stream)?);
    if size == 0 {
        return Ok(0);
    }
    let Some(capture) = capture else {
        d.unsafe_during_capture()?;
        return d.take_from_pool(handle, size, device);
    };
    let device = key
        .place
        .device()
        .filter(|_| !key.managed)
        .ok_or(NOT_SUPPORTED)?;
    let (address, op) = d.plan_allocation(device, size)?;
    d.capture(capture, stream, op)?;
    Ok(address)
}

fn free(d: &mut Call, address: u64, given: Handle) -> Result {
    let stream = d.stream(given)?;
    if address == 0 {
        return Ok(());
    }
    if let Some(capture) = d.capture_of(stream)? {
        return d
            .plan_free(address)
            .and_then(|op| d.capture(capture, stream, op));
    }
    let origin = &d.space.find(address)?.1.origin;
    valid(matches!(
        origin,
        Origin::Heap(_) | Origin::Pool(..) | Origin::PoolImport(_) | Origin::Graph
    ))?;
    d.unsafe_during_capture()?;
    let done = d.ready_at(stream)?;
    d.free(address, Some(done))
}

/// What stands for an exportable pool in other processes, and where the pool is.
pub fn token(d: &mut Call, handle: Handle) -> Result<(Rc<Block>, Place)> {
    let pool = d.pool(handle)?;
    valid(pool.handle_types == POSIX_DESCRIPTOR && !pool.imported)?;
    Ok((
        pool.token
            .get_or_insert_with(|| Block::sparse(0, None))
            .clone(),
        pool.key.place,
    ))
}

api! {
    fn cuMemAllocAsync / cuMemAllocAsync_ptsz(out: Ptr<u64>, size: u64, stream: Handle) |d| {
        out.fill(|| allocate(d, size, None, stream))
    };
    fn cuMemAllocFromPoolAsync / cuMemAllocFromPoolAsync_ptsz(
        out: Ptr<u64>, size: u64, pool: Handle, stream: Handle,
    ) |d| {
        out.fill(|| allocate(d, size, Some(pool), stream))
    };
    fn cuMemFreeAsync / cuMemFreeAsync_ptsz(address: u64, stream: Handle) |d| {
        free(d, address, stream)
    };

    fn cuMemPoolCreate(out: Ptr<Handle>, properties: Ptr<Properties>) |d| {
        out.fill(|| create(d, &properties.get()?))
    };
    fn cuMemPoolDestroy(handle: Handle) |d| {
        valid(!d.default_pools.values().any(|default| *default == handle))?;
        d.pool(handle)?.destroyed = true;
        d.current_pools.retain(|_, current| *current != handle);
        d.collect_pool(handle)
    };
    fn cuMemPoolTrimTo(handle: Handle, keep: u64) |d| {
        d.unsafe_during_capture()?;
        d.pool(handle).map(|pool| pool.trim(keep))
    };

    fn cuDeviceGetDefaultMemPool(out: Ptr<Handle>, device: i32) |d| {
        out.put(device_key(d, device).map(|key| d.default_pool(key))?)
    };
    fn cuDeviceGetMemPool(out: Ptr<Handle>, device: i32) |d| {
        out.put(device_key(d, device).map(|key| d.current_pool(key))?)
    };
    fn cuDeviceSetMemPool(device: i32, pool: Handle) |d| {
        device_key(d, device).and_then(|key| set_current(d, key, pool))
    };
    fn cuMemGetDefaultMemPool(out: Ptr<Handle>, location: Ptr<Location>, kind: u32) |d| {
        out.put(key(d, location.get()?, kind).map(|key| d.default_pool(key))?)
    };
    fn cuMemGetMemPool(out: Ptr<Handle>, location: Ptr<Location>, kind: u32) |d| {
        out.put(key(d, location.get()?, kind).map(|key| d.current_pool(key))?)
    };
    fn cuMemSetMemPool(location: Ptr<Location>, kind: u32, pool: Handle) |d| {
        key(d, location.get()?, kind).and_then(|key| set_current(d, key, pool))
    };

    // By `CUmemPool_attribute`. Those from 9 on came with CUDA 13.2.
    fn cuMemPoolGetAttribute(handle: Handle, which: u32, out: Ptr<u64>) |d| {
        valid(which < 9 || d.process.machine.setting(gpusim::Setting::DriverVersion) >= 13020)?;
        let (pool, small) = (d.pool(handle)?, out.cast::<i32>());
        match which {
            1..=3 => small.put(pool.reuse[which as usize - 1]),
            4 => out.put(pool.threshold),
            5 => out.put(pool.reserved),
            6 => out.put(pool.reserved_high),
            7 => out.put(pool.used),
            8 => out.put(pool.used_high),
            9 => small.put(if pool.key.managed { MANAGED } else { PINNED } as i32),
            10 => small.put(if pool.imported { 0 } else { pool.handle_types as i32 }),
            11 => small.put(pool.key.place.location().id),
            12 => small.put(pool.key.place.location().kind as i32),
            13 => out.put(pool.max_size),
            14 => small.put(0),
            _ => Err(INVALID_VALUE),
        }
    };
    fn cuMemPoolSetAttribute(handle: Handle, which: u32, value: Ptr<u64>) |d| {
        let pool = d.pool(handle)?;
        match which {
            1..=3 => pool.reuse[which as usize - 1] = value.cast().get()?,
            4 => pool.threshold = value.get()?,
            6 if value.get()? == 0 => pool.reserved_high = pool.reserved,
            8 if value.get()? == 0 => pool.used_high = pool.used,
            _ => return Err(INVALID_VALUE),
        }
        Ok(())
    };
    fn cuMemPoolSetAccess(handle: Handle, list: Ptr<Access>, count: usize) |d| {
        let granted = read_access(d, list, count)?;
        d.pool(handle).map(|pool| pool.access.extend(granted))
    };
    fn cuMemPoolGetAccess(out: Ptr<u32>, handle: Handle, location: Ptr<Location>) |d| {
        let place = d.place(location.get()?)?;
        out.put(d.pool(handle)?.access.get(&place).copied().unwrap_or(0))
    };

    fn cuMemPoolExportToShareableHandle(out: Ptr<i32>, handle: Handle, kind: u32, flags: u64) |d| {
        out.fill(|| {
            valid(kind == POSIX_DESCRIPTOR && flags == 0)?;
            let (token, place) = token(d, handle)?;
            export_descriptor(d, &token, place, true)
        })
    };
    fn cuMemPoolImportFromShareableHandle(
        out: Ptr<Handle>, descriptor: usize, kind: u32, flags: u64,
    ) |d| {
        out.fill(|| {
            valid(flags == 0)?;
            let (token, place) = import_descriptor(d, descriptor, kind, true)?;
            let mut pool = Pool::new(PoolKey {
                place,
                managed: false,
            });
            (pool.token, pool.imported) = (Some(token), true);
            Ok(d.pools.add(pool))
        })
    };
}
