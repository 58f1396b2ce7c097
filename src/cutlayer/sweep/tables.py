"""A comparison as text, for people and for papers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from cutlayer.experiment import label
from cutlayer.sweep.scores import SCORES
from cutlayer.text import as_csv

Table = Sequence[Sequence[str]]
_NUMBERS = ("runs", "complete", "mean", "sd", "pairs", "difference", "low", "high")
_LONGEST_NAME = 24  # that a header has room for
_LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
    "\n": " ",
}


def comparison_table(comparison: Mapping[str, Any]) -> list[list[str]]:
    """The header first. Columns that would say nothing are left out."""
    score, rows = SCORES[comparison["score"]], comparison["rows"]

    baseline = comparison["baseline"]

    def shown(pattern: str, row: Mapping[str, Any], *keys: str, sign: str = "") -> str:
        if any(row[key] is None for key in keys):
            return ""
        numbers = (f"{row[key] * score.scale:{sign}.{score.digits}f}" for key in keys)
        return pattern.format(*numbers).replace("-", "−")

    columns = {
        "Case": [label(row["case"]) for row in rows],
        "Method": [row["name"] for row in rows],
        "Tuned": [label(row["tuned"]) for row in rows],
        "Finished": [f"{row['complete']} of {row['runs']}" for row in rows],
        score.title: [shown("{}", row, "mean") + shown(" ± {}", row, "sd") or "–" for row in rows],
        f"Minus {baseline}" if len(baseline) <= _LONGEST_NAME else "Difference": [
            shown("{}", r, "difference", sign="+") for r in rows
        ],
        "95% interval": [shown("{} to {}", row, "low", "high", sign="+") for row in rows],
    }
    if all(row["complete"] == row["runs"] for row in rows):
        del columns["Finished"]
    kept = [[title, *cells] for title, cells in columns.items() if any(cells)]
    return [list(line) for line in zip(*kept, strict=True)]


def comparison_files(comparison: Mapping[str, Any]) -> dict[str, str]:
    """By their suffix."""
    table, rows = comparison_table(comparison), comparison["rows"]
    header = [*rows[0]["case"], "method", *rows[0]["tuned"], "score", "baseline", *_NUMBERS]
    named = comparison["score"], comparison["baseline"]
    lines = (
        [
            *row["case"].values(),
            row["name"],
            *row["tuned"].values(),
            *named,
            *map(row.get, _NUMBERS),
        ]
        for row in rows
    )
    return {".csv": as_csv([header, *lines]), ".md": as_markdown(table), ".tex": as_latex(table)}


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.splitlines()))

    lines = [list(map(escaped, row)) for row in table]
    lines.insert(1, ["---"] * len(table[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_latex(table: Table) -> str:
    """It needs the booktabs package."""
    marks = str.maketrans(_LATEX)
    header, *rows = (" & ".join(cell.translate(marks) for cell in row) + r" \\" for row in table)
    sides = "".join("l" if title in ("Case", "Method", "Tuned") else "r" for title in table[0])
    top = rf"\begin{{tabular}}{{{sides}}}", r"\toprule", header, r"\midrule"
    return "\n".join([*top, *rows, r"\bottomrule", r"\end{tabular}", ""])
