"""Labels as class indices, or targets as numbers."""

from typing import Any

import numpy as np

from cutlayer.data.source import Array, Examples, Form
from cutlayer.errors import InputError

MAX_CLASSES = 50_000


def encode_targets(
    parts: list[Examples], as_classes: bool, form: Form | None = None, fewest: int = 2
) -> tuple[list[Array], list[Any]]:
    """Each part's targets, and the sorted classes (none in a regression)."""
    if not as_classes and parts[0].y.dtype.kind != "U":
        return [part.y.reshape(len(part.y), -1).astype(np.float64) for part in parts], []
    if form and form.label and parts[0].y.dtype.kind == "f":
        y = np.concatenate([part.y for part in parts])
        raise InputError(
            f"{parts[0].origin}: the label {form.label!r} has numbers such as "
            f"{y[np.argmax(y % 1 != 0)]:g}, which are not classes. To predict a number, set "
            'train.loss = "mse". If another column is the label, name it in data.label.'
        )
    labels = [_labels(part) for part in parts]
    classes = np.unique(np.concatenate(labels))
    origin = parts[0].origin
    if len(classes) < fewest:
        raise InputError(f"{origin}: every label is {classes[0].item()!r}: two classes are needed.")
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{origin}: y has {len(classes):,} different labels, and the limit is "
            f'{MAX_CLASSES:,} classes. To predict a number, set train.loss = "mse".'
        )
    order = class_order(classes, is_table=form is not None)
    places = np.argsort(order)
    return [places[np.searchsorted(classes, part)] for part in labels], classes[order].tolist()


def class_order(classes: Array, is_table: bool) -> Array:
    """Of sorted labels. A table's classes have one order, however their letters were cased."""
    keys = np.char.lower(classes) if is_table and classes.dtype.kind == "U" else classes
    return np.argsort(keys, kind="stable")


def _labels(examples: Examples) -> Array:
    y = examples.y
    if y.ndim == 2 and y.dtype.kind != "U" and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return np.asarray(y.argmax(axis=1))
    if y.ndim > 1:
        raise InputError(
            f"{examples.origin}: y has shape {y.shape}, but classes need one label or one one-hot "
            'vector a row. To predict several numbers, set train.loss = "mse".'
        )
    if y.dtype.kind == "U":
        return y
    if y.dtype.kind == "f" and (odd := np.flatnonzero((y % 1 != 0) | (abs(y) >= 2.0**63))).size:
        raise InputError(
            f"{examples.origin}: the label {y[odd[0]]:g} in row {odd[0]} is not a class. "
            'To predict a number, set train.loss = "mse".'
        )
    return y.astype(np.int64)


def probabilities(outputs: Array, loss: str) -> Array:
    """(row, class). Under "mse" the outputs estimate them already, and need only trimming."""
    if loss == "mse":
        weights = outputs.clip(1e-12, None)
    else:
        weights = np.exp(outputs - outputs.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
