"""A language model predicts each next token. A target of −1 is padding, and counts for nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from torch import Tensor
from torch.nn import functional

from cutlayer.tasks.task import LOSS, Loss, Metric, OutputBatch, Scores, Task

_LARGEST_LOSS = 700  # past that, its exponential overflows


def _by_position(output: Tensor, targets: Tensor) -> Tensor:
    flat = output.reshape(targets.numel(), -1), targets.flatten()
    return functional.cross_entropy(*flat, ignore_index=-1, reduction="none").view_as(targets)


def _by_text(output: Tensor, targets: Tensor) -> Tensor:
    return _by_position(output, targets).sum(dim=1) / (targets >= 0).sum(dim=1)


def _by_token(output: Tensor, targets: Tensor) -> Tensor:
    return _by_position(output, targets)[targets >= 0]


def _mean_token_loss(scores: Scores) -> float:
    return float(np.average(scores.losses, weights=scores.columns["tokens"]))


def _perplexity(scores: Scores) -> float:
    return math.exp(min(_mean_token_loss(scores), _LARGEST_LOSS))


class LanguageModel(Task):
    name = "language-model"
    targets = "tokens"
    losses: ClassVar[Mapping[str, Loss]] = {"cross-entropy": Loss(_by_text, _by_token)}
    metrics = (
        replace(LOSS, compute=_mean_token_loss),
        Metric("perplexity", "Perplexity", _perplexity, False, summary_key="test_perplexity"),
    )

    def __str__(self) -> str:
        return "language model"

    def fitted(self, trials: Sequence[OutputBatch], wanted: int) -> Self:
        return self

    def columns(self, output: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"tokens": (targets >= 0).sum(dim=1)}

    def to_statistics(self, scores: Scores) -> dict[str, Tensor]:
        """Send the mean of the texts' summed losses, from which the mean over tokens follows."""
        summed = scores.losses * scores.columns["tokens"]
        return super().to_statistics(replace(scores, losses=summed))

    def from_statistics(self, statistics: Mapping[str, Tensor], rows: int) -> Scores:
        scores = super().from_statistics(statistics, rows)
        if scores.columns["tokens"].min() < 1:
            raise ValueError("texts have no token")
        return replace(scores, losses=scores.losses / scores.columns["tokens"])
