"""This module scores an arm's predictions, with 95% intervals that are paired for a gain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cutlayer.data.source import Array
from cutlayer.tasks import curves, estimates
from cutlayer.tasks.estimates import Estimate

MEASURES = ("auc", "balanced_accuracy", "mae")  # those that have an interval here


@dataclass(frozen=True)
class Predicted:
    measure: str  # by which the arms are compared
    truth: Array  # class indices, or (row, target)
    outputs: Array  # (row, class) probabilities, or (row, target)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        parts = [part for part in parts if len(part.truth)] or parts
        truths, outputs = [part.truth for part in parts], [part.outputs for part in parts]
        return cls(parts[0].measure, np.concatenate(truths), np.concatenate(outputs))

    @property
    def hits(self) -> Array:
        return np.asarray(self.outputs.argmax(axis=1) == self.truth, float)

    def scores(self) -> dict[str, Any]:
        return scores(self)

    def gain_over(self, worse: Self) -> dict[str, Any]:
        return gain(self, worse)


def scores(predicted: Predicted) -> dict[str, Any]:
    """Return the scores, with None for an undefined one. `interval` is for their own measure."""
    main = _estimate(predicted)
    found = {"rows": len(predicted.truth), predicted.measure: main.value if main else None}
    if not len(predicted.truth):
        return found | {"interval": None}
    if predicted.measure == "mae":
        squares = np.mean((predicted.outputs - predicted.truth) ** 2)
        variance = predicted.truth.var(axis=0).mean()
        found["rmse"] = float(squares**0.5)
        found["r2"] = float(1 - squares / variance) if variance else None
    else:
        found["balanced_accuracy"] = estimates.balanced_accuracy(
            predicted.truth, predicted.hits
        ).value
        found["accuracy"] = float(predicted.hits.mean())
    interval = main and (main.of_an_error() if predicted.measure == "mae" else main.of_a_share())
    return found | {"interval": interval}


def gain(better: Predicted, worse: Predicted) -> dict[str, Any]:
    """Return by how much the first beats the second on the same rows. A lower error is a gain."""
    first, second = _estimate(better), _estimate(worse)
    if first is None or second is None:
        return {"value": None, "interval": None}
    value = (first.value - second.value) * (-1 if better.measure == "mae" else 1)
    paired = [one - other for one, other in zip(first.strata, second.strata, strict=True)]
    if (margin := Estimate(value, paired).half_width()) is None:
        return {"value": value, "interval": None}
    most = np.inf if better.measure == "mae" else 1.0
    return {"value": value, "interval": [max(value - margin, -most), min(value + margin, most)]}


def calibration(predicted: Predicted) -> dict[str, list[float]]:
    """Return the mean prediction and the mean outcome, in bins.

    Of two classes the second is predicted. Of more it is whether the likeliest is right.
    """
    if predicted.measure == "balanced_accuracy":
        expected, observed = predicted.outputs.max(axis=1), predicted.hits
    else:
        expected = predicted.outputs[:, -1]
        observed = predicted.truth.reshape(len(expected), -1)[:, -1]
    return curves.calibration(expected, observed)


def _estimate(predicted: Predicted) -> Estimate | None:
    if not len(predicted.truth):
        return None
    if predicted.measure == "mae":
        return estimates.mean(np.abs(predicted.outputs - predicted.truth).mean(axis=1))
    if predicted.measure == "balanced_accuracy":
        return estimates.balanced_accuracy(predicted.truth, predicted.hits)
    with np.errstate(divide="ignore"):  # the odds still rank rows whose probability rounds to 1
        odds = np.log(predicted.outputs[:, 1]) - np.log(predicted.outputs[:, 0])
    return estimates.auc(odds, predicted.truth == 1)
