"""Rules that still hold across a dead daemon, a binding made by hand or an odd card."""

import os

import pytest

from harness import GIB, GPUSHARE, cuda, wait_until
from harness.sim import GpuSpec
from harness.status import app_of, bindings_of, refusal
from harness.users import as_user, public_node

INHERITED = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "1"}
TWO = {**INHERITED, "CUDA_VISIBLE_DEVICES": "2,0"}
OWNER = 61001


@pytest.fixture
def open_node():
    """A system daemon that every user can reach, and the `gpushare` command of one of them."""
    with public_node(2) as node:
        node.daemon("--system")
        yield node, [*as_user(OWNER), node.root.parent / "gpushare"]


@pytest.mark.parametrize("flags", [[], ["--wait"]])
def test_quota_set_before_cuinit_holds_when_the_daemon_dies(node, flags):
    daemon = node.daemon()
    app = node.launch("--name", "train", "--memory", "8G", *flags, env=INHERITED)
    node.gpushare("set", "train", "--memory", "1G")
    daemon.end()
    assert app.open().try_alloc(2 * GIB) == cuda.OUT_OF_MEMORY
    node.daemon()
    assert bindings_of(node, "train") == {1: ("bound", GIB)}


def test_remembered_list_gives_its_smallest_quota_where_no_daemon_can_tell_the_order(node):
    daemon = node.daemon()
    node.gpushare("run", "--name", "train", "true")
    node.gpushare("set", "train", "--memory", "4G,1G")
    app = node.launch("--name", "train", env=TWO)
    daemon.end()
    assert [app.open(device).memory().total for device in (0, 1)] == [GIB, GIB]


def test_app_that_has_not_called_cuinit_is_adopted_and_keeps_its_own_order(node):
    daemon = node.daemon()
    app = node.launch("--name", "train", "--memory", "4G,1G", env=TWO)
    daemon.end()
    daemon = node.daemon()
    assert app_of(node, "train")["state"] == "running"
    assert [app.open(device).memory().total for device in (0, 1)] == [4 * GIB, GIB]
    daemon.end()
    node.daemon()
    node.gpushare("set", "train", "--memory", "3G,2G")
    assert bindings_of(node, "train") == {2: ("bound", 3 * GIB), 0: ("bound", 2 * GIB)}


def test_no_app_lands_on_a_card_below_its_minimum_or_needlessly_below_its_quota(make_node):
    node = make_node([GpuSpec(total=size * GIB) for size in (16, 80)])
    for name in "ab":
        node.launch("--name", name, "--memory", "60G")
        assert list(bindings_of(node, name)) == [1]
    line = refusal(node, "run", "--gpus", "0", "--min-memory", "40G", "true", code=125)
    assert "GPU 0 has only 15.75 GiB" in line
    line = refusal(node, "run", "--min-memory", "400G", "true", code=125)
    assert "smaller than the minimum" in line


@pytest.mark.parametrize(("minimum", "left"), [("1G", 2), ("3G", 3)])
def test_latecomer_is_cut_to_the_users_limit_and_not_the_admitted_app(node, minimum, left):
    daemon = node.daemon()
    node.gpushare("set", "--user", str(os.getuid()), "--memory", "10G")
    node.launch("--name", "zeta", "--memory", "8G", "--gpus", "0").open()
    daemon.end()
    node.puppet(app="alpha", memory="9G", min_memory=minimum, gpus="2").open()
    node.daemon()
    assert bindings_of(node, "zeta") == {0: ("bound", 8 * GIB)}
    assert bindings_of(node, "alpha") == {2: ("bound", left * GIB)}
    warnings = "\n".join(node.status()["warnings"])
    assert f"alpha to {left} GiB on GPU 2" in warnings
    assert ("over the limit" in warnings) == (left == 3)


def test_binding_made_by_hand_waits_for_running_apps_but_not_for_stopped_ones(node):
    node.daemon()
    for name in "ab":
        node.gpushare("bind", name, "1", "--memory", "60%")
    first = node.launch("--name", "a", "--wait")
    second = node.start(GPUSHARE, "run", "--name", "b", "--wait", "--", "true")
    wait_until(lambda: "in the queue" in second.err, "a place in the queue")
    first.kill()
    assert second.finish() == 0


def test_binding_made_by_hand_does_not_share_an_exclusive_gpu(node):
    node.daemon()
    for name in "ab":
        node.gpushare("bind", name, "0")
    node.gpushare("daemon", "stop")
    config = node.root / "config.toml"
    config.write_text('[gpus.0]\nmode = "exclusive"\n')
    node.daemon("--config", config)
    node.launch("--name", "a")
    assert "exclusive, and a has it" in refusal(node, "run", "--name", "b", "true", code=125)


def test_forgotten_app_keeps_its_cap_and_weight_and_leaves_the_list_when_it_stops(node):
    daemon = node.daemon()
    node.gpushare("run", "--name", "train", "true")
    node.gpushare("set", "train", "--compute", "10%", "--weight", "500", "--memory", "2G")
    app = node.launch("--name", "train").open()
    before = app_of(node, "train")["settings"]
    node.gpushare("forget", "train")
    assert app_of(node, "train")["settings"] == before
    daemon.end()
    node.daemon()
    assert app_of(node, "train")["settings"] == before
    app.kill()
    wait_until(lambda: app_of(node, "train") is None, "the app to leave the list")


def test_running_app_keeps_its_only_gpu_that_is_present(node):
    node.launch("--name", "train", "--gpus", "0,1")
    node.machine.set_gpu(node.machine.gpus[1], state="removed")
    assert "stop it first" in refusal(node, "unbind", "train", "0")


def test_process_that_joins_a_placed_app_is_told_that_it_gets_fewer_gpus(node):
    node.launch("--name", "train", "--gpus", "auto")
    done = node.gpushare("run", "--name", "train", "--gpus", "auto:2", "true")
    assert "auto:2 is not used" in done.stderr


def test_moving_one_gpu_of_a_running_app_keeps_the_others(node):
    app = node.launch("--name", "train", "--gpus", "0,3", "--memory", "2G")
    assert "--from" in refusal(node, "move", "train", "2", "--next-start")
    node.gpushare("move", "train", "2", "--from", "3", "--next-start")
    app.kill()
    gpus = node.machine.gpus
    assert node.launch("--name", "train").uuids() == [gpus[0].uuid, gpus[2].uuid]


@pytest.mark.parametrize("gpus", ["0", "any"])
def test_refusal_names_the_default_that_caused_it(make_node, gpus):
    node = make_node(1)
    node.daemon()
    node.gpushare("mode", "0", "memory-slicing", "--default-memory", "10G")
    node.launch()
    assert "default-memory" in refusal(node, "run", "--gpus", gpus, "true", code=125)


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users needs root")
def test_admins_gpus_replace_an_inherited_selection_among_the_owners(open_node):
    node, user = open_node
    node.gpushare("bind", f"{OWNER}/train", "1")
    env = {"GPUSHARE_GPUS": "0,1", **INHERITED}
    lines = node.run(*user, "run", "--name", "train", "env", env=env).stdout.splitlines()
    assert f"GPUSHARE_GPUS={node.machine.gpus[1].uuid}" in lines
    assert "CUDA_VISIBLE_DEVICES=1" not in lines
