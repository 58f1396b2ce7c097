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
        flat.pop(_SWEEP + key, None)
        flat.pop(_RIVALS.get(key.removeprefix(_SWEEP), ""), None)
    flat |= changes

    fixed = {key: value for key, value in flat.items() if not key.startswith(_SWEEP)}
    axes, faults = _axes({key: value for key, value in flat.items() if key not in fixed})
    cells = []
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        try:
            cells.append(Cell(values, validate(anchor_paths(fixed | values, base), check)))
        except InputError as error:
            faults += error.faults
    if faults:
        raise InputError(*faults)
    axes = {key: [anchor_paths({key: v}, base)[key] for v in axes[key]] for key in axes}
    return Grid(axes, anchor_paths(fixed, base), cells)


def _axes(swept: Mapping[str, Any]) -> tuple[dict[str, list[Any]], list[str]]:
    axes, faults = {}, []
    for key, values in swept.items():
        if not isinstance(values, list) or not values:
            faults.append(f"{key}: should be a list of one or more values, and is {values!r}.")
        elif None in values:
            faults.append(f"{key}: cannot list None.")
        elif len(set(map(repr, values))) < len(values):
            faults.append(f"{key}: lists a value twice.")
        else:
            axes[key.removeprefix(_SWEEP)] = values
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
