"""These are the curves of a model that tells two classes apart, as the summary stores them."""

import numpy as np

from cutlayer.tasks.task import NpArray

Curve = dict[str, list[float]]
_MOST_POINTS, _ROWS_IN_BIN, _MOST_BINS = 200, 25, 10


def roc(values: NpArray, positive: NpArray) -> Curve:
    found, false = _flagged(values, positive)
    return {
        "false_positive_rate": [0.0, *(false / false[-1]).tolist()],
        "sensitivity": [0.0, *(found / found[-1]).tolist()],
    }


def precision_recall(values: NpArray, positive: NpArray) -> Curve:
    found, false = _flagged(values, positive)
    return {"recall": (found / found[-1]).tolist(), "precision": (found / (found + false)).tolist()}


def calibration(expected: NpArray, observed: NpArray) -> Curve:
    """Return the mean prediction and the mean outcome, in bins of about equally many rows.

    Equal predictions share a bin, or the rows' order would decide the curve.
    """
    count = min(len(expected), _MOST_BINS, max(2, len(expected) // _ROWS_IN_BIN))
    bins = np.searchsorted(np.quantile(expected, np.linspace(0, 1, count + 1))[1:-1], expected)
    members = [bins == place for place in np.unique(bins)]
    return {
        "predicted": [float(expected[rows].mean()) for rows in members],
        "observed": [float(observed[rows].mean()) for rows in members],
        "rows": [int(rows.sum()) for rows in members],
    }


def decision(probabilities: NpArray, positive: NpArray) -> Curve:
    """Return the net benefit, (TP − FP·t / (1 − t)) / n, of acting on a risk of t or more.

    See Vickers and Elkin (2006). For a rare class the thresholds end at twenty times its share.
    """
    thresholds = np.arange(1, 100) / 100 * min(1, 20 * positive.mean())
    found, false = (
        len(own) - np.searchsorted(np.sort(own), thresholds)
        for own in (probabilities[positive], probabilities[~positive])
    )
    benefit = (found - false * thresholds / (1 - thresholds)) / len(positive)
    return {"threshold": thresholds.tolist(), "net_benefit": benefit.tolist()}


def _flagged(values: NpArray, positive: NpArray) -> tuple[NpArray, NpArray]:
    """Count the true and false positives at each falling threshold, or at enough to draw."""
    order = np.argsort(-values, kind="stable")
    last = np.flatnonzero(np.diff(values[order], append=-np.inf))
    found = positive[order].cumsum()[last]
    false = last + 1 - found
    if len(last) <= _MOST_POINTS:
        return found, false
    length = found / found[-1] + false / false[-1]  # along the ROC curve, so a rare class counts
    kept = np.unique(np.searchsorted(length, np.linspace(0, 2, _MOST_POINTS)))
    return found[kept], false[kept]
