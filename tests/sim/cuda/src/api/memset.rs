//! Memsets.

use crate::error::*;
use crate::stream::Work;
use crate::table::Handle;
use crate::transfer::{Fill, Memory, Region};

/// `shape` is the pitch in bytes, the width in elements, and the height.
pub fn set<T: Into<u64>>(to: T, element: &[u8], shape: [T; 3]) -> Result<Work> {
    let (to, [row_pitch, width, height]) = (to.into(), shape.map(Into::into));
    let size = element.len() as u64;
    valid(to % size == 0 && row_pitch % size == 0)?;
    Ok(Work::Fill(Fill {
        to: Region {
            row_pitch,
            ..Memory::Device(to).into()
        },
        pattern: std::array::from_fn(|index| element[index % element.len()]),
        extent: [width.checked_mul(size).ok_or(INVALID_VALUE)?, height, 1],
    }))
}

api! {
    fn cuMemsetD8(to: u32, value: u8, count: u32) |d| {
        d.submit(0, set(to, &value.to_ne_bytes(), [0, count, 1])?)
    };
    fn cuMemsetD8_v2 / cuMemsetD8_v2_ptds(to: u64, value: u8, count: u64) |d| {
        d.submit(0, set(to, &value.to_ne_bytes(), [0, count, 1])?)
    };
    fn cuMemsetD8Async / cuMemsetD8Async_ptsz(to: u64, value: u8, count: u64, stream: Handle) |d| {
        d.submit(stream, set(to, &value.to_ne_bytes(), [0, count, 1])?)
    };
    fn cuMemsetD2D8(to: u32, pitch: u32, value: u8, width: u32, height: u32) |d| {
        d.submit(0, set(to, &value.to_ne_bytes(), [pitch, width, height])?)
    };
    fn cuMemsetD2D8_v2 / cuMemsetD2D8_v2_ptds(
        to: u64, pitch: u64, value: u8, width: u64, height: u64,
    ) |d| d.submit(0, set(to, &value.to_ne_bytes(), [pitch, width, height])?);
    fn cuMemsetD2D8Async / cuMemsetD2D8Async_ptsz(
        to: u64, pitch: u64, value: u8, width: u64, height: u64, stream: Handle,
    ) |d| d.submit(stream, set(to, &value.to_ne_bytes(), [pitch, width, height])?);

    fn cuMemsetD16(to: u32, value: u16, count: u32) |d| {
        d.submit(0, set(to, &value.to_ne_bytes(), [0, count, 1])?)
    };
    fn cuMemsetD16_v2 / cuMemsetD16_v2_ptds(to: u64, value: u16, count: u64) |d| {
        d.submit(0, set(to, &value.to_ne_bytes(), [0, count, 1])?)
    };
    fn cuMemsetD16Async / cuMemsetD16Async_ptsz(
        to: u64, value: u16, count: u64, stream: Handle,
    ) |d| {
        d.submit(stream, set(to, &value.to_ne_bytes(), [0, count, 1])?)
    };
    fn cuMemsetD2D16(to: u32, pitch: u32, value: u16, width: u32, height: u32) |d| {
        d.submit(0, set(to, &value.to_ne_bytes(), [pitch, width, height])?)
    };
    fn cuMemsetD2D16_v2 / cuMemsetD2D16_v2_ptds(
        to: u64, pitch: u64, value: u16, width: u64, height: u64,
    ) |d| d.submit(0, set(to, &value.to_ne_bytes(), [pitch, width, height])?);
    fn cuMemsetD2D16Async / cuMemsetD2D16Async_ptsz(
        to: u64, pitch: u64, value: u16, width: u64, height: u64, stream: Handle,
    ) |d| d.submit(stream, set(to, &value.to_ne_bytes(), [pitch, width, height])?);

    fn cuMemsetD32(to: u32, value: u32, count: u32) |d| {
        d.submit(0, set(to, &value.to_ne_bytes(), [0, count, 1])?)
    };
    fn cuMemsetD32_v2 / cuMemsetD32_v2_ptds(to: u64, value: u32, count: u64) |d| {
        d.submit(0, set(to, &value.to_ne_bytes(), [0, count, 1])?)
    };
    fn cuMemsetD32Async / cuMemsetD32Async_ptsz(
        to: u64, value: u32, count: u64, stream: Handle,
    ) |d| {
        d.submit(stream, set(to, &value.to_ne_bytes(), [0, count, 1])?)
    };
    fn cuMemsetD2D32(to: u32, pitch: u32, value: u32, width: u32, height: u32) |d| {
        d.submit(0, set(to, &value.to_ne_bytes(), [pitch, width, height])?)
    };
    fn cuMemsetD2D32_v2 / cuMemsetD2D32_v2_ptds(
        to: u64, pitch: u64, value: u32, width: u64, height: u64,
    ) |d| d.submit(0, set(to, &value.to_ne_bytes(), [pitch, width, height])?);
    fn cuMemsetD2D32Async / cuMemsetD2D32Async_ptsz(
        to: u64, pitch: u64, value: u32, width: u64, height: u64, stream: Handle,
    ) |d| d.submit(stream, set(to, &value.to_ne_bytes(), [pitch, width, height])?);
}
