"""Where in a grid the table is: titles above it, its header, its rows and notes below it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from cutlayer.data.source import Array
from cutlayer.data.tables.cells import fold, folded, is_absent, is_numeric
from cutlayer.data.tables.grid import Grid
from cutlayer.errors import InputError

_SAMPLE_ROWS, _MOST_TITLE_ROWS = 200, 50


def laid_out(grid: Grid, header: bool | None, known: Collection[str]) -> Grid:
    """The data rows alone. Without a header, columns are named "0", "1" and so on."""
    grid = _without_blank_rows(grid)
    filled = _filled(grid)
    width = max(Counter(grid.widths[:_SAMPLE_ROWS].tolist()).items(), key=lambda w: w[::-1])[0]
    usual = int(np.quantile(filled[grid.widths >= width][:_SAMPLE_ROWS], 0.9, method="higher"))
    sparse = filled <= usual / 2
    top = int(sparse[:_MOST_TITLE_ROWS].argmin())
    if header is None:
        header = _is_header(grid.starting_at(top), {fold(name) for name in known})
    # With no header to mark the start, a row of few cells may be one with missing values.
    remark = sparse & ((grid.widths < usual) | ((filled == 1) & _starts_with_words(grid)))
    if not header:
        top = int(remark[: top + 1].argmin())
    end = len(grid) - int(remark[::-1].argmin())
    for place, rows in (("above", range(top)), ("below", range(end, len(grid)))):
        if rows:
            first = next(cell for cell in grid.cells.row(rows[0]) if cell)
            grid = grid.noting(f"skipped {len(rows)} row(s) {place} the table, from {first!r:.50}.")
    grid = _rectangular(grid.where(np.arange(len(grid)) < end).starting_at(top), header)
    return _named(grid) if header else grid


def _without_blank_rows(grid: Grid) -> Grid:
    if not grid.cells.width or not (filled := _filled(grid) > 0).any():
        raise InputError(f"{grid.path} is empty.")
    return grid.where(filled)


def distinct_names(header: Sequence[str | None]) -> list[str]:
    """A column with no name takes its index, and a second "age" becomes "age (2)"."""
    names: dict[str, str] = {}
    for index, cell in enumerate(header):
        name = base = " ".join((cell or str(index)).split())
        repeat = 1
        while fold(name) in names:
            repeat += 1
            name = f"{base} ({repeat})"
        names[fold(name)] = name
    return list(names.values())


def _filled(grid: Grid) -> Array:
    return grid.cells.select(pl.sum_horizontal(pl.all().is_not_null())).to_series().to_numpy()


def _starts_with_words(grid: Grid) -> Array:
    return grid.cells.to_series().str.contains(r"\p{L}.*[ :]|^```").fill_null(False).to_numpy()


def _is_header(grid: Grid, known: set[str]) -> bool:
    """Whether the first row is unlike the rest."""
    first = grid.cells.row(0)
    names = [fold(cell) for cell in first if cell]
    if any(name in known and not name.isdigit() for name in names):
        return True
    counting = [str(index) for index in range(len(names))]
    if len(names) > 3 and names[:-1] == counting[:-1] and not names[-1].isdigit():
        return True  # as pandas names columns, with a label added
    numbers, words, repeated, unique = _evidence(grid)
    if len(names) > 4 and names == counting:
        return True
    if words and numbers >= len(words):
        raise grid.fault(
            0,
            f"this may be the header or a row of data: it has numbers, and {words[0]!r:.60} "
            "where other rows have one. Set data.header to true or false.",
        )
    return bool(words) or (not numbers and unique >= repeated)


def _evidence(grid: Grid) -> tuple[int, list[str], int, int]:
    """The first row's numbers and words in columns of numbers. Then, in columns of categories,
    how many of its cells come again, and how many do not."""
    numbers, words, repeated, unique = 0, [], 0, 0
    for column in grid.cells:
        sample = column.head(_SAMPLE_ROWS)
        present, numeric = ~is_absent(sample), is_numeric(sample)
        if not present[0]:
            continue
        others = int(present[1:].sum())
        if numeric[1:].sum() > others / 2 or (numeric[0] and not others):
            numbers += numeric[0]
            words += [] if numeric[0] else [column[0]]
        elif others and sample[1:].drop_nulls().n_unique() <= 0.8 * others:
            again = (folded(column[1:100_000].unique()) == fold(column[0])).any()
            repeated, unique = repeated + again, unique + (not again)
    return numbers, words, repeated, unique


def _rectangular(grid: Grid, header: bool) -> Grid:
    """Without the empty columns at its end. Every row must have all of the others."""
    used = [index for index, column in enumerate(grid.cells) if column.null_count() < len(grid)]
    width = used[-1] + 1
    expected = grid.widths[0] if header else np.median(grid.widths[:_SAMPLE_ROWS]).astype(int)
    odd = grid.widths < min(width, expected)
    for column in grid.cells.get_columns()[expected:width]:
        odd |= column.is_not_null().to_numpy()
    if odd.any():
        row = int(odd.argmax())
        raise grid.fault(
            row,
            f"has {grid.widths[row]} cells, and {'the header has' if header else 'most rows have'} "
            f"{expected}. Put quotes around a cell that holds {grid.separator!r}, and write a "
            "missing value as an empty cell.",
        )
    return replace(grid, cells=grid.cells[:, :width])


def _named(grid: Grid) -> Grid:
    header, grid = grid.cells.row(0), grid.starting_at(1)
    if not len(grid):
        raise InputError(f"{grid.path} has a header and no rows.")
    same = (pl.nth(index).eq_missing(cell) for index, cell in enumerate(header))
    if (again := grid.cells.select(pl.all_horizontal(same)).to_series().to_numpy()).any():
        note = f"skipped the header where it comes again, first in row {grid.lines[again][0]}."
        grid = grid.where(~again).noting(note)
    cells = grid.cells.clone()
    cells.columns = distinct_names(header)
    return replace(grid, cells=cells, named=True)
