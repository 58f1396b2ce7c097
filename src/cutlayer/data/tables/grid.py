"""A file's cells as text, before anything is known about their meaning."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from cutlayer import memory
from cutlayer.data.source import Array
from cutlayer.errors import InputError

MAX_COLUMNS, MAX_CELLS = 10_000, 200_000_000
_BYTES_PER_CELL = 40


@dataclass(frozen=True)
class Grid:
    path: Path
    cells: pl.DataFrame  # text without spaces around it, and null where there is none
    lines: Array  # each row's number, as an editor or a spreadsheet shows it
    widths: Array  # how many cells each row was written with
    separator: str | None = None
    named: bool = False  # the columns have the names that the file gives them
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, kept: Array) -> Self:
        if kept.all():
            return self
        cells = self.cells.filter(pl.Series(kept))
        return replace(self, cells=cells, lines=self.lines[kept], widths=self.widths[kept])

    def starting_at(self, row: int) -> Self:
        cells = self.cells.slice(row)
        return replace(self, cells=cells, lines=self.lines[row:], widths=self.widths[row:])

    def noting(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, f"{self.path.name}: {note}"))

    def fault(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.path}, row {self.lines[row]}: {cause}")

    def cell_fault(self, name: str, bad: pl.Series, cause: str) -> InputError:
        """Names the first of the cells that are `bad`."""
        rows = bad.fill_null(False).arg_true()
        more = f" {len(rows) - 1:,} more of its cells are like that." * (len(rows) > 1)
        cell = self.cells[name][rows[0]] or ""
        return self.fault(rows[0], f"{cell!r:.60} in column {name!r} {cause}{more}")


def stripped(cells: pl.DataFrame) -> pl.DataFrame:
    """Columns are named by position, since polars would take some names for patterns."""
    cells.columns = [str(index) for index in range(cells.width)]
    text = pl.all().cast(pl.String).str.strip_chars(" \t\n\r\0\xa0\ufeff\u200b\u3000\x1a")
    return cells.select(text).select(pl.when(pl.all() != "").then(pl.all()))


def full_grid(path: Path, cells: pl.DataFrame) -> Grid:
    return Grid(path, stripped(cells), np.arange(len(cells)) + 1, np.full(len(cells), cells.width))


def require_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")
    if rows * columns > MAX_CELLS:
        raise InputError(f"{path} has over {MAX_CELLS:,} cells, which is the limit.")
    memory.require(rows * columns * _BYTES_PER_CELL, f"Reading {path}", "Use fewer rows.")
