"""Whether time and memory follow the work, and not the size of the federation or the run."""

import statistics
import subprocess
import time
from dataclasses import replace
from functools import partial

from benchmarks.memory import COMMAND, peaks
from benchmarks.table import header, in_turn, row
from benchmarks.workloads import WORKLOADS, time_cutlayer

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
        row(
            workload.name,
            *(f"{size / 1e6:.0f}" for size in peaks(replace(workload, rounds=_LONG_RUN), "run")),
        )
    print(f"\ncutlayer --help: {statistics.median(_help_seconds() for _ in range(9)):.2f} s")


def _help_seconds() -> float:
    began = time.perf_counter()
    subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)
    return time.perf_counter() - began
