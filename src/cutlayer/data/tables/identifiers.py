"""This module tells which columns name the rows, and so are no use as features."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from cutlayer.data.tables.encoding import kind_of

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|mrn|(?<!_at_)(?<!mass.)index|ssn)$|^id[\W_]|^unnamed|^rownames?$"
    r"|^(case|p|pat|patient|subj|subject|record|row|sample|study|user)[\W_]?(id|n[or]\.?|number)$)"
    r"|[a-z]I[dD]$"
)
_FEW_ROWS = 20


def looks_like_id(column: pl.Series, sizes: Sequence[int]) -> bool:
    """Judge by its name or by its values. Either is enough for a warning."""
    values = _of_largest_file(column, sizes)
    is_named = _ID_NAME.search(column.name) and values.n_unique() > len(values) / 20
    return bool(is_named) or _are_keys(values, in_any_steps=False)


def is_plainly_id(column: pl.Series, sizes: Sequence[int]) -> bool:
    """Tell words that hardly ever repeat, or numbers with both the name and the look of keys."""
    values = _of_largest_file(column, sizes)
    if kind_of(column) == "category":
        known = column.drop_nulls()
        # Where a rare remark is all that a column holds, its presence may tell something.
        is_full = len(known) > len(column) / 2
        return is_full and _are_keys(values) and known.n_unique() > 0.9 * len(known)
    if not _are_keys(values):
        return False
    # "passengerid" ends as "paid" does, so it takes numbers with hardly a gap.
    is_count = np.ptp(values.to_numpy()) < 1.1 * len(values)
    return bool(_ID_NAME.search(column.name) or (is_count and column.name.lower().endswith("id")))


def _of_largest_file(column: pl.Series, sizes: Sequence[int]) -> pl.Series:
    """Take one file's values, since sites may each count from 1."""
    largest = sizes.index(max(sizes))
    return column.slice(sum(sizes[:largest]), sizes[largest]).drop_nulls()


def _are_keys(values: pl.Series, in_any_steps: bool = True) -> bool:
    if len(values) < _FEW_ROWS or kind_of(values) == "date":
        return False
    if kind_of(values) == "category":
        return values.n_unique() > 0.9 * len(values)
    if values.n_unique() < len(values) or (values != values.round()).any():
        return False
    numbers = values.to_numpy()
    if values.is_sorted() or values.is_sorted(descending=True):
        # A running total is in order too, but does not count in ones.
        return in_any_steps or bool((abs(np.diff(numbers)) == 1).mean() > 0.5)
    # Amounts may all differ too, but then they are neither close together nor of one length.
    lengths = {len(f"{end:.0f}") for end in (numbers.min(), numbers.max())}
    return bool(np.ptp(numbers) < len(values) ** 2 / 10) or (len(lengths) == 1 and min(lengths) > 4)
