"""A run that began before `data.infer_columns` existed goes on reading its table as it did."""

from dataclasses import replace

from cutlayer.config import AT_SITES, Experiment
from cutlayer.training.checkpoint import Identity
from cutlayer.training.inputs import Inputs

_KEY = "data.infer_columns"


def with_its_reading(
    stored: Identity, experiment: Experiment, inputs: Inputs
) -> tuple[Identity, Experiment]:
    """Turn the setting off only where it changes the rows, since it also keys private draws."""
    if stored.settings.get(_KEY):
        return stored, experiment
    if experiment.data.source != AT_SITES and inputs.source(experiment.data).inferred_columns:
        experiment = experiment.changed({_KEY: False})
    settings = stored.settings | {_KEY: experiment.data.infer_columns}
    return replace(stored, settings=settings), experiment
