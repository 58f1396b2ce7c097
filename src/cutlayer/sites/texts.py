"""At real sites every text is padded to `model.max_tokens`, so that all rows have one shape."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cutlayer.config import Experiment
from cutlayer.data import Federation, Rows, Source
from cutlayer.data.source import Array, Examples
from cutlayer.methods.registry import METHODS
from cutlayer.models.pretrained import PADDING, is_pretrained
from cutlayer.training.texts import tokenised, with_task, with_token_rows


def as_tokens(experiment: Experiment, source: Source) -> tuple[Experiment, Source]:
    """Settle a pretrained model's task, and turn a site's texts into token ids."""
    reads_text = source.train.is_text and is_pretrained(experiment.model.name)
    if reads_text and source.form and source.form.outcomes:  # even if this site's labels are all 0
        model = experiment.model.with_defaults(task="text-classification")
        experiment = experiment.model_copy(update={"model": model})
    experiment = with_task(experiment, source)
    if not reads_text:
        return experiment, source
    source, model = tokenised(source, experiment.model)

    def padded(ids: Array) -> Array:
        missing = (model.max_tokens or 0) - ids.shape[1]
        return np.pad(ids, ((0, 0), (0, missing)), constant_values=PADDING)

    rows = source.train
    rows = replace(rows, x=padded(rows.x), y=padded(rows.y) if source.token_targets else rows.y)
    return experiment.model_copy(update={"model": model}), replace(source, train=rows)


def in_batches(experiment: Experiment, rows: Federation) -> Federation:
    """Trim each batch to its longest text, unless it crosses a cut, whose shapes are checked."""
    if not (rows.form and rows.form.text):
        return rows
    trimmed = with_token_rows(rows)
    if not METHODS[experiment.method.name].placement.is_split:
        return trimmed
    return replace(rows, rows=_WholeRows(rows.rows.x, rows.rows.y, trimmed.rows.dtype))


def settled_at_coordinator(
    experiment: Experiment, rows: Federation
) -> tuple[Experiment, Federation]:
    """Settle for placeholder rows what the sites have settled for their own."""
    is_text, has_labels = bool(rows.form and rows.form.text), rows.target_kind != "tokens"
    x = np.array([""], object) if is_text else np.zeros((0, *rows.rows.shape))
    experiment = with_task(
        experiment, Source(Examples("the sites", x, np.array([has_labels], int)))
    )
    if is_text:
        model = experiment.model.with_defaults(max_tokens=rows.rows.shape[0])
        experiment = experiment.model_copy(update={"model": model})
    return experiment, in_batches(experiment, rows)


@dataclass(frozen=True)
class _WholeRows(Rows):
    def readings(self) -> list[Self]:
        return [self]
