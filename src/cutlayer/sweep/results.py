"""A sweep's cells as a table, and their means over seeds."""

import csv
import io
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from cutlayer.stability import pooled

SCORES = (
    "test_accuracy",
    "balanced_accuracy",
    "auc",
    "test_loss",
    "validation_accuracy",
    "validation_loss",
    "train_loss",
    "bytes_up",
    "bytes_down",
    "seconds",
)
COLUMNS = ("status", "rounds", *SCORES, "engine", "error")
POOLED = ("twins", "gap", "gap_error", "noise_floor")  # what pooling a stability over seeds needs


def stability_columns(summary: Mapping[str, Any]) -> dict[str, Any]:
    if "stability" not in summary:
        return {}
    low, high = summary["interval"]
    columns = {"stability": summary["stability"], "stability_low": low, "stability_high": high}
    columns |= {
        key: summary[key] for key in ("noise_floor", "unclear", "gap", "gap_error", "twin_gap")
    }
    for name, bound in summary.get("bounds", {}).items():
        columns |= {f"{name}.{key}": bound[key] for key in ("status", "stability", "gen")}
    return columns


def over_seeds(
    cells: Sequence[Mapping[str, Any]], measured: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """The mean and standard deviation of the finished cells that differ only in their seed."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for cell, own in zip(cells, measured, strict=True):
        groups.setdefault(repr(_without_seed(cell)), []).append({**cell, **own})
    results = []
    for group in groups.values():
        finished = [cell for cell in group if cell["status"] == "complete"]
        result = {
            "settings": _without_seed(group[0]),
            "runs": len(group),
            "complete": len(finished),
        }
        for score in SCORES:
            values = [cell[score] for cell in finished if cell[score] is not None]
            result[score] = statistics.fmean(values) if values else None
            result[f"{score}_sd"] = statistics.stdev(values) if len(values) > 1 else None
        with_twins = [cell for cell in finished if "twins" in cell]
        results.append(result | (pooled(with_twins) if with_twins else {}))
    return results


def _without_seed(cell: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in cell["settings"].items() if key != "seed"}


def to_csv(cells: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    columns = dict.fromkeys(
        key for cell in cells for key in cell if key not in ("settings", "folder")
    )
    writer.writerow([*cells[0]["settings"], *columns, "folder"])
    for cell in cells:
        values = [*cell["settings"].values(), *map(cell.get, columns), cell["folder"]]
        writer.writerow(map(_inert, values))
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
