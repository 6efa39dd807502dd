//! Who holds how much memory.

use gpusim::{Gpu, Listed, Machine, Setting};

use crate::{Device, Error, Ptr, Result};

const MEMORY_V2: u32 = 0x0200_0028;

#[repr(C)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
struct ProcessV1 {
    pid: u32,
    used: u64,
}

/// With the two MIG instance ids.
#[repr(C)]
struct ProcessV2(ProcessV1, [u32; 2]);

fn v1(line: Listed) -> ProcessV1 {
    ProcessV1 {
        pid: line.pid,
        used: line.used,
    }
}

fn v2(line: Listed) -> ProcessV2 {
    ProcessV2(v1(line), [u32::MAX; 2])
}

fn memory(machine: &Machine, gpu: &Gpu) -> Result<MemoryV2> {
    if machine.setting(Setting::NvmlMemory) == 0 {
        return Err(Error::NotSupported);
    }
    let used = machine.used(gpu.index).min(gpu.usable);
    Ok(MemoryV2 {
        version: MEMORY_V2,
        total: gpu.total,
        reserved: gpu.reserved,
        free: gpu.usable - used,
        used,
    })
}

fn list<T>(lines: Vec<Listed>, count: &Ptr<u32>, out: &Ptr<T>, entry: fn(Listed) -> T) -> Result {
    let room = count.get()? as usize;
    count.put(lines.len() as u32)?;
    if lines.len() > room {
        return Err(Error::InsufficientSize);
    }
    lines
        .into_iter()
        .enumerate()
        .try_for_each(|(index, line)| out.put_at(index, entry(line)))
}

fn nobody(machine: &Machine, device: Device, count: &Ptr<u32>) -> Result {
    device.gpu(machine)?;
    count.put(0)
}

api! {
    // The first version counts the driver's reserve as used.
    fn nvmlDeviceGetMemoryInfo(device: Device, out: Ptr<Memory>) |m| {
        let MemoryV2 { total, free, .. } = memory(m, device.gpu(m)?)?;
        out.put(Memory { total, free, used: total - free })
    };
    fn nvmlDeviceGetMemoryInfo_v2(device: Device, out: Ptr<MemoryV2>) |m| {
        let gpu = device.gpu(m)?;
        if out.get()?.version != MEMORY_V2 {
            return Err(Error::ArgumentVersionMismatch);
        }
        out.put(memory(m, gpu)?)
    };

    fn nvmlDeviceGetComputeRunningProcesses(
        device: Device, count: Ptr<u32>, out: Ptr<ProcessV1>,
    ) |m| {
        list(m.listed(device.gpu(m)?.index), &count, &out, v1)
    };
    fn nvmlDeviceGetComputeRunningProcesses_v2(
        device: Device, count: Ptr<u32>, out: Ptr<ProcessV2>,
    ) |m| {
        list(m.listed(device.gpu(m)?.index), &count, &out, v2)
    };
    fn nvmlDeviceGetComputeRunningProcesses_v3(
        device: Device, count: Ptr<u32>, out: Ptr<ProcessV2>,
    ) |m| {
        list(m.listed(device.gpu(m)?.index), &count, &out, v2)
    };
    fn nvmlDeviceGetGraphicsRunningProcesses(d: Device, count: Ptr<u32>) |m| nobody(m, d, &count);
    fn nvmlDeviceGetGraphicsRunningProcesses_v2(d: Device, count: Ptr<u32>) |m| {
        nobody(m, d, &count)
    };
    fn nvmlDeviceGetGraphicsRunningProcesses_v3(d: Device, count: Ptr<u32>) |m| {
        nobody(m, d, &count)
    };
    fn nvmlDeviceGetMPSComputeRunningProcesses(d: Device, count: Ptr<u32>) |m| nobody(m, d, &count);
    fn nvmlDeviceGetMPSComputeRunningProcesses_v2(d: Device, count: Ptr<u32>) |m| {
        nobody(m, d, &count)
    };
    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(d: Device, count: Ptr<u32>) |m| {
        nobody(m, d, &count)
    };
}
