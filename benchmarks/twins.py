"""A stability measurement against retraining the plain loop once for each twin."""

import tempfile
from dataclasses import replace

import cutlayer
from benchmarks.memory import peaks
from benchmarks.plain import time_plain
from benchmarks.table import header, row
from benchmarks.workloads import WORKLOADS, settings_of

_TWINS, _ROUNDS, _MANY = 128, 20, 1024


def report() -> None:
    """The plain loop's runs all take equally long, so one is timed before and one after."""
    header("Model", f"{_TWINS} twins (s)", f"{_TWINS + 1} plain runs (s)", "Ratio")
    workloads = [replace(workload, active=20, rounds=_ROUNDS) for workload in WORKLOADS[:2]]
    for workload in workloads:
        settings = settings_of(workload)
        settings["data"]["source"] = workload.source
        rounds = time_plain(workload).round_ms
        with tempfile.TemporaryDirectory() as folder:
            quietly = {"out": folder, "report": False, "progress": False}
            ours = cutlayer.measure_stability(settings, twins=_TWINS, **quietly).summary["seconds"]
        rounds += time_plain(workload).round_ms
        plain = (_TWINS + 1) * _ROUNDS * sorted(rounds)[len(rounds) // 2] / 1000
        row(workload.model, f"{ours:.1f}", f"{plain:.0f}", f"{plain / ours:.0f}×")
    _, peak = peaks(workloads[0], "stability", f"--twins={_MANY}")
    print(f"\nPeak memory of {_MANY:,} softmax twins: {peak / 1e6:.0f} MB")
