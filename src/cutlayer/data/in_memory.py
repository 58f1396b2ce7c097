"""Tensors, arrays and `Dataset`s handed to the Python API."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from cutlayer import draws, memory
from cutlayer.data.source import Array, Examples, Source, checked_examples, joined
from cutlayer.errors import InputError, describe

Data = tuple[Any, Any] | Dataset[Any]
"""A pair (inputs, targets) of tensors or arrays, or a `Dataset` of (input, target) pairs."""


def source_from_objects(data: Data | Mapping[str, Data], origin: str) -> Source:
    """A mapping gives one client for each name."""
    if not isinstance(data, Mapping):
        return Source(_examples(data, origin))
    if not data:
        raise InputError(f"{origin}: the mapping of clients is empty.")
    parts = {str(name): _examples(data[name], f"{origin}[{name!r}]") for name in data}
    parts = dict(sorted(parts.items()))
    files = {name: len(part.y) for name, part in parts.items()}
    return Source(joined(list(parts.values()), origin), files=files, one_file_per_client=True)


def _examples(data: Data, origin: str) -> Examples:
    x: Any
    y: Any
    try:
        if type(data) is TensorDataset:
            x, y = data.tensors
        elif isinstance(data, Dataset):
            x, y = _read_dataset(data, origin)
        else:
            x, y = data
        return checked_examples(origin, _array(x), _array(y))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{origin}: should be a pair (inputs, targets), or a Dataset of (input, target) "
            f"pairs of one shape ({describe(error)})."
        ) from error


def _read_dataset(dataset: Dataset[Any], origin: str) -> tuple[Array, Array]:
    count = len(dataset) if isinstance(dataset, Sized) else 0
    items: Iterable[Any] = (
        dataset if isinstance(dataset, IterableDataset) else map(dataset.__getitem__, range(count))
    )
    inputs, targets = list[Array](), list[Array]()
    with draws.borrowed_globals():
        draws.seed_globals(("dataset", origin))  # random transforms are drawn once, repeatably
        for x, y in items:
            inputs.append(_array(x).copy())
            targets.append(_array(y).copy())
            if len(inputs) == 1:
                memory.require(2 * count * inputs[0].nbytes, f"Reading {origin}", "Use a Subset.")
    return np.stack(inputs), np.stack(targets)


def _array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = np.asarray(values)
    # Data frames hand over text, and columns of mixed types, as Python objects.
    return np.array(array.tolist()) if array.dtype == object else array
