"""One run, from its settings to its folder."""

from cutlayer.training.extension import Extension
from cutlayer.training.folder import RunFolder
from cutlayer.training.inputs import Inputs, settings_faults
from cutlayer.training.observer import Observer
from cutlayer.training.run import check_run, train_run

__all__ = [
    "Extension",
    "Inputs",
    "Observer",
    "RunFolder",
    "check_run",
    "settings_faults",
    "train_run",
]
