"""Table files as a source."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import polars as pl

from cutlayer.data.source import Array, Examples, Form, Source, each
from cutlayer.data.tables import cells
from cutlayer.data.tables.description import describe_columns, describe_rows
from cutlayer.data.tables.encoding import Kind, kind_of
from cutlayer.data.tables.files import read_table
from cutlayer.data.tables.grid import Grid
from cutlayer.data.tables.kinds import Typist
from cutlayer.data.tables.labels import as_array, read_labels, same_kind, usual_spelling
from cutlayer.data.tables.roles import (
    Roles,
    assign_roles,
    common_columns,
    listing,
    named_in,
    renamed,
    require_columns,
)
from cutlayer.data.texts import text_groups
from cutlayer.errors import InputError
from cutlayer.experiment import DataSettings

_EVERYWHERE = " Every file needs the same columns, but for those in data.ignore."


def read_tables(paths: Sequence[Path], tests: Sequence[Path], settings: DataSettings) -> Source:
    grids = each(paths, lambda path: read_table(path, settings, named_in(settings)))
    columns = common_columns(grids, settings)
    grids = each(grids, lambda grid: renamed(grid, columns))
    roles = assign_roles(grids, columns, settings)
    used = [roles.label, *([roles.text] if roles.text else roles.features)]
    each(grids, lambda grid: require_columns(grid, [*used, roles.site, roles.group], _EVERYWHERE))
    test_grids = each(tests, lambda path: renamed(read_table(path, settings, columns), columns))
    each(test_grids, lambda grid: require_columns(grid, used))
    files, test_files = ([Typist(grid, settings) for grid in own] for own in (grids, test_grids))

    # Together, so that a class is spelt alike in both.
    labels, count = read_labels([*files, *test_files], roles, settings), sum(map(len, grids))
    usable = labels.is_not_null()
    if roles.text:
        usable &= _joined([*grids, *test_grids], roles.text).is_not_null()
    notes = list(describe_rows(grids, labels[:count], roles))
    notes += _leave_out([*files, *test_files], usable, roles)
    y, kept = as_array(labels), usable.to_numpy()

    if roles.text:
        texts = _joined([*grids, *test_grids], roles.text).fill_null("").to_numpy()
        train = Examples(settings.source, texts[:count], y[:count])
        test = Examples(str(settings.test), texts[count:], y[count:])
    else:
        table = _features(files, roles, notes)
        kinds = {column.name: kind_of(column) for column in table}
        tested = pl.concat([table.clear(), *(as_kinds(file, kinds) for file in test_files)])
        train = Examples.of_table(settings.source, table, y[:count])
        test = Examples.of_table(str(settings.test), tested, y[count:])
        sizes = [int(own.sum()) for own in _by_file(usable[:count], files)]
        notes += describe_columns(table.filter(usable[:count]), sizes)
    notes += (note for file in (*files, *test_files) for note in file.notes)
    notes += _shared_groups(grids, test_grids, roles.group)

    groups = _groups(grids, roles.group) if roles.group else None
    return Source(
        train=train,
        test=test.where(kept[count:]) if tests else None,
        files={grid.path.stem: len(grid) for grid in grids},
        labelled=roles.comparison is not None or roles.label in roles.categorical,
        notes=tuple(dict.fromkeys(notes)),
        form=Form(columns=columns, label=roles.label, text=roles.text),
        usable=kept[:count],
        sites=_sites(files, roles.site, usable) if roles.site else None,
        groups=text_groups(train.x, groups) if roles.text else groups,
    )


def as_kinds(file: Typist, kinds: dict[str, Kind]) -> pl.DataFrame:
    """New rows, read as the training rows were."""
    dtypes = {"number": pl.Float64(), "date": pl.Datetime("ms"), "category": pl.String()}
    columns = each(list(kinds), lambda name: file.column(name, kinds[name]))
    return pl.DataFrame([column.cast(dtypes[kinds[column.name]]) for column in columns])


def _features(files: Sequence[Typist], roles: Roles, notes: list[str]) -> pl.DataFrame:
    def read(name: str) -> pl.Series:
        kind: Kind | None = "category" if name in roles.categorical else None
        return pl.concat(same_kind(files, each(files, lambda file: file.column(name, kind))))

    columns = each(roles.features, read)
    if empty := [column.name for column in columns if not column.count()]:
        if len(empty) == len(columns):
            raise InputError(f"{files[0].grid.path}: every column but the label is empty.")
        notes.append(f"These columns are empty, and are left out: {listing(empty)}.")
    return pl.DataFrame([column for column in columns if column.count()])


def _joined(grids: Sequence[Grid], name: str) -> pl.Series:
    return pl.concat([grid.cells[name] for grid in grids])


def _by_file(values: pl.Series, files: Sequence[Typist]) -> Iterator[pl.Series]:
    starts = accumulate((len(file.grid) for file in files), initial=0)
    return (values.slice(start, len(f.grid)) for f, start in zip(files, starts, strict=False))


def _leave_out(files: Sequence[Typist], usable: pl.Series, roles: Roles) -> list[str]:
    lack = f"no value for {' or '.join(repr(name) for name in (roles.label, roles.text) if name)}"
    notes = []
    for file, own in zip(files, _by_file(usable, files), strict=True):
        if not own.any():
            raise InputError(f"{file.grid.path}: all rows have {lack}.")
        if lines := file.grid.lines[~own.to_numpy()].tolist():
            file.blank(~own, roles.features)
            rows = f"{len(lines):,} row(s) with {lack}: {listing(lines, 8)}"
            notes.append(f"{file.grid.path.name}: left out {rows}.")
    return notes


def _sites(files: Sequence[Typist], name: str, usable: pl.Series) -> Array:
    for file, own in zip(files, _by_file(usable, files), strict=True):
        if (unknown := (file.grid.cells[name] == "?").fill_null(True) & own).any():
            raise file.grid.cell_fault(name, unknown, "names no site. Every row needs one.")
    return as_array(usual_spelling(_joined([file.grid for file in files], name)))


def _groups(grids: Sequence[Grid], name: str) -> Array:
    """A number for each row. A row that names no group is one by itself."""
    keys = cells.categories(cells.without_missing(_joined(grids, name)))
    ranks = keys.rank("dense").cast(pl.Int64).fill_null(0).to_numpy()
    return np.where(ranks > 0, ranks, -np.arange(len(ranks)))


def _shared_groups(grids: Sequence[Grid], tests: Sequence[Grid], name: str | None) -> Iterator[str]:
    for test in tests:
        if name and name in test.cells.columns:
            trained = cells.categories(cells.without_missing(_joined(grids, name)))
            if shared := cells.categories(test.cells[name]).is_in(trained.implode()).sum():
                yield (
                    f"Warning: {shared:,} rows of {test.path.name} have a {name!r} that is also "
                    "in the training files, so the test scores may be too good."
                )
