"""The benchmark's scenario and the GPU check's group run on the simulator. No speed is judged."""

import re
import sys

from harness import ROOT


def test_the_benchmark_runs_every_way_and_judges_each_target(node):
    brief = ["--cards", "4", "--seconds", "0.3", "--shortest-ms", "10"]
    env = {"PYTHONPATH": str(ROOT / "tests")}

    done = node.run(sys.executable, "-m", "bench.reuse", *brief, env=env, check=False)

    verdicts = re.findall(r": \**(met|MISSED)", done.stdout)
    assert (done.stdout.count("| 4 GiB |"), len(verdicts)) == (4, 4), done.stderr
    assert done.returncode == ("MISSED" in verdicts)


def test_the_gpu_check_passes(node):
    report = node.root / "report"

    node.run(ROOT / "scripts/gpu-check", "--report", report, "reuse")

    assert (report / "report.json").read_text().count('"outcome": "passed"') == 6
