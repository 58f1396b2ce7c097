"""This module decides what a site tells of its training rows, besides its updates."""

from typing import Literal

from cutlayer.config import Experiment
from cutlayer.sites.policy import PolicyError

# How its class counts, its table's summary and its training loss leave. Only with its "own" does a
# hash of its rows leave too.
Disclosure = Literal["own", "summed", "none"]


def disclosure_of(experiment: Experiment) -> Disclosure:
    """Return what the settings let a site tell. The coordinator and each site both ask."""
    if experiment.privacy.uses_dp_sgd:
        return "none"
    return "summed" if experiment.privacy.secure_aggregation else "own"


def require_encodable(experiment: Experiment, is_table: bool) -> None:
    if is_table and disclosure_of(experiment) == "none" and not experiment.data.schema:
        raise PolicyError(
            "data.schema: under DP-SGD a site sends no summary of its table, so the coordinator "
            "must give a public data dictionary. cutlayer schema writes a draft."
        )
