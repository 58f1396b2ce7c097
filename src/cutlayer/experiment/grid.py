"""An experiment file's `[sweep]` and `[tune]`, spelt out as an experiment for each combination."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from cutlayer.errors import InputError
from cutlayer.experiment.axes import SWEEP, TUNE, end_axes, keys_of, read_axes, settings_at
from cutlayer.experiment.comparing import COMPARE, CompareSettings, read_compare
from cutlayer.experiment.files import anchor_changes, anchor_paths, read_toml
from cutlayer.experiment.settings import Experiment
from cutlayer.experiment.validation import Check, validate

MAX_CELLS = 10_000
_RIVALS = {"train.local_steps": "train.local_epochs", "train.local_epochs": "train.local_steps"}
_TUNING_DEFAULTS = {"data.validation": 0.1}


@dataclass(frozen=True)
class Cell:
    values: dict[str, Any]  # of the swept and the tuned keys
    experiment: Experiment


@dataclass(frozen=True)
class Grid:
    axes: dict[str, list[Any]]
    fixed: dict[str, Any]
    cells: list[Cell]  # under every candidate of the tuned settings
    tuning: dict[str, list[Any]] = field(default_factory=dict)
    compare: CompareSettings = field(default_factory=CompareSettings)

    @property
    def is_sweep(self) -> bool:
        return bool(self.axes or self.tuning)

    @property
    def tuned_keys(self) -> list[str]:
        return [key for axis in self.tuning for key in keys_of(axis)]


def load_grid(
    source: Path | Mapping[str, Any], overrides: Mapping[str, Any], check: Check = lambda _: ()
) -> Grid:
    """Read a file or a mapping of the same form. An override also ends its key's sweep."""
    base = source.absolute().parent if isinstance(source, Path) else Path.cwd()
    flat = dict(flatten(read_toml(source) if isinstance(source, Path) else source))
    changes = anchor_changes(dict(flatten(overrides)), base)
    for key in changes:
        end_axes(flat, key)
        flat.pop(_RIVALS.get(key.removeprefix(SWEEP).removeprefix(TUNE), ""), None)
    flat |= changes

    axes, tuning, faults = read_axes(flat)
    compare, more = read_compare(flat)
    fixed = {key: flat[key] for key in flat if not key.startswith((SWEEP, TUNE, COMPARE))}
    if tuning:
        fixed = _TUNING_DEFAULTS | fixed
    every = axes | tuning
    if (size := math.prod(map(len, every.values()))) > MAX_CELLS:
        raise InputError(*faults, f"sweep: has {size:,} cells, and the limit is {MAX_CELLS:,}.")
    cells = []
    for combination in itertools.product(*every.values()):
        values: dict[str, Any] = {}
        for axis, value in zip(every, combination, strict=True):
            values |= settings_at(axis, value)
        try:
            cells.append(Cell(values, validate(anchor_paths(fixed | values, base), check)))
        except InputError as error:
            faults += error.faults
    if faults or more:
        raise InputError(*faults, *more)
    fixed = anchor_paths(fixed, base)
    return Grid(_anchored(axes, base), fixed, cells, _anchored(tuning, base), compare)


def _anchored(axes: Mapping[str, list[Any]], base: Path) -> dict[str, list[Any]]:
    def anchored(axis: str, value: Any) -> Any:
        row = list(anchor_paths(settings_at(axis, value), base).values())
        return row if "," in axis else row[0]

    return {axis: [anchored(axis, value) for value in listed] for axis, listed in axes.items()}


def label(values: Mapping[str, Any]) -> str:
    """Settings in a few words.

    >>> label({"method.name": "ssl", "train.lr": 0.1})
    'ssl, lr 0.1'
    """
    return ", ".join(
        str(value) if key.endswith(".name") else f"{key.rpartition('.')[2]} {value}"
        for key, value in values.items()
    )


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
