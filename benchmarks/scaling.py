"""Whether time and memory follow the work, and not the size of the federation or the run."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.table import header, in_turn, row
from benchmarks.workloads import WORKLOADS, Workload, settings_of, time_cutlayer

_COMMAND = (sys.executable, "-m", "cutlayer")
_LONG_RUN = 1000


def report(turns: int) -> None:
    header("Model", "100 of 1,000 (ms)", "100 of 10,000", "1,000 of 10,000")
    for workload in WORKLOADS[:3]:
        runs = [
            partial(time_cutlayer, replace(workload, active=active, rounds=4), {"data.clients": of})
            for active, of in ((100, 1000), (100, 10_000), (1000, 10_000))
        ]
        few, many, busy = (timing.median for timing in in_turn(turns, *runs))
        ratios = f"{many / few:.2f}× that", f"{busy / many:.1f}× that"
        row(workload.model, f"{few:.0f}", *ratios)

    header("Workload", "Peak by round 100 (MB)", f"Peak by round {_LONG_RUN:,} (MB)")
    for workload in WORKLOADS[:3]:
        row(workload.name, *(f"{size / 1e6:.0f}" for size in _peaks(workload)))
    print(f"\ncutlayer --help: {statistics.median(_help_seconds() for _ in range(9)):.2f} s")


def _peaks(workload: Workload) -> tuple[int, int]:
    """Resident memory, sampled from outside, of the command as a user runs it."""
    with tempfile.TemporaryDirectory() as folder:
        file, metrics = Path(folder, "empty.toml"), Path(folder, "run", "metrics.jsonl")
        file.touch()
        changes = [f"data.source={workload.source}"]
        for section, values in settings_of(replace(workload, rounds=_LONG_RUN)).items():
            changes += [
                f"{section}.{k}={json.dumps(v)}" for k, v in values.items() if v is not None
            ]
        command = [*_COMMAND, "run", str(file), "--no-report", f"--out={metrics.parent}"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        early, peak = 0, 0
        with psutil.Popen([*command, *(f"--set={change}" for change in changes)], **quiet) as run:
            while run.poll() is None:
                peak = max(peak, run.memory_info().rss)
                if not early and metrics.exists() and metrics.read_bytes().count(b"\n") >= 100:
                    early = peak
                time.sleep(0.02)
        if run.returncode:
            raise SystemExit(f"Error: {workload.name} ended with status {run.returncode}.")
    return early, peak


def _help_seconds() -> float:
    began = time.perf_counter()
    subprocess.run([*_COMMAND, "--help"], check=True, capture_output=True)
    return time.perf_counter() - began
