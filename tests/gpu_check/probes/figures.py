"""What NVML's figures include, and when they move."""

import os
from ctypes import byref, c_int
from functools import partial

from gpu_check import families
from gpu_check.apps.driver_app import IpcHandle
from gpu_check.checks.quota import DRIVER_APP
from gpu_check.driver import MIB, PAGE, SUCCESS
from gpu_check.lab import App, Check, Lab, checks_of
from gpu_check.probes.meter import BLOCK, Meter


def usable_size(lab: Lab) -> None:
    """CUDA's size of a card is NVML's total less what is reserved, and free memory agrees."""
    cuda = lab.cuda()
    free, total = cuda.free_and_total()
    memory = lab.nvml.memory(lab.gpu)
    lab.note("reserved", memory.reserved)
    usable = memory.total - memory.reserved
    lab.expect("cuDeviceTotalMem", cuda.make("cuDeviceTotalMem_v2", 0), usable)
    lab.expect("cuMemGetInfo's total", total, usable)
    lab.expect_between("cuMemGetInfo's free", free, memory.free - PAGE, memory.free + PAGE)


def process_is_listed(lab: Lab) -> None:
    """NVML lists a process, with a figure, as soon as it has a context."""
    lab.cuda()
    listed = lab.new_processes()
    lab.expect("new processes with a figure", sum(figure > 0 for figure in listed.values()), 1)
    lab.note("listed under the pid that the process itself sees", os.getpid() in listed)
    lab.note("figures", listed)
    lab.note("growth of the card's use", lab.card_growth())


def moves_exactly(lab: Lab, family: str) -> None:
    meter = Meter(lab)
    take = families.FAMILIES[family]
    take(meter.cuda, BLOCK)()
    lab.note("kept after the first use of this family", meter.growth())
    meter.zero()
    release = take(meter.cuda, BLOCK)
    meter.expect("at once after the allocation", BLOCK)
    release()
    meter.expect("at once after its release", 0)


def managed_is_left_out(lab: Lab) -> None:
    """A process's figure leaves out managed memory, even once it is on the card."""
    meter = Meter(lab)
    cuda = meter.cuda
    size = min(BLOCK, cuda.free_and_total()[0] // 4)
    address = cuda.make("cuMemAllocManaged", size, families.ATTACH_GLOBAL)
    meter.expect("after the allocation", 0)
    cuda.call("cuMemsetD8Async", address, 1, size, cuda.stream)
    cuda.synchronize()
    lab.note("growth of the card's use", lab.card_growth())
    # Touching it may load a kernel, and build page tables.
    lab.expect_between("growth of the figure after touching it", meter.growth(), 0, 16 * MIB)


def start_importer(lab: Lab, *descriptors: int) -> App:
    importer = lab.start(DRIVER_APP, lab.bare(), descriptors)
    lab.expect("the importer opening the GPU", importer.ask("open"), SUCCESS)
    return importer


def expect_growth(lab: Lab, when: str, before: dict[int, int], growth: dict[int, int]) -> None:
    """Compares by NVML's own pids, which in a container may not be ours."""
    now = lab.new_processes()
    found = {pid: now.get(pid, 0) - before[pid] for pid in before}
    lab.expect(f"growth by pid {when}", found, dict.fromkeys(before, 0) | growth)


def ipc_import_is_left_out(lab: Lab) -> None:
    """Memory opened by cuIpcOpenMemHandle stays out of the importer's figure."""
    cuda = lab.cuda()
    handle = IpcHandle()
    cuda.call("cuIpcGetMemHandle", byref(handle), cuda.make("cuMemAlloc_v2", BLOCK))
    importer = start_importer(lab)
    before = lab.new_processes()
    lab.expect("processes listed", len(before), 2)
    importer.ask("import_ipc", bytes(handle).hex())
    expect_growth(lab, "after the import", before, {})


def exported_vmm_stays_with_its_owner(lab: Lab) -> None:
    """Exported memory stays in its owner's figure, and only there, while an importer holds it."""
    cuda = lab.cuda()
    handle = families.create_vmm(cuda, BLOCK, families.FILE_DESCRIPTOR)
    descriptor = c_int()
    cuda.call(
        "cuMemExportToShareableHandle", byref(descriptor), handle, families.FILE_DESCRIPTOR, 0
    )
    owners = lab.new_processes()
    importer = start_importer(lab, descriptor.value)
    os.close(descriptor.value)
    before = lab.new_processes()
    lab.expect("processes listed", len(before), 2)
    importer.ask("import_vmm", descriptor.value, BLOCK)
    expect_growth(lab, "after the import", before, {})
    cuda.call("cuMemRelease", handle)
    expect_growth(lab, "after the owner's release", before, {})
    importer.ask("release")
    expect_growth(lab, "after the importer's release", before, dict.fromkeys(owners, -BLOCK))


CHECKS = [
    *checks_of("probe", usable_size, process_is_listed),
    *(
        Check(
            f"probe/figure-follows-{family}",
            f"A process's figure moves at once, and exactly, with {family} memory.",
            partial(moves_exactly, family=family),
        )
        for family in families.FAMILIES
        if family != "managed"
    ),
    *checks_of(
        "probe", managed_is_left_out, ipc_import_is_left_out, exported_vmm_stays_with_its_owner
    ),
]
