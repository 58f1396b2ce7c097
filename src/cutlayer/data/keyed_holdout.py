"""This module sets each unit aside by a draw that follows from the seed and its key alone.

No other row, and no label, has a part in the draw. So the shares are chances, and are not
stratified. `data.id` and DP-SGD both split the rows in this way.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from cutlayer.config import DataSettings
from cutlayer.data.source import Array, Source
from cutlayer.sampling.draws import Key


def keyed_aside(
    units: Sequence[bytes], data: DataSettings, seed: int, fold: int
) -> tuple[Array, Array]:
    """Mark the held-out rows, and the validation rows. Each `fold` has other validation rows."""
    holdout, draws = data.holdout or 0, keyed_uniform((seed, "holdout"), units)
    if data.folds and data.fold:
        held = (draws * data.folds).astype(int) == data.fold - 1
    else:
        held = draws < holdout
    validated = keyed_uniform((seed, "validation", fold), units) < data.validation / (1 - holdout)
    return held, validated & ~held


def units_by_id(source: Source) -> list[bytes]:
    """Name each row's unit by its group, which must stay on one side, or else by its id."""
    assert source.ids is not None
    names = source.ids if source.group_names is None else source.group_names.fill_null(source.ids)
    return list(map(named_unit, names))


def named_unit(name: str) -> bytes:
    return hashed(("group", name))


def keyed_uniform(key: Key, units: Sequence[bytes]) -> Array:
    hashes = b"".join(hashed((key, unit))[:8] for unit in units)
    return np.asarray((np.frombuffer(hashes, "<u8") >> np.uint64(11)) * 2.0**-53)


def hashed(value: Any) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=16).digest()
