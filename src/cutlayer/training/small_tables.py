"""The default `mlp` learns a table of a few hundred rows by heart, unless its weights decay."""

import math

from cutlayer.config import Experiment

MOST_ROWS = 2000  # past that, the default training is too short to overfit
# The others are on another scale, against which the same decay would be too strong or too weak.
_LOSSES = ("cross-entropy", "mse", "mae", "huber", "cox")


def small_table_defaults(experiment: Experiment, rows: int) -> dict[str, float]:
    """Return the settings that suit a table with so many training rows, at all sites together.

    They are for the default model alone, and never replace a value that the user gave.

    >>> from cutlayer.config import validate
    >>> small_table_defaults(validate({"data.source": "rows.csv"}), 225)
    {'train.weight_decay': 0.06}
    """
    given = experiment.model.model_fields_set | experiment.train.model_fields_set
    if given & {"hidden", "weight_decay"} or not suits_decay(experiment, rows):
        return {}
    return {"train.weight_decay": decay_for(rows)}


def suits_decay(experiment: Experiment, rows: int) -> bool:
    is_usual = experiment.model.name in (None, "mlp") and experiment.train.loss in _LOSSES
    return is_usual and rows <= MOST_ROWS and not experiment.privacy.uses_dp_sgd


def decay_for(rows: int) -> float:
    """Follow the noise in a mean gradient. Any more can shrink a weak signal's model to 0."""
    return round(0.9 / math.sqrt(rows), 3)
