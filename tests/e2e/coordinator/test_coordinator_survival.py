"""The state file, a daemon that dies, and clients and segments that are broken."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import struct
import time

import pytest

from harness import GIB, GPUSHARE, MIB, OUT, cuda, need, wait_until
from harness.segment import ACCESS, FIGURES, QUOTA, overwrite, segment_of
from harness.status import app_of, bindings_of, refusal


@contextlib.contextmanager
def connection(node):
    with socket.socket(socket.AF_UNIX) as client, contextlib.chdir(node.dir):
        client.settimeout(30)
        client.connect(node.socket.name)
        yield client


def test_restart_adopts_everybody_also_apps_that_started_meanwhile(node):
    daemon = node.daemon()
    node.gpushare("mode", "0", "memory-slicing")
    old = node.launch("--name", "old", "--gpus", "0,1", "--memory", "2G").open(1).open(0)
    node.gpushare("set", "old", "--memory", "3G")
    node.gpushare("unbind", "old", "1")
    placed = node.launch("--gpus", "any", "--memory", "40G").open()
    node.launch("--name", "done").kill()
    node.gpushare("bind", "done", "3", "--memory", "1G")
    daemon.end()

    assert old.spawn().open().memory().total == 3 * GIB
    assert placed.spawn().uuids() == placed.uuids()
    new = node.puppet(app="new", memory="1G", gpus="0").open()
    assert new.try_alloc(GIB) == cuda.OUT_OF_MEMORY

    node.daemon()
    assert bindings_of(node, "old") == {0: ("bound", 3 * GIB), 1: ("draining", 3 * GIB)}
    assert bindings_of(node, "done") == {3: ("reserved", GIB)}
    assert [gpu["promised"] // GIB for gpu in node.status()["gpus"]] == [4, 0, 40, 1]
    node.gpushare("set", "new", "--memory", "2G")
    new.alloc(GIB)


def test_gpu_stays_closed_while_the_daemon_is_dead(make_node):
    node = make_node(2)
    daemon = node.daemon()
    other = node.launch().open()
    node.launch("--gpus", "1")
    node.gpushare("mode", "1", "exclusive")
    daemon.end()
    assert other.code("cuDevicePrimaryCtxRetain", OUT, 1) == cuda.DEVICE_UNAVAILABLE


def test_app_that_broke_a_mode_while_the_daemon_was_dead_runs_on_and_is_shown(make_node):
    node = make_node(1)
    daemon = node.daemon()
    node.gpushare("mode", "0", "exclusive")
    node.launch().open()
    daemon.end()
    late = node.puppet().open()
    node.daemon()
    assert "exclusive but has 2 apps" in node.status()["warnings"][0]
    late.alloc(GIB)


def test_kills_at_random_moments_lose_no_quota_and_no_reported_change(node):
    chance = random.Random(1)
    daemon = node.daemon()
    app = node.launch("--name", "train", "--gpus", "0", "--memory", "1000M").open()
    loop = 'n=$1; while "$0" set train --memory $((n += 2))M >/dev/null; do echo $n; done'
    reported = 1000
    for _ in range(15):
        setter = node.start("sh", "-c", loop, GPUSHARE, str(reported))
        wait_until(lambda setter=setter: setter.out)
        time.sleep(chance.uniform(0, 0.03))
        daemon.end()
        setter.finish()
        reported = int(setter.out.split()[-1])
        assert app.memory().total // MIB in (reported, reported + 2)
        app.free(app.alloc(100 * MIB))
        daemon = node.daemon()
        stored = json.loads((node.state_dir / "state.json").read_text())["apps"][0]
        assert stored["settings"]["memory"] in [
            f"{n // 1024}G" if n % 1024 == 0 else f"{n}M" for n in (reported, reported + 2)
        ]
        assert bindings_of(node, "train") == {0: ("bound", app.memory().total)}


def test_state_is_synced_and_renamed_before_the_reply(node):
    trace = node.root / "trace"
    calls = "trace=fsync,rename,renameat,renameat2,sendto,write"
    strace = [need("strace", "install strace"), "-qq", "-y", "-o", trace, "-e", calls]
    traced = node.start(*strace, GPUSHARE, "daemon")
    wait_until(node.daemon_pid, "a daemon")
    node.gpushare("mode", "0", "exclusive")
    node.gpushare("daemon", "stop")
    traced.finish()
    steps = [("fsync", "state.json.new"), ("rename", "state.json"), ("fsync", "/state>")]
    lines = iter(trace.read_text().splitlines())
    for call, mark in [*steps, ("", "reply")]:
        assert any(line.startswith(call) and mark in line for line in lines), (call, mark)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is damaged"),
        ('{"version":1,"gpus":[', "is damaged"),
        ('{"version":1,"gpus":[],"users":[{"uid":1,"memory":"x"}],"apps":[]}', "not a size"),
        ('{"version":2}', "newer release"),
    ],
)
def test_damaged_or_newer_state_is_never_overwritten(node, text, said):
    daemon, state = node.daemon(), node.state_dir / "state.json"
    state.write_text(text)
    assert said in refusal(node, "mode", "0", "exclusive")
    assert node.status()["gpus"][0]["mode"] == "time-slicing"
    daemon.terminate()
    assert daemon.finish() == 0
    assert said in refusal(node, "daemon")
    assert str(state) in refusal(node, "run", "true", code=125)
    assert state.read_text() == text


def test_change_that_cannot_be_stored_is_not_made(node):
    app = node.launch("--name", "train", "--memory", "1G").open()
    (node.state_dir / "state.json.new").mkdir()
    assert "nothing was changed" in refusal(node, "set", "train", "--memory", "2G")
    assert app.memory().total == GIB


def test_two_daemons_share_neither_a_folder_nor_a_state_file(node):
    node.daemon()
    assert "already running" in refusal(node, "daemon")
    elsewhere = {"GPUSHARE_DIR": str(node.root / "elsewhere")}
    assert "its own GPUSHARE_STATE_DIR" in refusal(node, "daemon", env=elsewhere)


def test_each_folder_has_its_own_state_under_the_home(node):
    files = set()
    for folder in ("one", "two", "one"):
        env = {"GPUSHARE_DIR": str(node.root / folder), "GPUSHARE_STATE_DIR": None}
        daemon = node.start(GPUSHARE, "daemon", env=env)
        wait_until((node.root / folder / "control.sock").exists, "a daemon")
        status = json.loads(node.gpushare("status", "--json", env=env).stdout)
        files.add(status["daemon"]["state_file"])
        node.gpushare("daemon", "stop", env=env)
        assert daemon.finish() == 0
    assert [file.startswith(f"{node.home}/.local/state/gpushare/") for file in files] == [True] * 2


def test_daemon_without_a_home_says_what_may_be_lost(node):
    node.daemon(env={"GPUSHARE_STATE_DIR": None, "HOME": "/proc/nobody"})
    node.gpushare("mode", "0", "exclusive")
    assert "may be lost at a reboot" in node.status()["warnings"][0]


def test_daemon_ends_when_its_folder_is_removed(node):
    daemon = node.daemon()
    shutil.rmtree(node.dir)
    daemon.wait(30)
    assert "removed" in daemon.err


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b"\xff\x00garbage", "cannot read the request"),
        (b'{"version":1,"op":"fly"}', "cannot read the request"),
        (b'{"version":1,"op":"status","x":' + b"[" * 100_000, "cannot read the request"),
        (b'{"version":9,"op":"status"}', "version 1 of the protocol, not 9"),
        (b'{"version":1,"op":"start","app":"ghost","request":{},"reachable":[]}', "no segment"),
        (b"x" * (1 << 20), "limit of 1 MiB"),
    ],
    ids=["bytes", "op", "nesting", "version", "no segment", "long"],
)
def test_garbage_gets_a_refusal(node, line, said):
    node.daemon()
    with connection(node) as client:
        with contextlib.suppress(BrokenPipeError):
            client.sendall(line + b"\n")
        assert said in json.loads(client.recv(4096))["message"]
    assert node.status()["apps"] == []


def test_silent_and_slow_clients_keep_nobody_out(node):
    node.start("sh", "-c", 'ulimit -n 256; exec "$0" daemon', GPUSHARE)
    wait_until(node.daemon_pid, "a daemon")
    with contextlib.ExitStack() as stack:
        for number in range(300):
            client = stack.enter_context(connection(node))
            client.sendall([b"", b'{"version":1,', b'{"version":1,"op":"status"}\n'][number % 3])
        app = node.launch("--gpus", "auto", "--memory", "1G").open()
        assert (app.memory().total, app.stderr) == (GIB, "")


@pytest.mark.parametrize("damage", ["emptied", "cut short", "noise", "ones", "overstated"])
def test_damaged_segment_takes_nothing_from_others(make_node, damage):
    node = make_node(1)
    daemon = node.daemon()
    node.gpushare("mode", "0", "memory-slicing")
    node.launch("--name", "bad", "--memory", "1G").open().stop()
    good = node.launch("--name", "good", "--memory", "1G").open()
    path = segment_of(node, "bad")
    if damage in ("emptied", "cut short"):
        os.truncate(path, 0 if damage == "emptied" else 8192)
    elif damage == "overstated":
        overwrite(path, QUOTA, struct.pack("Q", 1 << 40))
        overwrite(path, FIGURES, struct.pack("QQ", 15 * GIB, 15 * GIB))
    else:
        size = path.stat().st_size
        overwrite(
            path, 0, random.Random(1).randbytes(size) if damage == "noise" else b"\xff" * size
        )
    for _ in range(2):
        node.gpushare("set", "good", "--memory", "14G")
        assert good.memory().total == 14 * GIB
        assert app_of(node, "good")["state"] == "running"
        node.gpushare("set", "good", "--memory", "1G")
        assert daemon.poll() is None
        daemon.end()
        daemon = node.daemon()


def test_terms_that_an_app_rewrites_are_put_back(make_node):
    node = make_node(2)
    app = node.launch("--name", "train", "--gpus", "0,1", "--memory", "1G").open(1)
    node.gpushare("unbind", "train", "0")
    overwrite(segment_of(node, "train"), ACCESS, struct.pack("I", 1))
    overwrite(segment_of(node, "train"), QUOTA + 128, struct.pack("Q", 8 * GIB + 1))
    assert bindings_of(node, "train") == {1: ("bound", GIB)}
    assert app.memory().total == GIB
    assert app.code("cuDevicePrimaryCtxRetain", OUT, 0) == cuda.DEVICE_UNAVAILABLE


def test_change_that_was_given_up_on_is_not_made_later(node):
    daemon = node.daemon()
    daemon.send_signal(signal.SIGSTOP)
    change = {"op": "change", "change": "mode", "gpu": "0", "settings": {"mode": "exclusive"}}
    with connection(node) as client:
        client.sendall(json.dumps({"version": 1, **change}).encode() + b"\n")
    daemon.send_signal(signal.SIGCONT)
    assert node.status()["gpus"][0]["mode"] == "time-slicing"
    with connection(node) as client:
        client.sendall(json.dumps({"version": 1, **change}).encode() + b"\n")
        assert json.loads(client.recv(4096))["reply"] == "done"
