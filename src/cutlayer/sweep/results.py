"""A sweep's cells as a table, and their means over seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from cutlayer.stability import pooled
from cutlayer.text import as_csv

SCORES = (
    "test_accuracy",
    "balanced_accuracy",
    "head_accuracy",
    "middle_accuracy",
    "tail_accuracy",
    "auc",
    "test_loss",
    "validation_accuracy",
    "validation_balanced_accuracy",
    "validation_loss",
    "train_loss",
    "bytes_up",
    "bytes_down",
    "seconds",
)
COLUMNS = ("status", "rounds", *SCORES, "engine", "error")


def columns(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {key: summary.get(key) for key in COLUMNS} | _stability_columns(summary)


def _stability_columns(summary: Mapping[str, Any]) -> dict[str, Any]:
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
    cells: Sequence[Mapping[str, Any]], summaries: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """The mean and standard deviation of the finished cells that differ only in their seed."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for cell, own in zip(cells, summaries, strict=True):
        groups.setdefault(repr(_without_seed(cell)), []).append({**own, **cell})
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


def to_csv(entries: Sequence[Mapping[str, Any]]) -> str:
    """A row for each. The settings that it holds become columns, and its folder comes last."""
    rows = []
    for entry in entries:
        row: dict[str, Any] = {}
        for key, value in entry.items():
            row |= value if isinstance(value, dict) else {key: value}
        rows.append(row)
    titles = sorted(dict.fromkeys(key for row in rows for key in row), key="folder".__eq__)
    return as_csv([titles, *(map(row.get, titles) for row in rows)])
