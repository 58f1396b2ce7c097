"""Under multi-label classification each label of a row is present or absent, and has one logit.

The loss is PyTorch's `binary_cross_entropy_with_logits`, as the mean over the row's labels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cutlayer.tasks import ranking
from cutlayer.tasks.classification import AVERAGE_PRECISION, MACRO_AUC, ODDS_BINS
from cutlayer.tasks.task import LOSS, Loss, NpArray, Scores, Task


def _bce(output: Tensor, targets: Tensor, **options: Any) -> Tensor:
    logits = output.reshape(targets.shape)
    losses = functional.binary_cross_entropy_with_logits(
        logits, targets, reduction="none", **options
    )
    return losses.mean(dim=1)


def _macro(metric: ranking.RankMetric, scores: Scores) -> float | None:
    return ranking.macro(metric, scores.columns["logit"], scores.columns["present"])


def _f1(logits: NpArray, present: NpArray) -> float | None:
    both = present.sum() + (logits > 0).sum()
    return float(2 * (logits[present] > 0).sum() / both) if both else None


class MultiLabel(Task):
    name = "multi-label"
    targets = "label sets"
    losses: ClassVar[Mapping[str, Loss]] = {"bce": Loss(_bce)}
    metrics = (
        LOSS,
        replace(MACRO_AUC, compute=partial(_macro, ranking.auc), scope="round"),
        replace(AVERAGE_PRECISION, compute=partial(_macro, ranking.average_precision)),
    )
    weighs_classes = True
    private_columns = ("logit", "present")

    def __str__(self) -> str:
        return f"{len(self.classes)} labels"

    @cached_property
    def loss(self) -> Loss:
        """Return the loss. In training, a class weight is the `pos_weight` of its label."""

        def weighted(output: Tensor, targets: Tensor) -> Tensor:
            weights = output.new_tensor(self.class_weights) if self.class_weights else None
            return _bce(
                output, targets.lerp(targets.new_tensor(0.5), self.smoothing), pos_weight=weights
            )

        return Loss(_bce, weighted) if self.smoothing or self.class_weights else self.losses["bce"]

    def columns(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"logit": output.reshape(targets.shape), "present": targets > 0.5}

    def details(self, scores: Scores) -> dict[str, Any]:
        if not len(scores):
            return {"per_label": []}
        metrics = {"auc": ranking.auc, "average_precision": ranking.average_precision, "f1": _f1}
        each = zip(
            self.classes, scores.columns["logit"].T, scores.columns["present"].T, strict=True
        )
        per_label = [
            {"label": label, "positives": int(present.sum())}
            | {name: metric(logits, present) for name, metric in metrics.items()}
            for label, logits, present in each
        ]
        return {"per_label": per_label}

    def guessing(self, scores: Scores) -> dict[str, float]:
        shares = scores.columns["present"].mean(axis=0)
        return {"macro_auc": 0.5, "average_precision": shares.sum() / max(1, (shares > 0).sum())}

    def preferred_metrics(self, skewed: bool) -> Sequence[str]:
        return ["macro_auc", "average_precision", "loss"]

    def predict(self, outputs: NpArray) -> tuple[NpArray, NpArray]:
        logits = torch.from_numpy(outputs).reshape(len(outputs), -1)
        return (logits > 0).long().numpy(), logits.sigmoid().numpy()

    def to_statistics(self, scores: Scores) -> dict[str, Tensor]:
        each = zip(np.arcsinh(scores.columns["logit"].T), scores.columns["present"].T, strict=True)
        counts = np.stack([ranking.histogram(*label, *ODDS_BINS) for label in each])
        return super().to_statistics(scores) | {"histograms": torch.from_numpy(counts)}

    def from_statistics(self, statistics: Mapping[str, Tensor], rows: int) -> Scores:
        counts = statistics["histograms"].numpy()
        present = np.arange(rows)[:, None] < counts[:, 1].sum(axis=1)
        logits = [
            ranking.values_from(*label, ODDS_BINS[1])
            for label in zip(counts, present.T, strict=True)
        ]
        columns = {"logit": np.stack(logits, axis=1), "present": present}
        return replace(super().from_statistics(statistics, rows), columns=columns)
