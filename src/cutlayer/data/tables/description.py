"""What was read, in words, with warnings of what looks wrong."""

import re
from collections.abc import Iterator, Sequence

import polars as pl

from cutlayer.data.tables.encoding import MOST_CATEGORIES, kind_of
from cutlayer.data.tables.grid import Grid
from cutlayer.data.tables.roles import Roles, listing

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|mrn|index|ssn)$|^id[\W_]|^unnamed)|[a-z]I[dD]$")
_MOST_CLASSES_SHOWN, _FEW_ROWS = 20, 20


def describe_rows(grids: Sequence[Grid], labels: pl.Series, roles: Roles) -> Iterator[str]:
    files = [f"{g.path.name} ({len(g):,}{', no header' * (not g.named)})" for g in grids]
    yield f"Read {len(labels):,} rows from {listing(files, 12)}."
    if roles.label is not None:
        name = " ".join([roles.label, *(roles.comparison or ())])
        counts = labels.drop_nulls().alias("label").value_counts().sort("label")
        if len(counts) <= _MOST_CLASSES_SHOWN:
            values = ", ".join(f"{label!s:.60} ({count:,})" for label, count in counts.iter_rows())
        else:
            values = f"{len(counts):,} different values"
        yield f"The label is {name!r}: {values}."
    if roles.text:
        unused = f" These columns are not used: {listing(roles.features)}." * bool(roles.features)
        yield f"The column {roles.text!r} is read as free text.{unused}"
    if roles.label and len({grid.cells.columns[-1] for grid in grids}) > 1:
        yield "The files order their columns differently. They are matched by name."


def describe_columns(table: pl.DataFrame, sizes: Sequence[int]) -> Iterator[str]:
    kinds: dict[str, list[str]] = {"number": [], "date": [], "category": []}
    for column in table:
        count = f" ({column.drop_nulls().n_unique():,})" if kind_of(column) == "category" else ""
        kinds[kind_of(column)].append(column.name + count)
    titles = "Numbers", "Dates", "Categories"
    yield " ".join(
        f"{title}: {listing(names)}."
        for title, names in zip(titles, kinds.values(), strict=True)
        if names
    )
    gaps = [f"{column.name} ({column.null_count():,})" for column in table if column.has_nulls()]
    total = sum(column.null_count() for column in table)
    yield f"Missing cells: {total:,}, in {listing(gaps)}." if gaps else "No cell is missing."
    for column in table:
        if _looks_like_id(column, sizes):
            yield (
                f"Warning: the column {column.name!r} looks like an id. List it in data.ignore, "
                "or make it data.group if it names a person."
            )
        if kind_of(column) == "category" and column.drop_nulls().n_unique() > MOST_CATEGORIES:
            yield (
                f"Of the categories of {column.name!r}, only the {MOST_CATEGORIES} commonest "
                "are told apart, and none that occurs once."
            )


def _looks_like_id(column: pl.Series, sizes: Sequence[int]) -> bool:
    """By its name or, since sites may each count from 1, by its values in the largest file."""
    largest = sizes.index(max(sizes))
    values = column.slice(sum(sizes[:largest]), sizes[largest]).drop_nulls()
    distinct = values.n_unique()
    if _ID_NAME.search(column.name) and distinct > len(values) / 20:
        return True
    if len(values) < _FEW_ROWS or kind_of(column) == "date":
        return False
    if kind_of(column) == "category":
        return distinct > 0.9 * len(values)
    if distinct < len(values) or (values != values.round()).any():
        return False
    # Amounts may all differ too, but then they are neither in order nor close together.
    numbers = values.to_numpy()
    span = numbers.max() - numbers.min()
    return bool(values.is_sorted() or span < max(len(values) ** 2 / 10, abs(numbers.min()) * 9))
