"""Data as it was read, checked but not yet shared out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlayer.errors import InputError

Array = NDArray[Any]
_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class Examples:
    origin: str  # for messages
    x: Array
    y: Array


@dataclass(frozen=True)
class Source:
    train: Examples
    test: Examples | None = None
    files: dict[str, int] | None = None  # each file's name and row count, in the order of `train`
    one_file_per_client: bool = False  # unless the settings say otherwise
    labelled: bool = False  # its targets are known to be classes, whatever the loss
    standardise: bool = False
    notes: tuple[str, ...] = ()


def checked_examples(origin: str, x: Array, y: Array) -> Examples:
    """Refuse what cannot be trained on, and give images the shape (channels, height, width)."""
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y):
        raise InputError(
            f"{origin}: x has shape {x.shape} and y has shape {y.shape}, "
            "but they need the same number of rows."
        )
    faults = []
    if x.size == 0 or y.size == 0:
        faults.append(f"{origin}: holds no data (x has shape {x.shape}, y has shape {y.shape}).")
    if x.dtype.kind not in "biuf":
        faults.append(f"{origin}: x must hold real numbers, and holds {x.dtype}.")
    if y.dtype.kind not in "biufUS":
        faults.append(f"{origin}: y must hold numbers or text, and holds {y.dtype}.")
    for name, values in (("x", x), ("y", y)):
        if values.dtype.kind == "f" and values.size:
            bad = np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))
            if bad.size:
                faults.append(
                    f"{origin}: {name} has NaN or infinite values in {bad.size} of its rows, "
                    f"first in row {bad[0]} (counting from 0). Fill or remove them."
                )
    if faults:
        raise InputError(*faults)
    if y.dtype.kind == "S":
        y = np.char.decode(y, errors="replace")
    return Examples(origin, _as_inputs(x), y.reshape(-1) if y.size == len(y) else y)


def _as_inputs(x: Array) -> Array:
    if x.ndim == 1 or (x.ndim == 3 and x.dtype == np.uint8):
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] in _CHANNEL_COUNTS and x.shape[1] not in _CHANNEL_COUNTS:
        x = x.transpose(0, 3, 1, 2)
    if x.dtype.kind == "f":
        dtype: type = np.float32 if x.itemsize <= 4 else np.float64
    else:
        dtype = np.uint8 if x.dtype == np.uint8 else np.int64
    return np.require(x, dtype, ["C_CONTIGUOUS", "WRITEABLE"])


def require_alike(parts: Sequence[Examples]) -> None:
    """Rows from several places must mean the same thing."""
    first = parts[0]
    faults = [
        f"{part.origin} has {found}, but {first.origin} has {wanted}."
        for part in parts[1:]
        for found, wanted in zip(_traits(part), _traits(first), strict=True)
        if found != wanted
    ]
    if faults:
        raise InputError(*faults)


def _traits(examples: Examples) -> tuple[str, ...]:
    x, y = examples.x, examples.y
    return (
        f"rows of shape {x.shape[1:]}",
        "uint8 pixels, which are scaled" if x.dtype == np.uint8 else "values used as they are",
        f"targets of shape {y.shape[1:]}",
        "text labels" if y.dtype.kind == "U" else "numeric labels",
    )


def joined(parts: Sequence[Examples], origin: str) -> Examples:
    require_alike(parts)
    if len(parts) == 1:
        return parts[0]
    x, y = np.concatenate([part.x for part in parts]), np.concatenate([part.y for part in parts])
    return Examples(origin, x, y)
