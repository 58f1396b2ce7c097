"""Settings, and the files that hold them."""

from cutlayer.experiment.data_settings import DataSettings
from cutlayer.experiment.files import is_glob, parse_assignment, read_toml, to_toml
from cutlayer.experiment.grid import Cell, Grid, label, load_grid
from cutlayer.experiment.model_settings import ModelSettings
from cutlayer.experiment.settings import (
    AT_SITES,
    DEFAULTS,
    IN_MEMORY,
    KEYS,
    AuditSettings,
    Experiment,
    LinkSettings,
    MethodSettings,
    TrainSettings,
)
from cutlayer.experiment.validation import Fault, validate

__all__ = [
    "AT_SITES",
    "DEFAULTS",
    "IN_MEMORY",
    "KEYS",
    "AuditSettings",
    "Cell",
    "DataSettings",
    "Experiment",
    "Fault",
    "Grid",
    "LinkSettings",
    "MethodSettings",
    "ModelSettings",
    "TrainSettings",
    "is_glob",
    "label",
    "load_grid",
    "parse_assignment",
    "read_toml",
    "to_toml",
    "validate",
]
