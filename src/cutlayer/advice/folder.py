"""The files of an advice's folder."""

import json
from pathlib import Path
from typing import Any

from cutlayer.errors import InputError
from cutlayer.training import storage
from cutlayer.training.folder import SHARED_FILES


class AdviceFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.pilots = path / "pilots.jsonl"  # written first
        self.advised = path / "advised.toml"
        self.summary = path / "summary.json"

    def require_usable(self, resume: bool) -> None:
        if not self.pilots.exists():
            storage.require_free(self.path, (*SHARED_FILES, self.advised.name))
        elif not resume:
            raise InputError(
                f"{self.path} already holds advice. Reuse its pilots with --resume, "
                "or choose another --out."
            )

    def read_pilots(self) -> dict[str, dict[str, Any]]:
        """By their keys."""
        found = {}
        for pilot in storage.whole_lines(self.pilots) if self.pilots.exists() else ():
            storage.require_known_format(pilot["format"], self.pilots)
            found[pilot["key"]] = pilot
        return found

    def add_pilot(self, pilot: dict[str, Any]) -> None:
        with storage.appending(self.pilots) as file:
            file.write(json.dumps({"format": storage.FORMAT} | pilot) + "\n")
