"""Tensors, arrays and `Dataset`s handed to the Python API."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import Dataset, TensorDataset

from cutlayer.data import lazy
from cutlayer.data.datasets import as_array, read_dataset
from cutlayer.data.source import Examples, Source, checked_examples, joined
from cutlayer.errors import InputError, describe

Data = tuple[Any, Any] | Dataset[Any]
"""A pair (inputs, targets) of tensors or arrays, or a `Dataset` of (input, target) pairs."""


def source_from_objects(data: Data | Mapping[str, Data], origin: str) -> Source:
    """A mapping gives one client for each name."""
    if not isinstance(data, Mapping):
        return Source(_examples(data, origin, lazy.MOST_BYTES_HELD))
    if not data:
        raise InputError(f"{origin}: the mapping of clients is empty.")
    share = lazy.MOST_BYTES_HELD // len(data)
    parts = {str(name): _examples(data[name], f"{origin}[{name!r}]", share) for name in data}
    parts = dict(sorted(parts.items()))
    files = {name: len(part.y) for name, part in parts.items()}
    return Source(joined(list(parts.values()), origin), files=files, one_file_per_client=True)


def _examples(data: Data, origin: str, most_bytes: int) -> Examples:
    x: Any
    y: Any
    try:
        if type(data) is TensorDataset:
            x, y = data.tensors
        elif isinstance(data, Dataset):
            return read_dataset(data, origin, most_bytes)
        else:
            x, y = data
        return checked_examples(origin, as_array(x), as_array(y))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{origin}: should be a pair (inputs, targets), or a Dataset of (input, target) "
            f"pairs of one shape ({describe(error)})."
        ) from error
