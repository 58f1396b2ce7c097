"""The workloads, in cutlayer and in its rivals."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.plain import time_plain
from benchmarks.table import header, in_turn, row
from benchmarks.workloads import Timing, Workload, images, time_cutlayer


def against_plain(workloads: Sequence[Workload], turns: int) -> None:
    header("Workload", "Model", "Method", "cutlayer (ms)", "Plain (ms)", "Ratio", "Accuracy (%)")
    for workload in workloads:
        ours, plain = in_turn(
            turns, partial(time_cutlayer, workload), partial(time_plain, workload)
        )
        times = f"{ours.median:.0f}", f"{plain.median:.0f}", f"{plain.median / ours.median:.2f}×"
        accuracies = f"{100 * ours.accuracy:.0f} and {100 * plain.accuracy:.0f}"
        row(workload.name, workload.model, workload.method, *times, accuracies)


def against_peers(workloads: Sequence[Workload], names: Sequence[str], turns: int) -> None:
    setups: dict[str, None] = {}

    def time_peer(name: str, data: Path, workload: Workload) -> Timing:
        result = peers.measure(name, data, workload.model, workload.active, workload.rounds)
        scored = f"{100 * result.accuracy:.0f}% accuracy"
        setups[f"{workload.name}, {name} {result.version}: {result.setup}; {scored}"] = None
        return Timing(result.round_ms[1:], result.accuracy)

    header("Workload", "cutlayer (ms)", *(f"{name} (ms)" for name in names), "Against the fastest")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "mnist.npz")
        x, y, x_test, y_test = images("mnist")
        np.savez(data, x=x, y=y, x_test=x_test, y_test=y_test)
        for workload in (w for w in workloads if (w.method, w.source) == ("fedavg", "mnist")):
            rivals = (partial(time_peer, name, data, workload) for name in names)
            ours, *others = (
                t.median for t in in_turn(turns, partial(time_cutlayer, workload), *rivals)
            )
            row(
                workload.name,
                *(f"{ms:.0f}" for ms in (ours, *others)),
                f"{min(others) / ours:.1f}×",
            )
    print("", *setups, sep="\n")
