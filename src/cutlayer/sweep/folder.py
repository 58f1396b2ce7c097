"""The files of a sweep's folder."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from cutlayer.errors import InputError
from cutlayer.experiment import Grid
from cutlayer.experiment.validation import nested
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

    def require_usable(self, resume: bool) -> None:
        if not self.marker.exists():
            storage.require_free(self.path, (*SHARED_FILES, self.results.name))
        elif not resume:
            raise InputError(
                f"{self.path} already holds a sweep. Continue it with --resume, "
                "or choose another --out."
            )

    def begin(self, grid: Grid, threads: int) -> None:
        names = [cell_name(cell.values) for cell in grid.cells]
        marker = {"format": storage.FORMAT, "threads": threads, "cells": names}
        storage.write_json(self.marker, marker)
        settings = nested({"train.threads": threads} | grid.fixed)
        text = tomli_w.dumps({key: value for key, value in settings.items() if value != {}})
        storage.write_text(
            self.path / "experiment.toml", f"{text}\n{tomli_w.dumps({'sweep': grid.axes})}"
        )

    def threads(self) -> int | None:
        return storage.read_json(self.marker)["threads"] if self.marker.exists() else None

    def cells(self) -> list[RunFolder]:
        names = storage.read_json(self.marker)["cells"]
        return [RunFolder(self.path / Path(name).name) for name in names]
