"""The label column, as classes or numbers."""

import operator
from collections.abc import Sequence

import numpy as np
import polars as pl

from cutlayer.data.source import Array
from cutlayer.data.tables import cells
from cutlayer.data.tables.encoding import kind_of
from cutlayer.data.tables.kinds import Typist
from cutlayer.data.tables.roles import Roles, listing
from cutlayer.errors import InputError
from cutlayer.experiment import DataSettings

_ORDERINGS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


def read_labels(files: Sequence[Typist], roles: Roles, settings: DataSettings) -> pl.Series:
    """Of all the files, end to end. Null where a row has none."""
    name = roles.label
    if name is None:
        return pl.zeros(sum(len(file.grid) for file in files), pl.Int64, eager=True)
    if roles.comparison and roles.comparison[0] in _ORDERINGS:
        sign, bound = roles.comparison
        if (number := pl.Series([bound]).cast(pl.Float64, strict=False)[0]) is None:
            raise InputError(f"data.label: {sign} needs a number after it, and has {bound!r}.")
        numbers = pl.concat([file.column(name, "number") for file in files])
        return pl.Series(_ORDERINGS[sign](numbers, number)).cast(pl.Int64)

    text = pl.concat([file.present(name) for file in files])
    if roles.comparison:
        sign, value = roles.comparison
        equal = cells.categories(text) == _known(text, [value], "data.label")[0]
        return (~equal if sign == "!=" else equal).cast(pl.Int64)
    if settings.relabel:
        old, new = (list(map(str, side)) for side in zip(*settings.relabel, strict=True))
        changes = dict(zip(_known(text, old, "data.relabel"), new, strict=True))
        text = cells.categories(text).replace_strict(changes, default=None).fill_null(text)
    elif name not in roles.categorical:
        columns = same_kind(files, [file.column(name) for file in files])
        if kind_of(columns[0]) == "number":
            return _whole_if_possible(pl.concat(columns))
    numbers = cells.categories(text).cast(pl.Float64, strict=False)
    return _whole_if_possible(numbers) if numbers.count() == text.count() else usual_spelling(text)


def same_kind(files: Sequence[Typist], columns: Sequence[pl.Series]) -> list[pl.Series]:
    """One column of each file. A file in which it is empty goes along with the others."""
    kinds = {
        kind_of(own): (file, own) for file, own in zip(files, columns, strict=True) if own.count()
    }
    if len(kinds) > 1:
        (_, (file, column)), (kind, (other, _)) = sorted(kinds.items())[:2]
        cause = f"is not a {kind}, as the column is in {other.grid.path.name}."
        fault = file.grid.cell_fault(column.name, column.is_not_null(), cause)
        raise InputError(f"{fault} Write it alike in both, or list it in data.categorical.")
    dtype = next((own.dtype for own in columns if own.count()), pl.Float64)
    return [own.cast(dtype) for own in columns]


def usual_spelling(text: pl.Series) -> pl.Series:
    """Each value as it is most often written."""
    counts = text.drop_nulls().alias("text").value_counts()
    counts = counts.sort("count", "text", descending=True)
    counts = counts.with_columns(key=cells.categories(counts["text"]))
    usual = counts.select(pl.col("text").first().over("key")).to_series()
    return text.replace_strict(counts["text"], usual, default=None, return_dtype=pl.String)


def as_array(labels: pl.Series) -> Array:
    """A row with no label, which is never used, takes that of another."""
    filled = labels.fill_null(labels.drop_nulls()[0])
    if filled.dtype != pl.String:
        return filled.to_numpy(writable=True)
    names = filled.unique()
    places = filled.replace_strict(names, range(len(names))).to_numpy()
    return np.take(np.array([name[:200] for name in names]), places)


def _known(text: pl.Series, values: list[str], key: str) -> list[str]:
    """The values as categories, once each is known to occur."""
    wanted = cells.categories(pl.Series(values).str.strip_chars()).to_list()
    found = sorted(cells.categories(text.drop_nulls().unique()).unique())
    for value, category in zip(values, wanted, strict=True):
        if category not in found:
            raise InputError(f"{key}: no {text.name!r} is {value!r}. They are {listing(found)}.")
    return wanted


def _whole_if_possible(numbers: pl.Series) -> pl.Series:
    whole = ((numbers == numbers.round()) & (numbers.abs() < 2**53)).all()
    return numbers.cast(pl.Int64) if whole else numbers
