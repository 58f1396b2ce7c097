"""Segmentation predicts a class for each pixel, voxel or token. A negative class is ignored.

With p the softmax and y one-hot, a row's Dice loss is 1 − the mean over the classes of
(2Σpy + 1)/(Σp + Σy + 1) (Milletari et al. 2016). Cross-entropy is the mean over the batch's pixels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cutlayer.errors import InputError
from cutlayer.tasks.classification import classes_refusal, with_zero_logit
from cutlayer.tasks.task import LOSS, Loss, Metric, NpArray, OutputBatch, Scores, Task

# These take logits as (row, class, place), and targets as (row, place).


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    losses = functional.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
    return losses.sum(dim=1) / (targets >= 0).sum(dim=1).clamp(min=1)


def _dice(logits: Tensor, targets: Tensor) -> Tensor:
    actual = targets[:, None] == torch.arange(logits.shape[1], device=logits.device)[:, None]
    predicted = logits.softmax(dim=1) * (targets >= 0)[:, None]
    overlaps = 2 * (predicted * actual).sum(dim=2) + 1
    return 1 - (overlaps / (predicted.sum(dim=2) + actual.sum(dim=2) + 1)).mean(dim=1)


def _both(logits: Tensor, targets: Tensor) -> Tensor:
    return _dice(logits, targets) + _cross_entropy(logits, targets)


def _pooled_loss(scores: Scores) -> Any:
    """Count each pixel's cross-entropy alike, as training does, however many its row ignores."""
    mean, summed = (scores.columns[name] for name in ("cross-entropy", "summed cross-entropy"))
    return (scores.losses - mean).mean() + summed.sum() / (scores.columns["actual"].sum() or 1)


def _dice_by_class(scores: Scores) -> list[float | None]:
    """Return each class's Dice score, from its counts pooled over the rows."""
    overlap, predicted, actual = (
        scores.columns[n].sum(0) for n in ("overlap", "predicted", "actual")
    )
    return [
        float(2 * o / n) if n else None for o, n in zip(overlap, predicted + actual, strict=True)
    ]


def _mean_dice(scores: Scores) -> Any:
    each = [value for value in _dice_by_class(scores)[1:] if value is not None]
    return np.mean(each) if each else None


def _pixel_accuracy(scores: Scores) -> Any:
    places = scores.columns["actual"].sum()
    return scores.columns["overlap"].sum() / places if places else None


