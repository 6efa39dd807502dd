"""Python programs share a GPU: its memory under quotas, and its time by weight."""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gpu_check.driver import GIB, DriverError
from gpu_check.nvml import Nvml

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "target/release"
ROOM_NEEDED = 5 * GIB
TIME_LIMIT_S = 120
CONTEST_S = 2


class DemoError(Exception):
    """A step did not go as it should."""


def installed_gpu() -> tuple[int, str] | None:
    """The index and a description of the first GPU with room for the demo."""
    with contextlib.suppress(OSError, DriverError):
        nvml = Nvml()
        for index, uuid in enumerate(nvml.uuids()):
            if nvml.memory(uuid).free >= ROOM_NEEDED:
                kind = "the simulator" if nvml.is_simulated(uuid) else "a real GPU"
                return index, f"{kind}: GPU {index}, {nvml.name(uuid)}"
    return None


class Stage:
    """Runs gpushare on private folders. `stack` ends whatever it starts."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpushare-")))
        dropped = ("GPUSHARE_", "CUDA_")
        self.env = {name: text for name, text in os.environ.items() if not name.startswith(dropped)}
        self.env["GPUSHARE_DIR"] = str(self.folder / "run")
        self.env["GPUSHARE_STATE_DIR"] = str(self.folder / "state")
        self.env["GPUSHARE_CONFIG"] = os.devnull
        self.env["PYTHONUNBUFFERED"] = "1"
        self.env["PYTHONPATH"] = str(HERE.parent)

    def simulate(self) -> None:
        machine = self.folder / "sim"
        for arguments in ("init", machine), ("set", machine, "contended=true"):
            subprocess.run([BUILD / "gpusim", *arguments], stdout=subprocess.DEVNULL, check=True)
        self.env |= {"GPUSIM_DIR": str(machine), "LD_LIBRARY_PATH": str(machine / "lib")}

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        return self.stack.enter_context(self._running(arguments))

    def start_daemon(self) -> None:
        daemon = self.start("daemon")
        status = [str(BUILD / "gpushare"), "status"]
        while subprocess.run(status, env=self.env, capture_output=True).returncode != 0:
            if daemon.poll() is not None:
                raise DemoError(f"the daemon did not start:\n{daemon.communicate()[0]}")
            time.sleep(0.02)

    def start_worker(self, name: str, gpu: int, quota: str, mib: int) -> subprocess.Popen[str]:
        run = ["run", "--name", name, "--gpus", str(gpu), "--memory", quota, "--"]
        print(f"$ gpushare {shlex.join(run)} python worker.py {mib} &")
        return self.start(*run, sys.executable, "worker.py", str(mib))

    def start_spinner(self, name: str, gpu: int, weight: int) -> subprocess.Popen[str]:
        run = ["run", "--name", name, "--gpus", str(gpu), "--weight", str(weight), "--"]
        print(f"$ gpushare {shlex.join(run)} python spinner.py &")
        spinner = self.start(*run, sys.executable, "spinner.py")
        relay(name, spinner, until="running")
        return spinner

    def command(self, *arguments: str) -> None:
        print(f"$ gpushare {shlex.join(arguments)}", flush=True)
        subprocess.run([BUILD / "gpushare", *arguments], env=self.env, check=True)

    @contextlib.contextmanager
    def _running(self, arguments: tuple[str, ...]) -> Iterator[subprocess.Popen[str]]:
        with subprocess.Popen(
            [BUILD / "gpushare", *arguments],
            env=self.env,
            cwd=HERE,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def relay(name: str, worker: subprocess.Popen[str], *, until: str, never: str = "\0") -> None:
    for line in worker.stdout or ():
        print(f"  {name} | {line}", end="", flush=True)
        if line.startswith(until):
            return
        if line.startswith(never):
            break
    raise DemoError(f"{name} did not say {until!r}")


def kernels_run(spinner: subprocess.Popen[str]) -> int:
    assert spinner.stdin and spinner.stdout
    print(file=spinner.stdin, flush=True)
    if not (line := spinner.stdout.readline()).strip().isdigit():
        raise DemoError(f"a program said {line!r}")
    return int(line)


def show_shares(spinners: dict[str, subprocess.Popen[str]]) -> None:
    for spinner in spinners.values():
        kernels_run(spinner)
    time.sleep(CONTEST_S)
    counts = {name: kernels_run(spinner) for name, spinner in spinners.items()}
    for name, count in counts.items():
        part = count / max(1, sum(counts.values()))
        print(f"  in {CONTEST_S} s, {name} ran {part:.0%} of the kernels")


def finish(*programs: subprocess.Popen[str]) -> None:
    for program in programs:
        program.communicate()
        if program.returncode != 0:
            raise DemoError(f"a program exited with {program.returncode}")


def play(stage: Stage, simulator: bool) -> None:
    installed = None if simulator else installed_gpu()
    if installed:
        print(f"Using {installed[1]}.")
    else:
        why = "as asked" if simulator else f"as no real GPU has {ROOM_NEEDED // GIB} GiB free"
        print(f"Using the simulator, {why}.")
        stage.simulate()
    gpu = installed[0] if installed else 0
    stage.start_daemon()

    print("\n1. Two programs start on one GPU. Each sees its quota as the card's size.\n")
    serve = stage.start_worker("serve", gpu, "1536M", 512)
    relay("serve", serve, until="got all", never="out of memory")
    train = stage.start_worker("train", gpu, "1536M", 2048)
    relay("train", train, until="out of memory", never="got all")

    print("\n2. train has met its quota, though the card has room.\n")
    stage.command("status")

    print("\n3. The quota is raised while train runs, and it goes on.\n")
    stage.command("set", "train", "--memory", "3G")
    relay("train", train, until="got all")
    stage.command("status")

    finish(serve, train)

    print("\n4. Two programs each want all of the GPU's time. Their weights divide it.\n")
    weights = {"big": 70, "small": 30}
    spinners = {name: stage.start_spinner(name, gpu, weight) for name, weight in weights.items()}
    show_shares(spinners)
    stage.command("status")

    print("\n5. A weight is changed while they run. Status averages the last few seconds.\n")
    stage.command("set", "big", "--weight", "10")
    show_shares(spinners)
    stage.command("status")
    finish(*spinners.values())
    print("\nAll programs have finished.")


def give_up(number: int, _frame: object) -> None:
    raise DemoError(f"no end after {TIME_LIMIT_S} s" if number == signal.SIGALRM else "interrupted")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--simulator", action="store_true", help="even if there is a real GPU")
    parser.add_argument("--no-build", action="store_true", help="use target/release as it is")
    arguments = parser.parse_args()
    for number in (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, give_up)
    signal.alarm(TIME_LIMIT_S)
    try:
        with contextlib.ExitStack() as stack:
            play(Stage(stack), arguments.simulator)
    except (DemoError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"scripts/demo: {error}")


if __name__ == "__main__":
    main()
