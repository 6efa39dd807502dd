"""The codes and constants of CUDA and NVML that tests use."""

SUCCESS = 0
INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
DEVICE_UNAVAILABLE = 46
NO_DEVICE = 100
INVALID_DEVICE = 101
INVALID_CONTEXT = 201
INVALID_HANDLE = 400
NOT_FOUND = 500
NOT_SUPPORTED = 801
UNKNOWN = 999

NVML_INVALID_ARGUMENT = 2
NVML_NOT_SUPPORTED = 3
NVML_MEMORY_V2 = 0x02000028

PER_THREAD_STREAM = 2  # a flag of cuGetProcAddress
ATTACH_GLOBAL = 1
STACK_SIZE = 0
CAPTURE_GLOBAL = 0
CAPTURE_THREAD_LOCAL = 1
CAPTURE_RELAXED = 2
INSTANTIATE_AUTO_FREE = 1
INSTANTIATE_UPLOAD = 2

PINNED = 1
MANAGED = 2
ON_DEVICE = 1
ON_HOST = 2
ON_HOST_NUMA = 3
FILE_DESCRIPTOR = 1

POOL_RELEASE_THRESHOLD = 4
POOL_RESERVED = 5

ARRAY_SPARSE = 0x40
ARRAY_DEFERRED_MAPPING = 0x80


class CudaError(Exception):
    """A call of CUDA or NVML that was expected to succeed did not."""

    def __init__(self, function: str | int, code: int, stderr: str) -> None:
        super().__init__(f"{function} gave {code}" + (f"; stderr:\n{stderr}" if stderr else ""))
        self.code = code