@dataclass(frozen=True, eq=False)
class Segmentation(Task):
    name = "segmentation"
    targets = "masks"
    losses: ClassVar[Mapping[str, Loss]] = {
        "cross-entropy": Loss(_cross_entropy),
        "dice": Loss(_dice),
        "dice+cross-entropy": Loss(_both),
    }
    metrics = (
        replace(LOSS, compute=_pooled_loss),
        Metric("dice", "Dice", _mean_dice),
        Metric("pixel_accuracy", "Pixel accuracy (%)", _pixel_accuracy, digits=2, scale=100),
    )
    weighs_classes = True

    class_axis: int | None = 1  # of the outputs: 1, −1, or None for one logit without an axis

    def __str__(self) -> str:
        return f"segmentation into {len(self.classes)} classes"

    @cached_property
    def loss(self) -> Loss:
        def by_row(output: Tensor, targets: Tensor) -> Tensor:
            return self.losses[self.loss_name].by_row(
                self.logits(output).flatten(2), targets.flatten(1)
            )

        def of_the_batch(output: Tensor, targets: Tensor) -> Tensor:
            logits, targets = self.logits(output).flatten(2), targets.flatten(1)
            total = _dice(logits, targets).mean() if "dice" in self.loss_name else logits.sum() * 0
            if "cross-entropy" not in self.loss_name or not (targets >= 0).any():
                return total
            weight = logits.new_tensor(self.class_weights) if self.class_weights else None
            options: Any = {"ignore_index": -1, "label_smoothing": self.smoothing}
            return total + functional.cross_entropy(logits, targets, weight, **options)

        return Loss(by_row, of_the_batch)

    def logits(self, output: Tensor) -> Tensor:
        """Return the outputs with a logit for each class on the second axis."""
        axis = self.class_axis
        return with_zero_logit(output[:, None] if axis is None else output.movedim(axis, 1))

    @classmethod
    def count_outputs(cls, trials: Sequence[OutputBatch]) -> int:
        axis = _class_axis(trials)
        return 1 if axis is None else int(trials[0].output.shape[axis])

    def fitted(self, trials: Sequence[OutputBatch], wanted: int) -> Self:
        if (found := self.count_outputs(trials)) != wanted and (found, wanted) != (1, 2):
            raise classes_refusal(found, self.classes)
        if self.loss_name == "dice" and (self.smoothing or self.class_weights):
            raise InputError(
                'train.label_smoothing and train.class_weights do not apply to "dice".'
            )
        return replace(self, class_axis=_class_axis(trials))

    def columns(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        targets, classes = targets.flatten(1), len(self.classes)
        logits = self.logits(output).flatten(2)
        predicted, mean = logits.max(dim=1).indices, logits.new_zeros(len(targets))
        if "cross-entropy" in self.loss_name:
            mean = _cross_entropy(logits, targets)

        def counts(labels: Tensor, counted: Tensor) -> Tensor:
            totals = targets.new_zeros(len(targets), classes)
            return totals.scatter_add_(1, labels.clamp(min=0), counted.long())

        return {
            "overlap": counts(targets, predicted == targets),
            "predicted": counts(predicted, targets >= 0),
            "actual": counts(targets, targets >= 0),
            "cross-entropy": mean.double(),
            "summed cross-entropy": mean.double() * (targets >= 0).sum(dim=1),
        }

    def as_given(self, output: Tensor, targets: Tensor) -> tuple[Any, Any]:
        return super().as_given(output, targets.masked_fill(targets < 0, self.ignored))

    def details(self, scores: Scores) -> dict[str, Any]:
        per_class = []
        if len(scores):
            places = scores.columns["actual"].sum(axis=0).round().astype(int).tolist()
            each = zip(self.classes, _dice_by_class(scores), places, strict=True)
            per_class = [
                {"class": label, "dice": dice, "test_pixels": n} for label, dice, n in each
            ]
        return {"per_class": per_class, "class_axis": self.class_axis}

    def guessing(self, scores: Scores) -> dict[str, float]:
        places = scores.columns["actual"].sum(axis=0)
        found = {"pixel_accuracy": places.max() / max(1, places.sum())}
        if (
            counted := places[1:][places[1:] > 0]
        ).size:  # one class everywhere, and 0 for the others
            found["dice"] = 2 * counted.max() / (counted.max() + places.sum()) / counted.size
        return found

    def preferred_metrics(self, skewed: bool) -> Sequence[str]:
        return ["dice", "pixel_accuracy", "loss"]

    def predict(self, outputs: NpArray) -> tuple[NpArray, None]:
        likeliest = self.logits(torch.from_numpy(outputs)).max(dim=1).indices.numpy()
        return np.array(self.classes)[likeliest], None


def _class_axis(trials: Sequence[OutputBatch]) -> int | None:
    """Find the axis without which the outputs have the targets' shape, in every trial."""

    def fits(axis: int | None, output: Tensor, targets: Tensor) -> bool:
        if axis is None:
            return output.shape == targets.shape
        return output.ndim > 2 and output.select(axis, 0).shape == targets.shape

    axes = [axis for axis in (1, -1, None) if all(fits(axis, *trial[:2]) for trial in trials)]
    output, targets = (tuple(tensor.shape[1:]) for tensor in trials[0][:2])
    if not axes:
        raise InputError(
            f"The targets do not fit the outputs: a row's targets have shape {targets}, and its "
            f"outputs {output}. The model must give a logit for each class at each of those places."
        )
    if axes[1:] and len(targets) == 1 and targets[0] > 1:
        raise InputError(
            f"A row's outputs have the shape {output}, so either axis could be the classes'. "
            "Pad the rows to another length, or pass a loss of your own."
        )
    return axes[0]
