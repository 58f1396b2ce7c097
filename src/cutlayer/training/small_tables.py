"""The default `mlp` learns a table of a few hundred rows by heart, unless its weights decay."""

import math

from cutlayer.config import Experiment

_MOST_ROWS = 2000  # past that, the default training is too short to overfit
# The others are on another scale, against which the same decay would be too strong or too weak.
_LOSSES = ("cross-entropy", "mse", "mae", "huber", "cox")


def small_table_defaults(experiment: Experiment, rows: int) -> dict[str, float]:
    """Return the settings that suit a table with so many training rows, at all sites together.

    They are for the default model alone, and never replace a value that the user gave.

    >>> from cutlayer.config import validate
    >>> small_table_defaults(validate({"data.source": "rows.csv"}), 225)
    {'train.weight_decay': 0.05}
    """
    model, train = experiment.model, experiment.train
    is_default = model.name in (None, "mlp") and "hidden" not in model.model_fields_set
    if not is_default or "weight_decay" in train.model_fields_set or train.loss not in _LOSSES:
        return {}
    if experiment.privacy.uses_dp_sgd or rows > _MOST_ROWS:
        return {}
    return {"train.weight_decay": decay_for(rows)}


def decay_for(rows: int) -> float:
    """Follow the noise in a mean gradient. A third more can shrink a weak signal's model to 0."""
    return round(0.75 / math.sqrt(rows), 3)
