//! Which GPUs a process sees, and in what order.

use gpusim::{Gpu, GpuState, Machine};

use crate::error::{INVALID_DEVICE, NO_DEVICE, Result, require};

/// NVML indexes of devices 0, 1, …, by the environment as it is now.
pub fn devices(machine: &Machine) -> Result<Vec<usize>> {
    let usable = |gpu: &&Gpu| {
        machine.gpu_state(gpu.index) == GpuState::Present && machine.may_open(gpu.index)
    };
    let mut gpus: Vec<_> = machine.gpus.iter().filter(usable).collect();
    match std::env::var_os("CUDA_DEVICE_ORDER") {
        Some(order) if order == "PCI_BUS_ID" => {}
        Some(order) if order != "FASTEST_FIRST" => return Err(INVALID_DEVICE),
        _ => gpus.sort_by_key(|gpu| gpu.cuda_rank),
    }
    let chosen = match std::env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(list) => select(&gpus, &list.to_string_lossy())?,
        None => gpus.iter().map(|gpu| gpu.index).collect(),
    };
    require(!chosen.is_empty(), NO_DEVICE)?;
    Ok(chosen)
}

/// The list ends before its first invalid entry.
fn select(gpus: &[&Gpu], list: &str) -> Result<Vec<usize>> {
    let find = |entry: &str| {
        if !entry.starts_with("GPU-") {
            return gpus.get(entry.parse::<usize>().ok()?);
        }
        let mut matching = gpus.iter().filter(|gpu| gpu.uuid.starts_with(entry));
        matching.next().filter(|_| matching.next().is_none())
    };
    let mut chosen = Vec::new();
    for gpu in list.split(',').map_while(|entry| find(entry.trim())) {
        require(!chosen.contains(&gpu.index), INVALID_DEVICE)?;
        chosen.push(gpu.index);
    }
    Ok(chosen)
}
