"""Runs a grid's cells one after another."""

from typing import Any

import torch

from cutlayer.errors import InputError, RunError
from cutlayer.experiment import Cell, Experiment, Grid
from cutlayer.sweep import results
from cutlayer.sweep.folder import SweepFolder, cell_name
from cutlayer.training import Extension, Inputs, Observer, RunFolder, check_run, storage, train_run
from cutlayer.training.summary import versions


class SweepObserver(Observer):
    def entered(self, cell: Cell, index: int, count: int) -> None:
        """The next run is this cell's."""


def train_sweep(
    grid: Grid,
    inputs: Inputs,
    folder: SweepFolder,
    resume: bool,
    observer: SweepObserver,
    extension: Extension,
) -> dict[str, Any]:
    """Every cell is checked before any trains. One that fails is recorded, and the rest go on."""
    folder.require_usable(resume)
    threads = folder.threads() or torch.get_num_threads()
    runs = [
        (
            cell,
            _with_threads(cell.experiment, threads),
            RunFolder(folder.path / cell_name(cell.values)),
        )
        for cell in grid.cells
    ]
    faults: list[str] = []
    for _, experiment, run in runs:
        try:
            check_run(experiment, inputs, run, resume, extension)
        except InputError as error:
            faults += error.faults
    if faults:
        raise InputError(*faults)

    with storage.owning(folder.path):
        folder.require_usable(resume)
        folder.begin(grid, threads)
        cells, summaries = [], []
        for index, (cell, experiment, run) in enumerate(runs):
            observer.entered(cell, index, len(runs))
            try:
                summary = train_run(experiment, inputs, run, resume, observer, extension)
            except RunError as error:
                observer.note(str(error))
                summary = _failure(run, error)
            scores = {key: summary.get(key) for key in results.COLUMNS}
            scores |= results.stability_columns(summary)
            summaries.append({key: summary[key] for key in results.POOLED if key in summary})
            cells.append({"folder": run.path.name, "settings": cell.values} | scores)
        return _finish(grid, folder, cells, results.over_seeds(cells, summaries))


def _with_threads(experiment: Experiment, threads: int) -> Experiment:
    return experiment.model_copy(update={"train": experiment.train.with_defaults(threads=threads)})


def _failure(run: RunFolder, error: RunError) -> dict[str, Any]:
    written = run.read_summary()
    if written and written["status"] != "complete":
        return written
    return {"status": "failed", "error": str(error)}


def _finish(
    grid: Grid, folder: SweepFolder, cells: list[dict[str, Any]], groups: list[dict[str, Any]]
) -> dict[str, Any]:
    failed = sum(cell["status"] != "complete" for cell in cells)
    summary = {
        "format": storage.FORMAT,
        "kind": "sweep",
        "versions": versions(),
        "status": "failed" if failed == len(cells) else "complete",
        "failed_cells": failed,
        "sweep": grid.axes,
        "groups": groups,
        "cells": cells,
    }
    if len(groups) == 1 and "stability" in groups[0]:  # a sweep over seeds alone has one result
        summary |= {
            key: value
            for key, value in groups[0].items()
            if key not in ("settings", "runs", "complete")
        }
    storage.write_text(folder.results, results.to_csv(cells))
    storage.write_json(folder.summary, summary)
    if failed == len(cells):
        raise RunError(f"Every cell of the sweep failed. The first: {cells[0]['error']}")
    return summary
