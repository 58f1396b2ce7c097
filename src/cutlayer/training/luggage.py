"""A model's files, carried to a machine that does not have them."""

import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from cutlayer.experiment import ModelSettings
from cutlayer.user_code import file_in


@dataclass(frozen=True)
class Luggage:
    files: dict[str, bytes]  # by their path below one folder

    @classmethod
    def of(cls, model: ModelSettings) -> Self:
        """Call once the model has been built, so that its file's imports are known."""
        files = {"weights": Path(model.weights).read_bytes()} if model.weights else {}
        if code := file_in(model.name):
            loaded = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
            paths = {code, *(Path(own["__file__"]) for own in loaded if own.get("__file__"))}
            for path in paths:
                if path.is_relative_to(code.parent) and path.suffix == ".py":
                    below = path.relative_to(code.parent)
                    if path == code or Path(below.parts[0]).stem in sys.modules:
                        files[f"code/{below.as_posix()}"] = path.read_bytes()
        return cls(files)

    def located(self, model: ModelSettings) -> ModelSettings:
        """The settings, with the paths that the files have on this machine."""
        here, moved = Path(self._unpacked.name), {}
        if model.weights:
            moved["weights"] = str(here / "weights")
        if code := file_in(model.name):
            moved["name"] = f"{here / 'code' / code.name}:{str(model.name).rpartition(':')[2]}"
        return model.model_copy(update=moved)

    @cached_property
    def _unpacked(self) -> tempfile.TemporaryDirectory[str]:
        folder = tempfile.TemporaryDirectory(prefix="cutlayer-")
        for name, content in self.files.items():
            path = Path(folder.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return folder
