"""What `predict` returns, and its CSV file."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cutlayer.api.folders import Location
from cutlayer.data.source import Array
from cutlayer.errors import InputError
from cutlayer.text import as_csv
from cutlayer.training import storage

_ROWS_WRITTEN = 10_000


@dataclass(frozen=True)
class Predictions:
    predicted: Array  # each row's class, its numbers, or its perplexity under a language model
    probabilities: Array | None  # (row, class); none in a regression
    classes: list[Any]
    columns: dict[str, list[Any]]  # each row's number or file, and its cells that are no features
    notes: list[str]

    def csv(self) -> Iterator[str]:
        """The text of a CSV file, a piece at a time."""
        values = self.predicted.reshape(len(self.predicted), -1).T
        titles = [f"prediction_{index}" for index in range(len(values))]
        own = dict(zip(titles if len(values) > 1 else ["prediction"], values, strict=True))
        if self.probabilities is not None:
            titles = [f"probability_{label}" for label in self.classes]
            own |= dict(zip(titles, self.probabilities.T, strict=True))
        header = [name + " (input)" * (name in own) for name in self.columns]
        rows = zip(*self.columns.values(), *own.values(), strict=True)
        lines = chain([[*header, *own]], rows)
        while piece := list(islice(lines, _ROWS_WRITTEN)):
            yield as_csv(piece)

    def save(self, path: Location) -> None:
        """As a new CSV file. In a folder that exists, it is named predictions.csv."""
        path = new_csv(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                storage.replacing(path) as draft,
                draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
            ):
                file.writelines(self.csv())
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def new_csv(location: Location) -> Path:
    path = Path(location).expanduser()
    path = path / "predictions.csv" if path.is_dir() else path
    if path.exists():
        raise InputError(f"{path} exists already. Give --out the name of a new CSV file.")
    return path
