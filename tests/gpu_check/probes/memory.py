"""How the driver lays memory out, and what frees it."""

import random
from ctypes import byref, c_int, c_size_t
from pathlib import Path

from gpu_check import families
from gpu_check.driver import MIB, PAGE, POOL_USED, SUCCESS
from gpu_check.lab import Lab, Skip, checks_of
from gpu_check.probes.meter import BLOCK, Meter

POOL_STEP = 32 * MIB
TEXTURE_ALIGNMENT = 14


def pages_under(allocations: dict[int, int]) -> int:
    spans = (range(at // PAGE, (at + size - 1) // PAGE + 1) for at, size in allocations.items())
    return len({page for span in spans for page in span})


def small_allocations_share_pages(lab: Lab) -> None:
    """Small allocations share 2 MiB pages, and a page goes back with its last allocation."""
    meter = Meter(lab)
    size = 64 << 10
    live = {meter.cuda.make("cuMemAlloc_v2", size): size for _ in range(320)}
    lab.expect_between("pages under 20 MiB of small allocations", pages_under(live), 10, 11)
    meter.expect("with them", pages_under(live) * PAGE)
    one_a_page = set({address // PAGE: address for address in live}.values())
    for address in live.keys() - one_a_page:
        meter.cuda.call("cuMemFree_v2", address)
    meter.expect("with one left in each page", len(one_a_page) * PAGE)
    for address in one_a_page:
        meter.cuda.call("cuMemFree_v2", address)
    meter.expect("with none left", 0)


def use_is_distinct_pages(lab: Lab) -> None:
    """Whatever the sizes, plain allocations take exactly the pages that they touch."""
    meter = Meter(lab)
    chance = random.Random(1)
    live: dict[int, int] = {}
    errors = set()
    for _ in range(300):
        if live and chance.random() < 0.4:
            address = chance.choice(list(live))
            meter.cuda.call("cuMemFree_v2", address)
            del live[address]
        else:
            size = int(2 ** chance.uniform(0, 24))
            live[meter.cuda.make("cuMemAlloc_v2", size)] = size
        errors.add(meter.growth() - pages_under(live) * PAGE)
    lab.expect("differences from NVML's figure, in bytes", sorted(errors), [0])
    lab.expect("addresses off 512 bytes", sum(address % 512 > 0 for address in live), 0)
    large = [address for address, size in live.items() if size > PAGE]
    lab.expect("large allocations off a page", sum(address % PAGE > 0 for address in large), 0)


def pitch_is_512(lab: Lab) -> None:
    """A pitch is the width rounded up to 512 bytes."""
    cuda = lab.cuda()
    lab.note("texture alignment", cuda.make("cuDeviceGetAttribute", TEXTURE_ALIGNMENT, 0))
    for element in (4, 8, 16):
        pitches = []
        for width in (1, 512, 513, 5000):
            pitch = c_size_t()
            cuda.make("cuMemAllocPitch_v2", byref(pitch), width, 3, element)
            pitches.append(pitch.value)
        lab.expect(f"pitches for elements of {element} bytes", pitches, [512, 512, 1024, 5120])


def frees_cross_families(lab: Lab) -> None:
    """cuMemFreeAsync frees plain memory, and cuMemFree a pool's."""
    meter = Meter(lab)
    cuda = meter.cuda
    code = cuda.code("cuMemFreeAsync", cuda.make("cuMemAlloc_v2", BLOCK), cuda.stream)
    lab.expect("cuMemFreeAsync of plain memory", code, SUCCESS)
    meter.expect("at once", 0)
    cuda.synchronize()
    meter.expect("after waiting for the stream", 0)

    address = cuda.make("cuMemAllocAsync", BLOCK, cuda.stream)
    cuda.synchronize()
    lab.expect("cuMemFree of a pool's memory", cuda.code("cuMemFree_v2", address), SUCCESS)
    lab.expect("the pool's use", cuda.read("cuMemPoolGetAttribute", cuda.pool, POOL_USED), 0)


def pool_grows_in_steps(lab: Lab) -> None:
    """A pool reserves 32 MiB at a time, and gives it back at a wait unless told to keep it."""
    cuda = lab.cuda()
    for size, steps in ((1, 1), (POOL_STEP + 1, 2)):
        address = cuda.make("cuMemAllocAsync", size, cuda.stream)
        lab.expect(f"reserved for {size} bytes", cuda.pool_reserved(), steps * POOL_STEP)
        cuda.call("cuMemFreeAsync", address, cuda.stream)
        lab.expect("reserved after the free", cuda.pool_reserved(), steps * POOL_STEP)
        cuda.synchronize()
        lab.expect("reserved after the wait", cuda.pool_reserved(), 0)


def pool_trim_gives_back(lab: Lab) -> None:
    """A pool keeps freed memory up to its threshold, and a trim gives it back at once."""
    meter = Meter(lab)
    cuda = meter.cuda
    cuda.keep_pool_memory()
    families.pool(cuda, BLOCK)()
    meter.expect("after the free", BLOCK)
    cuda.call("cuMemPoolTrimTo", cuda.pool, 0)
    lab.expect("reserved after the trim", cuda.pool_reserved(), 0)
    meter.expect("after the trim", 0)

    # This is how a request that turns out to pass the quota is undone.
    cuda.call("cuMemFreeAsync", cuda.make("cuMemAllocAsync", BLOCK, cuda.stream), cuda.stream)
    cuda.call("cuMemPoolTrimTo", cuda.pool, 0)
    lab.note("reserved after a free and a trim with no wait between", cuda.pool_reserved())
    cuda.synchronize()
    cuda.call("cuMemPoolTrimTo", cuda.pool, 0)
    meter.expect("after a free, a wait and a trim", 0)


def graph_upload_takes_the_memory(lab: Lab) -> None:
    """cuGraphUpload takes a graph's memory, its launch takes no more, and a trim gives it back."""
    meter = Meter(lab)
    cuda = meter.cuda
    families.graph(cuda, PAGE)()
    meter.zero()
    executable, address = families.allocating_graph(cuda, BLOCK)
    lab.expect("reserved after instantiation", cuda.graph_reserved(), 0)
    cuda.call("cuGraphUpload", executable, cuda.stream)
    lab.expect("reserved after the upload", cuda.graph_reserved(), BLOCK)
    meter.expect("after the upload", BLOCK)
    cuda.call("cuDeviceGraphMemTrim", 0)
    meter.expect("after trimming an upload that was never launched", 0)

    cuda.call("cuGraphUpload", executable, cuda.stream)
    cuda.call("cuGraphLaunch", executable, cuda.stream)
    cuda.synchronize()
    lab.expect("reserved after the launch", cuda.graph_reserved(), BLOCK)
    meter.expect("after the launch", BLOCK)
    cuda.call("cuMemFreeAsync", address, cuda.stream)
    cuda.synchronize()
    meter.expect("after the free", BLOCK)
    cuda.call("cuDeviceGraphMemTrim", 0)
    lab.expect("reserved after the trim", cuda.graph_reserved(), 0)
    meter.expect("after the trim", 0)


def vmm_lives_until_unmapped_and_released(lab: Lab) -> None:
    """cuMemCreate's memory comes in pages, and goes with its last mapping or reference."""
    meter = Meter(lab)
    cuda = meter.cuda
    properties = families.AllocationProperties(families.PINNED, 0, families.ON_DEVICE, 0)
    granularity = cuda.make("cuMemGetAllocationGranularity", byref(properties), c_int(0))
    lab.expect("granularity", granularity, PAGE)
    handle = families.create_vmm(cuda, BLOCK)
    address = families.map_vmm(cuda, handle, BLOCK)
    retained = cuda.make("cuMemRetainAllocationHandle", address)
    lab.expect("a retained handle is the same handle", retained == handle, True)
    cuda.call("cuMemRelease", handle)
    cuda.call("cuMemUnmap", address, BLOCK)
    meter.expect("with only the retained reference left", BLOCK)
    cuda.call("cuMemRelease", retained)
    meter.expect("after the last release", 0)


def musl_ignores_the_preload_file(lab: Lab) -> None:
    """musl's loader does not read /etc/ld.so.preload."""
    loaders = list(Path("/lib").glob("ld-musl-*.so.1"))
    if not loaders:
        raise Skip("musl is not installed; this probe needs no GPU")
    for loader in loaders:
        lab.expect(f"{loader} names the file", b"ld.so.preload" in loader.read_bytes(), False)


CHECKS = checks_of(
    "probe",
    small_allocations_share_pages,
    use_is_distinct_pages,
    pitch_is_512,
    frees_cross_families,
    pool_grows_in_steps,
    pool_trim_gives_back,
    graph_upload_takes_the_memory,
    vmm_lives_until_unmapped_and_released,
    musl_ignores_the_preload_file,
)
