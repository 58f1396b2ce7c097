"""The files of a sweep's folder."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from cutlayer.errors import InputError
from cutlayer.experiment import Cell, Grid
from cutlayer.experiment.validation import nested
from cutlayer.sweep.results import to_csv
from cutlayer.sweep.tables import comparison_files
from cutlayer.training import storage
from cutlayer.training.folder import SHARED_FILES, SWEEP_MARKER, RunFolder


def cell_name(values: Mapping[str, Any]) -> str:
    """From its values alone, so that a cell keeps its folder when the sweep is widened.

    >>> cell_name({"method.name": "ssl", "train.lr": 0.1})
    'method-ssl_lr-0.1'
    """
    words = (key.removesuffix(".name").rpartition(".")[2] for key in values)
    name = "_".join(f"{word}-{value}" for word, value in zip(words, values.values(), strict=True))
    safe = re.sub(r"[^a-z0-9._-]+", "-", name.lower())[:100]
    if safe == name:
        return name
    return f"{safe.rstrip('-')}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker = path / SWEEP_MARKER  # written first
        self.summary = path / "summary.json"
        self.results = path / "results.csv"
        self.tuning = path / "tuning.csv"
        self.comparisons = {kind: path / f"comparison{kind}" for kind in (".csv", ".md", ".tex")}

    def require_usable(self, resume: bool) -> None:
        if not self.marker.exists():
            own = (file.name for file in (self.results, self.tuning, *self.comparisons.values()))
            storage.require_free(self.path, (*SHARED_FILES, *own))
        elif not resume:
            raise InputError(
                f"{self.path} already holds a sweep. Continue it with --resume, "
                "or choose another --out."
            )

    def run(self, cell: Cell) -> RunFolder:
        return RunFolder(self.path / cell_name(cell.values))

    def begin(self, grid: Grid, cells: Sequence[Cell], threads: int) -> None:
        names = [cell_name(cell.values) for cell in cells]
        marker = {"format": storage.FORMAT, "threads": threads, "cells": names}
        storage.write_json(self.marker, marker)
        settings = nested({"train.threads": threads} | grid.fixed)
        settings |= {"sweep": grid.axes, "tune": grid.tuning}
        settings["compare"] = grid.compare.model_dump(exclude_defaults=True)
        text = tomli_w.dumps({key: value for key, value in settings.items() if value != {}})
        storage.write_text(self.path / "experiment.toml", text)

    def finish(self, summary: Mapping[str, Any]) -> None:
        texts = {self.results: to_csv(summary["cells"])}
        if summary["tuning"]:
            texts[self.tuning] = to_csv(summary["tuning"])
        if summary["comparison"]:
            files = comparison_files(summary["comparison"])
            texts |= {self.comparisons[kind]: text for kind, text in files.items()}
        for path in self.results, self.tuning, *self.comparisons.values():
            if path in texts:
                storage.write_text(path, texts[path])
            else:
                path.unlink(missing_ok=True)  # from before the sweep was narrowed
        storage.write_json(self.summary, summary)

    def threads(self) -> int | None:
        return storage.read_json(self.marker)["threads"] if self.marker.exists() else None

    def cells(self) -> list[RunFolder]:
        names = storage.read_json(self.marker)["cells"]
        return [RunFolder(self.path / Path(name).name) for name in names]
