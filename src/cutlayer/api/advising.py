"""`advise`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from cutlayer.advice import AdviceFolder, Limits, give_advice
from cutlayer.api.folders import Location, resumable_folder
from cutlayer.api.options import Options
from cutlayer.api.progress import watching
from cutlayer.api.reporting import draw_in_place
from cutlayer.api.result import Result
from cutlayer.api.running import Experiment, source_of
from cutlayer.costs import Speeds
from cutlayer.data import Data
from cutlayer.experiment import load_grid
from cutlayer.training import Inputs, settings_faults


def advise(
    experiment: Experiment = None,
    *,
    client_memory: float | None = None,
    available: int | None = None,
    keep_labels: bool = False,
    train_time: float | None = None,
    budget: float = 300,
    model: nn.Module | None = None,
    data: Data | Mapping[str, Data] | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: Location | None = None,
    resume: bool = False,
    report: bool = True,
    progress: bool = True,
    **speeds: float,
) -> Result:
    """Choose a method, cut, step size, schedule and local steps by pilots on validation rows.

    The summary has the `explanation`, the `candidates`, and the path of a ready `experiment`.
    The speeds are those of `cuts`, and the arguments not listed here are `run`'s.

    Args:
        client_memory: In MB.
        available: How many clients can work at once.
        keep_labels: Labels may not leave the clients.
        train_time: The seconds that the real training may take. By default, the experiment's own.
        budget: About the most seconds to spend on pilots.
    """
    Options(out=out, resume=resume)
    limits = Limits(Speeds(**speeds), client_memory, available, keep_labels, train_time, budget)
    source, inputs = source_of(experiment), Inputs(data, None, model)
    grid = load_grid(source, {**(overrides or {}), **inputs.settings}, settings_faults)
    with resumable_folder(out, source) as folder:
        with watching(progress) as observer:
            give_advice(grid, inputs, limits, AdviceFolder(folder), resume, observer)
        if report:
            draw_in_place(folder)
    return Result(folder)
