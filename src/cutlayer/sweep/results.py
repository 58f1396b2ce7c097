"""A sweep's cells as a table, and their means over seeds."""

import csv
import io
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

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


def over_seeds(cells: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The mean and standard deviation of the finished cells that differ only in their seed."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for cell in cells:
        groups.setdefault(repr(_without_seed(cell)), []).append(cell)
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
        results.append(result)
    return results


def _without_seed(cell: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in cell["settings"].items() if key != "seed"}


def to_csv(cells: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*cells[0]["settings"], *COLUMNS, "folder"])
    for cell in cells:
        values = [*cell["settings"].values(), *(cell[key] for key in COLUMNS), cell["folder"]]
        writer.writerow(map(_inert, values))
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
