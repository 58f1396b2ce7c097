"""This package takes one run from its settings to its folder."""

from cutlayer.training.analysis import Analysis, Findings, Observer, TrainedRun
from cutlayer.training.backends import Backend, RayBackend, Workers
from cutlayer.training.checkpoint import Progress
from cutlayer.training.earlier_run import EarlierRun
from cutlayer.training.folder import RunFolder
from cutlayer.training.inputs import Inputs, settings_faults
from cutlayer.training.run import check_run, train_run
from cutlayer.training.trainer import Trainer

__all__ = [
    "Analysis",
    "Backend",
    "EarlierRun",
    "Findings",
    "Inputs",
    "Observer",
    "Progress",
    "RayBackend",
    "RunFolder",
    "TrainedRun",
    "Trainer",
    "Workers",
    "check_run",
    "settings_faults",
    "train_run",
]
