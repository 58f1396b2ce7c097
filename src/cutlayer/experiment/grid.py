"""An experiment file's `[sweep]`, spelt out as one experiment for each combination."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from cutlayer.errors import InputError
from cutlayer.experiment.files import anchor_paths, read_toml
from cutlayer.experiment.settings import Experiment
from cutlayer.experiment.validation import Check, validate

MAX_CELLS = 10_000
_SWEEP = "sweep."
_RIVALS = {"train.local_steps": "train.local_epochs", "train.local_epochs": "train.local_steps"}


@dataclass(frozen=True)
class Cell:
    values: dict[str, Any]  # of the swept keys
    experiment: Experiment


@dataclass(frozen=True)
class Grid:
    axes: dict[str, list[Any]]  # empty for a single run
    fixed: dict[str, Any]
    cells: list[Cell]


def load_grid(
    source: Path | Mapping[str, Any], overrides: Mapping[str, Any], check: Check = lambda _: ()
) -> Grid:
    """Read a file or a mapping of the same form. An override also ends its key's sweep."""
    base = source.absolute().parent if isinstance(source, Path) else Path.cwd()
    flat = dict(flatten(read_toml(source) if isinstance(source, Path) else source))
    changes = dict(flatten(overrides))
    for key in changes:
        _end_sweep(flat, key)
        flat.pop(_RIVALS.get(key.removeprefix(_SWEEP), ""), None)
    flat |= changes

    fixed = {key: value for key, value in flat.items() if not key.startswith(_SWEEP)}
    axes, faults = _axes({key: value for key, value in flat.items() if key not in fixed})
    cells = []
    for combination in itertools.product(*axes.values()):
        values: dict[str, Any] = {}
        for axis, value in zip(axes, combination, strict=True):
            values |= _settings(axis, value)
        try:
            cells.append(Cell(values, validate(anchor_paths(fixed | values, base), check)))
        except InputError as error:
            faults += error.faults
    if faults:
        raise InputError(*faults)
    for axis, listed in axes.items():
        anchored = (list(anchor_paths(_settings(axis, v), base).values()) for v in listed)
        axes[axis] = [row if "," in axis else row[0] for row in anchored]
    return Grid(axes, anchor_paths(fixed, base), cells)


def _keys(axis: str) -> list[str]:
    """An axis such as "train.rounds, train.local_steps" changes several settings together."""
    return [key.strip() for key in axis.removeprefix(_SWEEP).split(",")]


def _settings(axis: str, value: Any) -> dict[str, Any]:
    return dict(zip(_keys(axis), value if "," in axis else [value], strict=True))


def _is_table(axis: str, values: Any) -> bool:
    rows = values if isinstance(values, list) else [None]
    return all(isinstance(row, list) and len(row) == len(_keys(axis)) for row in rows)


def _end_sweep(flat: dict[str, Any], key: str) -> None:
    """Any settings that changed together with it go on changing."""
    flat.pop(_SWEEP + key, None)
    for axis in [axis for axis in flat if axis.startswith(_SWEEP) and key in _keys(axis)]:
        if _is_table(axis, flat[axis]):
            keys = [other for other in _keys(axis) if other != key]
            rows = [[_settings(axis, row)[other] for other in keys] for row in flat.pop(axis)]
            distinct = {repr(row): row if len(keys) > 1 else row[0] for row in rows if row}
            flat[_SWEEP + ", ".join(keys)] = list(distinct.values())


def _axes(swept: Mapping[str, Any]) -> tuple[dict[str, list[Any]], list[str]]:
    axes, faults = {}, []
    for key, values in swept.items():
        if not isinstance(values, list) or not values:
            faults.append(f"{key}: should be a list of one or more values, and is {values!r}.")
        elif "," in key and not _is_table(key, values):
            faults.append(
                f"{key}: each value should be a list with one item for each of these keys."
            )
        elif None in values:
            faults.append(f"{key}: cannot list None.")
        elif len(set(map(repr, values))) < len(values):
            faults.append(f"{key}: lists a value twice.")
        else:
            axes[key.removeprefix(_SWEEP)] = values
    named = [key for axis in axes for key in _keys(axis)]
    faults += [f"sweep: names {key} twice." for key in named if named.count(key) > 1]
    if (size := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise InputError(*faults, f"sweep: has {size:,} cells, and the limit is {MAX_CELLS:,}.")
    return axes, faults


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _plain(value)


def _plain(value: Any) -> Any:
    """Python's paths, tuples, ranges and NumPy values as TOML would give them."""
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
