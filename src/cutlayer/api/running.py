"""`run` and `demo`."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from cutlayer.api.folders import Location, resumable_folder
from cutlayer.api.options import Options
from cutlayer.api.progress import watching
from cutlayer.api.reporting import MOST_CELL_PAGES, draw_cell, draw_in_place
from cutlayer.api.result import Result
from cutlayer.consortium import Comparison
from cutlayer.data import Data
from cutlayer.experiment import Grid, load_grid
from cutlayer.pools import ray_pool
from cutlayer.sweep import SweepFolder, Work, train_sweep
from cutlayer.training import Extension, Inputs, RunFolder, settings_faults, train_run

Experiment = Location | Mapping[str, Any] | None


def run(
    experiment: Experiment = None,
    *,
    model: nn.Module | None = None,
    data: Data | Mapping[str, Data] | None = None,
    test: Data | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: Location | None = None,
    resume: bool = False,
    report: bool = True,
    progress: bool = True,
    workers: int | None = None,
    ray: str | None = None,
) -> Result:
    """Train one experiment, or its whole sweep.

    Args:
        experiment: A TOML file, or a mapping of the same form. Keys may be nested or dotted.
        model: Takes the place of `model.name`. It is copied, and never changed.
        data: Takes the place of `data.source`: a pair (inputs, targets), a `Dataset`,
            or a mapping from each client's name to one of those.
        test: Takes the place of `data.test`.
        overrides: Settings that win over the experiment's, as `--set` does.
        out: The run folder. By default, a new one under `runs/`.
        resume: Continue the run in `out`.
        report: Draw `report.html` and the figures.
        progress: Show progress on standard error.
        workers: The processes that train a sweep's cells. By default, one for each core.
        ray: A Ray cluster's address, or "local", to spread the cells or the clients over.

    Raises:
        InputError: The settings, the data or the model cannot be used. Nothing was trained.
        RunError: The run diverged or failed. Its last good checkpoint is kept.

    >>> settings = {"data.source": "digits", "method.name": "ssl", "train.rounds": 5}
    >>> result = run(settings, report=False, progress=False)
    >>> result.summary["test_accuracy"] > 0.9
    True
    """
    options = Options(model, data, test, overrides, out, resume, report, progress, workers, ray)
    return run_extended(Comparison(), experiment, options)


def source_of(experiment: Experiment) -> Path | Mapping[str, Any]:
    source = {} if experiment is None else experiment
    return source if isinstance(source, Mapping) else Path(source).expanduser()


def run_extended(extension: Extension, experiment: Experiment, options: Options) -> Result:
    source, inputs = source_of(experiment), Inputs(options.data, options.test, options.model)
    grid = load_grid(source, {**(options.overrides or {}), **inputs.settings}, settings_faults)
    with resumable_folder(options.out, source) as folder:
        _train(grid, inputs, folder, extension, options)
        if options.report:
            draw_in_place(folder)
    return Result(folder)


def _train(
    grid: Grid, inputs: Inputs, folder: Path, extension: Extension, options: Options
) -> None:
    resume, cluster = options.resume, ray_pool(options.ray) if options.ray else nullcontext()
    with cluster as pool, watching(options.progress) as observer:
        if resume and not folder.exists():
            observer.note(f"{folder} holds nothing to resume, so the run starts afresh.")
        if grid.is_sweep:
            draws_cells = options.report and len(grid.cells) <= MOST_CELL_PAGES
            work, sweep = Work(extension, draw_cell if draws_cells else None), SweepFolder(folder)
            train_sweep(grid, inputs, sweep, resume, observer, work, options.workers, pool)
        else:
            (cell,) = grid.cells
            train_run(cell.experiment, inputs, RunFolder(folder), resume, observer, extension, pool)


def demo(
    *,
    overrides: Mapping[str, Any] | None = None,
    out: Location | None = None,
    resume: bool = False,
    report: bool = True,
    progress: bool = True,
) -> Result:
    """Compare sequential and federated split learning on handwritten digits, offline."""
    file = Path(__file__).with_name("demo.toml")
    return run(file, overrides=overrides, out=out, resume=resume, report=report, progress=progress)
