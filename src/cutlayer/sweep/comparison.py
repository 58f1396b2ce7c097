"""Methods against a baseline, paired by seed, and so by partition, starting weights and draws."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from cutlayer.errors import InputError, unknown_choice
from cutlayer.experiment import DEFAULTS, Grid, label
from cutlayer.experiment.axes import keys_of
from cutlayer.sweep.scores import Score
from cutlayer.sweep.tuning import without

BySeed = Mapping[int, float | None]


def paired(values: BySeed, baseline: BySeed) -> dict[str, Any]:
    """The mean difference over the seeds that both finished, with Student's 95% interval.

    >>> found = paired({0: 3, 1: 5, 2: None}, {0: 1, 1: 2, 2: 7})
    >>> found["pairs"], found["difference"], round(found["high"], 2)
    (2, 2.5, 8.85)
    """
    from scipy.special import stdtrit  # slow to import

    both = ((value, baseline.get(seed)) for seed, value in values.items())
    gains = [ours - theirs for ours, theirs in both if ours is not None and theirs is not None]
    mean = statistics.fmean(gains) if gains else None
    found = {"pairs": len(gains), "difference": mean, "low": None, "high": None}
    if mean is not None and len(gains) > 1:
        reach = float(stdtrit(len(gains) - 1, 0.975)) * statistics.stdev(gains) / len(gains) ** 0.5
        found |= {"low": mean - reach, "high": mean + reach}
    return found


def contender_keys(grid: Grid) -> list[str]:
    """Those that change with the method, or else any that leave the data alone."""
    axes = [[key for key in keys_of(axis) if key != "seed"] for axis in grid.axes]
    methods = [keys for keys in axes if any(key.startswith("method.") for key in keys)]
    others = [keys for keys in axes if not any(key.startswith("data.") for key in keys)]
    return [key for keys in methods or others for key in keys]


def contender(values: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Its name. Beside a method's own, settings that keep their default go without saying."""
    own = {key: values[key] for key in sorted(keys, key=lambda key: key != "method.name")}
    if "method.name" in own:
        own = {k: v for k, v in own.items() if k == "method.name" or v != DEFAULTS.get(k)}
    return label(own)


def baseline_of(grid: Grid) -> str:
    keys = contender_keys(grid)
    names = list(dict.fromkeys(contender(cell.values, keys) for cell in grid.cells))
    wanted = grid.compare.baseline
    if wanted and len(names) > 1 and wanted not in names:
        raise InputError(unknown_choice("compare.baseline", wanted, names))
    return wanted or names[0]


def compare(grid: Grid, cells: Sequence[Mapping[str, Any]], score: Score) -> dict[str, Any] | None:
    """A row for each contender in each case: the combinations of the sweep's other lists."""
    keys, baseline = contender_keys(grid), baseline_of(grid)
    cases: dict[str, dict[str, dict[str, Any]]] = {}
    for cell in cells:
        values = cell["settings"]
        case, name = without(values, ["seed", *keys, *grid.tuned_keys]), contender(values, keys)
        first = {"case": case, "name": name, "tuned": {k: values[k] for k in grid.tuned_keys}}
        row = cases.setdefault(repr(case), {}).setdefault(name, first | {"by_seed": {}})
        finished = cell["status"] == "complete"
        row["by_seed"][values.get("seed", 0)] = cell[score.test_key] if finished else None
    if not grid.tuning and all(len(case) < 2 for case in cases.values()):
        return None
    rows = []
    for contenders in cases.values():
        for name, row in contenders.items():
            own = [value for value in row["by_seed"].values() if value is not None]
            rival = contenders.get(baseline) if name != baseline else None
            rows.append(
                row
                | {"by_seed": list(row["by_seed"].items())}
                | {"runs": len(row["by_seed"]), "complete": len(own)}
                | {"mean": statistics.fmean(own) if own else None}
                | {"sd": statistics.stdev(own) if len(own) > 1 else None}
                | paired(row["by_seed"], rival["by_seed"] if rival else {})
            )
    return {"score": score.name, "baseline": baseline, "rows": rows}
