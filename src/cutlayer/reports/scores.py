"""This module sets each score beside its interval and the score of guessing."""

from collections.abc import Mapping
from typing import Any

from cutlayer.reports.style import NOTHING, Tables, without_empty_columns
from cutlayer.tasks import Metric, metrics_by_name
from cutlayer.tasks.clinical import IMBALANCED

Summary = Mapping[str, Any]
_FOR_RARE_CLASSES = ("auc", "average_precision", "balanced_accuracy")


def is_imbalanced(summary: Summary) -> bool:
    return bool(summary.get("guessing", {}).get("test_accuracy", 0) >= IMBALANCED)


def metrics_of(summary: Summary) -> list[Metric]:
    """List the metrics that have a value, the most fitting first and the loss last."""
    known = {n: m for n, m in metrics_by_name().items() if summary.get(m.test_key) is not None}
    if "auc" in known:
        known.pop("macro_auc", None)  # which is the same number
    first = [name for name in _FOR_RARE_CLASSES if name in known] if is_imbalanced(summary) else []
    if first and "auc" not in known:
        first.reverse()
    return [known[name] for name in dict.fromkeys([*first, *sorted(known, key="loss".__eq__)])]


def scores_table(summary: Summary) -> list[list[str]]:
    rows = [["Score", "Model", "95% interval", "Guessing"]]
    for metric in metrics_of(summary):
        key = metric.test_key
        interval = summary.get("intervals", {}).get(key)
        guess = summary.get("guessing", {}).get(key)
        cells = _shown(metric, summary[key]), _span(metric, interval), _shown(metric, guess)
        rows.append([metric.title.removesuffix(" (%)"), *cells])
    return without_empty_columns(rows)


def fold_tables(summary: Summary, whose: str = "") -> Tables:
    """Show the means over the folds of `data.folds`, with the lowest and the highest fold."""
    if not (found := summary.get("cross_validation")):
        return {}
    means = {key: own["mean"] for key, own in found["metrics"].items()}
    guesses = found.get("guessing", {})
    metrics = {one.test_key: one for one in metrics_of(means | {"guessing": guesses})}
    own_metrics = (key for key in means if key.startswith("metrics."))
    metrics |= {key: Metric(key, key.removeprefix("metrics."), len) for key in own_metrics}
    rows = [["Score", "Mean", "95% interval", "Range of the folds", "Guessing"]]
    for key, metric in metrics.items():
        own, each = found["metrics"][key], [fold.get(key) for fold in found["folds"]]
        each = [value for value in each if value is not None]
        rows.append(
            [
                metric.title.removesuffix(" (%)"),
                _shown(metric, own["mean"]),
                _span(metric, None if own["low"] is None else [own["low"], own["high"]]),
                _span(metric, [min(each), max(each)]),
                _shown(metric, guesses.get(key)),
            ]
        )
    title = f"Cross-validation over {len(found['folds'])} folds{whose}"
    return {title: without_empty_columns(rows)}


def _shown(metric: Metric, value: float | None) -> str:
    return NOTHING if value is None else metric.shown(value)


def _span(metric: Metric, ends: list[float] | None) -> str:
    return " to ".join(map(metric.shown, ends)) if ends else NOTHING
