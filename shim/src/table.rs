//! Every hooked function, declared once. [`hooks!`] explains a row, and `harmless.txt` says why
//! other functions have none.

use crate::driver::types::*;
use crate::driver::{CUDA, Code, NVML, c_name, nvml};
use crate::edge::{Arg, Hook, hooks};
use crate::hooks::{array, context, graph, linear, lookup, monitor, pool, report, unseen, vmm};
use crate::start;
use std::ffi::c_void;

/// A pointer that the shim only passes on.
type Opaque = *mut c_void;

hooks! {
    CUDA_HOOKS in CUDA, else start::no_driver();

    cuInit(flags: u32) => plain start::init(flags);
    cuGetProcAddress(name: Opaque, out: Arg<Opaque>, version: i32, flags: u64) => finds lookup::swap(CUDA_HOOKS, out);
    cuGetProcAddress_v2(name: Opaque, out: Arg<Opaque>, version: i32, flags: u64, status: Opaque) => finds lookup::swap(CUDA_HOOKS, out);

    cuDeviceTotalMem(out: Arg<u32>, device: i32) => notes report::total(out, device);
    cuDeviceTotalMem_v2(out: Arg<u64>, device: i32) => notes report::total(out, device);
    cuMemGetInfo(free: Arg<u32>, total: Arg<u32>) => notes report::info(free, total);
    [hot] cuMemGetInfo_v2(free: Arg<u64>, total: Arg<u64>) => notes report::info(free, total);

    cuMemAlloc(out: Arg<u32>, size: u32) => takes linear::alloc(out, size);
    [hot] cuMemAlloc_v2(out: Arg<u64>, size: u64) => takes linear::alloc(out, size);
    cuMemAllocPitch(out: Arg<u32>, pitch: Arg<u32>, width: u32, height: u32, element: u32) => takes linear::pitched(out, pitch, width, height, element);
    cuMemAllocPitch_v2(out: Arg<u64>, pitch: Arg<u64>, width: u64, height: u64, element: u32) => takes linear::pitched(out, pitch, width, height, element);
    cuMemAllocManaged(out: Arg<u64>, size: u64, flags: u32) => takes linear::managed(out, size, flags);
    cuMemFree(address: u32) => notes linear::free(address.into());
    [hot] cuMemFree_v2(address: u64) => notes linear::free(address);
    cuMemFreeAsync(address: u64, stream: Handle) => notes linear::free_async(address, stream);
    cuMemFreeAsync_ptsz(address: u64, stream: Handle) => notes linear::free_async(address, per_thread(stream));

    cuCtxCreate(out: Arg<Handle>, flags: u32, device: i32) => takes context::create(out, flags, device);
    cuCtxCreate_v2(out: Arg<Handle>, flags: u32, device: i32) => takes context::create(out, flags, device);
    cuCtxCreate_v3(out: Arg<Handle>, affinity: Opaque, count: i32, flags: u32, device: i32) => takes context::create(out, flags, device);
    cuCtxCreate_v4(out: Arg<Handle>, params: Opaque, flags: u32, device: i32) => takes context::create(out, flags, device);
    cuGLCtxCreate(out: Arg<Handle>, flags: u32, device: i32) => takes context::create(out, flags, device);
    cuGLCtxCreate_v2(out: Arg<Handle>, flags: u32, device: i32) => takes context::create(out, flags, device);
    cuVDPAUCtxCreate(out: Arg<Handle>, flags: u32, device: i32, vdp: u32, lookup: Opaque) => takes context::create(out, flags, device);
    cuVDPAUCtxCreate_v2(out: Arg<Handle>, flags: u32, device: i32, vdp: u32, lookup: Opaque) => takes context::create(out, flags, device);
    cuCtxDestroy(handle: Handle) => notes context::destroy(handle);
    cuCtxDestroy_v2(handle: Handle) => notes context::destroy(handle);
    cuCtxAttach(out: Arg<Handle>, flags: u32) => notes context::attach(out);
    cuCtxDetach(handle: Handle) => notes context::detach(handle);
    cuDevicePrimaryCtxRetain(out: Arg<Handle>, device: i32) => takes context::retain(out, device);
    cuDevicePrimaryCtxRelease(device: i32) => notes context::release(device);
    cuDevicePrimaryCtxRelease_v2(device: i32) => notes context::release(device);
    cuDevicePrimaryCtxReset(device: i32) => notes context::reset(device);
    cuDevicePrimaryCtxReset_v2(device: i32) => notes context::reset(device);
    cuGreenCtxCreate(out: Arg<Handle>, resources: Handle, device: i32, flags: u32) => takes context::create_green(out, device);
    cuGreenCtxDestroy(handle: Handle) => notes context::destroy_green(handle);

    cuArrayCreate(out: Arg<Handle>, shape: Arg<Array2D<u32>>) => takes array::create_2d(out, shape);
    cuArrayCreate_v2(out: Arg<Handle>, shape: Arg<Array2D<u64>>) => takes array::create_2d(out, shape);
    cuArray3DCreate(out: Arg<Handle>, shape: Arg<Array3D<u32>>) => takes array::create_3d(out, shape, None);
    cuArray3DCreate_v2(out: Arg<Handle>, shape: Arg<Array3D<u64>>) => takes array::create_3d(out, shape, None);
    cuMipmappedArrayCreate(out: Arg<Handle>, shape: Arg<Array3D<u64>>, levels: u32) => takes array::create_3d(out, shape, Some(levels));
    cuArrayDestroy(handle: Handle) => notes array::destroy(handle);
    cuMipmappedArrayDestroy(handle: Handle) => notes array::destroy(handle);

    cuMemAllocAsync(out: Arg<u64>, size: u64, stream: Handle) => takes pool::alloc(out, size, None, stream);
    cuMemAllocAsync_ptsz(out: Arg<u64>, size: u64, stream: Handle) => takes pool::alloc(out, size, None, per_thread(stream));
    cuMemAllocFromPoolAsync(out: Arg<u64>, size: u64, from: Handle, stream: Handle) => takes pool::alloc(out, size, Some(from), stream);
    cuMemAllocFromPoolAsync_ptsz(out: Arg<u64>, size: u64, from: Handle, stream: Handle) => takes pool::alloc(out, size, Some(from), per_thread(stream));
    cuMemPoolCreate(out: Arg<Handle>, props: Arg<Placement>) => notes pool::create(out, props);
    cuMemGetDefaultMemPool(out: Arg<Handle>, location: Arg<Location>, kind: i32) => notes pool::get(out, location, kind);
    cuMemGetMemPool(out: Arg<Handle>, location: Arg<Location>, kind: i32) => notes pool::get(out, location, kind);
    cuMemPoolDestroy(handle: Handle) => notes pool::destroy(handle);
    cuMemPoolTrimTo(handle: Handle, keep: u64) => notes pool::may_shrink();
    cuDeviceGraphMemTrim(device: i32) => notes pool::may_shrink();
    cuCtxSynchronize() => notes pool::may_shrink();
    cuCtxSynchronize_v2(handle: Handle) => notes pool::may_shrink();
    cuEventSynchronize(event: Handle) => notes pool::may_shrink();
    cuStreamSynchronize(stream: Handle) => notes pool::may_shrink();
    cuStreamSynchronize_ptsz(stream: Handle) => notes pool::may_shrink();

    cuMemCreate(out: Arg<u64>, size: u64, props: Arg<Placement>, flags: u64) => takes vmm::create(out, size, props, flags);
    cuMemRelease(handle: u64) => notes vmm::release(handle);
    cuMemRetainAllocationHandle(out: Arg<u64>, address: u64) => notes vmm::retain(out, address);
    cuMemMap(address: u64, size: u64, offset: u64, handle: u64, flags: u64) => notes vmm::map(address, size, handle);
    cuMemUnmap(address: u64, size: u64) => notes vmm::unmap(address, size);
    cuMemExportToShareableHandle(out: Opaque, handle: u64, kind: i32, flags: u64) => notes vmm::lend(handle);
    cuMulticastBindMem(team: u64, at: u64, handle: u64, offset: u64, size: u64, flags: u64) => notes vmm::lend(handle);
    cuMulticastBindMem_v2(team: u64, device: i32, at: u64, handle: u64, offset: u64, size: u64, flags: u64) => notes vmm::lend(handle);
    cuMulticastBindAddr(team: u64, at: u64, address: u64, size: u64, flags: u64) => notes vmm::lend_range(address, size);
    cuMulticastBindAddr_v2(team: u64, device: i32, at: u64, address: u64, size: u64, flags: u64) => notes vmm::lend_range(address, size);
    cuMemMapArrayAsync(list: Arg<ArrayMapping>, count: u32, stream: Handle) => notes vmm::map_arrays(list, count);
    cuMemMapArrayAsync_ptsz(list: Arg<ArrayMapping>, count: u32, stream: Handle) => notes vmm::map_arrays(list, count);

    cuGraphInstantiate(out: Arg<Handle>, from: Handle, node: Opaque, log: Opaque, size: usize) => notes graph::instantiate(out, from);
    cuGraphInstantiate_v2(out: Arg<Handle>, from: Handle, node: Opaque, log: Opaque, size: usize) => notes graph::instantiate(out, from);
    cuGraphInstantiateWithFlags(out: Arg<Handle>, from: Handle, flags: u64) => notes graph::instantiate(out, from);
    cuGraphInstantiateWithParams(out: Arg<Handle>, from: Handle, params: Arg<InstantiateParams>) => takes graph::instantiate_with(out, from, params, std::convert::identity);
    cuGraphInstantiateWithParams_ptsz(out: Arg<Handle>, from: Handle, params: Arg<InstantiateParams>) => takes graph::instantiate_with(out, from, params, per_thread);
    cuGraphExecUpdate(exec: Handle, from: Handle, node: Opaque, result: Opaque) => notes graph::update(exec, from);
    cuGraphExecUpdate_v2(exec: Handle, from: Handle, result: Opaque) => notes graph::update(exec, from);
    cuGraphExecDestroy(exec: Handle) => notes graph::destroy(exec);
    cuGraphUpload(exec: Handle, stream: Handle) => takes graph::submit(exec, stream);
    cuGraphUpload_ptsz(exec: Handle, stream: Handle) => takes graph::submit(exec, per_thread(stream));
    cuGraphLaunch(exec: Handle, stream: Handle) => takes graph::submit(exec, stream);
    cuGraphLaunch_ptsz(exec: Handle, stream: Handle) => takes graph::submit(exec, per_thread(stream));

    cuCtxSetLimit(limit: i32, value: u64) => notes unseen::may_change();
    cuModuleLoad(out: Opaque, path: Opaque) => notes unseen::may_change();
    cuModuleLoadData(out: Opaque, image: Opaque) => notes unseen::may_change();
    cuModuleLoadDataEx(out: Opaque, image: Opaque, count: u32, options: Opaque, values: Opaque) => notes unseen::may_change();
    cuModuleLoadFatBinary(out: Opaque, image: Opaque) => notes unseen::may_change();
    cuModuleUnload(module: Handle) => notes unseen::may_change();
    cuLibraryLoadData(out: Opaque, code: Opaque, jit: Opaque, jit_values: Opaque, jit_count: u32, options: Opaque, values: Opaque, count: u32) => notes unseen::may_change();
    cuLibraryLoadFromFile(out: Opaque, path: Opaque, jit: Opaque, jit_values: Opaque, jit_count: u32, options: Opaque, values: Opaque, count: u32) => notes unseen::may_change();
    cuLibraryUnload(library: Handle) => notes unseen::may_change();
}

