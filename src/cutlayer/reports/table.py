"""This module makes the tables of results as text, for the page and for the terminal."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cutlayer.memory import in_units
from cutlayer.reports.figures import THIRDS, has_long_tail
from cutlayer.reports.privacy import epsilon_column
from cutlayer.reports.records import Group, Record
from cutlayer.reports.scores import Summary, is_imbalanced
from cutlayer.reports.sections import analysis_tables
from cutlayer.reports.style import NOTHING, Tables, without_empty_columns
from cutlayer.reports.tasks import task_tables
from cutlayer.search.sweep.comparison import comparison_table
from cutlayer.tasks import metrics_by_name
from cutlayer.training.dp_sgd.guarantee import rounded_up

_SCORES = {
    "Accuracy (%)": ("test_accuracy", 100, ".2f"),
    "Balanced (%)": ("balanced_accuracy", 100, ".2f"),
    "AUC": ("auc", 1, ".3f"),
    "Test loss": ("test_loss", 1, ".3g"),
    "Perplexity": ("test_perplexity", 1, ".4g"),
}
_FOR_A_RARE_CLASS = {"AUC": _SCORES["AUC"], "Average precision": ("average_precision", 1, ".3f")}
_LEFT_OUT = ("average_precision", "brier", "pixel_accuracy")  # so that the table fits a terminal


def tables(groups: Sequence[Group], sweep: Mapping[str, Any]) -> Tables:
    first = groups[0].records[0].summary
    is_a_sites = first.get("kind") == "site" and sum(len(one.records) for one in groups) == 1
    found = {"Results": site_table(first) if is_a_sites else _results_table(groups)}
    # With one seed and no tuning, it would only repeat the results.
    if sweep.get("comparison") and (sweep["tuning"] or any(len(g.records) > 1 for g in groups)):
        found["Comparison, paired by seed"] = comparison_table(sweep["comparison"])
    if any(has_long_tail(record) for group in groups for record in group.scored):
        found["Accuracy by how common a class is (%)"] = _frequency_table(groups)
    return found | task_tables(groups) | analysis_tables(groups)


def _frequency_table(groups: Sequence[Group]) -> list[list[str]]:
    rows = [["Run", *(part.capitalize() for part in THIRDS)]]
    for group in groups:
        scores = (_score(group.scored, f"{part}_accuracy", 100, ".2f") for part in THIRDS)
        rows.append([group.label, *scores])
    return rows


def _results_table(groups: Sequence[Group]) -> list[list[str]]:
    """Return a header and a row for each group: its finished seeds' mean ± their deviation."""
    columns = {"Run": [group.label for group in groups]}
    if any(len(group.records) > 1 or not group.scored for group in groups):
        columns["Finished"] = [f"{len(group.scored)} of {len(group.records)}" for group in groups]
    columns |= _score_columns([[record.summary for record in group.scored] for group in groups])
    own = [[record.summary.get("metrics", {}) for record in group.scored] for group in groups]
    for name in dict.fromkeys(name for seeds in own for metrics in seeds for name in metrics):
        title = f"{name} (yours)" if name in (*columns, "Sent", "Training") else name
        columns[title] = [
            _spread([metrics.get(name) for metrics in seeds], 1, ".4g") for seeds in own
        ]
    columns["ε"] = epsilon_column(groups)
    columns["Sent"] = [_mean(group, ("bytes_up", "bytes_down"), in_units) for group in groups]
    columns["Training"] = [_mean(group, ("seconds",), "{:.1f} s".format) for group in groups]
    return without_empty_columns([list(columns), *map(list, zip(*columns.values(), strict=True))])


def _score_columns(groups: Sequence[Sequence[Summary]]) -> dict[str, list[str]]:
    """Return each score's cells. Guessing stands beside the first score, and beside accuracy."""
    runs, scores, columns = [run for seeds in groups for run in seeds], _scores(), {}
    if any(run.get("test_accuracy") is not None for run in runs):  # which says enough
        del scores["Macro AUC"]
    if any(map(is_imbalanced, runs)):
        has_auc = any(run.get("auc") is not None for run in runs)
        scores = (
            _FOR_A_RARE_CLASS if has_auc else {"Balanced (%)": scores["Balanced (%)"]}
        ) | scores
    for title, (key, scale, form) in scores.items():
        columns[title] = [_spread([run.get(key) for run in seeds], scale, form) for seeds in groups]
        guesses = [[run.get("guessing", {}).get(key) for run in seeds] for seeds in groups]
        cells = [_spread(own, scale, form, with_deviation=False) for own in guesses]
        is_first = not any(name.startswith("Guessing") for name in columns)
        if set(cells) != {NOTHING} and (is_first or key == "test_accuracy"):
            columns["Guessing (%)" if key == "test_accuracy" else "Guessing"] = cells
    return {title: cells for title, cells in columns.items() if set(cells) != {NOTHING}}


def site_table(summary: Mapping[str, Any]) -> list[list[str]]:
    """Return the table of a real site's own results."""
    columns = {"Site": summary["site"], "Rows scored": f"{summary['test_rows']:,}"}
    columns |= {title: cell for title, (cell,) in _score_columns([[summary]]).items()}
    columns["Sent"] = in_units(summary["bytes_up"])
    privacy = summary.get("privacy", {})
    if (epsilon := privacy.get("epsilon_coordinator")) is not None:
        columns["ε"] = rounded_up(epsilon)
    elif privacy.get("epsilon") is not None:
        columns["ε of the model"] = rounded_up(privacy["epsilon"])
    elif privacy.get("epsilon_alone") is not None:
        columns["ε of this run"] = rounded_up(privacy["epsilon_alone"])
    if (runs := privacy.get("all_runs")) and runs["runs"] > 1:
        total = NOTHING if runs["epsilon"] is None else rounded_up(runs["epsilon"])
        columns[f"ε of all {runs['runs']} runs"] = total
    return [list(columns), list(columns.values())]


def _scores() -> dict[str, tuple[str, int, str]]:
    """Return each column's key, scale and format. Any other task's metrics come last."""
    listed = {key for key, _, _ in _SCORES.values()}
    others = (
        m
        for m in metrics_by_name().values()
        if m.test_key not in listed and m.name not in _LEFT_OUT
    )
    return _SCORES | {one.title: (one.test_key, one.scale, f".{one.digits}f") for one in others}


def _score(records: Sequence[Record], key: str, scale: int, form: str) -> str:
    return _spread([record.summary.get(key) for record in records], scale, form)


def _spread(
    by_seed: Sequence[float | None], scale: int, form: str, with_deviation: bool = True
) -> str:
    if not (values := [value * scale for value in by_seed if value is not None]):
        return NOTHING
    if len(values) == 1 or not with_deviation:
        return f"{np.mean(values):{form}}"
    deviation = f"{np.std(values, ddof=1):{form.replace('3g', '2g')}}"
    return f"{np.mean(values):{form}} ± {deviation}"


def _mean(group: Group, keys: Sequence[str], show: Callable[[float], str]) -> str:
    known = (record.summary for record in group.scored if keys[-1] in record.summary)
    totals = [sum(summary[key] for key in keys) for summary in known]
    return show(float(np.mean(totals))) if totals else NOTHING
