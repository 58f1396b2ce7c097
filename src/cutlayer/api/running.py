"""`run` and `demo`."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from torch import nn

from cutlayer.api.folders import Location, output_folder
from cutlayer.api.progress import watching
from cutlayer.api.reporting import draw_in_place
from cutlayer.api.result import Result
from cutlayer.data import Data
from cutlayer.errors import InputError
from cutlayer.experiment import load_grid
from cutlayer.sweep import SweepFolder, train_sweep
from cutlayer.training import Extension, Inputs, RunFolder, settings_faults, train_run

Experiment = Location | Mapping[str, Any] | None


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `run`."""

    model: nn.Module | None
    data: Data | Mapping[str, Data] | None
    test: Data | None
    overrides: Mapping[str, Any] | None
    out: Location | None
    resume: bool
    report: bool
    progress: bool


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

    Raises:
        InputError: The settings, the data or the model cannot be used. Nothing was trained.
        RunError: The run diverged or failed. Its last good checkpoint is kept.

    >>> settings = {"data.source": "digits", "method.name": "ssl", "train.rounds": 5}
    >>> result = run(settings, report=False, progress=False)
    >>> result.summary["test_accuracy"] > 0.9
    True
    """
    given: RunOptions = {"model": model, "data": data, "test": test, "overrides": overrides}
    given |= {"out": out, "resume": resume, "report": report, "progress": progress}
    return run_extended(Extension(), experiment, **given)


def run_extended(
    extension: Extension,
    experiment: Experiment,
    *,
    model: nn.Module | None = None,
    data: Data | Mapping[str, Data] | None = None,
    test: Data | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: Location | None = None,
    resume: bool = False,
    report: bool = True,
    progress: bool = True,
) -> Result:
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    source = {} if experiment is None else experiment
    if not isinstance(source, Mapping):
        source = Path(source).expanduser()
    inputs = Inputs(data, test, model)
    grid = load_grid(source, {**(overrides or {}), **inputs.settings}, settings_faults)
    name = source.stem if isinstance(source, Path) else "run"
    with output_folder(out, name) as folder:
        with watching(progress) as observer:
            if resume and not folder.exists():
                observer.note(f"{folder} holds nothing to resume, so the run starts afresh.")
            try:
                if grid.axes:
                    train_sweep(grid, inputs, SweepFolder(folder), resume, observer, extension)
                else:
                    train_run(
                        grid.cells[0].experiment,
                        inputs,
                        RunFolder(folder),
                        resume,
                        observer,
                        extension,
                    )
            except KeyboardInterrupt as interrupt:
                if folder.exists() and any(folder.iterdir()):
                    interrupt.add_note(f"Continue with --out {shlex.quote(str(folder))} --resume")
                raise
        if report:
            draw_in_place(folder)
    return Result(folder)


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
