"""This module lists the analyses that every run has."""

from cutlayer.analysis.clinical import Clinical
from cutlayer.analysis.comparison import Comparison
from cutlayer.training import Analysis


def usual_analyses(by_default: bool = True) -> list[Analysis]:
    """Without `by_default`, one that trains more models runs only if the settings ask for it."""
    return [Clinical(), Comparison(by_default)]
