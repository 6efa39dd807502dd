"""Faults that the soak has found, each in its smallest form."""

import os
import signal

import pytest

from harness import GIB, GPUSHARE, MIB, OUT, GpuSpec, cuda, structs, wait_until
from harness.families import attempt
from harness.status import bindings_of


def test_app_that_gave_up_on_a_slow_daemon_keeps_the_gpu_that_it_took(make_node):
    node = make_node(2)
    daemon = node.daemon()
    node.launch("--gpus", "1").open()
    app = node.puppet(app="late", memory="1G").open(0)
    # The daemon has read the segments, and has yet to close GPU 1 to the others.
    with node.machine.block("nvmlDeviceGetCount") as survey:
        mode = node.start(GPUSHARE, "mode", "1", "exclusive")
        survey.wait_hit()
        daemon.send_signal(signal.SIGSTOP)
    app.open(1)
    daemon.send_signal(signal.SIGCONT)
    mode.finish()

    assert bindings_of(node, "late")[1] == ("bound", GIB)
    app.alloc(100 * MIB)
    assert node.machine.used(1, [app.pid]) == 400 * MIB


def test_running_daemon_removes_what_was_left_of_a_start_that_was_killed(node):
    node.daemon()
    node.gpushare("run", "--", "true")
    old, recent = (node.dir / f"user-{os.getuid()}" / f"new-{id * 16}" for id in "01")
    for draft in (old, recent):
        draft.mkdir(mode=0o700)
        (draft / f"{draft.name[4:]}.segment").touch()
    os.utime(old, (0, 0))
    wait_until(lambda: not old.exists(), "the daemon's next round")
    assert recent.exists()


def test_starts_without_a_daemon_clear_away_a_crowd_of_dead_apps(node):
    crowd = node.start(node.compile("crowd.c"), "60", "nothing", env=node.preloaded())
    wait_until(lambda: len(crowd.out.split()) == 60, "every answer")
    crowd.end()
    wait_until(lambda: not node.machine.record().processes, "their end")

    def left_by_one_more():
        node.run(node.compile("crowd.c"), "1", "nothing", env=node.preloaded())
        return len(list(node.dir.glob("user-*/app-*")))

    # Each start sweeps with a chance of 16 in 60.
    assert any(left_by_one_more() <= 1 for _ in range(80))


@pytest.mark.parametrize("kind", ["module", "exported", "imported again"])
def test_room_that_a_busy_process_gives_back_is_its_siblings_at_once(node, kind):
    giver, sibling = (node.puppet(app="pair", memory="1G").open() for _ in range(2))
    if kind == "module":
        give_back = "cuModuleUnload", giver.ok("cuModuleLoadData", OUT, b"gpusim load=419430400")
    else:
        where = structs.allocation(handles=cuda.FILE_DESCRIPTOR)
        handle = giver.ok("cuMemCreate", OUT, 400 * MIB, where, 0)
        fd = giver.ok("cuMemExportToShareableHandle", OUT, handle, cuda.FILE_DESCRIPTOR, 0)
        if kind == "imported again":
            imported = giver.ok("cuMemImportFromShareableHandle", OUT, fd, cuda.FILE_DESCRIPTOR)
            giver.ok("cuMemRelease", handle)
            handle = imported
        giver.eval(f"os.close({fd})")
        give_back = "cuMemRelease", handle
    # One slow reading uses up the time that the process may spend on those that can wait.
    with node.machine.delay("nvmlDeviceGetComputeRunningProcesses", 0.4, pid=giver.pid):
        giver.ok("cuModuleLoadData", OUT, b"gpusim")
        giver.ok(*give_back)
        sibling.alloc(400 * MIB)
    assert node.machine.used(2) == 1000 * MIB


def _idle_pool(node):
    """A process whose pool keeps 400 MiB that it has freed. Its watcher looks in half a second."""
    giver = node.puppet(app="pair", memory="1100M").open()
    block = giver.ok("cuMemAllocAsync", OUT, 400 * MIB, 0)
    giver.ok("cuMemFreeAsync", block, 0)
    return giver


def test_pool_that_shrinks_at_a_refusal_on_another_gpu_leaves_its_siblings_the_room(make_node):
    node = make_node(2)
    sibling = node.puppet(app="pair", memory="1100M").open()
    for _ in range(3):
        giver = _idle_pool(node)
        assert giver.open(1).try_alloc(1000 * MIB) == cuda.OUT_OF_MEMORY
        assert node.machine.used(0) == 600 * MIB
        sibling.free(sibling.alloc(400 * MIB))
        giver.exit()


def test_pool_that_the_driver_trims_on_a_full_card_leaves_its_siblings_the_room(make_node):
    node = make_node([GpuSpec(total=2 * GIB)])
    sibling, outsider = node.puppet(app="pair", memory="1100M").open(), node.bare().open()
    for _ in range(3):
        giver = _idle_pool(node)
        rest = outsider.alloc(outsider.memory().free)
        giver.alloc(10 * MIB)
        outsider.free(rest)
        sibling.free(sibling.alloc(400 * MIB))
        giver.exit()


def test_graph_whose_upload_met_a_full_card_is_not_launched_past_the_quota(node):
    app = node.puppet(memory="410M").open()
    # 100 MiB fit, but the graph's pool takes 128.
    with node.machine.fail("cuGraphUpload", cuda.OUT_OF_MEMORY):
        assert attempt("cuGraphLaunch", app, 100 * MIB) is None
    assert node.machine.used(2) <= 410 * MIB
