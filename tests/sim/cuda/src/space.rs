//! The process's unified address space.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::block::Block;
use crate::driver::{Driver, Place};
use crate::error::*;
use crate::heap::Class;
use crate::mark::Mark;
use crate::ranges::Ranges;
use crate::table::{Handle, new_handle};

/// Every pointer is a multiple of this.
pub const ALIGNMENT: u64 = 512;
const READ_WRITE: u32 = 3;
const TIB: u64 = 1 << 40;
/// Device addresses, where Linux puts nothing of the host's unless asked to.
pub const DEVICE_ADDRESSES: std::ops::Range<u64> = 16 * TIB..80 * TIB;

pub enum Origin {
    Heap(Class),
    /// With the offset that it has in the pool.
    Pool(Handle, u64),
    /// Imported from another process's pool.
    PoolImport(Handle),
    Graph,
    /// Of `cuMemCreate` memory, with the access that each place has.
    Mapping(Handle, BTreeMap<Place, u32>),
    /// Of a module or a library.
    Variable,
    /// With the number of times that it was opened.
    Ipc(u32),
    /// With the flags given.
    Pinned(u32),
    Registered(u32),
}

pub struct Allocation {
    pub size: u64,
    pub block: Rc<Block>,
    pub offset: u64,
    /// `None` for host memory.
    pub device: Option<usize>,
    /// 0 if it belongs to no context.
    pub context: Handle,
    pub managed: bool,
    /// `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`
    pub sync_memops: bool,
    pub id: u64,
    pub origin: Origin,
}

impl Allocation {
    /// The whole of a block, in no context.
    pub fn of(block: Rc<Block>, device: Option<usize>, origin: Origin) -> Self {
        let id = new_handle() >> 6 & 0xff_ffff_ffff;
        Self {
            size: block.size,
            block,
            offset: 0,
            device,
            context: 0,
            managed: false,
            sync_memops: false,
            id,
            origin,
        }
    }
}

// The bits of `Physical::usage`.
pub const TILE_POOL: u16 = 1;
pub const HW_DECOMPRESS: u16 = 2;

/// Memory from `cuMemCreate`. It goes when it has neither references nor mappings.
pub struct Physical {
    pub block: Rc<Block>,
    pub place: Place,
    pub handle_types: u32,
    pub usage: u16,
    pub is_rdma_capable: bool,
    pub references: u64,
    pub mappings: u64,
}

pub struct Space {
    pub allocations: BTreeMap<u64, Allocation>,
    pub reservations: BTreeMap<u64, u64>,
    /// Whole pages.
    pub wide: Ranges,
    /// Whole pages for the 32-bit functions.
    pub narrow: Ranges,
    /// For pools and imports.
    pub loose: Ranges,
    /// For graphs' allocations.
    pub graph: Ranges,
}

impl Space {
    pub fn new() -> Self {
        Self {
            allocations: BTreeMap::new(),
            reservations: BTreeMap::new(),
            wide: Ranges::new(DEVICE_ADDRESSES.start, 48 * TIB),
            narrow: Ranges::new(1 << 28, 1 << 32),
            loose: Ranges::new(48 * TIB, 52 * TIB),
            graph: Ranges::new(52 * TIB, DEVICE_ADDRESSES.end),
        }
    }

    /// The allocation that holds an address, and where it starts.
    pub fn find(&self, address: u64) -> Result<(u64, &Allocation)> {
        let found = self.allocations.range(..=address).next_back();
        let found = found.filter(|(start, allocation)| address - **start < allocation.size);
        found
            .map(|(start, allocation)| (*start, allocation))
            .ok_or(INVALID_VALUE)
    }

    pub fn is_vacant(&self, start: u64, end: u64) -> bool {
        self.allocations
            .range(..end)
            .next_back()
            .is_none_or(|(at, last)| at + last.size <= start)
    }

    /// Gives an allocation that the CPU cannot reach an address.
    pub fn place_loose(&mut self, allocation: Allocation) -> Result<u64> {
        let address = self
            .loose
            .take(allocation.size.next_multiple_of(ALIGNMENT))
            .ok_or(OUT_OF_MEMORY)?;
        self.allocations.insert(address, allocation);
        Ok(address)
    }
}

impl Driver {
    /// The `CUmemAccess_flags` that a context's kernels have on an allocation.
    pub fn access(&self, context: Handle, allocation: &Allocation) -> Result<u32> {
        let context = self.contexts.find(context)?;
        let is_near = allocation.device == Some(context.device);
        Ok(match &allocation.origin {
            Origin::Mapping(_, access) => access
                .get(&Place::Device(context.device))
                .copied()
                .unwrap_or(0),
            Origin::Heap(Class::Wide | Class::Narrow)
                if !is_near && !context.peers.contains(&allocation.context) =>
            {
                0
            }
            _ => READ_WRITE,
        })
    }

    /// Removes an allocation of any origin. A pool may not give the memory up before `busy_until`.
    pub fn free(&mut self, address: u64, busy_until: Option<Mark>) -> Result {
        let allocation = self
            .space
            .allocations
            .remove(&address)
            .ok_or(INVALID_VALUE)?;
        let size = allocation.size.next_multiple_of(ALIGNMENT);
        match allocation.origin {
            Origin::Heap(class) => self.return_to_heap(allocation.context, class, address, size)?,
            Origin::Pool(pool, offset) => {
                if DEVICE_ADDRESSES.contains(&address) {
                    self.space.loose.give(address, size);
                }
                self.return_to_pool(pool, offset, allocation.size, busy_until)?;
            }
            Origin::PoolImport(_) | Origin::Ipc(_) => self.space.loose.give(address, size),
            Origin::Graph => {
                self.devices[allocation.device.ok_or(UNKNOWN)?]
                    .graph_memory
                    .live -= size
            }
            Origin::Mapping(handle, _) => self.unmapped(handle),
            Origin::Variable if !allocation.managed => self.space.loose.give(address, size),
            Origin::Variable | Origin::Pinned(_) | Origin::Registered(_) => {}
        }
        Ok(())
    }

    pub fn free_all_of(&mut self, context: Handle) {
        let owned = self
            .space
            .allocations
            .iter()
            .filter(|(_, it)| it.context == context);
        for address in owned.map(|(address, _)| *address).collect::<Vec<_>>() {
            let _ = self.free(address, None);
        }
        let arrays = self
            .arrays
            .values_mut()
            .filter(|array| array.context == context);
        let tiles: Vec<_> = arrays
            .flat_map(|array| std::mem::take(&mut array.tiles).into_values())
            .collect();
        tiles.into_iter().for_each(|handle| self.unmapped(handle));
    }

    pub fn unmapped(&mut self, handle: Handle) {
        if let Ok(physical) = self.physical.edit(handle) {
            physical.mappings -= 1;
            self.collect(handle);
        }
    }

    pub fn collect(&mut self, handle: Handle) {
        if self
            .physical
            .get(&handle)
            .is_some_and(|it| it.references + it.mappings == 0)
        {
            let _ = self.physical.recycle(handle);
        }
    }
}
