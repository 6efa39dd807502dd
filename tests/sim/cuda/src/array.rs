//! Arrays: which shapes exist, and what they take.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpusim::Kind;

use crate::block::{Block, Charge, PAGE};
use crate::driver::Driver;
use crate::error::*;
use crate::table::Handle;
use crate::transfer::{Memory, Region};

const LAYERED: u32 = 0x01;
const CUBEMAP: u32 = 0x04;
const GATHER: u32 = 0x08;
pub const SPARSE: u32 = 0x40;
pub const DEFERRED_MAPPING: u32 = 0x80;

pub const MAX_1D: u64 = 131_072;
pub const MAX_2D: [u64; 2] = [131_072, 65_536];
pub const MAX_3D: u64 = 16_384;
/// For layered, cubemap, gather and mipmapped arrays.
pub const MAX_SIDE: u64 = 32_768;
pub const MAX_LAYERS: u64 = 2048;
pub const TILE: u64 = 64 << 10;

/// A `CUDA_ARRAY3D_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shape {
    pub width: u64,
    pub height: u64,
    pub depth: u64,
    pub format: u32,
    pub channels: u32,
    pub flags: u32,
}

pub struct Array {
    pub context: Handle,
    pub shape: Shape,
    /// Unpadded rows.
    pub block: Rc<Block>,
    /// The mipmapped array that it is a level of, or 0.
    pub mipmap: Handle,
    /// The `cuMemCreate` memory mapped into it, by the subresource that the caller named.
    pub tiles: BTreeMap<(u32, [u64; 4]), Handle>,
    _cost: Option<Charge>,
}

pub struct Mipmap {
    pub context: Handle,
    pub levels: Vec<Handle>,
}

impl Shape {
    /// Bits in an element. Block-compressed formats have less than a byte a channel.
    pub fn bits(&self) -> Result<u64> {
        let channels = u64::from(self.channels);
        let (bits, needed) = match self.format {
            0x01 | 0x08 => (8 * channels, channels),
            0x02 | 0x09 | 0x10 => (16 * channels, channels),
            0x03 | 0x0a | 0x20 => (32 * channels, channels),
            0x50 => (32, 4),
            format @ 0xc0..=0xcb => {
                let count = 1 << ((format - 0xc0) % 3);
                ((8 << ((format - 0xc0) / 3 % 2)) * count, count)
            }
            0x91 | 0x92 => (4, 4),
            0x93..=0x96 | 0x9d | 0x9e => (8, 4),
            0x97 | 0x98 => (4, 1),
            0x99 | 0x9a => (8, 2),
            0x9b | 0x9c => return valid(channels == 3).map(|()| 8),
            _ => return Err(INVALID_VALUE),
        };
        valid(channels == needed && [1, 2, 4].contains(&channels))?;
        Ok(bits)
    }

    fn check(&self, mipmapped: bool) -> Result {
        let Self {
            width,
            height,
            depth,
            flags,
            ..
        } = *self;
        self.bits()?;
        let flat = width.max(height) <= MAX_SIDE;
        let fits = match (flags & (LAYERED | CUBEMAP), height, depth) {
            (0, 0, 0) if !mipmapped => width <= MAX_1D,
            (0, _, 0) if mipmapped || flags & GATHER != 0 => flat,
            (0, _, 0) => width <= MAX_2D[0] && height <= MAX_2D[1],
            (0, 1.., _) => width.max(height).max(depth) <= MAX_3D,
            (LAYERED, _, 1..=MAX_LAYERS) => flat,
            (CUBEMAP, _, 6) => flat && width == height,
            (5, _, 1..=MAX_LAYERS) => flat && width == height && depth % 6 == 0,
            _ => false,
        };
        valid(fits && width > 0 && flags < 0x200)?;
        valid(flags & GATHER == 0 || height > 0 && depth == 0)?;
        valid(flags & SPARSE == 0 || height > 0 && flags & DEFERRED_MAPPING == 0)
    }

    pub fn row_bytes(&self) -> Result<u64> {
        Ok((self.width * self.bits()?).div_ceil(8))
    }

    /// Rows are padded to 512 bytes, and slices to 8 rows.
    pub fn padded(&self) -> Result<u64> {
        let rows = self.height.next_multiple_of(8).max(1);
        Ok(self.row_bytes()?.next_multiple_of(512) * rows * self.depth.max(1))
    }

    fn has_layers(&self) -> bool {
        self.flags & (LAYERED | CUBEMAP) != 0
    }

    fn level(&self, level: u32) -> Self {
        let shrink = |side: u64| (side >> level).max(side.min(1));
        let depth = if self.has_layers() {
            self.depth
        } else {
            shrink(self.depth)
        };
        Self {
            width: shrink(self.width),
            height: shrink(self.height),
            depth,
            ..*self
        }
    }
}

impl Driver {
    /// Makes an array's levels, of which the first carries the cost of all. `None` is no mipmap.
    pub fn create_levels(&mut self, shape: Shape, levels: Option<u32>) -> Result<Vec<Handle>> {
        let context = self.current_context()?;
        let (context, device) = (context.owner, context.device);
        shape.check(levels.is_some())?;
        self.unsafe_during_capture()?;
        let longest =
            shape
                .width
                .max(shape.height)
                .max(if shape.has_layers() { 0 } else { shape.depth });
        let count = levels.unwrap_or(1).clamp(1, 1 + longest.ilog2());
        let shapes: Vec<_> = (0..count).map(|level| shape.level(level)).collect();
        let size: u64 = shapes.iter().map(Shape::padded).sum::<Result<_>>()?;
        let size = if shape.flags & (SPARSE | DEFERRED_MAPPING) == 0 {
            size
        } else {
            0
        };
        let mut cost = Some(self.charge(device, Kind::Array, size.next_multiple_of(PAGE))?);
        let add = |shape: Shape| {
            let block = Block::sparse(
                shape.row_bytes()? * shape.height.max(1) * shape.depth.max(1),
                None,
            );
            Ok(self.arrays.add(Array {
                context,
                shape,
                block,
                mipmap: 0,
                tiles: BTreeMap::new(),
                _cost: cost.take(),
            }))
        };
        shapes.into_iter().map(add).collect()
    }

    pub fn destroy_array(&mut self, handle: Handle) -> Result {
        let array = self.arrays.recycle(handle)?;
        array
            .tiles
            .into_values()
            .for_each(|memory| self.unmapped(memory));
        Ok(())
    }

    /// An array from a byte, row and slice on.
    pub fn array_region(&self, handle: Handle, [x, y, z]: [u64; 3]) -> Result<Region> {
        let Array { shape, block, .. } = self.arrays.find(handle)?;
        let (row_pitch, rows) = (shape.row_bytes()?, shape.height.max(1));
        valid(x < block.size && y < rows && z < shape.depth.max(1))?;
        let offset = x + (y + z * rows) * row_pitch;
        Ok(Region {
            memory: Memory::Array(block.clone()),
            offset,
            row_pitch,
            slice_pitch: row_pitch * rows,
        })
    }
}
