"""Rare states: NVML misleads, the app is over, or a process is slow, late or on its way out."""

import time

import pytest

from harness import GIB, MIB, OUT, PAGE, SHIM, GpuSpec, compile_app, cuda, structs, wait_until
from harness.checks import CONTEXT, expect_room, held, the_message
from harness.families import free_and_wait, instantiate, kernel, launch

LISTING = "nvmlDeviceGetComputeRunningProcesses"
NON_BLOCKING = 1


def listings(node):
    return sum(count for name, count in node.machine.calls().items() if name.startswith(LISTING))


def test_container_finds_itself_after_nvml_failed_throughout_its_first_context(make_node):
    cost = 600 * MIB  # not the shim's estimate
    node = make_node([GpuSpec(context_cost=cost)])
    app = node.contained(memory="1G")
    app.ok("cuInit", 0)
    with node.machine.fail(LISTING, cuda.UNKNOWN) as errors:
        app.open()
        assert errors.hits
    kernel(app, image=f"gpusim load={200 * MIB}")
    wait_until(lambda: app.memory().used == held(node, app), "the count", timeout=10)
    expect_room(app, GIB - cost - 200 * MIB)


@pytest.mark.parametrize("start", ["puppet", "contained"])
def test_nvml_entry_from_before_the_first_context_is_not_adopted(node, start):
    name, folder = "libnvidia-ml.so.1", node.root / "merging"
    folder.mkdir()
    real = (node.machine.lib / name).resolve()
    (folder / name).symlink_to(compile_app("merging_nvml.c", "-shared", f'-DREAL="{real}"'))
    neighbour = node.bare().open()
    env = {"LD_LIBRARY_PATH": f"{folder}:{node.machine.lib}"}
    app = getattr(node, start)(env, memory="1G").open()
    neighbour.alloc(2 * GIB)
    # The one entry rises and falls with the app, also when the shim's thread looks again.
    seen = listings(node)
    wait_until(lambda: listings(node) >= seen + 10, "further readings")
    expect_room(app, GIB - CONTEXT)


def test_meminfo_beside_a_busy_neighbour_asks_a_slow_nvml_only_now_and_then(node, app):
    neighbour, rounds = node.bare().open(), 200
    node.machine.delay(LISTING, 0.05)
    before = listings(node)
    for _ in range(rounds):
        neighbour.alloc(PAGE)
        assert app.memory().used == CONTEXT
    assert 0 < listings(node) - before < rounds // 2


def test_graph_that_needs_no_new_memory_replays_while_the_app_is_over(node, app):
    stream, function = app.ok("cuStreamCreate", OUT, NON_BLOCKING), kernel(app)
    app.ok("cuStreamBeginCapture_v2", stream, cuda.CAPTURE_GLOBAL)
    pointer = app.ok("cuMemAllocAsync", OUT, 64 * MIB, stream)
    launch(app, function, stream)
    app.ok("cuMemFreeAsync", pointer, stream)
    graph = instantiate(app, app.ok("cuStreamEndCapture", stream, OUT))
    app.ok("cuGraphLaunch", graph, stream)
    app.alloc(app.memory().free)
    kernel(app, image=f"gpusim load={100 * MIB}")
    assert app.nvml_memory(node.machine.cuda_gpus[0].index).free == 0
    for _ in range(2):
        app.ok("cuStreamSynchronize", stream)
        app.ok("cuGraphLaunch", graph, stream)
        assert held(node, app) == GIB + 100 * MIB
    assert node.machine.launches() == 3
    assert app.try_alloc(PAGE) == cuda.OUT_OF_MEMORY


def test_pool_call_served_from_its_reserve_takes_no_room_from_a_sibling(node):
    app, sibling = (node.puppet(memory="2G", app="pair").open() for _ in range(2))
    pool = app.ok("cuDeviceGetDefaultMemPool", OUT, 0)
    app.ok("cuMemPoolSetAttribute", pool, cuda.POOL_RELEASE_THRESHOLD, structs.u64(2**64 - 1))
    free_and_wait(app, app.ok("cuMemAllocAsync", OUT, 768 * MIB, 0))
    with node.machine.block("cuMemAllocAsync") as flight:
        app.send("cuMemAllocAsync", OUT, 768 * MIB, 0)
        flight.wait_hit()
        sibling.alloc(2 * GIB - held(node, app, sibling))
    assert app.result()[0] == cuda.SUCCESS
    assert held(node, app, sibling) == 2 * GIB