hooks! {
    NVML_HOOKS in NVML, else nvml::FUNCTION_NOT_FOUND;

    nvmlInit() => plain monitor::init();
    nvmlInit_v2() => plain monitor::init();
    nvmlInitWithFlags(flags: u32) => plain monitor::init();
    nvmlDeviceGetCount(out: Arg<u32>) => plain monitor::count(out);
    nvmlDeviceGetCount_v2(out: Arg<u32>) => plain monitor::count(out);
    nvmlDeviceGetHandleByIndex(index: u32, out: Arg<Handle>) => plain monitor::by_index(index, out);
    nvmlDeviceGetHandleByIndex_v2(index: u32, out: Arg<Handle>) => plain monitor::by_index(index, out);
    nvmlDeviceGetIndex(device: Handle, out: Arg<u32>) => plain monitor::index(device, out);
    nvmlDeviceGetMemoryInfo(device: Handle, out: Arg<NvmlMemory>) => plain monitor::memory(device, out);
    nvmlDeviceGetMemoryInfo_v2(device: Handle, out: Arg<NvmlMemoryV2>) => plain monitor::memory_v2(device, out);
}

/// The hook of that name. Allocates nothing.
pub fn find(name: &[u8]) -> Option<&'static Hook> {
    let hooks = match name {
        [b'c', b'u', ..] => CUDA_HOOKS,
        [b'n', b'v', b'm', b'l', ..] => NVML_HOOKS,
        _ => return None,
    };
    hooks
        .iter()
        .copied()
        .find(|hook| hook.name.to_bytes() == name)
}
