"""This module shows how a trained model scored on new rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cutlayer.reports import _saved, _write_page
from cutlayer.reports.style import Tables
from cutlayer.tasks import metrics_by_name


def evaluation_tables(summary: Mapping[str, Any]) -> Tables:
    rows = [["Rows", f"{summary['test_rows']:,}"]]
    for metric in metrics_by_name().values():
        if (value := summary.get(metric.test_key)) is not None:
            rows.append([metric.title, metric.shown(value)])
    return {"Results": [["Score", "Value"], *rows]}


def write_evaluation_report(
    summary: Mapping[str, Any], folder: Path, formats: Sequence[str]
) -> Path:
    return _write_page(
        folder,
        title=f"{Path(summary['run']).name} on {Path(summary['data']).name}",
        tables=evaluation_tables(summary),
        notes=summary["notes"],
        figures=_saved(list, folder, formats),
        settings={key: [summary[key]] for key in ("run", "data", "client") if summary[key]},
    )
