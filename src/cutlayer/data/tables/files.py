"""One table file of any format, as a grid with its header found."""

import zipfile
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from cutlayer import memory
from cutlayer.data.tables.delimited import read_delimited
from cutlayer.data.tables.grid import Grid, full_grid, require_size
from cutlayer.data.tables.layout import distinct_names, laid_out
from cutlayer.data.text_files import MAX_FILE_BYTES, read_text, require_readable
from cutlayer.errors import InputError, describe
from cutlayer.experiment import DataSettings

_PARQUET, _WORKBOOKS = b"PAR1", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(path: Path, settings: DataSettings, known: Collection[str]) -> Grid:
    """The content tells the format, and not the name. A row with `known` names is the header."""
    require_readable(path)
    with path.open("rb") as file:
        start = file.read(4)
    if start == _PARQUET:
        return _read_parquet(path)
    if start in _WORKBOOKS:
        return laid_out(_read_workbook(path, settings.sheet), settings.header, known)
    return laid_out(read_delimited(read_text(path), settings.separator), settings.header, known)


def _read_parquet(path: Path) -> Grid:
    try:
        scan = pl.scan_parquet(path, glob=False)
        schema = scan.collect_schema()
        require_size(path, scan.select(pl.len()).collect().item(), len(schema))
        frame = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({describe(error)}).") from error
    return frame_grid(path, frame)


def frame_grid(path: Path, frame: pl.DataFrame) -> Grid:
    """Lists and the like hold no one value, and pandas's index is not one of the user's columns."""
    left_out = [
        name
        for name, kind in frame.schema.items()
        if kind.is_nested() or kind in (pl.Binary, pl.Object) or name.startswith("__index_level_")
    ]
    columns = [
        column.dt.total_seconds() if column.dtype == pl.Duration else column
        for column in frame
        if column.name not in left_out
    ]
    if not columns or frame.is_empty():
        raise InputError(f"{path} is empty.")
    grid = full_grid(path, pl.DataFrame(columns))
    grid.cells.columns = distinct_names([column.name.strip() for column in columns])
    if left_out:
        grid = grid.noting(f"left out {', '.join(left_out)}, which are not numbers or text.")
    return replace(grid, named=True)


def _read_workbook(path: Path, sheet: str | int | None) -> Grid:
    import fastexcel

    try:
        _require_unpackable(path)
        book = fastexcel.read_excel(path.read_bytes())
        names = book.sheet_names
        if sheet is not None and sheet not in (*names, *range(len(names))):
            raise InputError(f"data.sheet: {path} has no sheet {sheet!r}, only {', '.join(names)}.")
        load = partial(book.load_sheet, header_row=None, skip_rows=0)
        sheets = (load(one, dtypes="string") for one in (names if sheet is None else [sheet]))
        text = max(sheets, key=lambda one: one.height * one.width)
        require_size(path, text.height, text.width)
        exact = load(text.name, dtypes="float")
        columns = zip(text.to_polars(), exact.to_polars(), strict=True)
        grid = full_grid(path, pl.DataFrame([_unrounded(*pair) for pair in columns]))
    except (fastexcel.FastExcelError, zipfile.BadZipFile, OSError) as error:
        raise InputError(f"{path} is not a readable workbook ({describe(error)}).") from error
    if len(names) > 1 and sheet is None:
        return grid.noting(f"read the largest sheet, {text.name!r}. data.sheet chooses another.")
    return grid


def _unrounded(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """The reader rounds the numbers that it gives as text."""
    rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    return numbers.cast(pl.String).zip_with(rounded, text).alias(text.name)


def _require_unpackable(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_FILE_BYTES:
        limit = memory.in_units(MAX_FILE_BYTES)
        raise InputError(f"{path} unpacks to {memory.in_units(size)}, and the limit is {limit}.")
    memory.require(4 * size, f"Reading {path}", "Save it as CSV or Parquet.")
