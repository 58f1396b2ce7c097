"""A threshold flags a row whose probability of the second class is at least so high."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cutlayer.tasks.classification import MARGIN_BINS, probabilities_of
from cutlayer.tasks.estimates import wilson
from cutlayer.tasks.task import Scores

_CHOICE = ("wanted_sensitivity", "probability", "validation_positives")
_ROUNDING = 2e-6  # of a margin, so that the deciding row is still flagged when predicted again


def chosen_threshold(
    validation: Scores, sensitivity: float, binned: bool = False
) -> dict[str, Any] | None:
    """Return the highest threshold with this sensitivity, if any of the rows is positive.

    `binned` scores were made up from histograms, so the threshold is the lower edge of a bin.
    """
    if "margin" not in validation.columns:
        return None
    margins = np.sort(validation.columns["margin"][validation.columns["label"] == 1])[::-1]
    if not (count := len(margins)):
        return None
    margin = float(margins[np.argmax(np.arange(1, count + 1) / count >= sensitivity)])
    bins, widest = MARGIN_BINS
    margin -= widest / bins if binned else _ROUNDING
    if binned and margin <= -widest:  # the lowest bin has no lower edge
        margin = -np.inf
    probability = float(probabilities_of(np.array(margin)))
    return dict(zip(_CHOICE, (sensitivity, probability, count), strict=True))


def at_threshold(test: Scores, threshold: Mapping[str, Any]) -> dict[str, Any]:
    """Return the threshold, with its confusion matrix and its rates on these rows."""
    found = {key: threshold[key] for key in _CHOICE}
    if "margin" not in test.columns:
        return found
    flagged = probabilities_of(test.columns["margin"]) >= threshold["probability"]
    tn, fp, fn, tp = np.bincount(2 * test.columns["label"] + flagged, minlength=4).tolist()
    return found | {
        "confusion": {
            "true_positive": tp,
            "false_negative": fn,
            "false_positive": fp,
            "true_negative": tn,
        },
        "sensitivity": _rate(tp, fn),
        "specificity": _rate(tn, fp),
        "positive_predictive_value": _rate(tp, fp),
        "negative_predictive_value": _rate(tn, fn),
    }


def _rate(right: int, wrong: int) -> dict[str, Any]:
    if not (total := right + wrong):
        return {"value": None, "interval": None}
    return {"value": right / total, "interval": wilson(right, total)}
