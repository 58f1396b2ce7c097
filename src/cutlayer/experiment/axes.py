"""The lists under `[sweep]` and `[tune]`.

An axis such as "train.rounds, train.local_steps" changes several settings together.
"""

from collections.abc import Mapping
from typing import Any

SWEEP, TUNE = "sweep.", "tune."
Axes = dict[str, list[Any]]


def keys_of(axis: str) -> list[str]:
    return [key.strip() for key in axis.removeprefix(SWEEP).removeprefix(TUNE).split(",")]


def settings_at(axis: str, value: Any) -> dict[str, Any]:
    return dict(zip(keys_of(axis), value if "," in axis else [value], strict=True))


def read_axes(flat: Mapping[str, Any]) -> tuple[Axes, Axes, list[str]]:
    """Those to sweep, those to tune, and the faults."""
    found: dict[str, Axes] = {SWEEP: {}, TUNE: {}}
    faults = []
    for prefix, axes in found.items():
        for key in (key for key in flat if key.startswith(prefix)):
            if fault := _fault(key, flat[key]):
                faults.append(f"{key}: {fault}")
            else:
                axes[key.removeprefix(prefix)] = flat[key]
    named = [key for axes in found.values() for axis in axes for key in keys_of(axis)]
    faults += [
        f"sweep: names {key} twice. It can be swept or tuned, once."
        for key in named
        if named.count(key) > 1
    ]
    return found[SWEEP], found[TUNE], faults


def _fault(axis: str, values: Any) -> str | None:
    if axis.startswith(TUNE) and any(k == "seed" or k.startswith("data.") for k in keys_of(axis)):
        return "cannot be tuned, since it changes the validation rows. Sweep it."
    if not isinstance(values, list) or not values:
        return f"should be a list of one or more values, and is {values!r}."
    if "," in axis and not _is_table(axis, values):
        return "each value should be a list with one item for each of these keys."
    if None in values:
        return "cannot list None."
    return "lists a value twice." if len(set(map(repr, values))) < len(values) else None


def _is_table(axis: str, values: Any) -> bool:
    rows = values if isinstance(values, list) else [None]
    return all(isinstance(row, list) and len(row) == len(keys_of(axis)) for row in rows)


def end_axes(flat: dict[str, Any], key: str) -> None:
    """Any settings that changed together with it go on changing."""
    for prefix in SWEEP, TUNE:
        flat.pop(prefix + key, None)
        for axis in [axis for axis in flat if axis.startswith(prefix) and key in keys_of(axis)]:
            if _is_table(axis, flat[axis]):
                keys = [other for other in keys_of(axis) if other != key]
                rows = [[settings_at(axis, row)[other] for other in keys] for row in flat.pop(axis)]
                distinct = {repr(row): row if len(keys) > 1 else row[0] for row in rows if row}
                flat[prefix + ", ".join(keys)] = list(distinct.values())
