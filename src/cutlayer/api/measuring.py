"""`measure_stability` and `measure_bounds`."""

from typing import Unpack

from cutlayer.api.options import Options, RunOptions
from cutlayer.api.result import Result
from cutlayer.api.running import Experiment, run_extended
from cutlayer.stability import Bounding, Measurement


def measure_stability(
    experiment: Experiment = None, *, twins: int = 32, **options: Unpack[RunOptions]
) -> Result:
    """Train as `run` does, then again for each twin: the same run with one row replaced.

    The summary gains `stability`, the mean squared distance from a twin's model to the run's,
    with its `interval` and `noise_floor`, and the generalisation `gap`. The options are `run`'s.

    >>> settings = {"data.source": "digits", "model.name": "softmax", "train.rounds": 5}
    >>> summary = measure_stability(settings, twins=8, report=False, progress=False).summary
    >>> summary["noise_floor"] ** 2 < summary["stability"] < 0.01
    True
    """
    return run_extended(Measurement(twins), experiment, Options(**options))


def measure_bounds(
    experiment: Experiment = None, *, twins: int = 32, **options: Unpack[RunOptions]
) -> Result:
    """`measure_stability`, and under the summary's `bounds`, each bound's value and status."""
    return run_extended(Bounding(twins), experiment, Options(**options))
