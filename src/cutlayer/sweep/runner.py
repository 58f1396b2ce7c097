"""A sweep from start to end: check, tune, train and sum up."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from cutlayer.errors import RunError
from cutlayer.experiment import Cell, Grid
from cutlayer.pools import LocalPool, Pool
from cutlayer.sweep import results, tuning
from cutlayer.sweep.cells import Summary, SweepObserver, Trainer, Work
from cutlayer.sweep.checks import check_sweep
from cutlayer.sweep.comparison import compare
from cutlayer.sweep.folder import SweepFolder
from cutlayer.sweep.scores import score_of
from cutlayer.training import Inputs, storage
from cutlayer.training.machine import demand_of
from cutlayer.training.summary import versions


def train_sweep(
    grid: Grid,
    inputs: Inputs,
    folder: SweepFolder,
    resume: bool,
    observer: SweepObserver,
    work: Work,
    workers: int | None = None,
    pool: Pool | None = None,
) -> Summary:
    """A cell that fails is recorded, and the rest go on. Without a pool, it uses this machine."""
    folder.require_usable(resume)
    # Whoever trains the cells, since the number of threads changes their rounding.
    threads = folder.threads() or max(1, torch.get_num_threads() // len(grid.cells))
    grid = replace(grid, cells=[_with_threads(cell, threads) for cell in grid.cells])
    room = check_sweep(grid, inputs, folder, work.extension)
    with ExitStack() as held:
        held.enter_context(storage.owning(folder.path))
        folder.require_usable(resume)
        if not pool and (size := _local_workers(grid, workers, room)) > 1:
            pool = held.enter_context(LocalPool(size))
        trainer = Trainer(work, inputs, folder, observer, pool)
        cells, tried = grid.cells, []
        if pilots := tuning.pilots(grid):
            folder.begin(grid, pilots, threads)
            summaries = trainer.train("tuning", pilots)
            tried = tuning.trials(grid, pilots, summaries, score_of(grid, summaries))
            cells = tuning.chosen_cells(grid, tried)
        folder.begin(grid, cells, threads)
        summary = _summary(grid, folder, cells, trainer.train("sweep", cells), tried)
        folder.finish(summary)
    for note in summary["notes"]:
        observer.note(note)
    if summary["status"] == "failed":
        first = summary["cells"][0]["error"]
        raise RunError(f"Every cell of the sweep failed. The first: {first}")
    return summary


def _with_threads(cell: Cell, threads: int) -> Cell:
    train = cell.experiment.train.with_defaults(threads=threads)
    return replace(cell, experiment=cell.experiment.model_copy(update={"train": train}))


def _local_workers(grid: Grid, asked: int | None, room: int) -> int:
    """Unless asked, as many as the cores and the memory allow, and one to a GPU."""
    demands = [demand_of(cell.experiment.train) for cell in grid.cells]
    cores = torch.get_num_threads() // max(demand.cores for demand in demands)
    usual = 1 if any(demand.gpus for demand in demands) else min(cores, room)
    return min(asked or usual, len(grid.cells))


def _summary(
    grid: Grid,
    folder: SweepFolder,
    cells: Sequence[Cell],
    summaries: Sequence[Summary],
    tried: Sequence[tuning.Trial],
) -> Summary:
    rows: list[dict[str, Any]] = [
        {"folder": folder.run(cell).path.name, "settings": cell.values} | results.columns(summary)
        for cell, summary in zip(cells, summaries, strict=True)
    ]
    groups = results.over_seeds(rows, summaries)
    failed = sum(row["status"] != "complete" for row in rows)
    summary = {
        "format": storage.FORMAT,
        "kind": "sweep",
        "versions": versions(),
        "status": "failed" if failed == len(rows) else "complete",
        "failed_cells": failed,
        "sweep": grid.axes,
        "notes": tuning.at_an_end(grid, tried),
        "comparison": compare(grid, rows, score_of(grid, summaries)),
        "tuning": list(tried),
        "groups": groups,
        "cells": rows,
    }
    if len(groups) == 1 and "stability" in groups[0]:  # a sweep over seeds alone has one result
        summary |= tuning.without(groups[0], ("settings", "runs", "complete"))
    return summary
