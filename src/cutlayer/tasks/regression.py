"""Regression predicts a row of numbers.

With e the error, `mse` is ½‖e‖². `mae` and `huber` are PyTorch's, as means over the row's numbers.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cutlayer.tasks.task import LOSS, Loss, Metric, Scores, Task

_MOST_NUMBERS = 64  # a row, for which R² is kept
_ROWS_IN_A_BIN, _MOST_BINS, _PERCENTILES = 10, 20, (10, 25, 50, 75, 90)


def as_numbers(targets: Tensor, outputs: int) -> Tensor:
    """Turn class indices into one-hot rows, and leave numbers as they are."""
    return targets if targets.is_floating_point() else functional.one_hot(targets, outputs)


def _squared_error(output: Tensor, targets: Tensor) -> Tensor:
    output = output.reshape(len(targets), -1)
    return (output - as_numbers(targets, output.shape[1])).square().sum(dim=1) / 2


def _row_means(loss: Callable[..., Tensor], output: Tensor, targets: Tensor) -> Tensor:
    return loss(output.reshape(targets.shape), targets, reduction="none").mean(dim=1)


def _r2(scores: Scores) -> Any:
    errors, means, squares = (
        scores.columns[n].mean(0) for n in ("squared error", "y", "y squared")
    )
    variances = squares - means**2
    return np.mean(1 - errors / variances) if (variances > 1e-14 * squares).all() else None


def _mae(scores: Scores) -> Any:
    return scores.columns["absolute error"].mean()


def _rmse(scores: Scores) -> Any:
    return scores.columns["squared error"].mean() ** 0.5


SQUARED_ERROR = Loss(_squared_error)


class Regression(Task):
    name = "regression"
    targets = "numbers"
    losses: ClassVar[Mapping[str, Loss]] = {
        "mse": SQUARED_ERROR,
        "mae": Loss(partial(_row_means, functional.l1_loss)),
        "huber": Loss(partial(_row_means, functional.huber_loss)),
    }
    metrics = (
        LOSS,
        Metric("mae", "Mean absolute error", _mae, False, needs="absolute error"),
        Metric("rmse", "Root mean squared error", _rmse, False, needs="squared error"),
        Metric("r2", "R²", _r2, needs="y"),
    )
    private_columns = ("prediction", "residual")

    def columns(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Give the errors in the label's own units. The residuals are of the first number."""
        (mean, scale), output = self.unit, output.reshape(targets.shape).double()
        y, errors = targets.double() * scale, (targets.double() - output) * scale
        columns = {"absolute error": errors.abs().mean(dim=1), "residual": errors[:, 0]}
        columns["prediction"] = output[:, 0] * scale + mean
        if targets.shape[1] > _MOST_NUMBERS:
            return columns | {"squared error": errors.square().mean(dim=1)}
        return columns | {"squared error": errors.square(), "y": y, "y squared": y.square()}

    def as_given(self, output: Tensor, targets: Tensor) -> tuple[Any, Any]:
        mean, scale = self.unit
        return super().as_given(output * scale + mean, targets * scale + mean)

    def details(self, scores: Scores) -> dict[str, Any]:
        """Give the residuals' percentiles in bins of the prediction, which keeps no single row."""
        if "residual" not in scores.columns or len(scores) < _ROWS_IN_A_BIN:
            return {}
        predicted, residuals = scores.columns["prediction"], scores.columns["residual"]
        bins = np.array_split(np.argsort(predicted), min(_MOST_BINS, len(scores) // _ROWS_IN_A_BIN))
        found = np.array([np.percentile(residuals[rows], _PERCENTILES) for rows in bins])
        percentiles = dict(zip(map(str, _PERCENTILES), found.T.tolist(), strict=True))
        means = [float(predicted[rows].mean()) for rows in bins]
        return {"residuals": {"predicted": means, "percentiles": percentiles}}

    def guessing(self, scores: Scores) -> dict[str, float]:
        if "y" not in scores.columns:
            return {}
        y = scores.columns["y"]
        variances = (scores.columns["y squared"].mean(0) - y.mean(0) ** 2).clip(0)
        found = {"rmse": variances.mean() ** 0.5, "r2": 0.0}
        if "residual" in scores.columns:  # or else `y` holds real sites' means, and has no median
            found["mae"] = np.abs(y - np.median(y, axis=0)).mean()
        return found

    def preferred_metrics(self, skewed: bool) -> Sequence[str]:
        return ["loss", "mae", "rmse", "r2"]

    def to_statistics(self, scores: Scores) -> dict[str, Tensor]:
        """Add the counts that protocol 1 expects even here, as if there were one class."""
        counts = {f"{what} by class": torch.tensor([len(scores)]) for what in ("rows", "hits")}
        return super().to_statistics(scores) | counts
