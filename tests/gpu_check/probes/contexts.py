"""What contexts cost, what goes with them, and which GPUs a process sees."""

import os
from ctypes import byref, c_uint64

from gpu_check import families
from gpu_check.checks.quota import opened
from gpu_check.driver import INVALID_CONTEXT, MIB, NOT_INITIALIZED, PAGE, SUCCESS, Cuda
from gpu_check.lab import Lab, checks_of
from gpu_check.probes.meter import BLOCK, Meter

STACK_SIZE = 0


def init_takes_nothing(lab: Lab) -> None:
    """cuInit makes no context, and plain memory needs one, but cuMemCreate does not."""
    cuda = lab.unopened_cuda()
    allocate = ("cuMemAlloc_v2", byref(c_uint64()), PAGE)
    lab.expect("cuMemAlloc before cuInit", cuda.code(*allocate), NOT_INITIALIZED)
    cuda.call("cuInit", 0)
    lab.expect("a primary context is active", cuda.primary_context_is_active(), False)
    lab.expect("held by new processes", sum(lab.new_processes().values()), 0)
    lab.expect("cuMemAlloc with no context", cuda.code(*allocate), INVALID_CONTEXT)
    families.create_vmm(cuda, BLOCK)
    lab.note("held by new processes after cuMemCreate", sum(lab.new_processes().values()))


def context_cost_is_steady(lab: Lab) -> None:
    """A context costs the same in every process, and all of it goes with the last release."""
    cuda = lab.cuda()
    cost = lab.held()
    lab.note("a context's cost", cost)
    cuda.call("cuDevicePrimaryCtxRelease_v2", 0)
    lab.expect("active after the last release", cuda.primary_context_is_active(), False)
    lab.expect("held after the last release", sum(lab.new_processes().values()), 0)
    lab.expect("another process's context", lab.held(opened(lab, lab.bare()).pid), cost)


def reset_frees_only_its_own(lab: Lab) -> None:
    """A context's reset frees plain memory and arrays, but not a pool's or cuMemCreate's."""
    cuda = lab.cuda()
    cost = lab.held()
    for take in (families.plain, families.array):
        take(cuda, BLOCK // 4)
    families.pool(cuda, BLOCK)
    families.vmm(cuda, 2 * BLOCK)
    cuda.synchronize()
    cuda.call("cuDevicePrimaryCtxReset_v2", 0)
    cuda.open()
    lab.expect("held beside a new context", lab.held() - cost, 3 * BLOCK)


def stacks_take_memory_at_once(lab: Lab) -> None:
    """Raising the stack limit takes memory, which NVML shows before any launch."""
    meter = Meter(lab)
    meter.cuda.call("cuCtxSetLimit", STACK_SIZE, 4096)
    lab.judge("growth of NVML's figure", meter.growth(), meter.growth() >= MIB, "1 MiB or more")


def visibility_is_read_once(lab: Lab) -> None:
    """CUDA_VISIBLE_DEVICES takes UUIDs, in order, and is read at cuInit: not before, not after."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    cuda = Cuda()
    cuda.make("cuDriverGetVersion")
    chosen = lab.nvml.uuids()[::-1]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    lab.expect("cuInit", cuda.code("cuInit", 0), SUCCESS)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    cuda.open()
    lab.expect("GPUs seen", cuda.uuids(), chosen)


def forked_child_is_refused(lab: Lab) -> None:
    """A child forked after cuInit cannot allocate, and its exit frees nothing."""
    meter = Meter(lab)
    families.plain(meter.cuda, BLOCK)
    if (child := os.fork()) == 0:
        os._exit(min(meter.cuda.code("cuMemAlloc_v2", byref(c_uint64()), PAGE), 255))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    lab.expect("cuMemAlloc in the child", code, NOT_INITIALIZED)
    meter.expect("after the child's exit", BLOCK)


CHECKS = checks_of(
    "probe",
    init_takes_nothing,
    context_cost_is_steady,
    reset_frees_only_its_own,
    stacks_take_memory_at_once,
    visibility_is_read_once,
    forked_child_is_refused,
)