def test_finished_free_makes_room_after_the_primary_context_is_retained_and_released(node, app):
    stream = app.ok("cuStreamCreate", OUT, NON_BLOCKING)
    app.ok("cuMemFreeAsync", app.ok("cuMemAllocAsync", OUT, 600 * MIB, stream), stream)
    app.ok("cuDevicePrimaryCtxRetain", OUT, 0)
    app.ok("cuDevicePrimaryCtxRelease_v2", 0)
    app.alloc(600 * MIB)
    assert held(node, app) == CONTEXT + 600 * MIB


def test_process_that_brings_a_quota_to_a_running_unlimited_app_is_told(node):
    first = node.puppet(app="pair").open()
    first.alloc(4 * GIB)
    joiner = node.puppet(app="pair", memory="1G")
    joiner.ok("cuInit", 0)
    for words in ("GPUSHARE_MEMORY", '"pair"', "no quota", "all its processes"):
        assert words in the_message(joiner)
    assert first.memory().total == GIB
    assert first.try_alloc(PAGE) == cuda.OUT_OF_MEMORY


@pytest.mark.parametrize("order", [1, -1], ids=["shim-first", "shim-last"])
def test_exiting_process_counts_until_its_destructors_have_run(node, order):
    preload = [SHIM, compile_app("slow_destructor.c", "-shared")][::order]
    leaver = node.puppet({"LD_PRELOAD": " ".join(map(str, preload))}, memory="2G", app="pair")
    leaver.open().alloc(GIB)
    leaver.send("exit", 0)
    wait_until(lambda: leaver.process.out, "the destructor")
    heir = node.puppet(memory="2G", app="pair").open()
    assert held(node, leaver) == GIB + CONTEXT
    expect_room(heir, GIB - 2 * CONTEXT)
    assert leaver.process.finish() == 0
    expect_room(heir, 2 * GIB - CONTEXT)


def test_driver_is_left_alone_at_exit_when_a_constructor_has_started_cuda(node):
    preload = f"{SHIM} {node.compile('early_user.c', '-shared')}"
    program = node.start("true", env={**node.preloaded(memory="2G"), "LD_PRELOAD": preload})
    wait_until(lambda: program.out, "the exit handler")
    before = listings(node)
    # The watcher's rounds are half a second apart.
    time.sleep(1.2)
    assert listings(node) == before > 0
    assert program.finish() == 0


def test_misspelt_setting_gets_a_line(node):
    app = node.puppet({"GPUSHARE_MEMROY": "1G"}).open()
    assert "GPUSHARE_MEMROY" in the_message(app)
    assert "did you mean GPUSHARE_MEMORY?" in the_message(app)
    assert app.memory().total == node.machine.cuda_gpus[0].usable


def test_full_app_keeps_its_tries_until_it_has_room_to_find_itself(make_node):
    node = make_node([GpuSpec(context_cost=600 * MIB)])
    app = node.contained(memory="1G")
    app.ok("cuInit", 0)
    with node.machine.fail(LISTING, cuda.UNKNOWN):
        app.open()
        everything = app.alloc(app.memory().free)
    time.sleep(3.5)  # as many of the thread's rounds as it has tries
    app.free(everything)
    wait_until(lambda: app.memory().used == held(node, app), "the count", timeout=10)


def test_finished_free_makes_room_though_a_later_one_on_its_stream_is_pending(node):
    app = node.puppet(memory="1G").open()
    stream = app.ok("cuStreamCreate", OUT, NON_BLOCKING)
    small = app.ok("cuMemAllocAsync", OUT, MIB, stream)
    app.ok("cuMemFreeAsync", app.ok("cuMemAllocAsync", OUT, 600 * MIB, stream), stream)
    launch(app, kernel(app, "spin_9000ms"), stream)
    app.ok("cuMemFreeAsync", small, stream)
    assert app.code("cuMemAlloc_v2", OUT, 600 * MIB) == cuda.SUCCESS
