//! The structures of `cuda.h` and `nvml.h` that the shim reads.
//!
//! Enum fields are integers, since a newer driver may add values. Where only the start of a
//! caller's structure is read, only the start is declared.

/// A context, stream, pool, array, graph or NVML device: an address that only the driver follows.
pub type Handle = usize;

/// The default stream of a call that has no stream argument and no suffix.
pub const LEGACY: Handle = 0;
/// `CU_STREAM_PER_THREAD`
pub const PER_THREAD: Handle = 2;

/// The calling thread's stream is what a null stream means in a `_ptsz` call.
pub fn per_thread(stream: Handle) -> Handle {
    if stream == 0 { PER_THREAD } else { stream }
}

pub const ALLOCATION_PINNED: i32 = 1;
pub const ALLOCATION_MANAGED: i32 = 2;

// `CUpointer_attribute`
pub const CONTEXT: i32 = 1;
pub const BUFFER_ID: i32 = 7;
pub const IS_MANAGED: i32 = 8;

/// `CUmemLocation`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Location {
    kind: i32,
    id: i32,
}

impl Location {
    /// The device's ordinal, unless this is the host or nowhere.
    pub fn device(self) -> Option<i32> {
        (self.kind == 1).then_some(self.id)
    }
}

/// The start of both `CUmemAllocationProp` and `CUmemPoolProps`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Placement {
    pub kind: i32,
    _handle_types: i32,
    pub location: Location,
}

/// `CUmemAllocationProp`
#[repr(C)]
pub struct AllocationProperties(Placement, [u64; 2]);

impl AllocationProperties {
    pub fn on(device: i32) -> Self {
        let location = Location {
            kind: 1,
            id: device,
        };
        Self(
            Placement {
                kind: ALLOCATION_PINNED,
                _handle_types: 0,
                location,
            },
            [0; 2],
        )
    }
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`
#[repr(C)]
#[derive(Default)]
pub struct AllocNode {
    pub pool: Placement,
    _rest_of_pool: [u64; 9],
    _access: [usize; 2],
    pub bytes: u64,
    _address: u64,
}

/// `CUDA_GRAPH_INSTANTIATE_PARAMS`, to its last field.
#[repr(C, packed(4))]
#[derive(Clone, Copy)]
pub struct InstantiateParams {
    pub flags: u64,
    pub upload_stream: Handle,
    pub error_node: Handle,
    pub result: i32,
}

/// `CUDA_ARRAY_DESCRIPTOR`; `Size` is `u32` in the first version.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Array2D<Size> {
    pub width: Size,
    pub height: Size,
    pub format: i32,
    pub channels: u32,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`; `Size` is `u32` in the first version.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Array3D<Size> {
    pub width: Size,
    pub height: Size,
    pub depth: Size,
    pub format: i32,
    pub channels: u32,
    pub flags: u32,
}

/// `CUarrayMapInfo`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ArrayMapping {
    _resource: [u64; 7],
    pub operation: i32,
    _handle_type: i32,
    pub handle: u64,
    _rest: [u64; 3],
}

/// The start of `CUlaunchConfig`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    _block_and_shared: [u32; 4],
    pub stream: Handle,
}

/// `CUDA_LAUNCH_PARAMS`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct LaunchParams {
    pub function: Handle,
    pub config: LaunchConfig,
    _arguments: usize,
}

/// `nvmlMemory_t`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct NvmlMemory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

/// `nvmlMemory_v2_t`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct NvmlMemoryV2 {
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

/// The start of `nvmlProcessInfo_t`, in every version.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NvmlProcess {
    pub pid: u32,
    pub used: u64,
}

pub const DETAILS_V1: u32 = 0x0100_0018;
pub const UTILIZATIONS_V1: u32 = 0x0100_0018;

/// `nvmlProcessDetailList_v1_t`; `List` is a pointer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NvmlDetails<List> {
    pub version: u32,
    pub mode: u32,
    pub count: u32,
    pub list: List,
}

/// `nvmlProcessesUtilizationInfo_v1_t`; `List` is a pointer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NvmlUtilizations<List> {
    pub version: u32,
    pub count: u32,
    pub since: u64,
    pub list: List,
}

const _: () = {
    assert!(size_of::<AllocNode>() == 120 && size_of::<ArrayMapping>() == 96);
    assert!(size_of::<NvmlMemoryV2>() == 0x28);
};
