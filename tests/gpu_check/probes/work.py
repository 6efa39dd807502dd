"""What waits for the device, and what a graph capture survives."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64

from gpu_check import families
from gpu_check.driver import (
    CAPTURE_GLOBAL,
    CAPTURE_INVALIDATED,
    CAPTURE_UNSUPPORTED,
    NOT_READY,
    PAGE,
    SUCCESS,
    Cuda,
)
from gpu_check.lab import Lab, checks_of


def free_waits_for_the_device(lab: Lab) -> None:
    """A launch returns at once, and cuMemFree of plain memory waits for it."""
    cuda = lab.cuda()
    release = families.plain(cuda, PAGE)
    cuda.spin(1)
    lab.expect("the stream after the launch", cuda.code("cuStreamQuery", cuda.stream), NOT_READY)
    release()
    lab.expect("the stream after the free", cuda.code("cuStreamQuery", cuda.stream), SUCCESS)


def capture_around(cuda: Cuda, disturb: Callable[[], object]) -> int:
    """Runs `disturb` on another thread during a capture, and returns the capture's final code."""

    def on_other_thread() -> None:
        cuda.call("cuCtxSetCurrent", cuda.context)
        disturb()

    cuda.spin(0)
    cuda.synchronize()
    cuda.call("cuStreamBeginCapture_v2", cuda.stream, CAPTURE_GLOBAL)
    cuda.spin(0)
    with ThreadPoolExecutor() as threads:
        threads.submit(on_other_thread).result()
    return cuda.code("cuStreamEndCapture", cuda.stream, byref(c_uint64()))


def relaxed_thread_may_read_pools(lab: Lab) -> None:
    """A thread in relaxed mode can read pool and graph figures without breaking a capture."""
    cuda = lab.cuda()
    families.pool(cuda, PAGE)
    reserved = cuda.pool_reserved()

    def read_figures() -> None:
        cuda.relax_capture_mode()
        lab.expect("the pool's reserved memory", cuda.pool_reserved(), reserved)
        lab.expect("graphs' reserved memory", cuda.graph_reserved(), 0)
        lab.note("free memory", cuda.free_and_total()[0])

    lab.expect("the capture", capture_around(cuda, read_figures), SUCCESS)


def relaxed_thread_may_allocate(lab: Lab) -> None:
    """A thread in relaxed mode can allocate, free and trim without breaking a capture."""
    cuda = lab.cuda()

    def allocate_and_trim() -> None:
        cuda.relax_capture_mode()
        families.plain(cuda, PAGE)()
        cuda.call("cuMemPoolTrimTo", cuda.pool, 0)
        cuda.call("cuDeviceGraphMemTrim", 0)

    lab.expect("the capture", capture_around(cuda, allocate_and_trim), SUCCESS)


def unsafe_calls_break_a_capture(lab: Lab) -> None:
    """An ordinary thread's cuMemAlloc, and any thread's cuCtxSynchronize, break a capture."""
    cuda = lab.cuda()

    def allocate() -> None:
        code = cuda.code("cuMemAlloc_v2", byref(c_uint64()), PAGE)
        lab.expect("cuMemAlloc", code, CAPTURE_UNSUPPORTED)

    def synchronize() -> None:
        cuda.relax_capture_mode()
        lab.expect("cuCtxSynchronize", cuda.code("cuCtxSynchronize"), CAPTURE_UNSUPPORTED)

    for disturb in (allocate, synchronize):
        lab.expect("the capture", capture_around(cuda, disturb), CAPTURE_INVALIDATED)


CHECKS = checks_of(
    "probe",
    free_waits_for_the_device,
    relaxed_thread_may_read_pools,
    relaxed_thread_may_allocate,
    unsafe_calls_break_a_capture,
)
