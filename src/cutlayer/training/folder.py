"""The files of a run folder."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from cutlayer.data import Federation
from cutlayer.errors import InputError
from cutlayer.training import storage

SWEEP_MARKER = "sweep.json"
SHARED_FILES = ("experiment.toml", "summary.json", "report.html", "figures", SWEEP_MARKER)


@dataclass(frozen=True)
class MetricsLog:
    file: TextIO

    def append(self, line: dict[str, Any]) -> None:
        self.file.write(json.dumps(line, allow_nan=False) + "\n")
        self.file.flush()

    def sync(self) -> None:
        os.fsync(self.file.fileno())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.experiment = path / "experiment.toml"
        self.partition = path / "partition.json"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.model = path / "model.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"  # written first: it marks a run

    def require_usable(self, resume: bool) -> None:
        if not self.checkpoint.exists():
            own = (self.partition.name, self.metrics.name, self.model.name)
            storage.require_free(self.path, (*SHARED_FILES, *own))
        elif not resume:
            raise InputError(
                f"{self.path} already holds a run. Continue it with --resume, "
                "or choose another --out."
            )

    def write_partition(self, federation: Federation) -> None:
        roles = ("train", "validation", "holdout")
        clients = [
            {"name": name} | {role: (getattr(c, role) - c.first_row).tolist() for role in roles}
            for name, c in federation.clients.items()
        ]
        storage.write_json(self.partition, {"clients": clients}, indent=None)

    def read_summary(self) -> dict[str, Any] | None:
        return storage.read_json(self.summary) if self.summary.exists() else None

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        """Up to the first broken line, which a killed run may leave at the end."""
        with suppress(FileNotFoundError, ValueError), self.metrics.open(encoding="utf-8") as file:
            yield from map(json.loads, file)

    @contextmanager
    def metrics_log(self, done: int) -> Iterator[MetricsLog]:
        """Rounds past the checkpoint's will be run again, so their lines go."""
        with storage.replacing(self.metrics) as draft, draft.open("w", encoding="utf-8") as file:
            kept = (line for line in self.read_metrics() if line["round"] <= done)
            file.writelines(json.dumps(line) + "\n" for line in kept)
        with self.metrics.open("a", encoding="utf-8") as file:
            yield MetricsLog(file)
