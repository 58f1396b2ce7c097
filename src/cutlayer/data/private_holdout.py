"""Under DP-SGD each unit is set aside by a draw of its own.

A draw follows from the seed and from what the unit is, and not from its label, its position or the
number of rows. So adding or removing one unit moves no other between training and holdout, which
the guarantee needs: neighbouring files must give neighbouring training sets.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from cutlayer.config import DataSettings
from cutlayer.data import trees
from cutlayer.data.keyed_holdout import hashed, keyed_aside, keyed_uniform, named_unit, units_by_id
from cutlayer.data.source import Array, Examples, Source
from cutlayer.data.text_files import text_key
from cutlayer.errors import InputError

if TYPE_CHECKING:
    import polars as pl


def drawn_aside(source: Source, data: DataSettings, seed: int, fold: int) -> tuple[Array, Array]:
    """Mark the held-out rows, and the validation rows."""
    if data.rows_per_client:
        raise InputError(
            "data.rows_per_client keeps a fixed number of rows, so one row decides whether another "
            "is trained on, and no ε would hold. Remove it, or give fewer rows."
        )
    if not data.holdout and not data.validation:
        count = len(source.train.y)
        return np.zeros(count, bool), np.zeros(count, bool)
    return keyed_aside(list(_units(source, data)), data, seed, fold)


def drawn_owners(source: Source, data: DataSettings, seed: int) -> Array | None:
    """Draw each unit's client in the same way, unless the data says whose it is."""
    if data.imbalance > 1 or data.partition in ("dirichlet", "shards"):
        raise InputError(
            'privacy.secret_noise: under data.imbalance, "dirichlet" and "shards", one row decides '
            "where others go, so no ε would hold for the file. Give each client a file of its own."
        )
    if data.partition != "iid":
        return None
    assert data.clients
    return (keyed_uniform((seed, "partition"), list(_units(source, data))) * data.clients).astype(
        int
    )


def _units(source: Source, data: DataSettings) -> Iterator[bytes]:
    """Name each row's unit. Equal rows are told apart by counting them, within their site."""
    if source.ids is not None:
        yield from units_by_id(source)
        return
    count, seen = len(source.train.y), Counter[tuple[Any, ...]]()
    groups = repeat(None, count) if source.group_names is None else source.group_names
    usable = repeat(True, count) if source.usable is None else source.usable
    rows = zip(groups, _sites(source, data), usable, _contents(source), strict=True)
    for group, site, is_usable, (inputs, label) in rows:
        if group is not None:
            yield named_unit(group)
        elif source.texts is not None:  # equal texts stay on one side, as in any other run
            yield inputs
        else:
            # Copies are interchangeable, so removing any one of them is removing the last.
            copies = site, is_usable, inputs, label
            yield hashed((inputs, seen[copies]))
            seen[copies] += 1


def _sites(source: Source, data: DataSettings) -> Array:
    """Tell the rows' sites apart, so that a simulation draws as each site would by itself."""
    if data.partition == "files" and source.files:
        return np.repeat(np.arange(len(source.files)), list(source.files.values()))
    if data.partition == "column" and source.sites is not None:
        return source.sites
    return np.zeros(len(source.train.y), np.int64)


def _contents(source: Source) -> Iterator[tuple[bytes, bytes]]:
    """Yield hashes of each row's inputs and of its target, as they were before any encoding."""
    rows = source.train
    if source.texts is not None:
        return ((hashed(text_key(text)), b"") for text in source.texts)
    if rows.table is None:
        return ((_digest(x), _digest(y)) for x, y in _pairs(rows))
    return zip(_table_rows(rows.table), (y.tobytes() for y in rows.y), strict=True)


def _digest(tree: trees.Tree) -> bytes:
    return hashed((trees.shapes(tree), trees.digest(tree)))


def _table_rows(table: "pl.DataFrame") -> Iterator[bytes]:
    """Hash the cells by name, since sites may order their columns differently or lack one."""
    names = [name.lower() for name in table.columns]
    for row in table.iter_rows():
        yield hashed(sorted(cell for cell in zip(names, row, strict=True) if cell[1] is not None))


def _pairs(rows: Examples) -> Iterator[tuple[trees.Tree, trees.Tree]]:
    inputs, targets = trees.TreeReader(rows.all_inputs), trees.TreeReader(rows.targets or rows.y)
    for row in range(len(rows.y)):
        if rows.items:  # under one key, as a row's usual random transform depends on its position
            yield rows.items.read(np.array([row]), ("unit",))
        else:
            yield rows.lazy.read(np.array([row])) if rows.lazy else inputs[row], targets[row]
